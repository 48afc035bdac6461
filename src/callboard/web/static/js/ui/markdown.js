// Markdown's blocks, as DOM nodes. HTML in the source has no meaning here, so it shows as text.

import { h } from "./dom.js";
import { inline } from "./markdown-inline.js";

const FENCE = /^ {0,3}(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;
const DEEPEST = 12;

export const markdown = (text) => h("div.markdown", blocks(text.split(/\r\n?|\n/), 0));

function blocks(lines, depth) {
  if (depth > DEEPEST) return [h("p", lines.join("\n"))];
  const nodes = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at += 1;
      continue;
    }
    const [node, end] = (readerAt(lines, at) ?? paragraph)(lines, at, depth);
    nodes.push(node);
    at = end;
  }
  return nodes;
}

/** A reader returns a block's node, and the number of the line after it. */
function readerAt(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [h("hr"), at + 1];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && isDivider(lines[at + 1] ?? "")) return table;
  return null;
}

function until(lines, at, ends) {
  while (at < lines.length && !ends(lines[at], at)) at += 1;
  return at;
}

function paragraph(lines, at) {
  const end = until(lines, at + 1, (line, index) => !line.trim() || readerAt(lines, index));
  return [h("p", inline(lines.slice(at, end).join("\n"))), end];
}

function code(lines, at) {
  const fence = FENCE.exec(lines[at])[1];
  const end = until(lines, at + 1, (line) => line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim()));
  return [h("pre", { tabindex: 0 }, h("code", lines.slice(at + 1, end).join("\n"))), end + 1];
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]);
  return [h(`h${Math.min(marks.length + 2, 6)}`, inline(text)), at + 1]; // below the page's own headings
}

function quote(lines, at, depth) {
  const end = until(lines, at, (line) => !QUOTE.test(line));
  const inside = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return [h("blockquote", blocks(inside, depth + 1)), end];
}

function list(lines, at, depth) {
  const [, margin, first] = ITEM.exec(lines[at]);
  const numbered = /\d/.test(first);
  const items = [];
  for (let match; (match = ITEM.exec(lines[at] ?? "")) && /\d/.test(match[2]) === numbered; ) {
    const end = until(lines, at + 1, (line) => line.trim() && line.search(/\S/) < margin.length + 2);
    const rest = lines
      .slice(at + 1, end)
      .map((line) => line.slice(Math.min(match[0].length, line.search(/\S|$/))));
    items.push(h("li", blocks([lines[at].slice(match[0].length), ...rest], depth + 1)));
    at = end;
  }
  return [numbered ? h("ol", { start: parseInt(first, 10) }, items) : h("ul", items), at];
}

function cells(line) {
  const inside = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inside.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

const isDivider = (line) => line.includes("|") && cells(line).every((cell) => /^:?-+:?$/.test(cell));

function table(lines, at) {
  const aligned = cells(lines[at + 1]).map(
    (cell) => cell.endsWith(":") && (cell.startsWith(":") ? "center" : "right"),
  );
  const row = (tag, line) =>
    h(
      "tr",
      cells(line).map((cell, index) => h(tag, { class: aligned[index] }, inline(cell))),
    );
  const end = until(lines, at + 2, (line) => !line.includes("|"));
  const body = lines.slice(at + 2, end).map((line) => row("td", line));
  return [h("div.scroll", h("table", h("thead", row("th", lines[at])), h("tbody", body))), end];
}
