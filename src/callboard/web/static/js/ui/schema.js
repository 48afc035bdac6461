// Reading JSON Schema. The server validates; this only decides which control suits a value.

import { isObject } from "./json.js";

/** The schema with its local $ref, or its single allOf, written out. */
export function resolve(schema, root) {
  for (let hops = 0; hops < 20 && isObject(schema); hops++) {
    const { $ref, allOf, ...own } = schema;
    if ($ref?.startsWith("#")) schema = { ...pointTo($ref, root), ...own };
    else if (allOf?.length === 1) schema = { ...allOf[0], ...own };
    else return schema;
  }
  return {};
}

function pointTo(reference, root) {
  const keys = decodeURIComponent(reference).split("/").slice(1);
  return keys.reduce((part, key) => part?.[key.replaceAll("~1", "/").replaceAll("~0", "~")], root);
}

/** The members of a union, or null for any other schema. */
export function alternatives(schema, root) {
  if (Array.isArray(schema.type)) return schema.type.map((type) => ({ ...schema, type }));
  return (schema.anyOf ?? schema.oneOf)?.map((option) => resolve(option, root)) ?? null;
}

export const choicesOf = (schema) => schema.enum ?? ("const" in schema ? [schema.const] : null);

function typeOf(value) {
  if (value === null) return "null";
  if (Array.isArray(value)) return "array";
  return JSON.isRawJSON?.(value) ? "number" : typeof value;
}

export function fits(schema, value) {
  if (choicesOf(schema)) return choicesOf(schema).includes(value);
  if (schema.type === "integer")
    return typeOf(value) === "number" && (typeof value !== "number" || Number.isInteger(value));
  if (schema.type && schema.type !== typeOf(value)) return false;
  if (!isObject(value)) return true;
  const tagsAgree = Object.entries(schema.properties ?? {}).every(
    ([key, part]) => part.const === undefined || part.const === value[key],
  );
  return tagsAgree && (schema.required ?? []).every((key) => key in value);
}

/** For a value that has no schema, so that it still gets a form. */
export function guess(value) {
  if (isObject(value) && Object.keys(value).length) {
    const properties = Object.fromEntries(Object.entries(value).map(([key, part]) => [key, guess(part)]));
    return { type: "object", properties, required: Object.keys(value) };
  }
  return ["string", "number", "boolean"].includes(typeOf(value)) ? { type: typeOf(value) } : {};
}

/** The schema of `key` in whichever member of a union has it, or null: {"edit": ...} or {"result": ...}. */
export function partOf(root, key) {
  const found = (alternatives(root, root) ?? [root]).find((option) => option.properties?.[key]);
  return found ? found.properties[key] : null;
}
