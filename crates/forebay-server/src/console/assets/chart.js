// Line charts in inline SVG. Lines stretch with the page; text does not.

import { h, patch, svg } from "./dom.js";
import { short, span, unitOf } from "./format.js";

/** Beside a far greater limit, the line would lie flat on the axis. */
const LIMIT_SHOWN_WITHIN = 20;
/** A drag over less of the width than this is a click. */
const DRAG_SHARE_MIN = 0.01;

/** The least round number that is not below `value`, and whose half is round too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

function roundUpSeconds(seconds) {
  const inUnitOf = (rounded) => unitOf(rounded)[1] * roundUp(seconds / unitOf(rounded)[1]);
  // Rounding up may reach the next unit, in which the result must be round too.
  return inUnitOf(inUnitOf(seconds));
}

export const COUNTS = { top: (peak) => roundUp(Math.max(peak, 2)), label: short };
export const RATES = { top: (peak) => roundUp(peak || 2), label: short };
const SECONDS = { top: (peak) => roundUpSeconds(Math.max(peak, 1)), label: span };
export const SHORT_SECONDS = { top: (peak) => roundUpSeconds(Math.max(peak, 0.002)), label: span };

const percent = (share) => `${(share * 100).toFixed(2)}%`;
const within = (share) => Math.min(1, Math.max(0, share));
const rule = (selector, y) => svg(selector, { x1: 0, x2: "100%", y1: percent(y), y2: percent(y) });
const band = (one, other) => ({ x: percent(Math.min(one, other)), width: percent(Math.abs(other - one)) });

/** Splits the points wherever a gap lies between two, or one has no value. */
function runs({ points, at, gaps = [] }, value) {
  const middles = gaps.map(([from, to]) => (from + to) / 2);
  const found = [];
  let before;
  for (const point of points) {
    const isApart = !before || middles.some((middle) => at(before) < middle && middle <= at(point));
    before = value(point) === null ? undefined : point;
    if (before && isApart) found.push([]);
    if (before) found.at(-1).push(point);
  }
  return found;
}

function drawLine({ value, tone, isFilled }, spec, x, y) {
  const draw = (points) => {
    // A lone point is a line of no length, which shows as a dot.
    const path = (points.length > 1 ? points : [points[0], points[0]])
      .map((point) => `${x(point).toFixed(4)},${y(value(point)).toFixed(4)}`)
      .join(" ");
    const area = isFilled && svg("polygon.area", { points: `${x(points[0])},1 ${path} ${x(points.at(-1))},1` });
    return [area, svg("polyline.line", { points: path })];
  };
  return svg("g.series", { class: tone }, runs(spec, value).map(draw));
}

function reading({ points, lines, at, time, gaps = [] }, moment) {
  if (points.length === 0 || gaps.some(([from, to]) => from < moment && moment < to))
    return `${time(moment)}\nno record`;
  const distance = (point) => Math.abs(at(point) - moment);
  const point = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
  const values = lines
    .filter((line) => line.value(point) !== null)
    .map((line) => `${line.name} ${line.format(line.value(point))}`);
  return [time(at(point)), ...values].join("\n");
}

/** Pointing reads the values, and dragging zooms. A drag is kept in the page, since a refresh replaces the handlers. */
function pointerHandlers(spec) {
  const moment = (share) => spec.from + share * (spec.to - spec.from);
  const handler = (handle) => (event) => {
    const plot = event.currentTarget;
    const { left, width } = plot.getBoundingClientRect();
    const [cursor, readout] = [plot.querySelector(".cursor"), plot.parentNode.querySelector(".readout")];
    handle({ event, plot, cursor, readout, share: within((event.clientX - left) / width) });
  };
  return {
    onpointerdown: handler(({ event, plot, cursor, share }) => {
      if (!spec.zoom || event.button !== 0) return;
      cursor.dataset.start = share;
      plot.setPointerCapture(event.pointerId);
    }),
    onpointermove: handler(({ cursor, readout, share }) => {
      const start = Number(cursor.dataset.start ?? share + 0.001);
      for (const [name, value] of Object.entries(band(start, share))) cursor.setAttribute(name, value);
      readout.dataset.side = share < 0.5 ? "right" : "left";
      patch(readout, reading(spec, moment(share)));
    }),
    onpointerup: handler(({ cursor, share }) => {
      const start = Number(cursor.dataset.start ?? share);
      delete cursor.dataset.start;
      if (Math.abs(share - start) >= DRAG_SHARE_MIN)
        spec.zoom(moment(Math.min(start, share)), moment(Math.max(start, share)));
    }),
    onpointerleave: handler(({ cursor, readout }) => {
      delete cursor.dataset.start;
      cursor.setAttribute("width", 0);
      patch(readout);
    }),
  };
}

