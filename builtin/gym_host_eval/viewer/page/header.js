// The page header: file names, tabs and warnings about the files.

import { getElement, el, setChildren } from "../shared/dom.js";
import { formatCount, pluralize, truncate } from "../shared/format.js";
import { buildUrl } from "./url.js";
import { hasMultipleKeys, getModelNames } from "./scope.js";

const LABELS = { comparison: "Comparison", rollouts: "Rollouts", tasks: "Tasks", summary: "Summary" };

export function showHeader({ overviews, views, view }) {
  const files = Object.values(overviews);
  const names = files.map(({ file }) => file).join(" → ");
  const models = files.map((overview) => getModelNames(overview).join(", ")).join(" → ");
  document.title = `${names} · gym-host`;
  setChildren(getElement("file"), names, el("span.quiet", models)).title = `${names}\n${models}`;
  if (getElement("tabs").children.length !== views.length) setChildren(getElement("tabs"), views.map(renderTab));
  for (const link of getElement("tabs").children) link.ariaCurrent = link.dataset.view === view ? "page" : null;
  const notices = files.flatMap((overview) => getNotices(overview, files.length > 1));
  if (getElement("notice").textContent !== notices.join(""))
    setChildren(
      getElement("notice"),
      notices.map((notice) => el("p", notice)),
    );
}

/** The link's `href` is computed on use, since the other URL parameters keep changing. */
function renderTab(view) {
  const updateHref = () => {
    link.href = buildUrl({ view, list: "", offset: "" });
  };
  const link = el(
    "a",
    { "data-view": view, href: `#view=${view}`, onpointerdown: updateHref, onclick: updateHref },
    LABELS[view],
  );
  return link;
}

function getNotices(overview, isCompared) {
  const { file, problem, truncated_lines, stray_lines, skipped_lines } = overview;
  const kinds = [
    truncated_lines && `${pluralize(truncated_lines, "line")} cut short`,
    stray_lines && pluralize(stray_lines, "stray line"),
  ];
  const reasons = skipped_lines.map(({ line, reason }) => `Line ${formatCount(line)} ${reason}.`);
  return [
    problem && `This is what was read earlier, since ${problem}`,
    reasons.length && `Left out of ${file}: ${kinds.filter(Boolean).join(" and ")}. ${reasons.join(" ")}`,
    isCompared && getMixedRunsWarning(overview),
  ].filter(Boolean);
}

/** Return a warning if the file contains more than one run. */
function getMixedRunsWarning({ file, models, mixed_settings, copies }) {
  const settings = mixed_settings.filter((name) => name !== "model");
  const causes = [
    hasMultipleKeys(models) && "several models",
    settings.length && `setups that differ in ${truncate(settings.join(", "))}`,
    copies && `${pluralize(copies, "rollout")} with the task and repeat of an earlier one`,
  ].filter(Boolean);
  return causes.length && `${file} has ${causes.join(", and ")}. The comparison counts it as one run.`;
}
