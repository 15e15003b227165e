// Renders a tool's output. JSON in it is decoded, since programs wrap a command's output in JSON.

import { el } from "./dom.js";
import { isObject, tryParseJson } from "./json.js";
import { containsText, renderCodeBlock, renderFields, renderValue, withRawView } from "./values.js";

// An object or array on one line, or indented over several.
const JSON_BLOCK = /^[{[].*[}\]]$|^[{[]\n(?:[ \t].*\n)+[}\]]$/gm;
const MAX_JSON_BLOCKS = 5;
const MAX_UNFORMATTED_LENGTH = 200;

export function renderOutput(output) {
  if (typeof output !== "string")
    return containsText(output) ? withRawView(renderValue(output), output) : renderValue(output);
  const blocks = output
    .matchAll(JSON_BLOCK)
    .take(MAX_JSON_BLOCKS + 1)
    .toArray();
  const parts = [];
  let start = 0;
  const addText = (text) => text.trim() && parts.push(renderCodeBlock(text.replace(/^\n|\n$/g, "")));
  // Many blocks are a listing, such as a JSON Lines file, which is easier to read as it is.
  for (const { 0: text, index } of blocks.length > MAX_JSON_BLOCKS ? [] : blocks) {
    const value = tryParseJson(text);
    const isEnvelope = isObject(value) && Object.hasOwn(value, "output"); // rendered alike, whatever it holds
    if (typeof value === "string" || !(isEnvelope || containsText(value) || text.length > MAX_UNFORMATTED_LENGTH))
      continue;
    addText(output.slice(start, index));
    parts.push(isEnvelope ? renderFields(value) : renderValue(value));
    start = index + text.length;
  }
  if (!parts.length) return renderCodeBlock(output);
  addText(output.slice(start));
  return withRawView(el("div", parts), output);
}
