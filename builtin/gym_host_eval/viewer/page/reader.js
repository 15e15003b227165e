// The panel that shows a rollout or a task.

import { createButton, getElement, el, setChildren } from "../shared/dom.js";
import { truncate } from "../shared/format.js";
import { readUrlState, navigate } from "./url.js";
import { highlightMatches } from "./matches.js";
import { restoreScrollPositions } from "./pane-state.js";
import { moveSelection } from "./table.js";

const reader = getElement("rollout");
const toggle = createButton("button.toggle", "", () => navigate({ list: readUrlState().list ? "" : "hidden" }));
const [title, subtitle, content] = [el("h2.clipped"), el("span.quiet.clipped"), el("div.content")];
const action = el("span.action");
const navigationButtons = [
  createButton("button", "↑", () => moveSelection(-1), { "aria-label": "Previous row", title: "Previous (k)" }),
  createButton("button", "↓", () => moveSelection(1), { "aria-label": "Next row", title: "Next (j)" }),
];
let renderedKey = null;

reader.append(el("header", toggle, title, subtitle, action, navigationButtons), content);

let highlightedText = "";
content.addEventListener("click", () => highlightMatches(content, highlightedText)); // a click can expand text

/** Show the result of `render`, unless `key`, which lists its dependencies, is unchanged. */
export async function showInReader(key, render) {
  toggle.textContent = readUrlState().list ? "Show list" : "Hide list";
  const rendered = JSON.stringify(key) !== renderedKey && (await render());
  const focused = document.activeElement;
  const paneIndex = [...content.querySelectorAll(".pane")].indexOf(focused.closest(".pane"));
  if (rendered) {
    renderedKey = JSON.stringify(key);
    highlightedText = rendered.searchText ?? "";
    setChildren(title, truncate(rendered.title ?? ""));
    setChildren(subtitle, truncate(rendered.subtitle ?? ""));
    setChildren(action, rendered.action);
    setChildren(content, rendered.content);
  }
  // Focus that was removed or hidden moves to the transcript, so that the keyboard scrolls it.
  if (!focused.checkVisibility() || (focused === document.body && readUrlState().list)) {
    const panes = content.querySelectorAll(".pane");
    const namesake = focused.dataset.name && reader.querySelector(`[data-name="${focused.dataset.name}"]`);
    (namesake || panes[paneIndex] || panes[0])?.focus({ preventScroll: true });
  }
  await restoreScrollPositions(content, highlightMatches(content, highlightedText));
}

export const showMessage = (text) => showInReader(text, () => ({ content: el("p.empty", text) }));
