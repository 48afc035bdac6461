import { h } from "./dom.js";
import { isObject } from "./json.js";
import { language, t } from "./language.js";

const UNKNOWN = "–";
const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
  ["second", 1],
];

export const now = () => Date.now() / 1000;

export const number = (value) => (value == null ? UNKNOWN : value.toLocaleString("en"));

/** An unknown price is never shown as zero. */
export function cost(dollars) {
  if (dollars == null) return UNKNOWN;
  if (dollars > 0 && dollars < 0.0001) return "<$0.0001";
  return `$${dollars.toFixed(dollars === 0 || dollars >= 1 ? 2 : 4)}`;
}

export function tokens(usage) {
  if (usage.input_tokens === null || usage.output_tokens === null) return UNKNOWN;
  return `${number(usage.input_tokens ?? 0)} → ${number(usage.output_tokens ?? 0)}`;
}

export function duration(seconds) {
  if (seconds == null) return "";
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  if (seconds < 3600) return `${(seconds / 60).toFixed(1)} min`;
  return seconds < 86400 ? `${(seconds / 3600).toFixed(1)} h` : `${(seconds / 86400).toFixed(1)} d`;
}

/** A length of time in its largest unit, such as "2.5 days". */
export function span(seconds) {
  const [unit, length] = UNITS.find(([, length]) => seconds >= length) ?? UNITS.at(-1);
  const format = { style: "unit", unit, unitDisplay: "long", maximumFractionDigits: length > 60 ? 1 : 0 };
  return (seconds / length).toLocaleString(language(), format);
}

export function size(bytes) {
  if (bytes < 1000) return `${bytes} B`;
  return bytes < 1e6 ? `${(bytes / 1000).toFixed(1)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

export function dateTime(at) {
  return new Date(at * 1000).toLocaleString(language(), {
    dateStyle: "medium",
    timeStyle: "medium",
    hourCycle: "h23",
  });
}

export function relative(at) {
  const gap = at - now();
  if (gap <= 1 && gap > -60) return t("just now");
  const [unit, length] = UNITS.find(([, length]) => Math.abs(gap) >= length);
  return new Intl.RelativeTimeFormat(language()).format(Math.round(gap / length), unit);
}

/** "3 minutes ago", which `refreshTimes` keeps true. */
export const time = (at) => h("time", { title: dateTime(at), "data-at": at }, relative(at));

export function refreshTimes() {
  for (const element of document.querySelectorAll("time[data-at]"))
    element.textContent = relative(+element.dataset.at);
}

export function oneLine(value, length = 160) {
  const plain = (part) => (typeof part === "string" ? part : (JSON.stringify(part) ?? ""));
  const whole = isObject(value)
    ? Object.entries(value)
        .map(([key, part]) => `${key}: ${plain(part)}`)
        .join(", ")
    : plain(value ?? "");
  const letters = [
    ...whole
      .slice(0, length * 4)
      .replace(/\s+/g, " ")
      .trim(),
  ];
  return letters.length > length ? `${letters.slice(0, length).join("")}…` : letters.join("");
}
