"use strict";

// Every text from the job goes through here or through textContent, so none is taken as markup.
function make(tag, attributes, ...children) {
  const drawn = ["svg", "line", "text", "polyline", "circle"].includes(tag);
  const node = drawn
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function short(value, digits = 4) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-4 || size >= 1e15)) return value.toExponential(1);
  const notation = size >= 1e4 ? "compact" : "standard";
  return value.toLocaleString("en", { notation, maximumSignificantDigits: digits });
}

// Round values, about `count` of them, that reach from `low` to `high` or beyond.
function ticks(low, high, count) {
  if (high - low <= Math.abs(high) * 1e-6) {
    const margin = Math.abs(high) / 20 || 1;
    [low, high] = [low - margin, high + margin];
  }
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.ceil(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

// A centred moving mean. It narrows towards both ends, so it never lags.
function smooth(points) {
  return points.map(([step], i) => {
    const reach = Math.floor(Math.min(i / 2, points.length - 1 - i, points.length / 30));
    const near = points.slice(i - reach, i + reach + 1);
    return [step, near.reduce((sum, [, value]) => sum + value, 0) / near.length];
  });
}

const FRAME = { width: 370, height: 160, left: 44, right: 356, top: 8, bottom: 140 };
const MAX_DOTS = 30;

// `series` is a list of {group, points, latest, isNoisy}; `marks` are the steps of losses and rollbacks.
function plot(title, series, lastStep, marks, fromZero) {
  const { width, height, left, right, top, bottom } = FRAME;
  const values = series.flatMap(({ points }) => points.map(([, value]) => value));
  const levels = ticks(Math.min(...values, fromZero ? 0 : Infinity), Math.max(...values), 5);
  const x = (step) => left + ((right - left) * step) / lastStep;
  const y = (value) => bottom - ((bottom - top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const svg = make("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${title} by step` });
  for (const level of levels) {
    svg.append(
      make("line", { class: "grid", x1: left, x2: right, y1: y(level), y2: y(level) }),
      make("text", { x: left - 6, y: y(level) + 4, "text-anchor": "end" }, short(level)),
    );
  }
  for (const step of ticks(0, lastStep, 5).filter((step) => step <= lastStep && Number.isInteger(step))) {
    svg.append(make("text", { x: x(step), y: height - 4, "text-anchor": "middle" }, short(step)));
  }
  for (const step of marks.filter((step) => step <= lastStep)) {
    svg.append(make("line", { class: "mark", x1: x(step), x2: x(step), y1: top, y2: bottom }));
  }
  const place = (points) => points.map(([step, value]) => [x(step).toFixed(1), y(value).toFixed(1)]);
  for (const { group, points, isNoisy } of series) {
    if (isNoisy) svg.append(make("polyline", { class: `raw ${group}`, points: place(points).join(" ") }));
    const placed = place(isNoisy ? smooth(points) : points);
    const dotted = group === "eval" && placed.length <= MAX_DOTS ? placed : placed.slice(-1);
    svg.append(
      make("polyline", { class: group, points: placed.join(" ") }),
      ...dotted.map(([cx, cy]) => make("circle", { class: group, cx, cy, r: 2.6 })),
    );
  }
  const keys = series.map(({ group, latest }) => make("span", { class: `key ${group}` }, `${group} ${short(latest)}`));
  return make("div", { class: "card", "data-plot": title }, make("h2", {}, title, make("span", {}, ...keys)), svg);
}

