// The Rollouts view: a table of rollouts, and one of them in the reader.

import { createButton, el } from "../shared/dom.js";
import { formatDuration, formatNumber } from "../shared/format.js";
import { pickNonEmpty, navigate, getOpenRowParams, getRepeatId, writeRowToUrl } from "./url.js";
import { showHeadline } from "./headline.js";
import { joinDetails, renderOutcomeBadge, renderTaskCell } from "./labels.js";
import { showInReader, showMessage } from "./reader.js";
import { renderRolloutPane } from "./rollout.js";
import { hasMultipleKeys } from "./scope.js";
import { PAGE_SIZE, isSearching, showPage } from "./table.js";
import { getRunJson } from "./run.js";

const QUERY_PARAMS = [
  ...["model", "environment", "text", "task", "task_id", "outcome", "stop_reason", "tool", "tool_errors"],
  ...["min_reward", "max_reward", "sort", "descending", "offset", "row", "env", "id", "repeat", "nth"],
];
const NORMAL_STOP_REASONS = ["", "completed", "ended_by_tool"];

const TABLE = {
  sortKeys: ["sort", "descending"],
  empty: "No rollout matches.",
  columns: [
    ["task_id", "Task", renderTaskColumn],
    ["rollout_index", "Repeat", (row) => formatNumber(row.rollout_index)],
    ["reward", "Reward", renderOutcomeBadge],
    ["calls", "Calls", (row) => formatNumber(row.calls)],
    ["errors", "Errors", (row) => el(row.errors ? "span.problem" : "span.quiet", formatNumber(row.errors))],
    ["tokens", "Tokens", (row) => formatNumber(row.tokens)],
    ["duration_ms", "Time", (row) => formatDuration(row.duration_ms)],
  ],
};

function renderTaskColumn(row, { models, environments }) {
  const failureKind = row.outcome.startsWith("failed:") && row.outcome.slice("failed:".length);
  const stopReason = !NORMAL_STOP_REASONS.includes(row.stop_reason) && row.stop_reason;
  const notes = [hasMultipleKeys(models) && row.model, hasMultipleKeys(environments) && row.environment];
  return [
    renderTaskCell(row, failureKind || stopReason, ...notes),
    row.snippet && el("code.note.clipped.quiet", { title: row.snippet }, row.snippet),
  ];
}

/** Resolve to true if a search has more to scan, so that the view must be updated again. */
export async function showRollouts(scope, state) {
  const { file, overview } = scope;
  const page = await getRunJson("v1/rollouts", { ...pickNonEmpty(state, QUERY_PARAMS), file, limit: PAGE_SIZE });
  const hasSelection = "env" in state || "row" in state;
  const row = hasSelection ? page.named : page.rows[0];
  if (row) writeRowToUrl(state, row);
  showHeadline(scope);
  showPage(TABLE, page, row, overview);
  if (!row) {
    const name = "env" in state ? `repeat ${state.repeat ?? 0} of the task “${state.id ?? ""}”` : `row ${state.row}`;
    await showMessage(hasSelection ? `${overview.file} has no ${name}.` : "There is no rollout to show.");
    return isSearching(page);
  }
  const taskParams = { view: "tasks", origin: getRepeatId(row), repeat: "", nth: "", task: "", change: "" };
  const openTask = () => navigate(getOpenRowParams(row, taskParams));
  await showInReader([file, row.checksum, state.text], async () => ({
    searchText: state.text,
    title: row.task_id,
    subtitle: joinDetails(
      `repeat ${row.rollout_index}`,
      row.model,
      row.environment,
      row.duration_ms && formatDuration(row.duration_ms),
    ),
    action: createButton("button.plain", scope.comparison ? "Compare A and B" : "All repeats", openTask),
    content: await renderRolloutPane(file, row, state.text),
  }));
  return isSearching(page);
}
