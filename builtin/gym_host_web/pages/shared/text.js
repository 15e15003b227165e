// Renders plain text, with aligned tables and with break opportunities in very long words.

import { el } from "./dom.js";

const MAX_WORD_LENGTH = 256;
const MAX_CELLS = 20_000;
const SEPARATOR_LINE = /^[-=|+: ]{3,}$/;
const SQL_SEPARATOR_LINE = /^-{3}[-+]*$|^-+\+[-+]+$/;
const COLUMN_GAP = /\S(?: {2,}|\t)\S/;

/** Whether `renderText` would show part of `text` as a table. */
export function hasTable(text, isProse) {
  const lines = text.includes("|") ? text.split("\n") : [];
  return lines.some((_, index) => startsPipeTable(lines, index, isProse));
}

/** Return the DOM nodes for `text`. A Markdown table is rendered only if `isProse`. */
export function renderText(text, isProse) {
  const lines = text.split("\n");
  const nodes = [];
  let plainStart = 0;
  const flush = (end) => end > plainStart && nodes.push(insertWordBreaks(lines.slice(plainStart, end).join("\n")));
  for (let index = 0; index < lines.length; index++) {
    const block = parsePipeTable(lines, index, isProse) ?? parseAlignedTable(lines, index);
    if (!block) continue;
    flush(index);
    nodes.push(el("div.columns", { dir: "auto" }, block.content));
    plainStart = index + block.length;
    index = plainStart - 1;
  }
  flush(lines.length);
  return nodes;
}

function takeLinesWhile(lines, start, predicate) {
  let end = start;
  while (end < lines.length && predicate(lines[end])) end++;
  return lines.slice(start, end);
}

function createCellSplitter(header) {
  const hasOuterPipes = header.trimStart().startsWith("|");
  return (line) => {
    const inner = hasOuterPipes ? line.trim().replace(/^\||\|$/g, "") : line;
    return inner.split(hasOuterPipes || !header.includes(" | ") ? "|" : / \|(?= |$)/).map((cell) => cell.trim());
  };
}

/** Whether a header, a separator line that fits it, and a row start at `index`. */
function startsPipeTable(lines, index, isProse) {
  const [header, separator = "", firstRow = ""] = lines.slice(index, index + 3);
  if (!header.includes("|") || !firstRow.includes("|") || !SEPARATOR_LINE.test(separator)) return false;
  const splitCells = createCellSplitter(header);
  const names = splitCells(header);
  if (names.length < 2) return false;
  if (SQL_SEPARATOR_LINE.test(separator)) return header.includes(" | ") && splitCells(firstRow).length >= names.length;
  const rules = separator
    .trim()
    .replace(/^\||\|$/g, "")
    .split("|");
  return isProse && rules.length === names.length && rules.every((rule) => /^ *:?-+:? *$/.test(rule));
}

/** Parse a Markdown or SQL table at `index`. */
function parsePipeTable(lines, index, isProse) {
  if (!startsPipeTable(lines, index, isProse)) return null;
  const splitCells = createCellSplitter(lines[index]);
  const [names, rows] = [splitCells(lines[index]), takeLinesWhile(lines, index + 2, (line) => line.includes("|"))];
  const length = rows.length + 2;
  if (names.length * length > MAX_CELLS) return { length, content: lines.slice(index, index + length).join("\n") };
  const renderRow = (line) => {
    const cells = splitCells(line);
    // A cell contains a pipe, so the split is ambiguous.
    if (cells.length > names.length) return el("tr", el("td", { dir: "auto", colspan: names.length }, line));
    return el(
      "tr",
      cells.map((cell) => el("td", { dir: "auto" }, cell)),
    );
  };
  const head = el(
    "tr",
    names.map((name) => el("th", name)),
  );
  return { length, content: el("table", el("thead", head), el("tbody", rows.map(renderRow))) };
}

/** Parse three or more lines aligned with spaces or tabs. Two spaces after a sentence are not a column gap. */
function parseAlignedTable(lines, index) {
  const hasColumns = (line) => COLUMN_GAP.test(line.replace(/[.?!] {2}/g, ". "));
  const rows = hasColumns(lines[index])
    ? takeLinesWhile(lines, index, (line) => hasColumns(line) || SEPARATOR_LINE.test(line))
    : [];
  return rows.length < 3 ? null : { length: rows.length, content: rows.join("\n") };
}

/** Insert `<wbr>` into long words, because the browser's wrapping time is quadratic in word length. */
export function insertWordBreaks(text) {
  const nodes = document.createDocumentFragment();
  let start = 0;
  for (const { 0: word, index } of text.matchAll(/\S+/g)) {
    for (let offset = index + MAX_WORD_LENGTH; offset < index + word.length; offset += MAX_WORD_LENGTH) {
      const end = alignToCodePoint(text, offset);
      nodes.append(text.slice(start, end), el("wbr"));
      start = end;
    }
  }
  nodes.append(text.slice(start));
  return nodes;
}

/** Return `offset`, plus one if it would split a surrogate pair. */
export const alignToCodePoint = (text, offset) => (text.codePointAt(offset - 1) > 0xffff ? offset + 1 : offset);
