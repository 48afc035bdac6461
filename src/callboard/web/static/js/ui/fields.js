// One control for each kind of schema. A control is {element, read}; read() gives undefined for "not filled in".

import { fill, h, newId } from "./dom.js";
import { icon } from "./icons.js";
import { asText, isObject, parse, same } from "./json.js";
import { t } from "./language.js";
import { alternatives, choicesOf, fits, guess, resolve } from "./schema.js";

const DEEPEST = 8; // a schema may refer to itself

export function control(given, value, options) {
  let schema = resolve(given, options.root);
  if (value === undefined) value = schema.default;
  options = { ...options, hint: schema.description ?? options.hint, depth: options.depth + 1 };
  if (options.depth > DEEPEST) return jsonControl(value, options);
  const members = alternatives(schema, options.root);
  if (members) return union(members, value, options);
  if (choicesOf(schema)) return choice(choicesOf(schema), value, options);
  if (schema.properties && (value === undefined || isObject(value))) return object(schema, value, options);
  if (!schema.type || schema.type === "object") schema = { ...schema, ...guess(value) };
  if (value !== undefined && !fits(schema, value)) return jsonControl(value, options);
  if (schema.properties) return object(schema, value, options);
  if (schema.type === "array" && !schema.prefixItems) return array(schema, value, options);
  if (schema.type === "boolean") return choice([true, false], value, options);
  if (schema.format === "date-time" && (value === undefined || Date.parse(value)))
    return moment(value, options);
  if (schema.type === "string") return text(schema, value, options);
  if (schema.type === "number" || schema.type === "integer") return number(schema, value, options);
  return jsonControl(value, options, !schema.type);
}

export function labelled(input, { label, hint, required = true }) {
  input.id = newId();
  const note = hint && h("p.hint", { id: newId() }, hint);
  if (note) input.setAttribute("aria-describedby", note.id);
  return h(
    "div.field",
    h("div.label", h("label", { for: input.id }, label), !required && h("span.optional", t("optional"))),
    input,
    note,
  );
}

const group = ({ label, hint, depth }, ...content) =>
  depth === 1
    ? h("div.fields", content)
    : h("fieldset.fields", h("legend", label), hint && h("p.hint", hint), content);

function text(schema, value, options) {
  const required = options.required && value !== "";
  const limits = { required, minlength: schema.minLength, maxlength: schema.maxLength, value: value ?? "" };
  const type = { date: "date", email: "email" }[schema.format];
  const input = type ? h("input", { type, ...limits }) : h("textarea", { rows: 1, ...limits });
  const shown = input.value; // a control normalises line ends, which is no edit
  const read = () => (input.value === shown ? value : input.value || (options.required ? "" : undefined));
  return { element: labelled(input, options), read };
}

/** Shown in the browser's zone, and sent with that offset unless it came without one. */
function moment(value, options) {
  const local = (date) => new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
  const shown = value === undefined ? "" : local(new Date(value));
  const input = h("input", { type: "datetime-local", required: options.required, value: shown });
  function read() {
    if (input.value === shown || !input.value) return input.value ? value : undefined;
    const east = -new Date(input.value).getTimezoneOffset();
    const offset = (east < 0 ? "-" : "+") + new Date(Math.abs(east) * 60_000).toISOString().slice(11, 16);
    return `${input.value}:00${value === undefined || /(Z|[+-]\d\d:\d\d)$/.test(value) ? offset : ""}`;
  }
  return { element: labelled(input, options), read };
}

function number(schema, value, options) {
  const step = schema.type === "integer" ? 1 : "any";
  const input = h("input", {
    type: "number",
    step,
    min: schema.minimum,
    max: schema.maximum,
    required: options.required,
    value: asText(value),
  });
  const read = () =>
    /^-?[1-9]\d*$/.test(input.value) ? parse(input.value) : input.value ? Number(input.value) : undefined;
  return { element: labelled(input, options), read };
}

function choice(choices, value, options) {
  if (value === undefined && choices.length === 1 && options.required) [value] = choices;
  const word = (one) => (one === true ? t("Yes") : one === false ? t("No") : asText(one));
  if (options.depth === 1 && choices.length <= 8) {
    const name = newId();
    const inputs = choices.map((one) =>
      h("input", { type: "radio", name, required: true, checked: same(one, value) }),
    );
    const labels = inputs.map((input, index) => h("label.choice", input, word(choices[index])));
    const element = h("div.choices", { role: "radiogroup", "aria-label": options.label }, labels);
    return { element, read: () => choices[inputs.findIndex((input) => input.checked)] };
  }
  const listed = choices.map((one) => h("option", { selected: same(one, value) }, word(one)));
  const input = h("select", { required: options.required }, h("option", { value: "" }, t("Choose…")), listed);
  return { element: labelled(input, options), read: () => choices[input.selectedIndex - 1] };
}

