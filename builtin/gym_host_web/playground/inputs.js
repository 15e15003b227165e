// Controls for single values. Each is initialized from `context.draft` and saves its input there.

import { el } from "../shared/dom.js";
import { parseJson } from "../shared/json.js";

/** Thrown by `read()` for an invalid value. The message is displayed after the field's name. */
export class ValidationError extends Error {}

/** The default is only a placeholder. The tool applies it. */
const formatDefault = (shape) => (shape.default == null ? null : `default: ${JSON.stringify(shape.default)}`);

export function bindDraft(element, draft, property = "value") {
  if (property in draft) element[property] = draft[property];
  for (const type of ["input", "change"]) element.addEventListener(type, () => (draft[property] = element[property]));
  return element;
}

export function createChoiceControl(values, shape, { id, required, draft }) {
  const labels = values.map((value) => (typeof value === "string" && value ? value : JSON.stringify(value)));
  const hasDuplicateLabels = new Set(labels).size < labels.length;
  const options = values.map((value, index) =>
    el("option", hasDuplicateLabels ? JSON.stringify(value) : labels[index]),
  );
  const element = el("select", { id }, el("option", formatDefault(shape) ?? ""), options);
  if (required && values.length === 1) element.selectedIndex = 1;
  return { element: bindDraft(element, draft, "selectedIndex"), read: () => values[element.selectedIndex - 1] };
}

/** A required string is sent even if it is empty, unless its schema excludes that. */
export function createTextControl(shape, context) {
  const element = createTextArea(context, formatDefault(shape));
  const allowsEmpty = context.required && !shape.nullable && !(shape.minLength > 0);
  return { element, read: () => element.value || (allowsEmpty ? "" : undefined) };
}

export function createNumberControl(shape, { id, draft }) {
  const element = bindDraft(el("input", { id, autocomplete: "off", placeholder: formatDefault(shape) }), draft);
  const read = () => {
    const text = element.value.trim();
    if (!text) return undefined;
    if (/^-?(0|[1-9]\d*)$/.test(text)) return parseJson(text);
    if (/^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i.test(text) && Number.isFinite(Number(text))) return Number(text);
    throw new ValidationError("must be a number, such as 12 or -0.5.");
  };
  return { element, read };
}

export function createJsonControl(shape, context) {
  const element = createTextArea(context, formatDefault(shape) ?? "JSON");
  const read = () => {
    try {
      return element.value.trim() ? parseJson(element.value) : undefined;
    } catch {
      throw new ValidationError("must be JSON; put text in double quotes.");
    }
  };
  return { element, read };
}

/** Any string may have several lines, so Enter adds a line and never submits. The field grows with its content. */
function createTextArea({ id, draft }, placeholder) {
  const element = bindDraft(el("textarea", { id, placeholder, spellcheck: "false", dir: "auto" }), draft);
  const resizeToContent = () => element.setAttribute("rows", element.value.split("\n").length);
  element.addEventListener("input", resizeToContent);
  resizeToContent();
  return element;
}
