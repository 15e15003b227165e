// The reward histogram. Each bar links to its rollouts.

import { createButton, el } from "../shared/dom.js";
import { formatCount, formatNumber, pluralize } from "../shared/format.js";
import { createFilterHandler } from "./cards.js";

const MAX_TICK_LABELS = 8;

export function renderHistogram(bars) {
  const maxCount = Math.max(...bars.map((bar) => bar.count));
  const tickInterval = Math.ceil(bars.length / MAX_TICK_LABELS);
  const elements = bars.map(({ at, min, max, count: rolloutCount }, index) => {
    const range = min === max ? formatNumber(min ?? at) : `${formatNumber(min)} to ${formatNumber(max)}`;
    const label = `Reward ${range}: ${pluralize(rolloutCount, "rollout")}`;
    const column = el("span.filled", tickInterval === 1 && el("span.count", formatCount(rolloutCount)));
    column.style.height = rolloutCount ? `max(2px, ${(100 * rolloutCount) / maxCount}%)` : "0";
    const parts = [el("span.plot", column), el("span.tick", index % tickInterval ? null : formatNumber(at))];
    const filters = { outcome: "graded", min_reward: min, max_reward: max };
    return createButton("button.bar", parts, createFilterHandler(filters), {
      title: label,
      "aria-label": label,
      disabled: !rolloutCount,
    });
  });
  return el("div.histogram", elements);
}
