// Renders text and JSON values of any length.

import { createButton, createDisclosure, el, setChildren } from "./dom.js";
import { formatCount, pluralize, truncate } from "./format.js";
import { isObject, formatJson } from "./json.js";
import { cleanTerminalText } from "./terminal.js";
import { renderText, alignToCodePoint, hasTable, insertWordBreaks } from "./text.js";

const INITIAL_LENGTH = 2000;
const LENGTH_INCREMENT = 250_000;
const MAX_UNCOLLAPSED_LINES = 40;
const HEAD = { length: 500, lineCount: 4 };
const TAIL = { length: 1500, lineCount: 14 };
const MAX_QUOTED_LENGTH = 60;
const MAX_DEPTH = 4;
const MAX_NESTED_FIELDS = 100;

/** For each element that omits part of its content, that content as text. Its `button.more` shows more. */
export const collapsedTexts = new WeakMap();

/** Wrap `rendered` with a button that toggles to the exact text of `source`, which is a string or a JSON value. */
export function withRawView(rendered, source) {
  let raw = null;
  const toggleRaw = () => {
    const text = typeof source === "string" ? source : formatJson(source);
    raw ??= container.appendChild(renderCollapsible(text, "pre.raw", insertWordBreaks));
    button.ariaPressed = rendered.hidden = !rendered.hidden;
    raw.hidden = !rendered.hidden;
  };
  const button = createButton("button.raw-toggle", null, toggleRaw, { "aria-label": "Raw", "aria-pressed": "false" });
  const container = el("div.with-raw", button, rendered);
  return container;
}

/** Render `text` with automatic direction. In a `pre`, it is a program's text, so Markdown is not interpreted. */
export function renderTextBlock(text, selector = "div.text") {
  const [cleanText, isProse] = [cleanTerminalText(text), selector !== "pre"];
  const containsTable = hasTable(cleanText, isProse);
  const block = renderCollapsible(cleanText, selector, (part) => renderText(part, isProse), !isProse && !containsTable);
  return containsTable || cleanText !== text ? withRawView(block, text) : block;
}

/** Long text is collapsed. `showsTail` keeps its end in view, where a program reports its result. */
function renderCollapsible(text, selector, render, showsTail = false) {
  const block = el(selector, { dir: "auto" });
  const renderParts = (headEnd, tailStart, nextLength) => {
    const showMore = () => {
      renderPrefix(nextLength).tabIndex = -1;
      block.focus({ preventScroll: true });
    };
    const label = `Show ${text.length <= nextLength * 1.2 ? "all" : "more of"} ${formatCount(text.length)} characters`;
    const button = createButton("button.plain.more", label, showMore);
    collapsedTexts.set(block, text);
    const gap = tailStart < text.length ? [el("div.gap", "… ", button), render(text.slice(tailStart))] : ["… ", button];
    return setChildren(block, render(text.slice(0, headEnd)), gap);
  };
  const renderPrefix = (length) => {
    if (text.length <= length * 1.2) return setChildren(block, render(text));
    const lineEnd = text.lastIndexOf("\n", length);
    const headEnd = lineEnd > length * 0.8 ? lineEnd : alignToCodePoint(text, length);
    return renderParts(headEnd, text.length, length * 2 + LENGTH_INCREMENT);
  };
  const isLong = text.length > INITIAL_LENGTH * 1.2 || text.split("\n").length > MAX_UNCOLLAPSED_LINES;
  if (!showsTail || !isLong) return renderPrefix(INITIAL_LENGTH);
  const head = text.slice(0, HEAD.length).split("\n").slice(0, HEAD.lineCount).join("\n");
  const tailLines = text.slice(-TAIL.length).split("\n");
  const tail = tailLines
    .slice(tailLines.length > 2 ? 1 : 0)
    .slice(-TAIL.lineCount)
    .join("\n"); // whole lines
  return renderParts(
    alignToCodePoint(text, head.length),
    alignToCodePoint(text, text.length - tail.length),
    LENGTH_INCREMENT,
  );
}

export function renderCodeBlock(value) {
  if (typeof value === "string") return renderTextBlock(value, "pre");
  return Object.assign(renderCollapsible(formatJson(value), "pre", insertWordBreaks), { dir: "ltr" });
}

/** Whether JSON would make this string hard to read. Other strings keep their quotes, so that "7" differs from 7. */
const isText = (value) => typeof value === "string" && (value.length > MAX_QUOTED_LENGTH || /["\\\n\t]/.test(value));

/** Whether `value` has a descendant that is text. A long array does not count, since it is shorter as JSON. */
export function containsText(value, depth = 0) {
  const isContainer = isObject(value) || (Array.isArray(value) && value.length <= MAX_NESTED_FIELDS);
  const children = depth < MAX_DEPTH && isContainer ? Object.values(value) : [];
  return children.some((child) => isText(child) || containsText(child, depth + 1));
}

/** Render `value` as JSON, except that text (see `isText`) has real line breaks and no escapes. */
export function renderValue(value, depth = 0) {
  if (containsText(value, depth)) return renderEntries(value, depth);
  return renderCodeBlock(typeof value === "string" && depth && !isText(value) ? formatJson(value) : value);
}

function renderEntries(object, depth) {
  const entries = Object.entries(object);
  const list = el("dl.fields");
  const appendBatch = (start, end) => {
    for (const [name, value] of entries.slice(start, end))
      list.append(el("dt", truncate(name)), el("dd", renderValue(value, depth + 1)));
    if (end >= entries.length) return;
    const showMore = () => {
      gap.remove();
      appendBatch(end, end * 10);
    };
    const label = `Show more (${pluralize(entries.length - end, "field")} left)`;
    const gap = list.appendChild(el("dd.gap", createButton("button.plain.more", label, showMore)));
    collapsedTexts.set(gap, JSON.stringify(entries.slice(end)));
  };
  appendBatch(0, entries.length > MAX_NESTED_FIELDS ? MAX_UNCOLLAPSED_LINES : MAX_NESTED_FIELDS);
  return entries.length ? list : null;
}

/** Render an object with one row per field. */
export const renderFields = (object) => (isObject(object) ? renderEntries(object, 0) : renderCodeBlock(object));

export const renderJsonDisclosure = (summary, value) => createDisclosure(summary, () => renderCodeBlock(value));

/** `tone` is good, bad, mixed or neutral. */
export const renderBadge = (text, tone = "neutral") => el(`span.badge.${tone}`, text);
