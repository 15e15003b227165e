// A suite's report: benchmarks by models. Each cell links to its run.

import { el, getElement } from "../shared/dom.js";
import { formatCount, formatNumber, NO_VALUE, pluralize, truncate } from "../shared/format.js";
import { formatCost, renderTable, renderWideCard, showCards } from "./cards.js";

export function showReport(report) {
  const { directory, models, benchmarks, results, means } = report;
  const findResult = (model, benchmark) =>
    results.find((result) => result.model === model && result.benchmark === benchmark);
  const rows = benchmarks.map((benchmark) => [
    el("code", truncate(benchmark)),
    ...models.map((model) => renderCell(findResult(model, benchmark))),
  ]);
  rows.push([el("strong", "Mean"), ...means.map(renderCell)]);
  if (means.some(({ tokens }) => tokens.input_tokens || tokens.output_tokens))
    rows.push([
      "Tokens in, out",
      ...means.map(({ tokens }) => [tokens.input_tokens, tokens.output_tokens].map(formatCount).join(" · ")),
    ]);
  if (means.some(({ tokens }) => "cost" in tokens)) rows.push(["Cost", ...means.map(formatTotalCost)]);
  document.title = `${directory} · gym-host`;
  getElement("file").textContent = directory;
  getElement("main").hidden = false;
  getElement("main").dataset.shows = "figures";
  const table = renderTable(["Benchmark", ...models.map((model) => `#${truncate(model)}`)], rows);
  table.classList.add("report");
  const help = el("p.help", "Mean rewards, with their 95% intervals. Click one to open its run.");
  showCards([report], () => renderWideCard("Report", [help, table]));
}

const formatTotalCost = ({ tokens }) =>
  "cost" in tokens ? `${tokens.rollouts_without_cost ? "at least " : ""}${formatCost(tokens)}` : NO_VALUE;

/** `result` is a run's summary, a model's mean, or undefined if the run has not started. */
function renderCell(result) {
  if (!result) return el("span.quiet", "not run");
  const { mean_reward: mean, mean_reward_floor: floor, reward_interval: interval, episodes, planned, run } = result;
  const content = [
    el("strong", formatNumber(mean)),
    interval && el("span.quiet", interval.map(formatNumber).join(" to ")),
    floor !== null && floor !== mean && el("span.problem", `floor ${formatNumber(floor)}`),
    episodes < planned && el("span.problem", `only ${formatCount(episodes)} of ${pluralize(planned, "rollout")}`),
  ];
  if (!run) return el("div.cell", content);
  return el(
    "a.cell",
    { href: `?${new URLSearchParams({ run })}`, title: `${result.benchmark} for ${result.model}` },
    content,
  );
}
