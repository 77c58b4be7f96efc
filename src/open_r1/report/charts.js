// The curves: drawing them, reading them by pointing, and zooming. charts.py has their numbers.
"use strict";

const { charts, runs: styles, phaseColours, lastStep } = JSON.parse(byId("chart-data").textContent);
const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [320, 176, 48, 310, 8, 154];
const SMOOTHED_FROM = 20; // points
const FAINT = 3; // a raw line must be nearer than a bold one by so much, for a click to mean it
const MARKS = [
  "M-3 0a3 3 0 1 0 6 0a3 3 0 1 0 -6 0", "M-3 -3h6v6h-6z", "M0 -4l4 7h-8z", "M0 -4l4 4l-4 4l-4 -4z", "M0 4l4 -7h-8z",
  "M-4 0h8M0 -4v8", "M-3 -3l6 6M3 -3l-6 6", "M-4 0l7 -4v8z", "M4 0l-7 -4v8z", "M-4 0h8M-2 -3.5l4 7M2 -3.5l-4 7",
];
const legend = byId("legend");
const tooltip = byId("tooltip");
const holders = [...document.querySelectorAll(".chart")];
const SVG = holders[0].querySelector("svg").namespaceURI;
let drawnState, endReading = () => {}; // of a tap, which no pointer leaves

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function stroke(run) {
  const { colour, dashes } = styles[run];
  // The solid line is the widest, so that it shows around and between the dashes of those that cover it.
  return { fill: "none", stroke: colour, "stroke-width": dashes.length || styles.length < 2 ? 1.8 : 3, "stroke-dasharray": dashes.join(" ") };
}

function mark(run, x, y) {
  return shape("path", { d: MARKS[run], transform: `translate(${x} ${y})`, fill: "white", stroke: styles[run].colour, "stroke-width": 1.5 });
}

function swatch({ run, phase }) {
  const parts = phase
    ? [shape("rect", { x: 11, width: 12, height: 12, fill: phaseColours[phase] })]
    : [shape("path", { d: "M0 6h34", ...stroke(run) }), mark(run, 17, 6)];
  return shape("svg", { class: "swatch", viewBox: "0 0 34 12" }, ...parts);
}

function written(value, chart, digits) {
  if (value === null) return "null";
  const number = +((chart.is_share ? 100 : 1) * value).toPrecision(digits);
  const isExtreme = number !== 0 && (Math.abs(number) < 1e-3 || Math.abs(number) >= 1e5);
  return `${isExtreme ? number.toExponential() : number}${chart.is_share ? "%" : ""}`;
}

function ticks(low, high, smallest = 0) {
  const rough = Math.max((high - low) / 5, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const size = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / size);
  return Array.from({ length: Math.floor(high / size) - first + 1 }, (_, place) => (first + place) * size);
}

// A centred mean, which does not lag. Gaps stay gaps.
function smoothed(values) {
  const reach = Math.floor(values.length / 20) + 1;
  const [sums, counts] = [[0], [0]];
  values.forEach((value, place) => (sums.push(sums[place] + (value ?? 0)), counts.push(counts[place] + (value !== null))));
  return values.map((value, place) => {
    const [start, end] = [Math.max(place - reach, 0), Math.min(place + reach + 1, values.length)];
    return value === null ? null : (sums[end] - sums[start]) / (counts[end] - counts[start]);
  });
}

// The series that the view shows, cut to its steps. `before` has the step that was logged before each.
function visible(chart, { from, to, hidden, means }) {
  const isWhole = ({ run }) => !styles[run].seeds.some((seed) => hidden.includes(seed));
  const averaged = means ? chart.means.filter(isWhole).map((series) => ({ ...series, isMean: true })) : [];
  const inAMean = averaged.flatMap(({ run }) => styles[run].seeds);
  return [...averaged, ...chart.series.filter(({ run }) => !inAMean.includes(run))]
    .filter(({ run, phase }) => phase || !hidden.includes(run))
    .map((series) => {
      const cut = (list) => list.filter((_, place) => from <= series.steps[place] && series.steps[place] <= to);
      const parts = { steps: series.steps, before: [0, ...series.steps.slice(0, -1)], values: series.values, low: series.low, high: series.high };
      return { ...series, ...Object.fromEntries(Object.entries(parts).map(([name, list]) => [name, cut(list)])) };
    })
    .filter(({ steps }) => steps.length);
}

