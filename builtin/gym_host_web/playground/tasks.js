// The task picker: a paginated list, a search box and a form for a custom task row.

import { getJson } from "../shared/api.js";
import { createButton, getElement, el, setChildren, submitOnControlEnter } from "../shared/dom.js";
import { isObject, parseJson } from "../shared/json.js";
import { discardStaleResponses, showError, withErrorDisplay } from "../shared/page.js";
import { createPager } from "../shared/pager.js";

const PAGE_SIZE = 50;
const SEARCH_DEBOUNCE_MS = 150;
const [select, search, list, customTaskInput] = ["environment", "search", "tasks", "own-row"].map(getElement);

/** `openEpisode(body, row)` starts an episode. Return a function that selects the active task and its environment. */
export function initTaskPicker(environments, initialEnvironment, openEpisode) {
  setChildren(
    select,
    environments.map(({ name }) => el("option", { value: name }, name)),
  );
  for (const control of [select, search, customTaskInput]) persistInSession(control);
  if (environments.some(({ name }) => name === initialEnvironment)) select.value = initialEnvironment;
  if (!select.value) select.selectedIndex = 0;
  let activeTask = null;
  let debounceTimer;

  const highlightActiveTask = () => {
    for (const task of list.querySelectorAll("button")) {
      task.ariaCurrent = activeTask?.environment === select.value && activeTask.task_id === task.value;
    }
  };
  const getPage = discardStaleResponses((query) =>
    getJson("v1/tasks", { environment: select.value, limit: PAGE_SIZE, ...query }),
  );
  const showPage = async (offset) => {
    clearTimeout(debounceTimer);
    getElement("about").textContent = environments[select.selectedIndex].description.split("\n\n")[0];
    const page = await getPage({ offset, search: search.value });
    if (!page) return;
    const emptyMessage = search.value.trim()
      ? "No task has these words."
      : "This environment has no tasks. Write one of your own.";
    setChildren(
      list,
      page.tasks.length
        ? page.tasks.map((listing) => renderTaskEntry(listing, openEpisode))
        : el("li.quiet", emptyMessage),
    ).scrollTop = 0;
    updatePager(offset, page.total);
    highlightActiveTask();
    getElement("own-row").placeholder = page.tasks.length
      ? `Like ${JSON.stringify(page.tasks[0].task).slice(0, 200)}`
      : '{"prompt": "…"}';
    return page;
  };
  const loadPage = withErrorDisplay(showPage);
  const updatePager = createPager(getElement("task-pager"), PAGE_SIZE, loadPage);

  search.addEventListener("input", () => {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(loadPage, SEARCH_DEBOUNCE_MS, 0);
  });
  addSubmitHandler(getElement("find"), getElement("find-problem"), async () => {
    const page = await showPage(0);
    if (page?.total === 1 || page?.tasks[0]?.task_id === search.value.trim()) list.querySelector("button").click();
  });
  addSubmitHandler(submitOnControlEnter(getElement("own-task")), getElement("own-problem"), () => {
    const task = parseTaskRow(customTaskInput.value);
    return openEpisode({ environment: select.value, task }, task);
  });
  select.addEventListener("change", () => {
    search.value = "";
    search.dispatchEvent(new Event("change"));
    loadPage(0);
  });
  addEventListener("reconnect", () => loadPage(0));
  getElement("own").open = Boolean(customTaskInput.value);
  loadPage(0);
  return (openRequest) => {
    activeTask = openRequest;
    if (activeTask?.environment !== select.value && environments.some(({ name }) => name === activeTask?.environment)) {
      select.value = activeTask.environment;
      select.dispatchEvent(new Event("change"));
    }
    highlightActiveTask();
  };
}

function persistInSession(control) {
  const key = `gym-host ${location.pathname} ${control.id}`;
  control.value = sessionStorage.getItem(key) ?? "";
  for (const type of ["input", "change"])
    control.addEventListener(type, () => sessionStorage.setItem(key, control.value));
}

/** Run `action` on submit, and show any error in `errorElement`. */
function addSubmitHandler(form, errorElement, action) {
  form.addEventListener("input", () => setChildren(errorElement));
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    setChildren(errorElement);
    try {
      await action();
    } catch (error) {
      showError(errorElement, error).scrollIntoView({ block: "nearest" });
    }
  });
}

function renderTaskEntry({ environment, task_id, task, preview }, openEpisode) {
  const label = [el("code.clipped", task_id), el("span.quiet.preview", { dir: "auto" }, preview)];
  return el(
    "li",
    createButton(
      "button.task",
      label,
      withErrorDisplay(() => openEpisode({ environment, task_id }, task)),
      { value: task_id },
    ),
  );
}

function parseTaskRow(text) {
  let row;
  try {
    row = parseJson(text);
  } catch (error) {
    throw new Error(`The task is not valid JSON: ${error.message}`);
  }
  if (!isObject(row)) throw new Error("The task must be a JSON object, like one line of a task file.");
  return row;
}
