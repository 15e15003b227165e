// One task: its mean, a button for each repeat, and the selected repeats side by side.

import { createButton, el } from "../shared/dom.js";
import { formatCount, formatNumber, truncate } from "../shared/format.js";
import { getRepeatId, navigate } from "./url.js";
import { renderChangeBadge, joinDetails, renderOutcomeBadge } from "./labels.js";
import { renderRolloutPane } from "./rollout.js";
import { hasMultipleKeys } from "./scope.js";

const DEFAULT_REPEAT_COUNT = 4;
const NO_SELECTION = "none";

/**
 * `sides` has the task's rows in each file, and the `origin`: the id of the repeat that the user came from.
 * The URL parameters `a` and `b` list the selected repeats.
 */
export async function renderRepeats(task, sides, overviews, state) {
  const isPaired = sides.length > 1;
  const selectors = [];
  const columns = [];
  for (const side of sides) {
    const { file, rows, origin } = side;
    const defaults = (isPaired ? selectContrastingRepeat(task, side) : selectDefaultRepeats(rows)).map(getRepeatId);
    if (origin && !defaults.includes(origin)) defaults.splice(-1, 1, origin);
    const repeatIds = state[file]?.split(",") ?? defaults;
    const selected = [...new Set(repeatIds)].flatMap((repeatId) => rows.filter((row) => getRepeatId(row) === repeatId));
    const label = isPaired ? `${file.toUpperCase()} · ` : "";
    selectors.push(renderRepeatSelector(task, side, selected, overviews[file], isPaired));
    columns.push(...selected.map((row) => renderColumn(file, row, label)));
    if (!rows.length)
      columns.push(el("section.column", el("p.empty", `${overviews[file].file} does not have this task.`)));
  }
  const editWarning =
    task.changed_fields?.length && `The task differs between the files in: ${task.changed_fields.join(", ")}`;
  return [
    el("div.strips", selectors, editWarning ? el("p.problem", truncate(editWarning)) : null),
    el("div.side-by-side", columns.length ? await Promise.all(columns) : el("p.empty", "Choose the repeats to show.")),
  ];
}

const sortGradedByReward = (rows) =>
  rows.filter(({ outcome }) => outcome === "graded").sort((a, b) => a.reward - b.reward);

/** Return up to `DEFAULT_REPEAT_COUNT` repeats, starting with the lowest and highest reward. */
function selectDefaultRepeats(rows) {
  const graded = sortGradedByReward(rows);
  return [...new Set([graded[0], graded.at(-1), ...rows])].filter(Boolean).slice(0, DEFAULT_REPEAT_COUNT);
}

/** Return the best repeat if this file has the higher mean, otherwise the worst. */
function selectContrastingRepeat({ difference }, { file, rows }) {
  const hasWon = file === "b" ? difference > 0 : difference < 0;
  return [sortGradedByReward(rows).at(hasWon ? -1 : 0) ?? rows[0]].filter(Boolean);
}

function renderRepeatSelector(task, { file, rows, total }, selected, { models }, isPaired) {
  const toggleRepeat = (row) => {
    const others = selected.filter((selectedRow) => selectedRow !== row);
    const next = isPaired ? [row] : others.length < selected.length ? others : [row, ...selected];
    navigate({ [file]: next.map(getRepeatId).join(",") || NO_SELECTION }, { series: "repeats" });
  };
  const chips = rows.map((row) => {
    const label = joinDetails(`#${row.rollout_index}`, hasMultipleKeys(models) && truncate(row.model, 30));
    const attributes = { "aria-pressed": String(selected.includes(row)), "data-name": `${file}${row.row}` };
    return createButton("button.chip", [label, " ", renderOutcomeBadge(row)], () => toggleRepeat(row), attributes);
  });
  const mean = isPaired ? task[`mean_${file}`] : task.mean;
  return el(
    "div.strip",
    { role: "group", "aria-label": isPaired ? `Repeats in ${file.toUpperCase()}` : "Repeats" },
    el(
      "p.task-mean",
      el("span.quiet", isPaired ? `${file.toUpperCase()} mean ` : "Mean "),
      el("strong", formatNumber(mean)),
      isPaired && file === "b" && task.difference !== null && [" ", renderChangeBadge(task.difference)],
      !isPaired && task.floor !== mean && el("span.quiet", ` floor ${formatNumber(task.floor)}`),
    ),
    el("div.chips", chips, total > rows.length && el("span.quiet", `and ${formatCount(total - rows.length)} more`)),
  );
}

async function renderColumn(file, row, label) {
  const heading = truncate(`${label}repeat ${row.rollout_index} · ${row.model}`);
  return el(
    "section.column",
    el("header", el("h3.clipped", heading), renderOutcomeBadge(row)),
    await renderRolloutPane(file, row),
  );
}
