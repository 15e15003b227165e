// Renders one route: its parameters, an example request and its responses.

import { createDisclosure, el } from "../shared/dom.js";
import { renderBadge } from "../shared/values.js";
import { buildCurlCommand, renderExample } from "./examples.js";
import { renderFieldRows, renderInlineCode, renderSchema } from "./schemas.js";

const TONES = { get: "good", post: "mixed", delete: "bad" };
const LOCATION_TITLES = { path: "In the path", query: "In the query", header: "Headers", cookie: "Cookies" };

export function renderRoute(route, api) {
  const [firstParagraph, ...otherParagraphs] = (route.description ?? route.summary ?? "").split("\n\n");
  const summary = [
    renderBadge(route.method.toUpperCase(), TONES[route.method]),
    el("code.name", route.path),
    el("span.quiet", renderInlineCode(firstParagraph)),
  ];
  const renderContent = () =>
    el(
      "div.stack",
      otherParagraphs.map((text) => el("p", renderInlineCode(text))),
      renderRequest(route, api),
      renderResponses(route, api),
    );
  return createDisclosure(summary, renderContent, { class: "card route", id: route.id });
}

const renderSection = (title, content) => content && el("div.part", el("h4", title), content);

function renderRequest(route, api) {
  const scheme = api.components?.securitySchemes?.[Object.keys(route.security?.[0] ?? {})[0]];
  const parametersByLocation = Map.groupBy(route.parameters ?? [], (parameter) => parameter.in);
  const [body] = Object.values(route.requestBody?.content ?? {});
  const renderParameters = (location) =>
    parametersByLocation.has(location) &&
    renderSection(LOCATION_TITLES[location], renderFieldRows(parametersByLocation.get(location), api));
  const sections = [
    ["path", "query"].map(renderParameters),
    renderSection("Body", body && renderSchema(body.schema, api)),
    ["header", "cookie"].map(renderParameters),
    renderSection(
      "Bearer token",
      el("p", renderInlineCode(scheme ? (scheme.description ?? scheme.type) : "None is needed.")),
    ),
  ];
  const example = !("101" in route.responses) && renderExample("Example request", buildCurlCommand(route));
  return el("section", { "aria-label": "Request" }, el("h3.heading", "Request"), renderColumns(sections, example));
}

function renderResponses(route, api) {
  const statuses = Object.entries(route.responses).map(([status, response]) => renderResponse(status, response, api));
  return el("section", { "aria-label": "Responses" }, el("h3.heading", "Responses"), statuses);
}

function renderResponse(status, { description, content = {}, headers = {} }, api) {
  const summary = [renderBadge(status, status < 400 ? "good" : "bad"), el("span", renderInlineCode(description))];
  const renderDetails = () => {
    const [body] = Object.values(content);
    const headerFields = Object.entries(headers).map(([name, header]) => ({ name, ...header }));
    const sections = [
      body
        ? renderSection(`Body (${Object.keys(content).join(" or ")})`, renderSchema(body.schema, api))
        : el("p.quiet", "It has no body."),
      headerFields.length > 0 && renderSection("Headers", renderFieldRows(headerFields, api)),
    ];
    const examples = Object.values(body?.examples ?? {}).map(({ value }) => value);
    const isJson = Object.keys(content)[0]?.includes("json");
    return renderColumns(
      sections,
      examples.map((value) => renderExample("Example answer", value, { isJson })),
    );
  };
  return createDisclosure(summary, renderDetails, { class: "response", open: status === "200" || status === "201" });
}

const renderColumns = (sections, examples) => el("div.beside", el("div.stack", sections), el("div.stack", examples));
