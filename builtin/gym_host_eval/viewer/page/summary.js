// The Summary view: the statistics that `eval` prints. Each count links to its rollouts.

import { el } from "../shared/dom.js";
import { formatCount, NO_VALUE, formatNumber, pluralize, truncate } from "../shared/format.js";
import { renderTextBlock, renderValue } from "../shared/values.js";
import {
  renderCard,
  formatCost,
  renderCountLink,
  renderStatistics,
  renderMainStatistic,
  renderFilterLink,
  showCards,
  renderTable,
  renderTableCard,
  renderWideCard,
} from "./cards.js";
import { renderHistogram } from "./histogram.js";
import { formatInterval } from "./labels.js";
import { hasMultipleKeys } from "./scope.js";

const renderName = (text) => el("code", truncate(text));

export function showSummary({ stats, overview, failureExamples }, state) {
  const isFilteredByModel = Boolean(state.model) && hasMultipleKeys(overview.models);
  showCards([stats, isFilteredByModel], () => [
    renderCard("Reward", renderReward(stats)),
    renderCard(
      "Reward distribution",
      stats.graded ? renderHistogram(stats.distribution) : el("p.empty", "Nothing is graded."),
    ),
    !state.model && renderBreakdown("Models", "model", getStatsByModel(overview, state.environment)),
    renderBreakdown("Environments", "environment", stats.environments ?? {}),
    renderGroups(stats, overview),
    renderFailures(stats, failureExamples),
    renderTableCard("Stop reasons", ["Reason", "#Rollouts"], stats.stop_reasons, (reason, rolloutCount) => [
      renderName(reason),
      renderCountLink(rolloutCount, { stop_reason: reason }),
    ]),
    renderTableCard("Tools", ["Name", "#Calls", "#Raised", "#Rejected", "#Errors"], stats.tools, (tool, counts) => [
      renderName(tool),
      renderCountLink(counts.calls, { tool }),
      formatCount(counts.raised),
      formatCount(counts.rejected),
      renderCountLink(counts.errors, { tool, tool_errors: true }),
    ]),
    renderTableCard("The agent's own tools", ["Name", "#Calls", "#Errors"], stats.agent_tools, (tool, counts) => [
      renderName(tool),
      renderCountLink(counts.calls, { tool }),
      renderCountLink(counts.errors, { tool, tool_errors: true }),
    ]),
    renderMetrics(stats, overview, isFilteredByModel),
    renderTableCard("Means of scores and fields", ["Name", "#Mean"], stats.means, (key, mean) => [
      renderName(key),
      formatNumber(mean),
    ]),
    renderPasses(stats, overview),
    renderTokenUsage(stats),
    renderSetup(overview.setups),
  ]);
}

function renderReward(stats) {
  const { mean_reward: mean, mean_reward_floor: floor, failures, masked, played_again: replayed } = stats;
  const floorCounts = [
    [failures, "failed"],
    [masked, "masked"],
    [replayed, "played again after a failed attempt"],
  ];
  const reasons = floorCounts
    .filter(([rolloutCount]) => rolloutCount)
    .map(([rolloutCount, label]) => `${formatCount(rolloutCount)} ${label}`);
  const interval = formatInterval(stats.reward_interval);
  return [
    renderMainStatistic(
      formatNumber(mean),
      `mean over ${pluralize(stats.tasks, "task")}`,
      interval && ` (${interval})`,
    ),
    renderStatistics([
      ["Reward floor", formatNumber(floor)],
      ["Rollouts", renderCountLink(stats.episodes, {})],
      ["Graded", renderCountLink(stats.graded, { outcome: "graded" })],
      ["Failed", renderCountLink(failures, { outcome: "failed" })],
      ["Masked", renderCountLink(masked, { outcome: "masked" })],
    ]),
    floor !== mean && el("p.help", `In the floor, these count as the lowest reward: ${reasons.join(", ")}.`),
  ];
}

function getStatsByModel({ models }, environment) {
  const entries = Object.entries(models).map(([model, modelStats]) => [
    model,
    environment ? modelStats.environments[environment] : modelStats,
  ]);
  return Object.fromEntries(entries.filter(([, stats]) => stats));
}

function renderBreakdown(title, filter, byName) {
  const labels = ["Name", "#Mean", "#95% interval", "#Floor", "#Tasks", "#Rollouts", "#Failed", "#Masked"];
  const getCells = (groupName, stats) => [
    renderFilterLink(renderName(groupName), { view: "summary", [filter]: groupName }),
    ...formatRewardCells(stats),
    formatCount(stats.tasks),
    renderCountLink(stats.episodes, { [filter]: groupName }),
    renderCountLink(stats.failures, { [filter]: groupName, outcome: "failed" }),
    renderCountLink(stats.masked, { [filter]: groupName, outcome: "masked" }),
  ];
  return hasMultipleKeys(byName) && renderTableCard(title, labels, byName, getCells, renderWideCard);
}

