// Renders a transcript's steps.

import { createButton, createDisclosure, el } from "./dom.js";
import { formatDuration, formatNumber, pluralize, truncate } from "./format.js";
import { isObject, toArray } from "./json.js";
import { renderOutput } from "./output.js";
import { isReasoningPart, getReasoningText, splitReasoning } from "./reasoning.js";
import { StepReward } from "./steps.js";
import { renderBadge, renderCodeBlock, renderFields, renderJsonDisclosure, renderTextBlock } from "./values.js";

const BATCH_SIZE = 300;
const ROLES = ["instructions", "system", "developer", "user", "assistant"];

export function renderTranscript(steps) {
  const list = el("ol.transcript", { "aria-label": "Transcript" });
  const appendBatch = (start) => {
    const elements = steps.slice(start, start + BATCH_SIZE).map(renderStep);
    const remainingCount = steps.length - start - BATCH_SIZE;
    const showMore = () => {
      moreItem.remove();
      appendBatch(start + BATCH_SIZE).focus();
    };
    const moreItem = el(
      "li",
      createButton("button.more", `Show more (${pluralize(remainingCount, "step")} left)`, showMore),
    );
    list.append(...elements, ...(remainingCount > 0 ? [moreItem] : []));
    return elements[0];
  };
  appendBatch(0);
  return list;
}

/** `isCollapsed` hides a message's content until its header is clicked. */
export function renderStep({ call, item, isCollapsed }) {
  const element = call ? renderCall(call) : renderItem(item, isCollapsed);
  element.tabIndex = -1;
  return element;
}

/** Return a label for the call's error, or a falsy value. Only a call that reached a tool has a `status`. */
function getErrorLabel(call) {
  if (call.cut_off) return "cut off";
  if (!call.name) return "names no tool";
  if (call.status && call.status !== "ran") return String(call.status).replace("_", " ");
  if (call.is_unknown_tool) return "no such tool";
  if (call.agentError) return call.agentError;
  return call.is_error && "error";
}

function renderCall(call) {
  const errorLabel = getErrorLabel(call);
  const noDurationLabel = call.isAgentCall ? "" : "output" in call ? "not recorded" : "not answered";
  const time = "duration_ms" in call ? formatDuration(call.duration_ms) : noDurationLabel;
  return el(
    errorLabel ? "li.call.failed" : "li.call",
    el(
      "header",
      call.name ? el("code.name", truncate(call.name)) : el("span.quiet", "A call without a name"),
      errorLabel ? renderBadge(errorLabel, "bad") : null,
      el("span.quiet.time", time),
    ),
    renderFields(call.arguments),
    "output" in call &&
      el(
        "div.output",
        el("div", call.has_images ? toArray(call.output).map(renderOutputPart) : renderOutput(call.output)),
      ),
  );
}

const renderOutputPart = (part) => (typeof getText(part) === "string" ? renderOutput(getText(part)) : renderPart(part));

function renderStepReward({ index, reward }) {
  const badge = renderBadge(formatNumber(reward), reward > 0 ? "good" : reward < 0 ? "bad" : "neutral");
  return el("li.step-reward", el("span.quiet", `Reward for step ${index + 1} `), badge);
}

function renderItem(item, isCollapsed) {
  if (item instanceof StepReward) return renderStepReward(item);
  if (isObject(item) && item.type === "reasoning") return el("li.aside", renderReasoning(getReasoningText(item)));
  if (!isObject(item) || (item.type ?? "message") !== "message") {
    return el("li.aside", renderJsonDisclosure(truncate(item?.type ?? "item"), item));
  }
  const parts = [item.content ?? "", item.refusal ?? ""].flat();
  const otherParts = toArray(item.chat_content).filter(
    (part) => !isReasoningPart(part) && typeof part?.text !== "string",
  );
  const renderParts = () => [...parts, ...otherParts].map(item.role === "assistant" ? renderAssistantPart : renderPart);
  const header = el("header", truncate(item.role));
  return el(
    ROLES.includes(item.role) ? `li.message.${item.role}` : "li.message",
    isCollapsed ? createDisclosure(header, renderParts, { class: "steps" }) : [header, renderParts()],
  );
}

function renderReasoning(text) {
  if (!text) return el("p.reasoning.quiet", "Reasoning, which the server did not send as text");
  return createDisclosure("Reasoning", () => renderTextBlock(text), { open: true, class: "reasoning" });
}

const getText = (part) => (typeof part === "string" ? part : (part?.text ?? part?.refusal));

function renderAssistantPart(part) {
  if (isReasoningPart(part)) return renderReasoning(getReasoningText({ content: part }));
  if (typeof getText(part) !== "string") return renderPart(part);
  const [reasoning, answer] = splitReasoning(getText(part));
  return [reasoning ? renderReasoning(reasoning) : null, renderPart(answer)];
}

function renderPart(part) {
  const text = getText(part);
  if (typeof text === "string") return text ? renderTextBlock(text) : null;
  // Only data URLs are rendered as images. Other URLs are shown as JSON and never fetched.
  const url = part?.image_url?.url ?? part?.image_url;
  const isEmbedded = typeof url === "string" && url.startsWith("data:image/");
  return isEmbedded ? el("img", { src: url, alt: "An image in the message" }) : renderCodeBlock(part);
}
