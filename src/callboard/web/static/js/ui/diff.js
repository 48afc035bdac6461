import { h } from "./dom.js";

// Chinese has no spaces, so each of its characters is a word.
const WORDS = /(?:(?![\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}])[\p{L}\p{N}\p{M}_])+|\s+|[^]/gu;
const LINES = /[^\n]*\n|[^\n]+/g;
const MOST_CELLS = 4_000_000;

/** One text, with what left `before` struck out and what came in `after` marked. */
export function diff(before, after) {
  const runs = [];
  for (const [tag, text] of compare(before, after, WORDS)) {
    if (runs.at(-1)?.[0] === tag) runs.at(-1)[1] += text;
    else runs.push([tag, text]);
  }
  return h(
    "div.diff",
    runs.map(([tag, text]) => (tag ? h(tag, text) : text)),
  );
}

function compare(before, after, unit) {
  const [a, b] = [before.match(unit) ?? [], after.match(unit) ?? []];
  let [start, end] = [0, 0];
  const shorter = Math.min(a.length, b.length);
  while (start < shorter && a[start] === b[start]) start += 1;
  while (end < shorter - start && a.at(-1 - end) === b.at(-1 - end)) end += 1;
  const [old, fresh] = [a.slice(start, a.length - end), b.slice(start, b.length - end)];
  let middle;
  if (old.length * fresh.length <= MOST_CELLS) middle = align(old, fresh);
  else if (unit === WORDS) middle = compare(old.join(""), fresh.join(""), LINES);
  else
    middle = [
      ["del", old.join("")],
      ["ins", fresh.join("")],
    ];
  return [["", a.slice(0, start).join("")], ...middle, ["", a.slice(a.length - end).join("")]];
}

/** By the longest common subsequence. */
function align(a, b) {
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      common[i][j] = a[i] === b[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  const parts = [];
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    if (a[i] === b[j]) {
      parts.push(["", a[i++]]);
      j += 1;
    } else if (j === b.length || (i < a.length && common[i + 1][j] >= common[i][j + 1]))
      parts.push(["del", a[i++]]);
    else parts.push(["ins", b[j++]]);
  }
  return parts;
}
