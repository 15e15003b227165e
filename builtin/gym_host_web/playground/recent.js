// The episodes that have been played in this browser.

import { getElement, el, setChildren } from "../shared/dom.js";
import { formatNumber } from "../shared/format.js";
import { getRewardTone } from "../shared/outcome.js";
import { renderBadge } from "../shared/values.js";
import { buildEpisodeUrl } from "./url.js";
import { listStoredEpisodes } from "./store.js";

export function showRecentEpisodes(currentName) {
  const used = listStoredEpisodes().filter(({ isUsed }) => isUsed);
  const entries = used.map((saved) => renderEntry(saved, saved.name === currentName));
  const getSignature = (elements) =>
    elements.map((element) => element.textContent + element.firstChild.ariaCurrent).join();
  getElement("recent").hidden = !used.length;
  if (getSignature(entries) !== getSignature([...getElement("episodes").children]))
    setChildren(getElement("episodes"), entries);
}

function renderEntry(saved, isCurrent) {
  const time = new Date(saved.openedAt).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  const attributes = {
    href: buildEpisodeUrl(saved),
    "aria-current": String(isCurrent),
    title: `${saved.opening.environment}, ${time}`,
  };
  const name = el("code.clipped", saved.taskId ?? "Your task", saved.parent && el("span.quiet", " (fork)"));
  return el("li", el("a.row", attributes, name, renderOutcomeBadge(saved, isCurrent)));
}

/** Only the current episode is polled, so the others show their last stored status. */
function renderOutcomeBadge({ status, reward }, isCurrent) {
  if (status === "finished") return renderBadge(`reward ${formatNumber(reward)}`, getRewardTone(reward));
  if (status === "ended") return renderBadge(status);
  return status === "failed" || status === "lost" ? renderBadge(status, "bad") : !isCurrent && renderBadge("left open");
}
