// Formatting of numbers, durations and labels.

export const NO_VALUE = "–";

export const formatCount = (value) => value.toLocaleString("en-US");

export const pluralize = (value, noun) => `${formatCount(value)} ${noun}${value === 1 ? "" : "s"}`;

/** Format with three digits, or more if a non-integer such as 0.9996 would round to an integer. */
export function formatNumber(value) {
  if (typeof value !== "number") return value == null ? NO_VALUE : JSON.stringify(value);
  if (value !== 0 && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e12)) return value.toExponential(2);
  const precisionOption = Math.abs(value) < 1 ? "maximumSignificantDigits" : "maximumFractionDigits";
  for (let digits = 3; ; digits++) {
    const text = value.toLocaleString("en-US", { [precisionOption]: digits });
    if (text.includes(".") || Number.isInteger(value) || digits === 17) return text;
  }
}

/** Truncate `value` to `maxLength` characters. A non-string is serialized as JSON first. */
export function truncate(value, maxLength = 200) {
  const text = typeof value === "string" ? value : (JSON.stringify(value) ?? NO_VALUE);
  return text.length > maxLength ? `${text.slice(0, maxLength)}…` : text;
}

export function formatDuration(milliseconds) {
  if (typeof milliseconds !== "number") return NO_VALUE;
  if (milliseconds >= 1000) return `${(milliseconds / 1000).toFixed(1)} s`;
  return `${milliseconds.toFixed(milliseconds < 1 ? 2 : milliseconds < 10 ? 1 : 0)} ms`;
}
