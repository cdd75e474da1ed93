// The graph, drawn in rows by each node's distance from the start.

import { svg } from "./dom.js";

const START = "__start__";
const [HEIGHT, ROW, GAP, MARGIN, LONGEST] = [30, 62, 18, 46, 26];

const labelOf = (name) => (name === START ? "start" : name.length > LONGEST ? `${name.slice(0, 11)}…${name.slice(12 - LONGEST)}` : name);
const widthOf = (name) => Math.max(64, labelOf(name).length * 7.4 + 24);

/** A router that may go anywhere is drawn with the edges that it has taken. */
function edgesOf(outline, taken) {
  const names = Object.keys(outline);
  return new Map(names.map((from) => [from, (outline[from] ?? names.filter((to) => taken.has(JSON.stringify([from, to])))).filter((to) => names.includes(to))]));
}

function rowsOf(edges) {
  const [order, seen] = [[], new Set()];
  const visit = (name) => {
    if (seen.has(name)) return;
    seen.add(name);
    edges.get(name).forEach(visit);
    order.unshift(name);
  };
  if (edges.has(START)) visit(START);
  const reached = order.splice(0);
  [...edges.keys()].forEach(visit);
  const depth = new Map();
  for (const group of [reached, order]) {
    const first = Math.max(-1, ...depth.values()) + 1;
    group.forEach((name, at) => {
      const above = group.slice(0, at).filter((from) => edges.get(from).includes(name));
      depth.set(name, Math.max(first, ...above.map((from) => depth.get(from) + 1)));
    });
  }
  const rows = [];
  for (const [name, row] of depth) (rows[row] ??= []).push(name);
  return rows;
}

function curve(from, to, places) {
  if (to.y - from.y === ROW) {
    const [top, bottom] = [from.y + HEIGHT / 2, to.y - HEIGHT / 2 - 2];
    return `M${from.x} ${top}C${from.x} ${top + 16} ${to.x} ${bottom - 16} ${to.x} ${bottom}`;
  }
  const side = to.y > from.y ? -1 : 1; // one that skips a row goes round the left, and one that loops the right
  const [start, end] = [from.x + (side * from.width) / 2, to.x + side * (to.width / 2 + 2)];
  const between = places.filter(({ y }) => (y - from.y) * (y - to.y) < 0);
  // A curve reaches three quarters of the way to its control points.
  const clear = Math.max(...between.map(({ x, width }) => (4 * (side * x + width / 2 + 12) - (side * (start + end)) / 2) / 3));
  const out = side * Math.max(side * start + MARGIN, side * end + MARGIN, clear);
  const spread = from === to ? 8 : 0;
  return `M${start} ${from.y + spread}C${out} ${from.y + spread} ${out} ${to.y - spread} ${end} ${to.y - spread}`;
}

/** `current` maps the nodes that the thread is at to their states. */
export function drawGraph(outline, live, current) {
  const edges = edgesOf(outline, live.taken);
  const rows = rowsOf(edges);
  const spans = rows.map((row) => row.reduce((sum, name) => sum + widthOf(name) + GAP, -GAP));
  const [width, height] = [Math.max(...spans) + 2 * MARGIN, rows.length * ROW - ROW + HEIGHT + 8];
  const places = new Map();
  rows.forEach((row, at) => {
    let left = (width - spans[at]) / 2;
    for (const name of row) {
      places.set(name, { x: left + widthOf(name) / 2, y: at * ROW + HEIGHT / 2 + 4, width: widthOf(name) });
      left += widthOf(name) + GAP;
    }
  });
  const lines = [...edges].flatMap(([from, targets]) =>
    targets.map((to) => {
      const kind = live.taken.has(JSON.stringify([from, to])) ? "edge taken" : "edge";
      return svg("path", { class: kind, d: curve(places.get(from), places.get(to), [...places.values()]), "marker-end": "url(#arrow)" });
    }),
  );
  const boxes = [...places].map(([name, { x, y, width }]) =>
    svg(
      "g",
      { class: `node ${current.get(name) ?? (name === START || live.visited.has(name) ? "visited" : "")}`, "aria-current": current.has(name) && "step" },
      svg("title", {}, name),
      svg("rect", { x: x - width / 2, y: y - HEIGHT / 2, width, height: HEIGHT, rx: name === START ? HEIGHT / 2 : 7 }),
      svg("text", { x, y }, labelOf(name)),
    ),
  );
  const arrow = svg("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 6, refY: 4, markerWidth: 5, markerHeight: 5, orient: "auto" }, svg("path", { d: "M0 0L8 4L0 8z" }));
  const label = current.size ? `The graph. It is at ${[...current.keys()].join(", ")}.` : "The graph.";
  return svg("svg", { viewBox: `0 0 ${width} ${height}`, width, height, role: "img", "aria-label": label }, arrow, lines, boxes);
}
