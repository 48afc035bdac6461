// Showing any JSON value to a person.

import { fileChip } from "../run/artifacts.js";
import { h } from "./dom.js";
import { asText, isObject } from "./json.js";
import { t } from "./language.js";
import { markdown } from "./markdown.js";

const MOST_LETTERS = 20_000;
const MOST_PARTS = 40;

/** Exactly as it is. The rest of a long one comes on request. */
export function exact(value, tag = "pre.exact") {
  const text = asText(value);
  const element = h(tag, text.slice(0, MOST_LETTERS));
  if (text.length > MOST_LETTERS) {
    element.append(
      "… ",
      h("button.link", { type: "button", onclick: () => element.replaceChildren(text) }, t("Show all")),
    );
  }
  return element;
}

const isFile = (value) =>
  Object.keys(value).sort().join() === "id,media_type,name,size" &&
  /^art_[a-s]{20}$/.test(value.id) &&
  typeof value.name === "string";

/** Objects as labelled rows, and text word for word: what someone approves must hide nothing. */
export function fields(value, depth = 0) {
  if (value === null) return h("div.text.muted", "null");
  if (!isObject(value) && !Array.isArray(value)) return exact(value === "" ? '""' : value, "div.text");
  if (isFile(value)) return h("div", { title: asText(value) }, fileChip(null, value));
  const entries = Object.entries(value);
  if (!entries.length) return h("div.text.muted", asText(value));
  if (depth > 2 || entries.length > MOST_PARTS) return exact(value);
  if (Array.isArray(value))
    return h(
      "ul.values",
      value.map((item) => h("li", fields(item, depth + 1))),
    );
  return h(
    "dl.pairs",
    entries.map(([key, part]) => [h("dt", key), h("dd", fields(part, depth + 1))]),
  );
}

/** An answer meant for reading. */
export const prose = (value) => (typeof value === "string" ? markdown(value) : fields(value));
