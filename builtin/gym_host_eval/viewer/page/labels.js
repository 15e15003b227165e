// Badges and labels for rewards, differences and tasks, shared by several views.

import { el } from "../shared/dom.js";
import { NO_VALUE, formatNumber, truncate } from "../shared/format.js";
import { getRewardTone } from "../shared/outcome.js";
import { renderBadge } from "../shared/values.js";

export const renderRewardBadge = (reward) =>
  reward == null ? NO_VALUE : renderBadge(formatNumber(reward), getRewardTone(reward));

/** Render the outcome of a row of the rollouts table. */
export function renderOutcomeBadge({ outcome, reward }) {
  if (outcome === "graded") return renderRewardBadge(reward);
  return outcome === "masked" ? renderBadge("masked") : renderBadge("failed", "bad");
}

export const formatSigned = (value) => (value > 0 ? `+${formatNumber(value)}` : formatNumber(value));

export const renderChangeBadge = (change) =>
  change == null ? NO_VALUE : renderBadge(formatSigned(change), change > 0 ? "good" : change < 0 ? "bad" : "neutral");

export const formatInterval = (bounds, format = formatNumber) =>
  bounds ? `95% interval ${bounds.map(format).join(" to ")}` : "";

export const joinDetails = (...details) => details.filter(Boolean).join(" · ");

/** Render a table cell with the task id, and `warning` and `notes` below it. */
export const renderTaskCell = ({ environment, task_id }, warning, ...notes) => [
  el("code.clipped", { title: truncate(`${environment}: ${task_id}`, 500) }, truncate(task_id)),
  warning ? el("span.note.clipped.problem", { title: truncate(warning) }, truncate(warning)) : null,
  joinDetails(...notes) ? el("span.note.clipped.quiet", truncate(joinDetails(...notes))) : null,
];
