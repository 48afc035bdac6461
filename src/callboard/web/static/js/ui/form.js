// A form for any JSON Schema, with the same value as JSON one click away.

import { fill, h } from "./dom.js";
import { control, jsonControl } from "./fields.js";
import { t } from "./language.js";
import { resolve } from "./schema.js";

/** `read()` gives the value. Put `element` in a <form>, whose checks then cover it. */
export function schemaForm(schema, value, { root = schema, label = t("Value") } = {}) {
  const body = h("div");
  const toggle = h("button.link", { type: "button", onclick: switchView });
  const element = h("div.schema-form", body, toggle);
  let [current, asJson] = [null, false];

  function show(shown) {
    current = asJson
      ? jsonControl(shown, { label, required: true })
      : control(schema, shown, { root, label, required: true, depth: 0 });
    fill(body, current.element);
    toggle.textContent = asJson ? t("Edit as a form") : t("Edit as JSON");
  }

  function switchView() {
    const broken = body.querySelector("textarea.json:invalid");
    if (broken?.value.trim()) return broken.reportValidity();
    const shown = current.read();
    asJson = !asJson;
    show(shown);
  }

  show(value);
  const { type, enum: choices } = resolve(schema, root);
  toggle.hidden = Boolean(choices) || ["string", "number", "integer", "boolean"].includes(type);
  return { element, read: () => current.read() };
}
