// A graph as SVG. A frame's contents are laid out first, and it then counts as one box among its neighbours.

import { svg } from "../ui/dom.js";
import { oneLine } from "../ui/format.js";
import { stepIcon } from "../ui/icons.js";
import { t } from "../ui/language.js";
import { layout } from "./layout.js";

const TITLE = 22;
const LINE = 17;
const DOTS = new Set(["start", "end"]);
const TONES = { failed: "bad", waiting: "warn", cancelled: "" };
const ruler = document.createElement("canvas").getContext("2d");

function widthOf(text, size) {
  ruler.font = `500 ${size}px ${getComputedStyle(document.body).fontFamily}`;
  return ruler.measureText(text).width;
}

/** `actionOf(node)` gives what a click on the node does, if anything. */
export function drawGraph({ nodes, edges }, actionOf = () => null) {
  const byId = new Map(nodes.map((node) => [node.id, node]));
  const lineage = (id) => (byId.has(id) ? [...lineage(byId.get(id).parent), id] : []);
  const links = edges
    .filter((edge) => byId.has(edge.source) && byId.has(edge.target))
    .map((edge) => {
      // An edge across a frame's border is drawn to the frame.
      const [from, to] = [lineage(edge.source), lineage(edge.target)];
      let level = 0;
      while (from[level] === to[level] && level < Math.min(from.length, to.length) - 1) level += 1;
      return { ...edge, from: from[level], to: to[level], frame: from[level - 1] ?? null };
    });

  function drawLevel(frame) {
    const boxes = nodes.filter((node) => (node.parent ?? null) === frame).map(measure);
    const inside = bundled(links.filter((link) => link.frame === frame));
    if (!boxes.length) return null;
    const size = layout(boxes, inside);
    inside.sort((a, b) => Boolean(a.taken) - Boolean(b.taken));
    return { ...size, parts: [inside.map(drawEdge), boxes.map((box) => drawBox(box, actionOf(box)))] };
  }

  function measure(node) {
    const [title, caption] = [
      oneLine(node.name, 32) + (node.visits > 1 ? ` ×${node.visits}` : ""),
      oneLine(node.note, 36),
    ];
    const inner = node.frame && drawLevel(node.id);
    if (inner)
      return {
        ...node,
        title: [title, caption].filter(Boolean).join(" · "),
        inner,
        width: Math.max(inner.width, widthOf(`${title} · ${caption}`, 13) + 28),
        height: inner.height + TITLE,
      };
    if (DOTS.has(node.kind)) return { ...node, width: 14, height: 14 };
    const pictured = !["state", "junction"].includes(node.kind);
    const width = Math.max(widthOf(title, 13), widthOf(caption, 11)) + (pictured ? 52 : 28);
    return { ...node, title, caption, pictured, width, height: caption ? 48 : 36 };
  }

  const { width, height, parts } = drawLevel(null) ?? { width: 0, height: 0 };
  return svg(
    "svg.graph",
    {
      viewBox: `0 0 ${width} ${height}`,
      width,
      "--width": `${width}px`,
      role: "group",
      "aria-label": t("Graph"),
    },
    parts,
  );
}

/** Edges between the same two boxes become one, with a line of text for each. */
function bundled(links) {
  const bundles = new Map();
  for (const link of links) {
    const key = JSON.stringify([link.from, link.to]);
    const bundle = bundles.get(key) ?? {
      from: link.from,
      to: link.to,
      taken: false,
      lines: [],
      width: 0,
      height: 0,
    };
    bundles.set(key, bundle);
    bundle.taken ||= link.taken;
    const text = oneLine(
      link.label ||
        (links.some((other) => other.from === link.from && other.to === link.to && other.label)
          ? t("otherwise")
          : ""),
      30,
    );
    if (!text) continue;
    bundle.lines.push({ ...link, text });
    bundle.width = Math.max(bundle.width, widthOf(text, 11.5) + 12);
    bundle.height += LINE;
  }
  return [...bundles.values()];
}

