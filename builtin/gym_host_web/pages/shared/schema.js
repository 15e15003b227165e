// Lenient JSON Schema resolution. An unsupported schema has kind `any` and never throws.

import { isObject, toArray } from "./json.js";

const TYPES = ["string", "integer", "number", "boolean", "object", "array", "null"];
const MAX_REFERENCES = 100;

/**
 * The schema with its references followed, and with:
 * `kind`: a JSON type, `enum` (see `options`), `union` (see `variants`) or `any`; and `nullable`.
 */
export function resolveSchema(schema, root, budget = { remaining: MAX_REFERENCES }) {
  const { anyOf, oneOf, ...keywords } = flattenSchema(schema, root, budget);
  const options = "const" in keywords ? [keywords.const] : toArray(keywords.enum);
  if (options.length) return { ...keywords, kind: "enum", options, nullable: false };
  const types = Array.isArray(keywords.type) ? keywords.type.map((type) => ({ type })) : [];
  const alternatives = hasProperties(keywords) ? [] : toArray(anyOf ?? oneOf);
  const choices = alternatives.length ? alternatives : types;
  if (choices.length && budget.remaining-- > 0) {
    const { title, description, ...common } = types.length ? { ...keywords, type: undefined } : keywords;
    const shapes = choices.map((choice) =>
      resolveSchema(mergeSchemas(common, flattenSchema(choice, root, budget)), root, budget),
    );
    const variants = shapes.filter(({ kind }) => kind !== "null");
    const shape = variants.length === 1 ? variants[0] : { kind: variants.length ? "union" : "null", variants };
    const nullable = variants.length < shapes.length || shapes.some((variant) => variant.nullable);
    return { ...shape, default: keywords.default, description: description ?? shape.description, nullable };
  }
  const type = keywords.type ?? (hasProperties(keywords) ? "object" : null);
  return { ...keywords, kind: TYPES.includes(type) ? type : "any", nullable: keywords.nullable === true };
}

export const hasProperties = (schema) => isObject(schema.properties) && Object.keys(schema.properties).length > 0;

/** List an object's properties, including those that appear only in `required`. */
export function getProperties(shape) {
  const required = toArray(shape.required).filter((name) => typeof name === "string");
  const declared = new Map(Object.entries(hasProperties(shape) ? shape.properties : {}));
  const names = new Set([...declared.keys(), ...required]);
  return [...names].map((name) => ({ name, schema: declared.get(name), required: required.includes(name) }));
}

export function getTypeName(shape) {
  if (shape.kind === "union") return [...new Set(shape.variants.map(getTypeName))].join(" or ");
  return shape.kind === "enum" ? "choice" : shape.kind;
}

function flattenSchema(schema, root, budget) {
  if (!isObject(schema)) return {};
  const { $ref, allOf, ...keywords } = schema;
  const parts = [...($ref ? [resolveReference($ref, root)] : []), ...toArray(allOf)];
  return [...parts.map((part) => (budget.remaining-- > 0 ? flattenSchema(part, root, budget) : {})), keywords].reduce(
    mergeSchemas,
  );
}

function mergeSchemas(first, second) {
  const properties = { ...first.properties, ...second.properties };
  return { ...first, ...second, properties, required: [...toArray(first.required), ...toArray(second.required)] };
}

/** Resolve a local `$ref`. External references resolve to the empty schema. */
function resolveReference(reference, root) {
  if (typeof reference !== "string" || !/^#(\/|$)/.test(reference)) return {};
  const names = reference.split("/").slice(1);
  return names.reduce((node, name) => node?.[name.replaceAll("~1", "/").replaceAll("~0", "~")], root);
}
