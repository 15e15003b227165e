// Loads the files' statistics, and selects the file, model and environment that the URL specifies.

import { getRunJson } from "./run.js";

/** Fetch the overviews, which makes the server read new lines. `comparison` is an Error if the files are incomparable. */
export async function loadFiles() {
  const a = await getRunJson("v1/overview");
  if (a.sides.length === 1) return { overviews: { a } };
  const b = await getRunJson("v1/overview", { file: "b" });
  if (a.file === b.file) [a.file, b.file] = [a.path, b.path];
  return { overviews: { a, b }, comparison: await getRunJson("v1/comparison").catch((error) => error) };
}

const getOwnProperty = (object, name) => (name && Object.hasOwn(object, name) ? object[name] : undefined);

export function resolveScope(files, state) {
  const { overviews, comparison } = files;
  const views = comparison ? ["comparison", "tasks", "rollouts", "summary"] : ["rollouts", "tasks", "summary"];
  const view = views.includes(state.view) ? state.view : views[0];
  const file = getOwnProperty(overviews, state.file) ? state.file : "a";
  const overview = overviews[file];
  const modelStats = getOwnProperty(overview.models, state.model) ?? overview;
  return {
    ...files,
    views,
    view,
    file,
    overview,
    isPaired: Boolean(comparison) && (view === "comparison" || view === "tasks"),
    stats: getOwnProperty(modelStats.environments, state.environment) ?? modelStats,
    failureExamples: modelStats.failure_examples,
    paired: getOwnProperty(comparison?.environments ?? {}, state.environment) ?? comparison,
  };
}

export const getModelNames = (overview) => Object.keys(overview.models);
export const hasMultipleKeys = (object) => Object.keys(object).length > 1;
