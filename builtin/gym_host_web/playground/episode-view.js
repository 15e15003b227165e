// The episode view: transcript, tools and outcome.

import { getElement, el, setChildren } from "../shared/dom.js";
import { renderFailure, renderResult } from "../shared/outcome.js";
import { buildSteps } from "../shared/steps.js";
import { renderStep } from "../shared/transcript.js";
import { renderJsonDisclosure } from "../shared/values.js";
import { showAnswerForm } from "./answer-form.js";
import { showCountdown } from "./countdown.js";
import { renderMcpSettings } from "./mcp-settings.js";
import { renderPendingActions } from "./pending.js";
import { renderStatusBadge, renderStatusNotice } from "./status.js";
import { renderToolList } from "./tools.js";
import { buildEpisodeUrl } from "./url.js";

const AUTOSCROLL_THRESHOLD_PX = 120;
let rendered = null;

/** Reset the view and render `episode`. */
export function showEpisode(episode) {
  const { saved, row } = episode;
  rendered = { steps: [], state: null, queued: 0, tools: "" };
  getElement("title").textContent = episode.taskId ?? "Your task";
  const parentLink =
    saved.parent && el("a", { href: buildEpisodeUrl({ ...saved, name: saved.parent }) }, "the original");
  setChildren(getElement("subtitle"), saved.opening.environment, parentLink && [" · a fork of ", parentLink]);
  setChildren(getElement("task-row"), row && renderJsonDisclosure("The task's row, which the agent does not see", row));
  for (const id of ["transcript", "outcome", "tools", "connect"]) setChildren(getElement(id));
  for (const scroller of [window, getElement("toolbox")]) scroller.scrollTo(0, 0);
  showProgress(episode);
  if (!episode.isUsed) getElement("script").scrollTop = 0; // show the start of the prompt
}

/** Update the view incrementally, preserving unchanged elements and the scroll position. */
export function showProgress(episode) {
  const { state, isOpen, saved } = episode;
  const transcriptPane = getElement("script");
  const height = transcriptPane.scrollHeight;
  const isAtEnd = height - transcriptPane.scrollTop - transcriptPane.clientHeight < AUTOSCROLL_THRESHOLD_PX;
  const hasQueueChanged = saved.queue.length !== rendered.queued;
  rendered.queued = saved.queue.length;
  updateLiveRegion(getElement("status"), renderStatusBadge(episode));
  updateLiveRegion(getElement("notice"), renderStatusNotice(episode));
  setChildren(getElement("pending"), renderPendingActions(episode));
  getElement("end").hidden = getElement("fork").hidden = !isOpen;
  getElement("fork").disabled = saved.queue.length > 0 || episode.status !== "waiting";
  showCountdown(isOpen ? episode.deadline : null);
  getElement("restart").classList.toggle("primary", !isOpen);
  showAnswerForm(episode);
  showTools(episode);
  if (state !== rendered.state) showSteps(buildSteps(state.result ?? state.transcript ?? {}));
  rendered.state = state;
  if (isAtEnd && transcriptPane.scrollHeight > height) transcriptPane.scrollTop = transcriptPane.scrollHeight;
  if (hasQueueChanged)
    (getElement("pending").lastChild ?? getElement("transcript").lastChild)?.scrollIntoView({ block: "nearest" });
  if ((state.result || state.failure) && !getElement("outcome").firstChild) {
    setChildren(getElement("outcome"), renderOutcome(episode)).firstChild.focus();
  }
}

function renderOutcome({ status, state: { result, failure } }) {
  if (status !== "ended") return result ? renderResult(result) : renderFailure(failure);
  const header = el("header", el("strong", "Ended"), el("span.quiet", "You ended the episode, so it has no grade."));
  return el("section.outcome.neutral", { "aria-label": "Outcome", tabindex: -1 }, header);
}

/** Replace the content only if its text differs, since screen readers announce each change. */
function updateLiveRegion(region, element) {
  if (region.textContent !== (element?.textContent ?? "")) setChildren(region, element);
}

function showSteps(steps) {
  const list = getElement("transcript");
  const serializedSteps = steps.map((step) => JSON.stringify(step));
  let unchangedCount = 0;
  while (unchangedCount < serializedSteps.length && serializedSteps[unchangedCount] === rendered.steps[unchangedCount])
    unchangedCount++;
  while (list.children.length > unchangedCount) list.lastChild.remove();
  for (const step of steps.slice(unchangedCount)) list.append(renderStep(step));
  rendered.steps = serializedSteps;
}

function showTools(episode) {
  const { state, isOpen } = episode;
  const names = JSON.stringify(state.tools?.map((tool) => tool.name));
  if (state.tools && names !== rendered.tools) setChildren(getElement("tools"), renderToolList(state.tools, episode));
  rendered.tools = names;
  if (!getElement("connect").firstChild) setChildren(getElement("connect"), renderMcpSettings(episode));
  getElement("tools").disabled = getElement("connect").hidden = !isOpen;
}