function legend({ lines, points, limit, scale }, showsLimit) {
  const figure = (line) => line.summary ?? line.format(line.value(points.at(-1)));
  const key = (look, name, value, note) => h("li.key", { class: look }, h("span", name, " ", h("b", value), note));
  return h(
    "ul.legend",
    lines.map((line) => key(line.tone, line.name, figure(line))),
    limit && key("limit critical", limit.name, scale.label(limit.value), !showsLimit && ", off the chart"),
  );
}

/**
 * Draws each of `lines` through `points`, between the moments `from` and `to`; `at(point)` gives a point's moment and
 * `time` names one. The legend has each line's `summary`, or else its last value. The rest is optional: `limit` is a
 * level to compare with, no line crosses one of the `gaps`, `marks` flag moments, and a drag calls `zoom(from, to)`.
 */
export function chart(spec) {
  const { title, points, lines, at, from, to, time, scale, limit, gaps = [], marks = [] } = spec;
  const peak = Math.max(0, ...lines.flatMap((line) => points.map(line.value)));
  const showsLimit = limit && limit.value <= Math.max(peak, 30) * LIMIT_SHOWN_WITHIN;
  const top = scale.top(Math.max(peak, showsLimit ? limit.value * 1.05 : 0));
  const share = (moment) => within((moment - from) / (to - from || 1));
  const y = (value) => 1 - value / top;
  const level = (share) => [
    rule("line.grid", 1 - share),
    svg("text.level", { x: -8, y: percent(1 - share), dy: 4 }, scale.label(top * share)),
  ];
  const moment = (anchor, index) =>
    svg(
      "text.moment",
      { x: percent(index / 2), y: "100%", dy: 20, "text-anchor": anchor },
      time(from + ((to - from) * index) / 2),
    );
  const mark = ({ at, tone, text }) =>
    svg("circle.flag", { class: tone, r: 3.5, cx: percent(share(at)), cy: -8 }, svg("title", text));
  const plot = svg(
    "svg.plot",
    { role: "img", "aria-label": `${title}; the peak is ${scale.label(peak)}`, ...pointerHandlers(spec) },
    gaps.map(([from, to]) => svg("rect.gap", { ...band(share(from), share(to)), height: "100%" })),
    [0, 0.5, 1].map(level),
    ["start", "middle", "end"].map(moment),
    svg(
      "svg.lines",
      { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
      lines.map((line) => drawLine(line, spec, (point) => share(at(point)), y)),
    ),
    showsLimit && rule("line.limit.critical", y(limit.value)),
    marks.map(mark),
    svg("rect.cursor", { "data-fixed": true, height: "100%" }),
  );
  const readout = h("p.readout", { "data-fixed": true, "aria-hidden": "true" });
  return h("figure.chart.card", h("figcaption", h("h3", title), legend(spec, showsLimit)), plot, readout);
}

export function lagChart(axis, lag, retentionSeconds, summary) {
  return chart({
    ...axis,
    title: "Lag against retention",
    scale: SECONDS,
    lines: [{ name: "oldest", value: lag, format: span, tone: "info", isFilled: true, summary }],
    limit: retentionSeconds !== null && { name: "retention", value: retentionSeconds },
  });
}
