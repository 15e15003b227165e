// The filter controls. Each control's `name` is its URL parameter.

import { getElement, el, setChildren } from "../shared/dom.js";
import { formatCount, truncate } from "../shared/format.js";
import { navigate, changeQuery } from "./url.js";
import { hasMultipleKeys, getModelNames } from "./scope.js";

const [scopeForm, form] = [getElement("scope"), getElement("filters")];
const getNamedControls = ({ elements }) => [...elements].filter(({ name }) => name);
const controls = Object.fromEntries(
  [...getNamedControls(scopeForm), ...getNamedControls(form)].map((control) => [control.name, control]),
);
const getValue = (control) => (control.type === "checkbox" && !control.checked ? "" : control.value);
let optionDependencies = [];

export const NO_FILTERS = Object.fromEntries(getNamedControls(form).map(({ name }) => [name, ""]));

for (const controlForm of [scopeForm, form]) {
  controlForm.addEventListener("input", ({ target }) => {
    const change = { [target.name]: getValue(target) };
    if (target.name === "file")
      navigate({ ...change, model: "", nth: "" }); // the same rollout, in the other run
    else changeQuery(change, { series: ["search", "number"].includes(target.type) ? target.name : null });
  });
  controlForm.addEventListener("submit", (event) => event.preventDefault());
}
getElement("clear").addEventListener("click", () => changeQuery(NO_FILTERS));

export function showFilters(scope, state) {
  if (optionDependencies[0] !== scope.stats || optionDependencies[1] !== scope.paired) updateOptions(scope);
  optionDependencies = [scope.stats, scope.paired];
  const visibility = {
    file: scope.comparison && !scope.isPaired,
    model: !scope.isPaired && (hasMultipleKeys(scope.overview.models) || state.model),
    environment: controls.environment.length > 2 || state.environment,
    outcome: scope.view === "rollouts",
    text: scope.view === "rollouts",
    change: scope.isPaired,
  };
  for (const [name, control] of Object.entries(controls)) {
    const value = name === "file" ? scope.file : (state[name] ?? "");
    if (control.type === "checkbox") control.checked = value === "true";
    else if (control.value !== value) control.value = value;
    if (control.selectedIndex === -1) control.add(new Option(value, value, false, true)); // a choice with no rollouts here
    if (name in visibility) control.hidden = !visibility[name];
  }
  const moreFilters = getElement("more-filters");
  const activeControls = getNamedControls(form).filter(getValue);
  moreFilters.hidden = scope.view !== "rollouts";
  moreFilters.open ||= activeControls.some((control) => moreFilters.contains(control));
  getElement("clear").hidden = !activeControls.some((control) => !control.closest("#filters [hidden]"));
}

function updateOptions({ overviews, overview, stats, paired }) {
  const toOptions = (names) => [...names].map((name) => [name, name]);
  const toCountedOption = (value, label, total) => [value, `${label} (${formatCount(total ?? 0)})`];
  const files = Object.entries(overviews);
  setOptions(
    "file",
    files.map(([side, { file }]) => [side, `${side.toUpperCase()}: ${file}`]),
  );
  setOptions("model", [["", "All models"], ...toOptions(getModelNames(overview))]);
  const environments = new Set(files.flatMap(([, fileOverview]) => Object.keys(fileOverview.environments)));
  setOptions("environment", [["", "All environments"], ...toOptions(environments)]);
  setOptions("tool", [["", "Any tool"], ...toOptions(Object.keys({ ...stats.tools, ...stats.agent_tools }))]);
  const stopReasonOptions = Object.entries(stats.stop_reasons).map(([reason, total]) =>
    toCountedOption(reason, reason, total),
  );
  setOptions("stop_reason", [["", "Any stop reason"], ...stopReasonOptions]);
  setOptions("outcome", [
    ["", "Any outcome"],
    toCountedOption("graded", "Graded", stats.graded),
    toCountedOption("masked", "Masked", stats.masked),
    toCountedOption("failed", "Failed", stats.failures),
    ...Object.entries(stats.failure_kinds).map(([kind, total]) =>
      toCountedOption(`failed:${kind}`, `Failed: ${kind}`, total),
    ),
  ]);
  setOptions("change", [
    ["", "Any change"],
    toCountedOption("won", "B won", paired?.won),
    toCountedOption("lost", "B lost", paired?.lost),
    toCountedOption("tied", "Tied", paired?.tied),
    ["unpaired", "Not paired"],
  ]);
}

function setOptions(name, choices) {
  setChildren(
    controls[name],
    choices.map(([value, label]) => el("option", { value }, truncate(label))),
  );
}
