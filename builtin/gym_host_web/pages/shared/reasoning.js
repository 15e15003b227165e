// Extracts a model's reasoning from the formats that model servers use.

import { toArray } from "./json.js";

const REASONING_PART_TYPES = [
  "thinking",
  "redacted_thinking",
  "reasoning",
  "reasoning_text",
  "summary_text",
  "thought",
];
const REASONING_END_TAG = /<\/(?:think|thinking|thought|seed:think|mm:think)>|\[\/THINK\]|◁\/think▷/;

export const isReasoningPart = (part) => REASONING_PART_TYPES.includes(part?.type) || part?.thought === true;

/** Return the reasoning in a message's or call's fields. Only the first is used, as they can be duplicates. */
export function getReasoningParts(item) {
  if (item?.type === "reasoning") return [];
  const text = [item?.reasoning_content, item?.reasoning].find(
    (candidate) => typeof candidate === "string" && candidate.trim(),
  );
  const parts = [
    toArray(item?.reasoning_details),
    toArray(item?.thinking_blocks),
    toArray(item?.chat_content).filter(isReasoningPart),
  ];
  return text ? [text] : (parts.find((candidate) => candidate.length) ?? []);
}

/** Return the text of a reasoning item, or "" if the server sent only an encrypted form. */
export function getReasoningText(item) {
  const getText = (part) => {
    if (Array.isArray(part)) return part.map(getText).filter(Boolean).join("\n\n");
    return typeof part === "string" ? part.trim() : part ? getText(part.text ?? part.thinking ?? part.summary) : "";
  };
  return getText([item.summary, item.content]);
}

/** Split `text` into its leading reasoning, including the tags, and the answer. */
export function splitReasoning(text) {
  const endTag = REASONING_END_TAG.exec(text);
  const splitIndex = endTag ? endTag.index + endTag[0].length : 0;
  return [text.slice(0, splitIndex), splitIndex ? text.slice(splitIndex).trimStart() : text];
}
