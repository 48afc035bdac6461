import { chinese } from "./chinese.js";
import { load } from "./settings.js";

export const language = () => load("language") ?? (navigator.language.startsWith("zh") ? "zh-CN" : "en");

/** A text in the reader's language. The English is the key, and {name} is filled from `values`. */
export function t(english, values = {}) {
  const text = language() === "zh-CN" && Object.hasOwn(chinese, english) ? chinese[english] : english;
  return text.replace(/\{(\w+)\}/g, (mark, name) => values[name] ?? mark);
}
