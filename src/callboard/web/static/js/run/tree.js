// Steps as a tree with a timeline. Only the rows in view exist, so a long run opens as fast as a short one.

import { fill, h, oncePerFrame } from "../ui/dom.js";
import { duration } from "../ui/format.js";
import { icon, stepIcon } from "../ui/icons.js";
import { t } from "../ui/language.js";
import { timeScale } from "./timeline.js";

const ROW = 32; // pixels, as in run.css
const SPARE = 10;

export function stepTree(onChoose) {
  const sheet = h("div.sheet");
  const element = h(
    "div.tree",
    { role: "tree", tabindex: 0, "aria-label": t("Steps"), onkeydown, onscroll: oncePerFrame(draw) },
    sheet,
  );
  const folded = new Set();
  let [roots, rows, chosen, span, drawn] = [[], [], null, null, null];
  let revealed = false;

  function update(steps, path) {
    const nodes = steps.map((step, index) => ({ ...step, index, children: [] }));
    roots = [];
    for (const node of nodes) {
      node.above = nodes[node.parent];
      node.depth = node.above ? node.above.depth + 1 : 0;
      (node.above?.children ?? roots).push(node);
    }
    chosen = nodes.find((node) => node.path === path);
    span = timeScale(nodes);
    list();
  }

  function list() {
    rows = [];
    const add = (node) => {
      rows.push(node);
      if (!folded.has(node.path)) node.children.forEach(add);
    };
    roots.forEach(add);
    sheet.style.height = `${rows.length * ROW}px`;
    draw(true);
  }

  function draw(isChanged) {
    const first = Math.max(0, Math.floor(element.scrollTop / ROW) - SPARE);
    if (first === drawn && !isChanged) return;
    drawn = first;
    sheet.style.paddingTop = `${first * ROW}px`;
    fill(sheet, rows.slice(first, first + Math.ceil(innerHeight / ROW) + 2 * SPARE).map(row));
    element.setAttribute("aria-activedescendant", chosen ? `step-${chosen.index}` : "");
  }

  function row(node) {
    const [from, to] = span(node);
    const [turn, name, aside] = node.name.match(/^(turn:\d+\/)?(.*?)(?:~(question|heard):\w+)?$/s).slice(1);
    const expanded = node.children.length ? !folded.has(node.path) : null;
    const onclick = (event) =>
      event.target.closest(".fold") && expanded !== null ? fold(node, expanded) : choose(node, true);
    return h(
      "div.step",
      {
        id: `step-${node.index}`,
        role: "treeitem",
        class: node.status,
        "data-type": node.type,
        "aria-level": node.depth + 1,
        "aria-expanded": expanded,
        "aria-selected": node === chosen,
        onclick,
      },
      h(
        "div.name",
        { "--depth": node.depth, title: node.path },
        h("span.fold", expanded !== null && icon("next")),
        stepIcon(node.type),
        h("span.clip", turn && h("span.muted", turn), name, aside && h("span.muted", ` · ${aside}`)),
      ),
      h("div.track", h("span", { "--from": from, "--to": to })),
      h(
        "div.right.took",
        { waiting: t("Waiting"), failed: node.rule ? t("Refused") : t("Failed"), cancelled: t("Cancelled") }[
          node.status
        ] ??
          (node.type !== "message" && duration(node.seconds)),
      ),
    );
  }

  function fold(node, isFolded) {
    folded[isFolded ? "add" : "delete"](node.path);
    list();
  }

  function reveal() {
    const top = rows.indexOf(chosen) * ROW;
    element.scrollTop = Math.min(top, Math.max(element.scrollTop, top + 2 * ROW - element.clientHeight));
    draw(true);
  }

  function choose(node, isOpened = false) {
    if (!node) return;
    chosen = node;
    reveal();
    onChoose(node, isOpened);
  }

  function onkeydown(event) {
    const at = rows.indexOf(chosen);
    const move = (by) => () => choose(rows[Math.max(0, Math.min(rows.length - 1, at + by))]);
    const page = Math.floor(element.clientHeight / ROW);
    const isOpen = chosen?.children.length && !folded.has(chosen.path);
    const action = {
      ArrowDown: move(1),
      ArrowUp: move(-1),
      PageDown: move(page),
      PageUp: move(-page),
      Home: move(-Infinity),
      End: move(Infinity),
      ArrowRight: isOpen || !chosen ? move(1) : () => fold(chosen, false),
      ArrowLeft: () => (isOpen ? fold(chosen, true) : choose(chosen?.above)),
      Enter: () => choose(chosen, true),
    }[event.key];
    if (!action || event.altKey || event.metaKey) return;
    event.preventDefault();
    action();
  }

  // It has no height, and so cannot scroll, until it is on the page.
  new ResizeObserver(() => {
    if (revealed || !element.clientHeight) return draw(true);
    revealed = true;
    reveal();
  }).observe(element);
  return { element, update };
}