function drawBox(box, action) {
  const { width, height, inner } = box;
  const attributes = {
    class: box.status ? `visited ${TONES[box.status] ?? "accent"}` : "",
    transform: `translate(${box.x - width / 2} ${box.y - height / 2})`,
  };
  if (DOTS.has(box.kind))
    return svg("g.end", attributes, svg("title", box.name), svg("circle", { cx: 7, cy: 7, r: 6 }));
  if (inner) {
    const content = svg("g", { transform: `translate(${(width - inner.width) / 2} ${TITLE})` }, inner.parts);
    return svg(
      "g.frame",
      attributes,
      svg("rect", { width, height, rx: 12 }),
      svg("text", { x: 14, y: 18 }, box.title),
      content,
    );
  }
  const onkeydown = (event) => ["Enter", " "].includes(event.key) && action();
  const picture =
    box.pictured &&
    svg(
      "g.icon",
      { transform: `translate(12 ${height / 2 - 8}) scale(0.667)` },
      stepIcon(box.kind).firstChild,
    );
  const x = box.pictured ? 36 : 14;
  return svg(
    "g.node",
    { ...attributes, ...(action && { role: "link", tabindex: 0, onclick: action, onkeydown }) },
    svg("title", [box.name, box.note].filter(Boolean).join("\n")),
    svg("rect", { width, height, rx: box.pictured ? 8 : 18 }),
    picture,
    svg("text", { x, y: box.caption ? 17 : height / 2 }, box.title),
    box.caption && svg("text.caption", { x, y: 33 }, box.caption),
  );
}

function drawEdge({ points, labelAt, lines, width, height, taken, from, to }) {
  const [first, last] = [points[0], points.at(-1)];
  // Edges leave and reach a box at different places, each on the side of its next waypoint.
  const port = (box, toward) => {
    const reach = Math.max(0, box.width / 2 - 16);
    return [
      box.x + Math.max(-reach, Math.min(reach, (toward.x - box.x) / 4)),
      box.y + (Math.sign(toward.y - box.y) * box.height) / 2,
    ];
  };
  let route;
  if (from === to) {
    const [x, y] = port(first, last);
    route = [
      [x - 8, y],
      [last.x - 8, last.y - height / 2],
      [last.x + 8, last.y - height / 2],
      [x + 8, y],
    ];
  } else {
    const way = Math.sign(last.y - first.y);
    const through = points.slice(1, -1).flatMap(({ x, y, rowHeight }) =>
      rowHeight > 20
        ? [
            [x, y - (way * rowHeight) / 2],
            [x, y + (way * rowHeight) / 2],
          ]
        : [[x, y]],
    );
    route = [port(first, points[1]), ...through, port(last, points.at(-2))];
  }
  const [tipX, tipY] = route.at(-1);
  const back = Math.sign(route.at(-2)[1] - tipY) * 7;
  route[route.length - 1] = [tipX, tipY + back];
  const curves = route.slice(1).map(([x, y], index) => {
    const [lastX, lastY] = route[index];
    return `C${lastX} ${(lastY + y) / 2} ${x} ${(lastY + y) / 2} ${x} ${y}`;
  });
  return svg(
    "g.edge",
    { class: taken && "taken" },
    svg("path", { d: `M${route[0].join(" ")}${curves.join("")}` }),
    svg("polygon", { points: `${tipX},${tipY} ${tipX - 4},${tipY + back} ${tipX + 4},${tipY + back}` }),
    svg("rect", { x: labelAt.x - width / 2, y: labelAt.y - height / 2, width, height, rx: 5 }),
    lines.map((line, index) =>
      svg(
        "text",
        { class: line.taken && "taken", x: labelAt.x, y: labelAt.y - height / 2 + (index + 0.5) * LINE },
        svg("title", line.label),
        line.text,
      ),
    ),
  );
}
