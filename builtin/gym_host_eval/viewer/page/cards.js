// Components of the Summary and Comparison views.

import { createButton, getElement, el, setChildren } from "../shared/dom.js";
import { formatCount } from "../shared/format.js";
import { changeQuery } from "./url.js";
import { NO_FILTERS } from "./filters.js";

let renderedDependencies = [];

/** Show the cards that `render` returns, unless `dependencies` are unchanged since the last call. */
export function showCards(dependencies, render) {
  if (
    dependencies.length === renderedDependencies.length &&
    dependencies.every((value, index) => value === renderedDependencies[index])
  )
    return;
  renderedDependencies = dependencies;
  setChildren(getElement("figures"), el("div.cards", render()));
}

export const renderCard = (title, content, selector = "section.card") =>
  el(selector, { "aria-label": title }, el("h2.heading", title), content);

export const renderWideCard = (title, content) => renderCard(title, content, "section.card.wide");

/** A label that starts with "#" marks a numeric column. */
export function renderTable(labels, rows) {
  const getSelector = (name, index) => (labels[index].startsWith("#") ? `${name}.number` : name);
  const head = el(
    "tr",
    labels.map((label, index) => el(getSelector("th", index), label.replace("#", ""))),
  );
  const body = rows.map((cells) =>
    el(
      "tr",
      cells.map((content, index) => el(getSelector("td", index), [content])),
    ),
  );
  return el("div.rows", el("table", el("thead", head), el("tbody", body)));
}

/** Render a card with one row per entry of `object`, or return null if it is empty. */
export function renderTableCard(title, labels, object, getCells, renderContainer = renderCard) {
  const entries = Object.entries(object);
  return entries.length
    ? renderContainer(
        title,
        renderTable(
          labels,
          entries.map(([name, value]) => getCells(name, value)),
        ),
      )
    : null;
}

export const renderStatistics = (pairs) =>
  el(
    "dl.facts",
    pairs.filter(Boolean).map(([name, value]) => el("div", el("dt", name), el("dd", [value]))),
  );

export const renderMainStatistic = (value, ...description) =>
  el("p.mean", el("strong", value), el("span.quiet", description));

/** Return a handler that navigates to the table with only `filters` applied. */
export const createFilterHandler = (filters) => () =>
  changeQuery({ ...NO_FILTERS, view: "rollouts", list: "", ...filters });

export const renderFilterLink = (label, filters) => createButton("button.plain", label, createFilterHandler(filters));

export const renderCountLink = (value, filters) => (value ? renderFilterLink(formatCount(value), filters) : "0");

export const formatCost = (tokens) => tokens.cost?.toLocaleString("en-US", { maximumFractionDigits: 6 });
