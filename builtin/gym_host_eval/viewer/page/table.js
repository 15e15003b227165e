// One page of rollouts or tasks, with sortable columns and selectable rows.

import { createButton, getElement, el, setChildren } from "../shared/dom.js";
import { createPager } from "../shared/pager.js";
import { readUrlState, navigate, getRowParams, getOpenRowParams, changeQuery } from "./url.js";

export const PAGE_SIZE = 50;
const KEY_DELTAS = { j: 1, k: -1 };
const TABLE_KEY_DELTAS = { ...KEY_DELTAS, ArrowDown: 1, ArrowUp: -1 };

const [head, body] = getElement("table").children;
const updatePager = createPager(getElement("pager"), PAGE_SIZE, (offset) => changeQuery({ offset }));
const getRowKey = (row) => JSON.stringify(getRowParams(row));
let rendered = {};

/** `spec` has `columns` (each `[name, label, renderContent]`), the URL's `sortKeys` and the `empty` message. */
export function showPage(spec, page, selectedRow, context) {
  const hadFocus = body.contains(document.activeElement);
  const emptyMessage = isSearching(page) ? "No match so far." : spec.empty;
  const [content, selectedKey] = [
    JSON.stringify(page.rows.length ? page.rows : emptyMessage),
    selectedRow && getRowKey(selectedRow),
  ];
  const hasMoved = spec !== rendered.spec || selectedKey !== rendered.selectedKey || !rendered.wasVisible;
  if (spec !== rendered.spec) setChildren(head, renderHeadings(spec));
  if (spec !== rendered.spec || content !== rendered.content) {
    const rows = page.rows.map((row) => renderRow(spec, row, context));
    setChildren(body, rows.length ? rows : el("tr", el("td.empty", { colspan: spec.columns.length }, emptyMessage)));
  }
  if (page.offset !== rendered.page?.offset) getElement("scroller").scrollTop = 0;
  rendered = { spec, page, content, selectedKey, wasVisible: body.checkVisibility() };
  const [sort, descending] = spec.sortKeys.map((key) => readUrlState()[key]);
  spec.columns.forEach(([name], index) => {
    head.rows[0].cells[index].ariaSort = (sort ?? spec.order) !== name ? null : descending ? "descending" : "ascending";
  });
  updatePager(page.offset, page.total);
  showSearchProgress(page);
  // Roving tabindex: the table is one tab stop, and the arrow keys move within it.
  const selectedElement = body.rows[page.rows.findIndex((row) => getRowKey(row) === selectedKey)];
  for (const row of body.rows) {
    row.ariaCurrent = row === selectedElement;
    row.tabIndex = row === (selectedElement ?? body.rows[0]) ? 0 : -1;
  }
  if (hasMoved) selectedElement?.scrollIntoView({ block: "nearest" });
  if (hadFocus) focusTable({ preventScroll: true });
}

export const isSearching = ({ search }) => search?.scanned < search?.total;

function showSearchProgress(page) {
  const percentage = isSearching(page) && Math.floor((100 * page.search.scanned) / page.search.total);
  getElement("search-progress").textContent = isSearching(page) ? `Searching… ${percentage}%` : "";
}

const renderCell = (tag, name, content) => el(name === "task_id" ? tag : `${tag}.number`, content);
const focusTable = (options) => body.querySelector('[tabindex="0"]')?.focus(options);

function renderRow({ columns }, row, context) {
  const cells = columns.map(([name, , renderContent]) => renderCell("td", name, renderContent(row, context)));
  const openRow = () => navigate(getOpenRowParams(row));
  return el(
    "tr",
    { "data-row": row.row ?? row.task_id, onclick: openRow, onkeydown: ({ key }) => key === "Enter" && openRow() },
    cells,
  );
}

function renderHeadings({ columns, sortKeys: [sortKey, descendingKey], order }) {
  // Cycle through ascending, descending and the default order.
  const sortBy = (name) => {
    const { [sortKey]: sort = order, [descendingKey]: descending } = readUrlState();
    const next = sort !== name ? [name, ""] : descending ? ["", ""] : [name, true];
    changeQuery({ [sortKey]: next[0], [descendingKey]: next[1] });
  };
  const renderHeading = ([name, label], index) =>
    renderCell(
      "th",
      name,
      createButton("button.plain", label, () => sortBy(name), { tabindex: index ? -1 : 0 }),
    );
  return el("tr", columns.map(renderHeading));
}

/** The header row is also one tab stop. */
head.addEventListener("keydown", ({ key, target }) => {
  const { previousElementSibling: ArrowLeft, nextElementSibling: ArrowRight } = target.parentElement;
  ({ ArrowLeft, ArrowRight })[key]?.firstChild.focus();
});

/** Select the row `delta` (1 or -1) from the current one, across page boundaries. */
export function moveSelection(delta) {
  const { rows, before, after } = rendered.page;
  const candidates = [before, ...rows, after];
  const { env = "", id = "", repeat = "", nth = "" } = readUrlState(); // newer than the table during key repeat
  const index = candidates.findIndex((row) => {
    const params = row && getRowParams(row);
    return (
      params?.env === env &&
      params.id === id &&
      (params.repeat === "" || `${params.repeat}/${params.nth}` === `${repeat}/${nth}`)
    );
  });
  const next = index === -1 ? rows[0] : candidates[index + delta];
  if (next) navigate(getOpenRowParams(next, { list: readUrlState().list }), { series: "selection" });
}

addEventListener("keydown", (event) => {
  const delta = (body.contains(event.target) ? TABLE_KEY_DELTAS : KEY_DELTAS)[event.key];
  const isTyping = event.target.matches?.("input, select");
  const hasList = rendered.page && getElement("main").dataset.shows !== "figures";
  if (!delta || !hasList || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  moveSelection(delta);
});

getElement("skip").addEventListener("click", () => focusTable());
