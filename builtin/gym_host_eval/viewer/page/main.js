// The viewer's entry point. It renders the URL state and updates only the parts that changed.

import { getJson } from "../shared/api.js";
import { getElement } from "../shared/dom.js";
import { withErrorDisplay, startPage } from "../shared/page.js";
import { readUrlState } from "./url.js";
import { showComparison } from "./comparison.js";
import { showFilters } from "./filters.js";
import { showHeader } from "./header.js";
import { showReport } from "./report.js";
import { showRollouts } from "./rollouts.js";
import { run } from "./run.js";
import { loadFiles, resolveScope } from "./scope.js";
import { showSummary } from "./summary.js";
import { showTasks } from "./tasks.js";

const VIEWS = { comparison: showComparison, rollouts: showRollouts, tasks: showTasks, summary: showSummary };

const EMPTY_FILE_POLL_MS = 2000;

let files = null;
let pollTimer;
let isUpdating = false;
let isStale = false;

async function reloadFiles() {
  clearTimeout(pollTimer);
  const { report } = run || files ? {} : await getJson("v1/report");
  if (report) return showReport(report);
  getElement("to-report").hidden = !run;
  files = await loadFiles();
  if (Object.values(files.overviews).some(({ episodes }) => !episodes))
    pollTimer = setTimeout(withErrorDisplay(reloadFiles), EMPTY_FILE_POLL_MS);
  await updateView();
}

/** Render sequentially until the page matches the URL. Changes are coalesced, so fast typing queues no requests. */
async function updateView() {
  isStale = true;
  if (isUpdating) return;
  isUpdating = true;
  try {
    while (isStale) {
      isStale = false;
      if (await showView(readUrlState())) isStale = true;
    }
  } finally {
    isUpdating = false;
  }
}

/** Resolve to true if the view is incomplete. */
async function showView(state) {
  const scope = resolveScope(files, state);
  const view = scope.isPaired && scope.comparison instanceof Error ? "comparison" : scope.view; // it shows the reason
  const hasList = view === "rollouts" || view === "tasks";
  getElement("main").hidden = false;
  getElement("main").dataset.shows = !hasList ? "figures" : state.list === "hidden" ? "reader" : "list";
  getElement("skip").hidden = getElement("main").dataset.shows !== "list";
  showFilters(scope, state);
  showHeader(scope);
  return VIEWS[view](scope, state);
}

addEventListener(
  "hashchange",
  withErrorDisplay(() => files && updateView()),
);
getElement("refresh").addEventListener("click", withErrorDisplay(reloadFiles));
startPage(reloadFiles);
