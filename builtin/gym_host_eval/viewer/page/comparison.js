// The Comparison view: the output of `gym-host compare`. Tasks link to their side-by-side transcripts.

import { createButton, el } from "../shared/dom.js";
import { formatCount, NO_VALUE, formatNumber, pluralize, truncate } from "../shared/format.js";
import { renderValue } from "../shared/values.js";
import { navigate, getOpenRowParams } from "./url.js";
import {
  renderCard,
  formatCost,
  renderCountLink,
  renderStatistics,
  renderMainStatistic,
  showCards,
  renderTable,
  renderTableCard,
  renderWideCard,
} from "./cards.js";
import { NO_FILTERS } from "./filters.js";
import { renderChangeBadge, formatInterval, formatSigned } from "./labels.js";
import { hasMultipleKeys, getModelNames } from "./scope.js";

const MAX_LISTED_TASKS = 12;
const UNPAIRED_LABELS = {
  only_in_a: "Only in A",
  only_in_b: "Only in B",
  graded_only_in_a: "Graded only in A",
  graded_only_in_b: "Graded only in B",
  changed_tasks: "Edited between the runs",
};

export function showComparison({ comparison, paired, overviews }, { environment }) {
  if (comparison instanceof Error) return showCards([comparison], () => el("p.empty", comparison.message));
  const filterByEnvironment = (tasks) => tasks.filter((task) => !environment || task.environment === environment);
  const getPrefix = (name) =>
    hasMultipleKeys({ ...comparison.a.environments, ...comparison.b.environments }) ? `${name}/` : "";
  const renderTaskLink = (task) =>
    createButton("button.plain", el("code", truncate(getPrefix(task.environment) + task.task_id)), () =>
      navigate(getOpenRowParams(task, { ...NO_FILTERS, view: "tasks" })),
    );
  const changes = filterByEnvironment(comparison.largest_changes).map((task) => [
    renderTaskLink(task),
    formatNumber(task.mean_a),
    formatNumber(task.mean_b),
    renderChangeBadge(task.difference),
  ]);
  const setups = Object.entries(comparison.setup_differences)
    .filter(([name]) => !environment || name === environment)
    .flatMap(([name, differences]) =>
      Object.entries(differences).map(([key, { a, b }]) => [
        el("code", getPrefix(name) + key),
        renderValue(a),
        renderValue(b),
      ]),
    );
  const lists = Object.entries(UNPAIRED_LABELS).map(([key, label]) => [label, filterByEnvironment(comparison[key])]);
  const getTaskListCells = (label, tasks) => [
    label,
    formatCount(tasks.length),
    el("div.chips", tasks.slice(0, MAX_LISTED_TASKS).map(renderTaskLink), tasks.length > MAX_LISTED_TASKS && "…"),
  ];
  showCards([comparison, environment], () => [
    renderCard("Difference", renderDifference(paired)),
    renderCard("Runs", renderRuns(overviews, environment)),
    paired === comparison && renderEnvironments(comparison.environments),
    renderCard(
      "Largest changes",
      changes.length ? renderTable(["Task", "#A", "#B", "#Change"], changes) : el("p.help", "None."),
    ),
    renderCard(
      "Setups",
      setups.length ? renderTable(["Setting", "A", "B"], setups) : el("p.help", "No difference is recorded."),
    ),
    renderTableCard(
      "Tasks to check",
      ["Kind", "#Tasks", "Ids"],
      Object.fromEntries(lists.filter(([, tasks]) => tasks.length)),
      getTaskListCells,
      renderWideCard,
    ),
  ]);
}

function renderDifference(paired) {
  const formatEstimate = ({ paired: tasks, interval }) =>
    `over ${pluralize(tasks, "task")}${interval ? ` (${formatInterval(interval, formatSigned)})` : ""}`;
  const formatMeans = ({ mean_a, mean_b }) => `A ${formatNumber(mean_a)}, B ${formatNumber(mean_b)}`;
  const renderTaskCount = (change) => renderCountLink(paired[change], { view: "tasks", change });
  return [
    renderMainStatistic(formatSigned(paired.difference), `B − A, ${formatEstimate(paired)}`),
    renderStatistics([
      ["B won", renderTaskCount("won")],
      ["B lost", renderTaskCount("lost")],
      ["Tied", renderTaskCount("tied")],
    ]),
    el("p.help", `Means of the paired tasks: ${formatMeans(paired)}.`),
    el(
      "p.help",
      `Floors: ${formatSigned(paired.floor.difference)} ${formatEstimate(paired.floor)}; ${formatMeans(paired.floor)}.`,
    ),
  ];
}

function renderRuns(overviews, environment) {
  const sides = Object.values(overviews).map((overview) => [
    overview,
    environment ? overview.environments[environment] : overview,
  ]);
  const buildRow = (label, renderCell) => [
    label,
    ...sides.map(([overview, stats]) => (stats ? (renderCell(stats, overview) ?? NO_VALUE) : NO_VALUE)),
  ];
  const rows = [
    buildRow("File", (_, { file, path }) => el("span.text", { title: path }, file)),
    buildRow("Model", (_, overview) => el("span.text", truncate(getModelNames(overview).join(", ")))),
    buildRow("Mean reward", ({ mean_reward }) => formatNumber(mean_reward)),
    buildRow("95% interval", ({ reward_interval }) => reward_interval?.map(formatNumber).join(" to ")),
    buildRow("Reward floor", ({ mean_reward_floor }) => formatNumber(mean_reward_floor)),
    buildRow("Graded, masked, failed", ({ graded, masked, failures }) =>
      [graded, masked, failures].map(formatCount).join(" · "),
    ),
    buildRow("Tokens in, out", ({ tokens }) =>
      [tokens.input_tokens, tokens.output_tokens].map(formatCount).join(" · "),
    ),
    sides.some(([, stats]) => stats && "cost" in stats.tokens) && buildRow("Cost", ({ tokens }) => formatCost(tokens)),
  ];
  return renderTable(["", "#A", "#B"], rows.filter(Boolean));
}

function renderEnvironments(byName) {
  const labels = ["Name", "#A", "#B", "#Change", "#95% interval", "#Won", "#Lost", "#Tied"];
  const getCells = (environment, stats) => [
    el("code", truncate(environment)),
    formatNumber(stats.mean_a),
    formatNumber(stats.mean_b),
    renderChangeBadge(stats.difference),
    stats.interval?.map(formatSigned).join(" to ") ?? NO_VALUE,
    ...["won", "lost", "tied"].map((change) => renderCountLink(stats[change], { view: "tasks", environment, change })),
  ];
  return hasMultipleKeys(byName) && renderTableCard("Environments", labels, byName, getCells, renderWideCard);
}
