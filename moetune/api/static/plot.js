// A plot of latency, on a logarithmic scale.

import { html, svg } from "./elements.js";
import { number } from "./format.js";

const MIN_WIDTH = 260, MAX_WIDTH = 640, PAGE_MARGINS = 50, TICK_SPACING = 42;
const HEIGHT = 290, LEFT = 60, RIGHT = 22, TOP = 12, BOTTOM = 42;

// Round values that span [low, high]: powers of two for token counts, else 1, 2 and 5 times ten.
function ticks(low, high, kind, room) {
  if (kind === "log2") {
    const first = Math.ceil(Math.log2(low)), count = Math.floor(Math.log2(high)) - first + 1;
    const step = Math.ceil(count / room);
    if (count < 2) return [low, high];
    return Array.from({ length: Math.ceil(count / step) }, (_, i) => 2 ** (first + i * step));
  }
  if (kind === "log" && high / low > 5) {
    const decades = Array.from({ length: 14 }, (_, i) => 10 ** (i - 2));
    const multiples = high / low > 1000 ? [1] : [1, 2, 5];
    return decades.flatMap((d) => multiples.map((m) => m * d)).filter((v) => v >= low && v <= high);
  }
  const rough = Math.max((high - low) / 6, kind === "count" ? 1 : 0.1);
  const decade = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((m) => m * decade).find((s) => s >= rough);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

function axis(values, kind, from, to, margin) {
  const low = Math.min(...values) / margin, high = Math.max(...values) * margin;
  const warp = kind === "count" ? (value) => value : Math.log;
  const share = (value) => (low === high ? 0.5 : (warp(value) - warp(low)) / (warp(high) - warp(low)));
  const room = Math.floor(Math.abs(to - from) / TICK_SPACING);
  return { at: (value) => from + share(value) * (to - from), ticks: ticks(low, high, kind, room) };
}

// Each series has a name, a style, points {x, y, tip}, and `line` or `dots` or both.
// A point with no y, such as a failed trial, is drawn on the upper edge.
export function plot(allSeries, xLabel, xKind) {
  // On a narrow screen the plot is drawn narrower, since shrinking it would shrink its text.
  const width = Math.max(MIN_WIDTH, Math.min(MAX_WIDTH, document.documentElement.clientWidth - PAGE_MARGINS));
  const series = allSeries.filter((one) => one.points.length);
  const points = series.flatMap((one) => one.points);
  const times = points.map((p) => p.y).filter((value) => value != null);
  const x = axis(points.map((p) => p.x), xKind, LEFT + 10, width - RIGHT, 1);
  const y = axis(times, "log", HEIGHT - BOTTOM, TOP + 8, 1.06);
  const place = (p) => [x.at(p.x), p.y == null ? TOP : y.at(p.y)];
  const label = (text, attributes) => svg("text", { "text-anchor": "middle", ...attributes }, text);
  const digits = y.ticks.every(Number.isInteger) ? 0 : 1;
  const frame = [
    ...y.ticks.flatMap((v) => [
      svg("line", { class: "grid", x1: LEFT, x2: width - RIGHT, y1: y.at(v), y2: y.at(v) }),
      label(number(v, digits), { x: LEFT - 6, y: y.at(v) + 4, "text-anchor": "end" }),
    ]),
    ...x.ticks.map((v) => label(v, { x: x.at(v), y: HEIGHT - BOTTOM + 18 })),
    label(xLabel, { x: (LEFT + width - RIGHT) / 2, y: HEIGHT - 6 }),
    label("latency, µs", { transform: `translate(11 ${(HEIGHT - BOTTOM) / 2}) rotate(-90)` }),
  ];
  const dot = (p) => svg("circle", { cx: place(p)[0], cy: place(p)[1], r: 3.5 }, svg("title", {}, p.tip));
  const marks = series.map((one) =>
    svg("g", { class: one.style },
      one.line ? svg("polyline", { points: one.points.map(place).join(" ") }) : null,
      one.dots ? one.points.map(dot) : null));
  const attributes = { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": `latency against ${xLabel}` };
  return [
    svg("svg", attributes, frame, marks),
    html("div", { class: "legend" }, series.map((one) => html("span", { class: one.style }, one.name))),
  ];
}