function stacked(phases) {
  let low = phases[0]?.values.map(() => 0);
  return phases.map((series) => {
    const band = { low, high: low.map((base, place) => base + series.values[place]) };
    low = band.high;
    return { ...series, ...band };
  });
}

function verticalRange(chart, lines) {
  if (chart.is_share) return [-0.03, 1.03];
  const values = lines.flatMap(({ values, low, high }) => [...values, ...low, ...high]).filter((value) => value !== null);
  const [low, high] = values.length ? [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b))) : [0, 1];
  const span = 1.1 * (Math.max(high - low, chart.min_span, Math.abs(high) * 1e-3) || 1);
  return [(low + high - span) / 2, (low + high + span) / 2];
}

// Gives a series the values of its bold `line`.
function withLine(series, chart, smooths) {
  const isSmoothed = smooths && chart.kind === "smoothed" && series.steps.length >= SMOOTHED_FROM;
  return { ...series, line: isSmoothed ? smoothed(series.values) : series.values };
}

// The distance from a point to the curve through these values.
function distanceTo(point, steps, values, { x, y }) {
  return values.reduce((least, value, place) => {
    if (value === null) return least;
    const next = (values[place + 1] ?? null) === null ? place : place + 1;
    const [fromX, fromY] = [x(steps[place]) - point.x, y(value) - point.y];
    const [alongX, alongY] = [x(steps[next]) - x(steps[place]), y(values[next]) - y(value)];
    const share = Math.min(Math.max(-(fromX * alongX + fromY * alongY) / (alongX ** 2 + alongY ** 2 || 1), 0), 1);
    return Math.min(least, Math.hypot(fromX + share * alongX, fromY + share * alongY));
  }, Infinity);
}

function sharesOf(phases) {
  const sum = (values) => values.reduce((total, value) => total + value, 0);
  const whole = sum(phases.map(({ values }) => sum(values)));
  return phases.filter(({ values }) => sum(values) >= 0.005 * whole).map(({ phase, values }) => {
    const colour = element("i", "");
    colour.style.background = phaseColours[phase];
    return element("span", "key", colour, `${phase} ${Math.round((100 * sum(values)) / whole)}%`);
  });
}

function drawSeries(series, chart, { x, y }) {
  const { run, steps, values, line, low, high, phase } = series;
  const point = (list, place) => `${x(steps[place]).toFixed(1)} ${y(list[place]).toFixed(1)}`;
  const isKnown = (list, place) => (list[place] ?? null) !== null;
  const path = (list) => list.map((_, place) => (isKnown(list, place) ? (isKnown(list, place - 1) ? "L" : "M") + point(list, place) : "")).join("");
  const banded = high.map((_, place) => place).filter((place) => isKnown(high, place) && isKnown(low, place));
  const outline = [...banded.map((place) => point(high, place)), ...banded.reverse().map((place) => point(low, place))];
  const colour = phase ? phaseColours[phase] : styles[run].colour;
  const band = { d: `M${outline.join("L")}z`, fill: colour, stroke: colour, "stroke-width": steps.length > 1 ? 0 : 10, opacity: phase ? 1 : 0.12 };
  const parts = outline.length ? [shape("path", band)] : [];
  if (phase) return parts;

  if (line !== values) parts.push(shape("path", { d: path(values), fill: "none", stroke: colour, opacity: 0.25 }));
  parts.push(shape("path", { d: path(line), class: "line", ...stroke(run) }));
  // Each run's marks stand at other steps than the others', so that equal curves all show.
  const every = Math.max(Math.ceil(steps.length / 4), styles.length);
  const hasMark = (place) => (styles.length < 2 ? steps.length < SMOOTHED_FROM : place % every === Math.floor((run * every) / styles.length));
  const isAlone = (place) => !isKnown(line, place - 1) && !isKnown(line, place + 1);
  const places = line.map((_, place) => place).filter((place) => isKnown(line, place) && (hasMark(place) || isAlone(place)));
  return [...parts, ...places.map((place) => mark(run, x(steps[place]), y(line[place])))];
}

