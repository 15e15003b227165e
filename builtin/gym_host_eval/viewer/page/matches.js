// Reveals and highlights the search text in a transcript.

import { collapsedTexts } from "../shared/values.js";

const MAX_HIGHLIGHTS = 1000;
const CLOSED_PARTS = "details.steps:not([open]) > summary, .transcript > li > button.more";

const createPattern = (text, flags = "") => new RegExp(RegExp.escape(text), `iu${flags}`);

/** Expand the collapsed text that contains `text`, and open further parts of the transcript until one has a match. */
export function revealMatches(pane, text) {
  const pattern = createPattern(text);
  const hasCollapsedMatch = ({ parentElement: parent }) =>
    pattern.test(collapsedTexts.get(parent) ?? collapsedTexts.get(parent.parentElement) ?? "");
  for (;;) {
    const buttons = [...pane.querySelectorAll(".transcript button.more")].filter(hasCollapsedMatch);
    const closedPart = !buttons.length && !findRanges(pane, text).length && pane.querySelector(CLOSED_PARTS);
    if (!buttons.length && !closedPart) return;
    for (const control of closedPart ? [closedPart] : buttons) control.click();
  }
}

function findRanges(root, text) {
  const [pattern, ranges] = [createPattern(text, "g"), []];
  for (const transcript of root.querySelectorAll(".transcript")) {
    const walker = document.createTreeWalker(transcript, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      for (const { 0: match, index } of walker.currentNode.data.matchAll(pattern)) {
        const range = new Range();
        range.setStart(walker.currentNode, index);
        range.setEnd(walker.currentNode, index + match.length);
        if (ranges.push(range) === MAX_HIGHLIGHTS) return ranges;
      }
    }
  }
  return ranges;
}

/** Highlight `text` in the transcripts below `root`, and return the range of the first match. */
export function highlightMatches(root, text) {
  const ranges = text ? findRanges(root, text) : [];
  CSS.highlights.set("match", new Highlight(...ranges));
  return ranges[0];
}