function renderFailures(stats, examples) {
  const getCells = (kind, rolloutCount) => [
    renderName(kind),
    renderCountLink(rolloutCount, { outcome: `failed:${kind}` }),
    renderTextBlock(examples[kind] ?? ""),
  ];
  return renderTableCard(
    "Failures",
    ["Kind", "#Rollouts", "The first reason"],
    stats.failure_kinds,
    getCells,
    renderWideCard,
  );
}

/** Most environments have no metrics, so their absence needs no card. */
function renderMetrics(stats, { no_metrics: reason, metrics }, isFilteredByModel) {
  const title = "The environment's metrics";
  const renderMetric = (value) => (typeof value === "number" ? formatNumber(value) : renderValue(value));
  const renderNote = (text) => renderCard(title, el("p.help", text));
  if (reason) return renderNote(`None are shown, since ${reason}. Run the same eval command to store them again.`);
  if (isFilteredByModel && Object.keys(metrics).length)
    return renderNote("They are stored only for all models together.");
  return renderTableCard(title, ["Name", "#Value"], stats.metrics, (key, value) => [
    renderName(key),
    renderMetric(value),
  ]);
}

function renderPasses(stats, { pass_field: field = "reward", pass_threshold: threshold }) {
  const note = el("p.help", "A pass is ", renderName(field), ` of ${threshold} or more.`);
  const getCells = (k, rate) => [k, formatNumber(rate), formatNumber(stats.pass_all_k[k]), formatCount(stats.tasks)];
  return renderTableCard("Passes", ["k", "#pass@k", "#pass^k", "#Tasks"], stats.pass_at_k, getCells, (title, table) =>
    renderCard(title, [table, note]),
  );
}

function renderGroups({ groups = {} }, { group_by: field }) {
  const labels = ["Group", "#Mean", "#95% interval", "#Floor", "#pass@1", "#Tasks", "#Rollouts", "#Failed"];
  const getCells = (name, stats) => [
    renderName(name),
    ...formatRewardCells(stats),
    formatNumber(stats.pass_at_k[1]),
    ...[stats.tasks, stats.episodes, stats.failures].map(formatCount),
  ];
  return renderTableCard(`Grouped by ${field}`, labels, groups, getCells, renderWideCard);
}

const formatRewardCells = (stats) => [
  formatNumber(stats.mean_reward),
  stats.reward_interval?.map(formatNumber).join(" to ") ?? NO_VALUE,
  formatNumber(stats.mean_reward_floor),
];

function renderTokenUsage(stats) {
  const usageByRole = [["agent", stats.tokens], ...Object.entries(stats.role_tokens)].filter(
    ([, usage]) => usage.total_tokens,
  );
  const columns = {
    In: "input_tokens",
    Cached: "cached_tokens",
    Out: "output_tokens",
    Reasoning: "reasoning_tokens",
    All: "total_tokens",
  };
  const rows = Object.entries(columns).map(([label, key]) => [
    label,
    ...usageByRole.map(([, usage]) => formatCount(usage[key])),
  ]);
  const formatRoleCost = ([, usage]) =>
    "cost" in usage
      ? `${formatCost(usage)}${usage.rollouts_without_cost ? ` (unknown for ${formatCount(usage.rollouts_without_cost)})` : ""}`
      : NO_VALUE;
  if (usageByRole.some(([, usage]) => "cost" in usage)) rows.push(["Cost", ...usageByRole.map(formatRoleCost)]);
  return (
    usageByRole.length > 0 &&
    renderCard("Tokens", renderTable(["Kind", ...usageByRole.map(([role]) => `#${truncate(role)}`)], rows))
  );
}

/** Render every distinct value of each setting in the file. */
function renderSetup(setups) {
  const values = Object.create(null);
  for (const [key, value] of setups.flatMap(Object.entries))
    values[key] = (values[key] ?? new Map()).set(JSON.stringify(value), value);
  const isSet = ([, distinctValues]) => [...distinctValues.keys()].some((text) => !["null", "{}", "[]"].includes(text));
  const getCells = (key, distinctValues) => [
    renderName(key),
    [...distinctValues.values()].map((value) => renderValue(value)),
  ];
  return renderTableCard(
    "Setup",
    ["Setting", "Value"],
    Object.fromEntries(Object.entries(values).filter(isSet)),
    getCells,
  );
}
