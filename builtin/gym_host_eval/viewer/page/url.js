// The view state is stored in the URL fragment, so that links, reloads and the Back button work.

/** Clears the selection. Rollouts are identified by task and repeat, since row indexes change when a run resumes. */
export const EMPTY_SELECTION = { env: "", id: "", repeat: "", nth: "", a: "", b: "", origin: "", row: "", offset: "" };

export const getRowParams = ({ environment, task_id, rollout_index, nth }) => ({
  env: environment,
  id: task_id,
  repeat: rollout_index ?? "",
  nth: nth || "",
});

export const getRepeatId = ({ rollout_index, nth }) => (nth ? `${rollout_index}.${nth}` : `${rollout_index}`);

export const readUrlState = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** Return the non-empty entries of `values` whose keys are in `names`. */
export const pickNonEmpty = (values, names = Object.keys(values)) =>
  Object.fromEntries(names.map((name) => [name, values[name]]).filter(([, value]) => value !== "" && value != null));

/** Return the current fragment with `changes` applied. An empty value removes its parameter. */
export const buildUrl = (changes) => `#${new URLSearchParams(pickNonEmpty({ ...readUrlState(), ...changes }))}`;

/** Consecutive changes of one `series`, such as the keystrokes in a field, share one history entry. */
export function navigate(changes, { series = null } = {}) {
  const url = buildUrl(changes);
  if (url === location.hash) return;
  history[series && series === history.state ? "replaceState" : "pushState"](series, "", url);
  dispatchEvent(new Event("hashchange"));
}

/** Change the filters or sort order, and reset the page offset and the selection. */
export const changeQuery = (changes, options) => navigate({ ...EMPTY_SELECTION, ...changes }, options);

/** Return the URL changes that open `row` of either table. A narrow window hides the table to fit the reader. */
export function getOpenRowParams(row, changes = {}) {
  const list = matchMedia("(width < 60em)").matches ? "hidden" : readUrlState().list;
  return { ...EMPTY_SELECTION, ...getRowParams(row), list, ...changes };
}

/** Write the identity of a row opened by default or by index to the URL, unless the URL no longer matches `state`. */
export function writeRowToUrl(state, row) {
  if (JSON.stringify(state) !== JSON.stringify(readUrlState())) return;
  history.replaceState(history.state, "", buildUrl({ ...getRowParams(row), row: "", offset: "" }));
}
