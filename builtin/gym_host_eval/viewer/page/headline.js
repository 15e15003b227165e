// The main statistics above the table.

import { getElement, el, setChildren } from "../shared/dom.js";
import { formatCount, formatNumber, pluralize } from "../shared/format.js";
import { joinDetails, formatInterval, formatSigned } from "./labels.js";

export function showHeadline({ isPaired, stats, paired }) {
  const [value, name, detail] = isPaired ? formatComparison(paired) : formatRun(stats);
  setChildren(getElement("headline"), el("strong", value), el("span", el("span", name), el("span.quiet", detail)));
}

const formatRun = ({ mean_reward: mean, mean_reward_floor: floor, reward_interval, episodes, failures, masked }) => [
  formatNumber(mean),
  joinDetails("mean reward", formatInterval(reward_interval)),
  joinDetails(
    floor !== mean && `floor ${formatNumber(floor)}`,
    pluralize(episodes, "rollout"),
    failures && `${formatCount(failures)} failed`,
    masked && `${formatCount(masked)} masked`,
  ),
];

const formatComparison = ({ difference, interval, won = 0, lost = 0, tied = 0 }) => [
  formatSigned(difference),
  joinDetails("B − A", formatInterval(interval, formatSigned)),
  `B won ${formatCount(won)}, lost ${formatCount(lost)}, tied ${formatCount(tied)}`,
];
