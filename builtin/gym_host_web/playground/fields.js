// Form fields for a schema. A field is `{element, read}`. `read(errors)` returns its value, or undefined to omit it,
// and appends `{control, show}` to `errors` for each invalid control. Each control saves its input in a draft.

import { createButton, el, setChildren, generateId } from "../shared/dom.js";
import { hasProperties, getProperties, resolveSchema, getTypeName } from "../shared/schema.js";
import {
  createChoiceControl,
  bindDraft,
  createJsonControl,
  ValidationError,
  createNumberControl,
  createTextControl,
} from "./inputs.js";

// Optional fields are built lazily, so these limits mainly stop a schema that recursively requires itself.
const MAX_EAGER_FIELDS = 300;
const MAX_EAGER_DEPTH = 6;
const BOUND_SYMBOLS = { minimum: "≥", exclusiveMinimum: ">", maximum: "≤", exclusiveMaximum: "<" };
const CONTROL_SELECTOR = "input, select, textarea";

/** Create the fields for a tool's arguments from its schema, `root`. */
export const createArgumentFields = (root, draft) =>
  createObjectControl(resolveSchema(root, root), resetContext({ root, path: [] }, draft));

const resetContext = (context, draft) => ({ ...context, draft, depth: 0, budget: { remaining: MAX_EAGER_FIELDS } });

/** `name` comes from a task. The prefix prevents collisions with `Object.prototype` properties. */
export const getChildDraft = (draft, name) => (draft[`.${name}`] ??= {});

function createField(name, schema, required, parentContext) {
  const shape = resolveSchema(schema, parentContext.root);
  const context = {
    ...parentContext,
    path: [...parentContext.path, name],
    depth: parentContext.depth + 1,
    id: generateId(),
    required,
  };
  const { element, read, isGroup } = createControl(shape, context);
  const notes = [getTypeName(shape), ...formatBounds(shape), shape.format, required && "required"];
  const caption = [
    el("code", name),
    " ",
    el("span.quiet", notes.filter((note) => typeof note === "string").join(", ")),
  ];
  const help = typeof shape.description === "string" && el("p.help", { id: `${context.id}-help` }, shape.description);
  const errorElement = el("p.problem", { id: `${context.id}-problem`, role: "alert" });
  if (!isGroup) element.setAttribute("aria-describedby", `${errorElement.id} ${help ? help.id : ""}`);
  const setError = (message) => {
    errorElement.textContent = message && `${context.path.join(".")} ${message}`;
    element.ariaInvalid = Boolean(message);
  };
  element.addEventListener("input", () => setError(""));
  return {
    element: isGroup
      ? el("fieldset", el("legend", caption), help, element, errorElement)
      : el("div.field", el("label", { for: context.id }, caption), element, errorElement, help),
    read(errors) {
      try {
        const value = read(errors);
        if (value !== undefined || !required) return value;
        if (shape.nullable) return null;
        throw new ValidationError("is required.");
      } catch (error) {
        if (!(error instanceof ValidationError)) throw error;
        const control = isGroup ? [...element.querySelectorAll(CONTROL_SELECTOR)].at(-1) : element;
        errors.push({ control, show: () => setError(error.message) });
      }
    },
  };
}

const formatBounds = (shape) =>
  Object.keys(BOUND_SYMBOLS)
    .filter((name) => typeof shape[name] === "number")
    .map((name) => `${BOUND_SYMBOLS[name]} ${shape[name]}`);

function createControl(shape, context) {
  if (shape.kind === "enum") return createChoiceControl(shape.options, shape, context);
  if (shape.kind === "boolean") return createChoiceControl([true, false], shape, context);
  if (shape.kind === "null") return createChoiceControl([null], shape, context);
  if (shape.kind === "string") return createTextControl(shape, context);
  if (shape.kind === "integer" || shape.kind === "number") return createNumberControl(shape, context);
  if (shape.kind === "union") return createUnionControl(shape, context);
  if (shape.kind === "array" && !shape.prefixItems && !Array.isArray(shape.items))
    return createArrayControl(shape, context);
  if (shape.kind === "object" && hasProperties(shape)) {
    if (!context.required || shape.nullable) return createOptionalObjectControl(shape, context);
    if (context.depth <= MAX_EAGER_DEPTH && context.budget.remaining > 0) return createObjectControl(shape, context);
  }
  return createJsonControl(shape, context);
}

