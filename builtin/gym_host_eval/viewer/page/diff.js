// Renders a unified diff, with line numbers.

import { createButton, el } from "../shared/dom.js";
import { pluralize } from "../shared/format.js";
import { insertWordBreaks } from "../shared/text.js";
import { withRawView } from "../shared/values.js";

const BATCH_SIZE = 1000;
const HUNK_HEADER = /^@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@/;
const REDUNDANT_HEADER = /^(index |--- |\+\+\+ )/;

/** Return each line's `kind`, `text` and numbers. A hunk's counts tell a removed `-- x` from a file header. */
function parseDiff(patch) {
  const lines = [];
  const isGitDiff = patch.startsWith("diff --git ");
  let [oldNumber, oldLeft, newNumber, newLeft] = [0, 0, 0, 0];
  let isBinary = false;
  for (const text of patch.replace(/\n$/, "").split("\n")) {
    const hunk = HUNK_HEADER.exec(text);
    if (oldLeft > 0 && text.startsWith("-")) {
      lines.push({ kind: "removed", text, oldNumber: oldNumber++ });
      oldLeft--;
    } else if (newLeft > 0 && text.startsWith("+")) {
      lines.push({ kind: "added", text, newNumber: newNumber++ });
      newLeft--;
    } else if (oldLeft > 0 && newLeft > 0 && (!text || text.startsWith(" "))) {
      lines.push({ kind: "context", text, oldNumber: oldNumber++, newNumber: newNumber++ });
      [oldLeft, newLeft] = [oldLeft - 1, newLeft - 1];
    } else if (hunk) {
      [oldNumber, oldLeft, newNumber, newLeft] = hunk.slice(1).map((number) => Number(number ?? 1));
      lines.push({ kind: "note", text });
    } else if (text.startsWith("diff ")) {
      lines.push({ kind: "file", text: /^diff --git a\/(.+) b\/\1$/.exec(text)?.[1] ?? text });
      isBinary = false;
    } else if (!isBinary && !(isGitDiff && REDUNDANT_HEADER.test(text))) {
      lines.push({ kind: "note", text });
      isBinary = text === "GIT binary patch"; // its encoded content is in the raw view
    }
  }
  return lines;
}

const renderLine = ({ kind, text, oldNumber, newNumber }) =>
  el(`div.${kind}`, { "data-old": oldNumber, "data-new": newNumber }, el("span", insertWordBreaks(text)));

export function renderDiff(patch) {
  if (!patch.trim()) return el("p.quiet", "No changes.");
  const lines = parseDiff(patch);
  const diff = el("div.diff", { tabindex: 0, role: "group", "aria-label": "Diff" });
  const appendBatch = (start) => {
    const end = start + BATCH_SIZE;
    diff.append(...lines.slice(start, end).map(renderLine));
    if (end >= lines.length) return;
    const button = createButton("button.plain", `Show more (${pluralize(lines.length - end, "line")} left)`, () => {
      button.remove();
      appendBatch(end);
      diff.focus({ preventScroll: true });
    });
    diff.append(button);
  };
  appendBatch(0);
  const countLines = (kind) => lines.filter((line) => line.kind === kind).length;
  const totals = el("p.quiet", `${pluralize(countLines("added"), "line")} added, ${countLines("removed")} removed`);
  return withRawView(el("div", totals, diff), patch);
}
