// The API reference, generated from the host's OpenAPI document.

import { getJson } from "../shared/api.js";
import { getElement, el, setChildren } from "../shared/dom.js";
import { startPage } from "../shared/page.js";
import { renderRoute } from "./route.js";
import { loadExampleAdapter } from "./served-examples.js";

const FIRST_GROUPS = ["Episodes", "Tools", "Environments and tasks", "The host's agent"];

const slugify = (text) =>
  text
    .toLowerCase()
    .replace(/[^\p{L}\p{N}_]+/gu, "-")
    .replace(/-$/, "");

/** Expand and scroll to the route that the URL fragment names. */
function openLinkedRoute() {
  const target = getElement(decodeURIComponent(location.hash.slice(1)));
  if (target?.matches("details")) target.open = true;
  target?.scrollIntoView();
}

startPage(async () => {
  const api = await getJson("v1/openapi.json");
  const adaptExample = await loadExampleAdapter();
  const routes = Object.entries(api.paths).flatMap(([path, operations]) =>
    Object.entries(operations).map(([method, operation]) => ({
      ...operation,
      method,
      path,
      id: slugify(`${method} ${path}`),
    })),
  );
  const groups = Map.groupBy(routes, ({ tags }) => tags?.[0] ?? "Other");
  const names = [...new Set([...FIRST_GROUPS.filter((name) => groups.has(name)), ...groups.keys()])];
  const renderGroup = (name) =>
    el(
      "section.group",
      { id: `group-${slugify(name)}` },
      el("h2", name),
      groups.get(name).map((route) => renderRoute(adaptExample(route), api)),
    );
  setChildren(
    getElement("groups"),
    names.map((name) => el("a", { href: `#group-${slugify(name)}` }, name)),
  );
  setChildren(getElement("routes"), names.map(renderGroup));
  getElement("main").hidden = false;
  addEventListener("hashchange", openLinkedRoute);
  openLinkedRoute();
});
