// The Tasks view: a table of tasks, and one task's rollouts side by side in the reader.

import { createButton } from "../shared/dom.js";
import { formatCount, formatNumber } from "../shared/format.js";
import { pickNonEmpty, getRowParams, writeRowToUrl, changeQuery } from "./url.js";
import { NO_FILTERS } from "./filters.js";
import { showHeadline } from "./headline.js";
import { renderChangeBadge, renderRewardBadge, renderTaskCell } from "./labels.js";
import { showInReader, showMessage } from "./reader.js";
import { renderRepeats } from "./repeats.js";
import { hasMultipleKeys } from "./scope.js";
import { PAGE_SIZE, showPage } from "./table.js";
import { getRunJson } from "./run.js";

const renderTaskColumn = (row, { environments }) =>
  renderTaskCell(
    row,
    row.only_in ? `only in ${row.only_in}` : row.change === "unpaired" && "not graded in both",
    row.changed_fields?.length && "the task was edited",
    hasMultipleKeys(environments) && row.environment,
  );

const BASE_TABLE = { sortKeys: ["order", "reversed"], empty: "No task matches." };
const SINGLE_RUN_TABLE = {
  ...BASE_TABLE,
  order: "mean",
  columns: [
    ["task_id", "Task", renderTaskColumn],
    ["mean", "Mean", (row) => renderRewardBadge(row.mean)],
    ["floor", "Floor", (row) => formatNumber(row.floor)],
    ["graded", "Graded", (row) => formatCount(row.graded)],
    ["passed", "Passed", (row) => formatCount(row.passed)],
  ],
};
const PAIRED_TABLE = {
  ...BASE_TABLE,
  order: "difference",
  columns: [
    ["task_id", "Task", renderTaskColumn],
    ["mean_a", "A", (row) => formatNumber(row.mean_a)],
    ["mean_b", "B", (row) => formatNumber(row.mean_b)],
    ["difference", "Change", (row) => renderChangeBadge(row.difference)],
  ],
};

export async function showTasks(scope, state) {
  const { isPaired, overviews, overview } = scope;
  const model = isPaired ? "" : state.model;
  const names = ["environment", "task", "offset", "env", "id", ...(isPaired ? ["change"] : [])];
  const query = pickNonEmpty({
    ...pickNonEmpty(state, names),
    model,
    sort: state.order,
    descending: state.reversed,
    limit: PAGE_SIZE,
  });
  const page = await getRunJson("v1/tasks", query);
  const row = "env" in state ? page.named : page.rows[0];
  if (row && !("env" in state)) writeRowToUrl(state, row);
  showHeadline(scope);
  showPage(isPaired ? PAIRED_TABLE : SINGLE_RUN_TABLE, page, row, overview);
  if (!row) return showMessage("env" in state ? `There is no task “${state.id ?? ""}”.` : "There is no task to show.");
  const fetchRepeats = async (file) => {
    const origin = file === scope.file ? state.origin : undefined;
    const [repeat, nth] = origin?.split(".") ?? [];
    const params = pickNonEmpty({ ...getRowParams(row), repeat, nth, file, model });
    return { file, origin, ...(await getRunJson("v1/repeats", params)) };
  };
  const sides = await Promise.all(Object.keys(overviews).map(fetchRepeats));
  const listRollouts = () =>
    changeQuery({ ...NO_FILTERS, view: "rollouts", list: "", ...getTaskFilters(row, overview) });
  await showInReader([row, sides, state.a, state.b], async () => ({
    title: row.task_id,
    subtitle: row.environment,
    action: createButton("button.plain", "List its rollouts", listRollouts),
    content: await renderRepeats(row, sides, overviews, state),
  }));
}

const getTaskFilters = ({ task_id, environment }, { environments }) => ({
  task_id,
  ...(hasMultipleKeys(environments) && { environment }),
});
