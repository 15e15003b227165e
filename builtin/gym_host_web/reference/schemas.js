// Renders a schema as a list of fields. Nested fields are rendered when they are expanded.

import { createDisclosure, el } from "../shared/dom.js";
import { hasProperties, getProperties, resolveSchema, getTypeName } from "../shared/schema.js";

/** Render `text`, with backtick spans as `<code>`. */
export const renderInlineCode = (text) =>
  String(text ?? "")
    .split("`")
    .map((piece, index) => (index % 2 ? el("code", piece) : piece));

export function renderSchema(schema, api) {
  const shape = resolveSchema(schema, api);
  const description = shape.description && el("p", renderInlineCode(shape.description));
  return el("div.stack", description, getFieldsRenderer(shape, api)?.() ?? el("p.quiet", formatType(shape, api)));
}

/** Each of `fields` has a `name` and a `schema`, and may be `required` or have a `description` of its own. */
export const renderFieldRows = (fields, api) =>
  el(
    "ul.rows",
    fields.map((field) => renderFieldRow(field, api)),
  );

function renderFieldRow({ name, schema, required, description }, api) {
  const shape = resolveSchema(schema, api);
  const hasDefault = shape.default != null && shape.default !== "";
  const notes = [
    formatType(shape, api),
    required && "required",
    hasDefault && `default ${JSON.stringify(shape.default)}`,
  ];
  const text = description ?? shape.description;
  const renderNested = getFieldsRenderer(shape, api);
  return el(
    "li",
    el("div", el("code.name", name), " ", el("span.quiet", notes.filter(Boolean).join(" · "))),
    text ? el("p", renderInlineCode(text)) : null,
    renderNested && createDisclosure("Its fields", renderNested),
  );
}

/** Return a function that renders the nested fields of `shape`, or null if it declares none. */
function getFieldsRenderer(shape, api) {
  if (hasProperties(shape)) return () => renderFieldRows(getProperties(shape), api);
  if (shape.kind === "array")
    return shape.items ? getFieldsRenderer({ ...resolveSchema(shape.items, api), items: null }, api) : null;
  const objects =
    shape.kind === "union" ? shape.variants.filter((variant) => variant.title && variant.kind === "object") : [];
  if (objects.length < 2) return objects.length ? getFieldsRenderer(objects[0], api) : null;
  const renderVariant = (variant, index) =>
    createDisclosure(
      renderInlineCode(variant.description ?? variant.title),
      () => getFieldsRenderer(variant, api)?.() ?? el("p.quiet", "object"),
      {
        class: "variant",
        open: index === 0,
      },
    );
  return () => el("div", el("p.help", "One of these:"), objects.map(renderVariant));
}

function formatType(shape, api) {
  const formatters = {
    enum: () => shape.options.map((option) => JSON.stringify(option)).join(" or "),
    array: () => `list of ${getTypeName(resolveSchema(shape.items, api))}`,
    any: () => "any JSON",
  };
  return (formatters[shape.kind]?.() ?? getTypeName(shape)) + (shape.nullable ? " or null" : "");
}