function drawChart(chart, shown) {
  const curves = visible(chart, shown).map((series) => withLine(series, chart, shown.smooths));
  const lines = chart.kind === "stacked" ? stacked(curves) : curves;
  const [low, high] = verticalRange(chart, lines);
  const margin = 0.02 * (shown.to - shown.from);
  const perStep = (RIGHT - LEFT) / (shown.to - shown.from + 2 * margin);
  const scales = {
    x: (step) => LEFT + (step - shown.from + margin) * perStep,
    y: (value) => BOTTOM - ((value - low) / (high - low)) * (BOTTOM - TOP),
    step: (x) => (x - LEFT) / perStep + shown.from - margin,
  };
  const grid = ticks(low, high).flatMap((value) => [
    shape("path", { d: `M${LEFT} ${scales.y(value)}H${RIGHT}`, stroke: "#eef2f6" }),
    shape("text", { x: LEFT - 5, y: scales.y(value) + 4, "text-anchor": "end" }, written(value, chart, 5)),
  ]);
  const steps = ticks(shown.from, shown.to, 1).map((step) => shape("text", { x: scales.x(step), y: HEIGHT - 6, "text-anchor": "middle" }, String(step)));
  const drawn = lines.flatMap((series) => drawSeries(series, chart, scales));
  const about = { class: "live", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", tabindex: 0, "aria-label": chart.title };
  const svg = shape("svg", about, ...grid, shape("path", { d: `M${LEFT} ${BOTTOM}H${RIGHT}`, stroke: "#cbd5e1" }), ...steps, ...drawn);
  if (lines.length) makeReadable(svg, chart, lines, scales, shown);
  return svg;
}

function readingOf(series, place, chart, step) {
  const [value, low, high] = [series.values[place], series.low[place] ?? null, series.high[place] ?? null];
  const interval = series.phase || high === null ? "" : ` (${written(low, chart, 3)} to ${written(high, chart, 3)})`;
  const number = written(value, chart, 4) + (series.isMean ? ` ± ${written(high - value, chart, 2)}` : interval);
  const name = series.phase ?? (series.isMean ? styles[series.run].nameOfSeeds : styles[series.run].name);
  const when = series.steps[place] === step ? null : element("span", "quiet", `at step ${series.steps[place]}`);
  return element("div", "", swatch(series), name, when, element("span", "number", number));
}

function makeReadable(svg, chart, lines, { x, y, step: stepAt }, shown) {
  const logged = [...new Set(lines.flatMap(({ steps }) => steps))].sort((a, b) => a - b);
  const nearest = (step) => logged.reduce((best, other) => (Math.abs(other - step) < Math.abs(best - step) ? other : best));
  const inChart = (event) => new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  // A run that logs less often gives the next step that it has, whose value covers this one.
  const at = (step) => lines.map((series) => [series, series.steps.findIndex((own) => own >= step)]).filter(([, place]) => place >= 0);
  const cursor = svg.appendChild(shape("g", {}));
  let current = null, dragStart = null, tapped = null;

  function read(step) {
    current = step;
    const dots = at(step).filter(([series, place]) => !series.phase && series.values[place] !== null);
    cursor.replaceChildren(
      shape("path", { d: `M${x(step)} ${TOP}V${BOTTOM}`, stroke: "#94a3b8" }),
      ...dots.map(([series, place]) => mark(series.run, x(series.steps[place]), y(series.values[place]))),
    );
    tooltip.replaceChildren(element("b", "", `Step ${step}`), ...at(step).map(([series, place]) => readingOf(series, place, chart, step)));
    tooltip.hidden = false;
    const corner = new DOMPoint(x(step), TOP).matrixTransform(svg.getScreenCTM());
    const fitsRight = corner.x + tooltip.offsetWidth + 24 < innerWidth;
    tooltip.style.left = `${Math.max(fitsRight ? corner.x + 12 : corner.x - 12 - tooltip.offsetWidth, 0)}px`;
    tooltip.style.top = `${Math.max(Math.min(corner.y, innerHeight - tooltip.offsetHeight), 0)}px`;
  }

  function leave() {
    cursor.replaceChildren();
    tooltip.hidden = true;
    tapped = null;
  }

  // The rollouts of the run whose curve is nearest. A logged value is the mean of all steps since the one before.
  function open(step, point) {
    const distance = ({ steps, line, values }) =>
      Math.min(distanceTo(point, steps, line, { x, y }), FAINT + distanceTo(point, steps, values, { x, y }));
    const [series, place] = at(step).reduce((best, other) => (distance(other[0]) < distance(best[0]) ? other : best));
    leave();
    const last = series.steps[place];
    globalThis.openStep?.(styles[series.run].name, chart.kind === "exact" ? last : series.before[place] + 1, last);
  }

  svg.onpointerdown = (event) => {
    if (event.button) return;
    dragStart = inChart(event).x;
    svg.setPointerCapture(event.pointerId);
  };
  svg.onpointermove = (event) => {
    const now = inChart(event).x;
    read(nearest(stepAt(now)));
    if (dragStart === null) return;
    const box = { x: Math.min(now, dragStart), y: TOP, width: Math.abs(now - dragStart), height: BOTTOM - TOP };
    cursor.append(shape("rect", { ...box, fill: "#2563eb", opacity: 0.1 }));
  };
  svg.onpointerup = (event) => {
    const [start, end] = [dragStart, inChart(event)];
    dragStart = null;
    if (start === null) return;
    if (Math.abs(end.x - start) < 5) {
      // A finger cannot point, so its first tap reads, and a second one there opens.
      if (event.pointerType !== "touch") return open(nearest(stepAt(end.x)), end);
      if (tapped && Math.abs(end.x - tapped.x) < 10) return open(tapped.step, end);
      tapped = { x: end.x, step: nearest(stepAt(end.x)) };
      endReading = leave;
      return read(tapped.step);
    }
    const from = Math.max(Math.floor(stepAt(Math.min(start, end.x))), shown.from);
    const to = Math.min(Math.ceil(stepAt(Math.max(start, end.x))), shown.to);
    leave();
    if (from < to) view.go({ from, to });
  };
  svg.onpointercancel = svg.onblur = () => ((dragStart = null), leave());
  svg.onpointerleave = (event) => event.pointerType === "touch" || svg.onblur();
  svg.onkeydown = (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move) read(logged[logged.indexOf(current) + move] ?? current ?? logged.at(-1));
    if (event.key === "Enter" && current !== null) open(current, { x: x(current), y: TOP });
  };
}

