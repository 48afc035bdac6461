/** As JSON.parse, but an integer too long for a double keeps its digits, so that nobody approves a wrong id. */
export function parse(text) {
  if (!JSON.rawJSON || !/(?<![\w.])\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, context) => {
    const isLong =
      typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(context.source);
    return isLong ? JSON.rawJSON(context.source) : value;
  });
}

export const isObject = (value) => value != null && Object.getPrototypeOf(value) === Object.prototype;

export const asText = (value) => (typeof value === "string" ? value : (JSON.stringify(value, null, 2) ?? ""));

export function same(a, b) {
  if (Array.isArray(a) && Array.isArray(b))
    return a.length === b.length && a.every((item, i) => same(item, b[i]));
  if (isObject(a) && isObject(b)) return Object.keys({ ...a, ...b }).every((key) => same(a[key], b[key]));
  return JSON.stringify(a) === JSON.stringify(b);
}

/** The server gives an input that has fields as JSON text, which may have been cut short. */
export function structured(value) {
  try {
    return typeof value === "string" && value.startsWith("{") ? parse(value) : value;
  } catch {
    return value;
  }
}
