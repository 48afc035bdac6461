// Places a directed graph in rows, top to bottom. Each edge gets a waypoint in every row that it
// crosses, so that neither it nor its label runs through a box.

const GAP = 22;
const ROW_GAP = 22;

/** Boxes are {id, width, height}, edges {from, to, width, height}, the size being the label's. Adds x, y and `points`. */
export function layout(boxes, edges) {
  const places = new Map(boxes.map((box) => [box.id, Object.assign(box, { above: [], below: [], row: 0 })]));
  const { order, backward } = sort(boxes, edges);
  const ends = (edge) =>
    (backward.has(edge) ? [edge.to, edge.from] : [edge.from, edge.to]).map((id) => places.get(id));
  for (const box of order) {
    for (const [upper, lower] of edges.map(ends))
      if (upper === box && lower !== box) lower.row = Math.max(lower.row, box.row + 2);
  }
  const rows = [];
  const put = (point) => (rows[point.row] ??= []).push(point);
  boxes.forEach(put);
  for (const edge of edges) {
    const [upper, lower] = ends(edge);
    const chain = [upper];
    for (let row = upper.row + 1; row < Math.max(lower.row, upper.row + 2); row++) {
      const size = chain.length === 1 ? { width: edge.width, height: edge.height } : { width: 0, height: 0 };
      chain.push({ row, above: [], below: [], ...size });
      put(chain.at(-1));
    }
    edge.labelAt = chain[1];
    if (lower !== upper) chain.push(lower);
    for (const [index, point] of chain.slice(1).entries()) {
      point.above.push(chain[index]);
      chain[index].below.push(point);
    }
    edge.points = backward.has(edge) && lower !== upper ? chain.reverse() : chain;
  }
  return arrange(rows.filter(Boolean));
}

/** Depth first: an edge to a box that is still being visited closes a loop, and is drawn upward. */
function sort(boxes, edges) {
  const [order, backward, open, seen] = [[], new Set(), new Set(), new Set()];
  function visit(box) {
    if (seen.has(box)) return;
    seen.add(box);
    open.add(box.id);
    for (const edge of edges.filter(({ from }) => from === box.id)) {
      if (open.has(edge.to)) backward.add(edge);
      else visit(boxes.find(({ id }) => id === edge.to));
    }
    open.delete(box.id);
    order.unshift(box);
  }
  boxes.filter((box) => !edges.some(({ to }) => to === box.id)).forEach(visit);
  boxes.forEach(visit);
  return { order, backward };
}

function arrange(rows) {
  for (const row of rows) spread(row, () => 0);
  for (let pass = 0; pass < 7; pass++) {
    const side = pass % 2 ? "below" : "above";
    const wish = (point) =>
      point[side].length ? point[side].reduce((sum, { x }) => sum + x, 0) / point[side].length : point.x;
    for (const row of pass % 2 ? rows.toReversed() : rows)
      spread(
        row.sort((a, b) => wish(a) - wish(b)),
        wish,
      );
  }
  const all = rows.flat();
  const left = Math.min(...all.map((point) => point.x - point.width / 2)) - GAP;
  let top = ROW_GAP;
  for (const row of rows) {
    const height = Math.max(...row.map((point) => point.height));
    for (const point of row)
      Object.assign(point, { x: point.x - left, y: top + height / 2, rowHeight: height });
    top += height + ROW_GAP;
  }
  return { width: Math.max(...all.map((point) => point.x + point.width / 2)) + GAP, height: top };
}

/** Each point as near its wish as its neighbours allow: the mean of packing from the left and from the right. */
function spread(row, wish) {
  const apart = (i) => (row[i - 1].width + row[i].width) / 2 + GAP;
  const [rightward, leftward] = [row.map(wish), row.map(wish)];
  for (let i = 1; i < row.length; i++) rightward[i] = Math.max(rightward[i], rightward[i - 1] + apart(i));
  for (let i = row.length - 1; i > 0; i--)
    leftward[i - 1] = Math.min(leftward[i - 1], leftward[i] - apart(i));
  row.forEach((point, i) => (point.x = (rightward[i] + leftward[i]) / 2));
}