function createObjectControl(shape, context) {
  const properties = getProperties(shape);
  context.budget.remaining -= properties.length;
  const fields = properties.map(({ name, schema, required }) => ({
    name,
    ...createField(name, schema, required, { ...context, draft: getChildDraft(context.draft, name) }),
  }));
  const readEntries = (errors) => fields.map(({ name, read }) => [name, read(errors)]);
  return {
    isGroup: true,
    element: el(
      "div.stack",
      fields.map(({ element }) => element),
    ),
    read: (errors) => Object.fromEntries(readEntries(errors).filter(([, value]) => value !== undefined)),
  };
}

function createOptionalObjectControl(shape, context) {
  let innerControl = null;
  const onchange = () => {
    innerControl ??= createObjectControl(shape, resetContext(context, context.draft));
    innerControl.element.hidden = !checkbox.checked;
    element.append(innerControl.element);
  };
  const checkbox = bindDraft(el("input", { type: "checkbox", onchange }), context.draft, "checked");
  const element = el("div.stack", el("label.check", checkbox, `Include ${context.path.at(-1)}`));
  if (checkbox.checked) onchange();
  return { isGroup: true, element, read: (errors) => (checkbox.checked ? innerControl.read(errors) : undefined) };
}

function createArrayControl(shape, context) {
  const items = new Map();
  let createdCount = 0;
  const emitChange = () => {
    context.draft.items = [...items.keys()];
    addButton.dispatchEvent(new Event("input", { bubbles: true }));
  };
  const appendItem = (draft) => {
    const name = `item ${++createdCount}`;
    const item = createField(name, shape.items, true, resetContext(context, draft));
    const removeItem = () => {
      items.delete(draft);
      row.remove();
      addButton.focus();
      emitChange();
    };
    const row = el(
      "div.item",
      item.element,
      createButton("button.plain", "Remove", removeItem, { "aria-label": `Remove ${name}` }),
    );
    items.set(draft, item);
    addButton.before(row);
    return row;
  };
  const addButton = createButton("button.add", `Add to ${context.path.at(-1)}`, () => {
    appendItem({}).querySelector(`${CONTROL_SELECTOR}, button`).focus();
    emitChange();
  });
  const element = el("div.stack", addButton);
  context.draft.items?.forEach(appendItem);
  const read = (errors) => {
    const values = [...items.values()].map((item) => item.read(errors)).filter((value) => value !== undefined);
    return values.length || (context.required && !shape.nullable) ? values : undefined;
  };
  return { isGroup: true, element, read };
}

function createUnionControl({ variants }, context) {
  const names = variants.map((variant) =>
    variant.kind === "object" && variant.title ? String(variant.title) : getTypeName(variant),
  );
  const name = context.path.at(-1);
  const container = el("div");
  let selectedControl = null;
  const onchange = () => {
    const variant = variants[select.selectedIndex - 1];
    selectedControl =
      variant &&
      createControl(variant, {
        ...resetContext(context, getChildDraft(context.draft, select.selectedIndex)),
        required: true,
      });
    if (selectedControl && !selectedControl.isGroup) selectedControl.element.ariaLabel = `Value of ${name}`;
    setChildren(container, selectedControl?.element);
  };
  const options = ["", ...names].map((text) => el("option", text));
  const select = bindDraft(
    el("select", { "aria-label": `Type of ${name}`, onchange }, options),
    context.draft,
    "selectedIndex",
  );
  onchange();
  return {
    isGroup: true,
    element: el("div.stack", select, container),
    read: (errors) => selectedControl?.read(errors),
  };
}