/** It has no fields until someone adds it, so its defaults never make one, and a recursive one ends. */
function optionalObject(schema, value, options) {
  const element = h("div.fields");
  let part = null;
  function show(isPresent, shown) {
    part = isPresent ? object(schema, shown, { ...options, required: true }) : null;
    const label = isPresent
      ? t("Remove {name}", { name: options.label })
      : t("Add {name}", { name: options.label });
    fill(
      element,
      part?.element,
      h(
        "button.button.small",
        { type: "button", onclick: toggle },
        icon(isPresent ? "close" : "plus"),
        label,
      ),
    );
  }
  function toggle() {
    show(!part);
    element.dispatchEvent(new Event("input", { bubbles: true }));
    element.querySelector("input, textarea, select, button").focus();
  }
  show(value !== undefined, value);
  return { element, read: () => part?.read() };
}

function object(schema, value, options) {
  if (!options.required) return optionalObject(schema, value, options);
  const parts = Object.entries(schema.properties).map(([key, part]) => {
    const required = (schema.required ?? []).includes(key);
    // A title that is only the key with capitals is left out, so that labels match the data shown elsewhere.
    const label =
      part.title && part.title.toLowerCase() !== key.replaceAll("_", " ").toLowerCase() ? part.title : key;
    return [key, control(part, value?.[key], { ...options, label, required, hint: null })];
  });
  function read() {
    const entries = Object.entries({
      ...value,
      ...Object.fromEntries(parts.map(([key, part]) => [key, part.read()])),
    });
    return Object.fromEntries(entries.filter(([, part]) => part !== undefined));
  }
  return {
    element: group(
      options,
      parts.map(([, part]) => part.element),
    ),
    read,
  };
}

function array(schema, value, options) {
  const rows = h("div.rows");
  const parts = new Map();
  const adder = h(
    "button.button.small",
    { type: "button", onclick: () => changed(add()).querySelector("input, textarea, select")?.focus() },
    icon("plus"),
    t("Add"),
  );
  let made = 0;

  function add(item) {
    const part = control(schema.items ?? {}, item, {
      ...options,
      label: `${options.label} ${++made}`,
      required: true,
      hint: null,
    });
    const remove = () => {
      row.remove();
      changed(adder).focus();
    };
    const row = h(
      "div.item",
      part.element,
      h("button.icon-button", { type: "button", "aria-label": t("Remove"), onclick: remove }, icon("close")),
    );
    parts.set(row, part);
    return rows.appendChild(row);
  }

  function changed(element) {
    rows.dispatchEvent(new Event("input", { bubbles: true }));
    return element;
  }

  for (const item of value ?? []) add(item);
  const read = () =>
    rows.children.length || options.required || value
      ? [...rows.children].map((row) => parts.get(row).read())
      : undefined;
  return { element: group(options, rows, adder), read };
}

function union(members, value, options) {
  const kinds = members.filter((member) => member.type !== "null");
  const nullable = kinds.length < members.length;
  const nothing = nullable && (options.required || value !== undefined) ? null : undefined;
  const inner = {
    ...options,
    depth: options.depth - (nullable || kinds.length === 1 ? 1 : 0),
    required: options.required && !nullable,
  };
  const body = h("div");
  let part;
  function show(index, shown) {
    part = control(kinds[index] ?? {}, shown, inner);
    fill(body, part.element);
  }
  const first = Math.max(
    0,
    kinds.findIndex((kind) => fits(kind, value)),
  );
  show(first, value ?? undefined);
  const read = () => part.read() ?? nothing;
  if (kinds.length < 2) return { element: body, read };
  const names = kinds.map((kind, index) =>
    h(
      "option",
      { selected: index === first },
      kind.title ?? choicesOf(kind)?.join(" | ") ?? kind.type ?? "JSON",
    ),
  );
  const picker = h(
    "select.kind",
    { "aria-label": t("Type of {name}", { name: options.label }), oninput: () => show(picker.selectedIndex) },
    names,
  );
  return { element: h("div.union", body, picker), read };
}

/** With `orText`, what is not JSON counts as plain text. */
export function jsonControl(value, options, orText = false) {
  const input = h("textarea", {
    class: !orText && "json",
    rows: 2,
    spellcheck: "false",
    required: options.required,
    value: JSON.stringify(value, null, 2) ?? "",
    oninput: read,
  });
  function read() {
    input.setCustomValidity("");
    try {
      return input.value.trim() ? parse(input.value) : undefined;
    } catch (error) {
      if (orText) return input.value;
      input.setCustomValidity(t("This is not valid JSON: {problem}", { problem: error.message }));
      return undefined;
    }
  }
  return {
    element: labelled(input, { ...options, hint: options.hint ?? (orText ? t("Plain text or JSON") : null) }),
    read,
  };
}
