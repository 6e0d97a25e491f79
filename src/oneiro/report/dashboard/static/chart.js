// Line charts against the iteration, as SVG at the size that they are shown.

import { brief, html, svg } from "./dom.js";

const MARGIN = { left: 50, right: 14, top: 8, bottom: 20 };
export const SMALL = { width: 260, height: 110 };

/** Round numbers between `low` and `high`: about `wanted` of them, at least `least` apart. */
function ticks(low, high, wanted, least = 0) {
  const rough = Math.max((high - low) / wanted, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step + 1e-9) - first + 1 }, (_, n) => (first + n) * step || 0);
}

function extent(series) {
  const values = series.flatMap(({ points }) => points.map(([, value]) => value));
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const room = Math.max(0.08 * (high - low), 0.02 * Math.abs(high)) || 1;
  return [low >= 0 ? Math.max(0, low - room) : low - room, high + room];
}

/**
 * A series has a `tone` and `points` of [iteration, value], and may have a `band` and `notes`.
 * `rightLabel` adds a second axis, and gives its label at each value of the first.
 */
export function chart(series, { title, width, height, last, range = extent(series), label = brief, rightLabel, unit = "" }) {
  const [low, high] = range;
  const right = rightLabel ? MARGIN.left : MARGIN.right + 2 * unit.length;
  const x = (iteration) => MARGIN.left + (iteration / last) * (width - MARGIN.left - right);
  const y = (value) => MARGIN.top + ((high - value) / (high - low)) * (height - MARGIN.top - MARGIN.bottom);
  const path = (points) => points.map(([at, value]) => `${x(at).toFixed(1)},${y(value).toFixed(1)}`).join(" ");

  const levels = ticks(low, high, 5).flatMap((value) => [
    svg("line", { x1: x(0), x2: x(last), y1: y(value), y2: y(value) }),
    svg("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, label(value)),
    ...(rightLabel ? [svg("text", { x: x(last) + 6, y: y(value) + 4 }, rightLabel(value))] : []),
  ]);
  const iterations = ticks(0, last, Math.max(2, width / 90), 1).map((at) =>
    svg("text", { x: x(at), y: height - 4, "text-anchor": "middle" }, at.toLocaleString("en") + unit));
  const lines = series.map(({ tone, points, band = [], notes }) => {
    const dotted = notes || points.length === 1 ? points : [];
    const outline = [...band.map(([at, least]) => [at, least]), ...band.map(([at, , most]) => [at, most]).reverse()];
    return svg("g", { class: tone },
      svg("polygon", { points: path(outline) }),
      svg("polyline", { points: path(points) }),
      dotted.map(([at, value], n) => svg("circle", { cx: x(at), cy: y(value), r: 3.5 }, svg("title", {}, notes?.[n] ?? ""))));
  });
  const frame = { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title };
  return svg("svg", frame, levels, iterations, lines);
}

/** With its title and its latest value above it. */
export function smallChart(title, series, { label = brief, ...options }) {
  return html("figure", {},
    html("figcaption", {}, title, html("b", {}, label(series[0].points.at(-1)[1]))),
    chart(series, { title, ...SMALL, label, ...options }));
}
