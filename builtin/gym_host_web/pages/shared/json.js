// JSON helpers. Large integers keep their precision if the browser supports `JSON.rawJSON`.

const reviveLargeInteger = (key, value, context) =>
  typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context?.source)
    ? JSON.rawJSON(context.source)
    : value;

export const parseJson = (text) => (/\d{16}/.test(text) ? JSON.parse(text, reviveLargeInteger) : JSON.parse(text));

/** Parse `text`, or return it unchanged if it is not a valid JSON string. */
export function tryParseJson(text) {
  try {
    return typeof text === "string" ? parseJson(text) : text;
  } catch {
    return text;
  }
}

export const isObject = (value) =>
  value !== null && typeof value === "object" && !Array.isArray(value) && !JSON.isRawJSON?.(value);

export const toArray = (value) => (Array.isArray(value) ? value : []);

/** Serialize `value` on one line if it fits in 80 characters, otherwise indented. */
export function formatJson(value) {
  const indented = JSON.stringify(value, null, 2) ?? "";
  if (indented.length > 400) return indented;
  const line = indented.replace(/,\n */g, ", ").replace(/\n */g, "");
  return line.length <= 80 ? line : indented;
}