function showCharts(state) {
  const [from, to] = [parseInt(state.from), parseInt(state.to)];
  const shown = {
    ...(from < to ? { from, to } : { from: 0, to: lastStep }),
    hidden: (state.hide ?? "").split(",").filter(Boolean).map(Number),
    smooths: state.smooth !== "no",
    means: state.means === "yes",
  };
  if (JSON.stringify(shown) === drawnState) return;
  drawnState = JSON.stringify(shown);
  byId("unzoom").hidden = !(from < to);
  legend.elements.smooth.checked = shown.smooths;
  if (legend.elements.means) legend.elements.means.checked = shown.means;
  keys.forEach((key, run) => (key.control.checked = !shown.hidden.includes(run)));
  charts.forEach((chart, place) => {
    holders[place].replaceChildren(drawChart(chart, shown));
    if (chart.kind === "stacked") holders[place].nextElementSibling.replaceChildren(...sharesOf(visible(chart, shown)));
  });
}

const keys = [...legend.querySelectorAll("[data-run]")];
keys.forEach((key, run) => key.querySelector("i").replaceWith(swatch({ run })));
legend.oninput = () =>
  view.set({
    hide: keys.flatMap((key, run) => (key.control.checked ? [] : [run])).join(","),
    smooth: legend.elements.smooth.checked ? "" : "no",
    means: legend.elements.means?.checked ? "yes" : "",
  });
byId("unzoom").onclick = () => view.go({ from: "", to: "" });
addEventListener("touchmove", () => endReading());
view.listeners.push(showCharts);
