// One rollout: its outcome and its transcript.

import { createDisclosure, el } from "../shared/dom.js";
import { truncate } from "../shared/format.js";
import { renderFailure, renderResult } from "../shared/outcome.js";
import { buildSteps } from "../shared/steps.js";
import { renderTranscript } from "../shared/transcript.js";
import { renderFields, renderJsonDisclosure } from "../shared/values.js";
import { pickNonEmpty, getRowParams } from "./url.js";
import { renderAttachments } from "./attachments.js";
import { renderConversations } from "./conversations.js";
import { revealMatches } from "./matches.js";
import { trackPaneState } from "./pane-state.js";
import { renderTools } from "./tools.js";
import { getRunJson } from "./run.js";

/** Fetch the rollout of table row `row`, and render it in a scrollable pane that reveals `searchText`. */
export async function renderRolloutPane(file, row, searchText = "") {
  const params = pickNonEmpty({ ...getRowParams(row), file });
  const rollout = await getRunJson("v1/rollout", params);
  const steps = buildSteps(rollout);
  const agentCalls = rollout.response?.agent_conversations ? (await getRunJson("v1/agent-calls", params)).calls : [];
  const conversations = renderConversations(rollout, agentCalls);
  const { patch, files } = await renderAttachments(rollout, params);
  const agentCallCount = agentCalls.filter((call) => !call.is_recorded).length;
  const parts = [
    rollout.failure ? renderFailure(rollout.failure) : renderResult(rollout, agentCallCount),
    patch,
    conversations.length ? conversations : steps.length ? renderTranscript(steps) : null,
    renderStopNotice(rollout, steps),
    files,
    conversations.length > 0 &&
      createDisclosure("What the environment saw", () => renderTranscript(steps), { class: "steps" }),
    createDisclosure("The task's row", () => renderFields(rollout.task), { open: !steps.length }),
    renderTools("The tools", rollout.responses_create_params?.tools),
    renderJsonDisclosure("The whole line as JSON", rollout),
  ];
  const pane = el("div.pane", { tabindex: 0, role: "region", "aria-label": "Rollout" }, el("div.stack", parts));
  if (searchText) revealMatches(pane, searchText);
  return trackPaneState(`${file} ${row.checksum} ${searchText}`, pane);
}

/** Render the failure or stop reason, or return null if the episode ended normally. */
function renderStopNotice({ failure, stop_reason: reason = "completed" }, steps) {
  if (failure && !steps.length) return el("p.ending.bad", "No transcript was recorded before the failure.");
  if (failure) return el("p.ending.bad", `The episode failed after this: ${truncate(failure.failure_kind ?? "other")}`);
  return ["completed", "ended_by_tool"].includes(reason) ? null : el("p.ending.mixed", `Stopped: ${truncate(reason)}`);
}
