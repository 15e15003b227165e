// Example requests, as `curl` commands for this host, and example responses.

import { createCopyButton } from "../playground/copy-button.js";
import { el } from "../shared/dom.js";
import { getApiKey } from "../shared/api-key.js";

const MAX_LINE_LENGTH = 56;
const BASE_URL = new URL(".", location.href).href.slice(0, -1);

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** Values that the user must supply are shell variables, such as `$ID`. The API key is never included. */
export function buildCurlCommand(route) {
  const { method, path, parameters = [], requestBody, responses, security, exampleBody, bodyVariable } = route;
  const getExampleValue = ({ name, example }) => example ?? `$${name.toUpperCase().replace(/\W/g, "_")}`;
  const getRequiredParameters = (parameterLocation) =>
    parameters.filter(
      (parameter) => parameter.in === parameterLocation && (parameter.required || parameter.isInExample),
    );
  const examplePath = getRequiredParameters("path").reduce(
    (text, parameter) => text.replace(`{${parameter.name}}`, () => getExampleValue(parameter)),
    path,
  );
  const query = getRequiredParameters("query")
    .map((parameter) => `${parameter.name}=${getExampleValue(parameter)}`)
    .join("&");
  const credential = security?.[0] ?? {};
  const bearer = credential.episodeToken ? "$TOKEN" : credential.apiKey && getApiKey() && "$GYM_HOST_API_KEY";
  const body = requestBody?.content?.["application/json"];
  const isDefaultMethod = method === (body ? "post" : "get");
  const lines = [
    `curl ${isDefaultMethod ? "" : `-X ${method.toUpperCase()} `}"${BASE_URL}${examplePath}${query && `?${query}`}"`,
    bearer && `-H "Authorization: Bearer ${bearer}"`,
    ...getRequiredParameters("header").map((parameter) => `-H "${parameter.name}: ${getExampleValue(parameter)}"`),
    responses[200]?.headers?.["Set-Cookie"] && "-c cookies.txt",
    parameters.some(({ name }) => name === "Cookie") && "-b cookies.txt",
    body && '-H "Content-Type: application/json"',
    body &&
      `-d ${bodyVariable ? `"${bodyVariable}"` : quoteForShell(formatExample(exampleBody ?? body.example ?? {}, "  "))}`,
  ];
  return lines.filter(Boolean).join(" \\\n  ");
}

/** Serialize `value`, keeping each nested value on one line if it fits in `MAX_LINE_LENGTH`. */
function formatExample(value, indent = "") {
  const line = JSON.stringify(value, null, 1).replace(/,\n */g, ", ").replace(/\n */g, "");
  if (indent.length + line.length <= MAX_LINE_LENGTH || typeof value !== "object") return line;
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const formatKey = (name) => (Array.isArray(value) ? "" : `${JSON.stringify(name)}: `);
  const lines = Object.entries(value).map(
    ([name, child]) => `${indent}  ${formatKey(name)}${formatExample(child, `${indent}  `)}`,
  );
  return `${open}\n${lines.join(",\n")}\n${indent}${close}`;
}

export function renderExample(title, value, { isJson = false } = {}) {
  const text = el("pre", { tabindex: 0 }, isJson ? formatExample(value) : String(value));
  return el("figure.example", { "aria-label": title }, el("figcaption.row", title, createCopyButton(text)), text);
}
