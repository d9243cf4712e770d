// The SVG chart of one taxon over time.
//
// A point has `period` and `isModelChange`, and the values `raw`, `corrected`, `low` and `high`, each null if unknown.

import { createElement, createSvgElement, setChildren } from "./dom.js";

const HEIGHT_PX = 186;
const MARGIN_PX = { top: 10, right: 8, bottom: 24, left: 44 };
const PLOT_BOTTOM_PX = HEIGHT_PX - MARGIN_PX.bottom;
const PLOT_HEIGHT_PX = PLOT_BOTTOM_PX - MARGIN_PX.top;
const TOOLTIP_WIDTH_PX = 236;
const TOOLTIP_OFFSET_PX = 32;
const MIN_MARKER_SPACING_PX = 9;
const MIN_LABEL_SPACING_PX = 86;
const HALF_LABEL_WIDTH_PX = 30;
const MAX_TICK_INTERVALS = 4;
const MONTH_NAMES = "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec".split(" ");
const ARROW_STEPS = new Map([["ArrowLeft", -1], ["ArrowRight", 1]]);

/** Maps point indexes and values to pixels. Each point is centred in a column of equal width. */
class ChartScale {
  constructor(points, widthPx) {
    this.widthPx = widthPx;
    this.columnWidthPx = (widthPx - MARGIN_PX.left - MARGIN_PX.right) / points.length;
    const maxValue = Math.max(...points.map((point) => Math.max(point.raw, point.high)));
    this.ticks = computeTicks(maxValue || 1);
  }

  getX(index) {
    return MARGIN_PX.left + (index + 0.5) * this.columnWidthPx;
  }

  getY(value) {
    return MARGIN_PX.top + PLOT_HEIGHT_PX * (1 - value / this.ticks.at(-1));
  }

  getIndex(x) {
    return Math.floor((x - MARGIN_PX.left) / this.columnWidthPx);
  }
}

/** Return the plot and its tooltip. `onActivate` receives the point of a click or of the Enter key. */
export function createChart({ title, points, createTooltipContent, onActivate }) {
  const plot = createSvgElement("svg", {
    tabindex: 0,
    role: "img",
    "aria-label": `${title}. Arrow keys choose a period, and Enter shows its images.`,
  });
  const tooltip = createElement("div.tooltip", { hidden: true, role: "status" });
  const cursor = createSvgElement("line", {
    class: "cursor", y1: MARGIN_PX.top, y2: PLOT_BOTTOM_PX, visibility: "hidden",
  });
  let scale = new ChartScale(points, 0);
  let selectedIndex = null;

  function selectPoint(index) {
    selectedIndex = Math.max(0, Math.min(points.length - 1, index));
    const x = scale.getX(selectedIndex);
    cursor.setAttribute("x1", x);
    cursor.setAttribute("x2", x);
    cursor.setAttribute("visibility", "visible");
    setChildren(tooltip, createTooltipContent(points[selectedIndex]));
    tooltip.style.left = `${x > scale.widthPx / 2 ? x - TOOLTIP_WIDTH_PX : x + TOOLTIP_OFFSET_PX}px`;
    tooltip.hidden = false;
  }

  function selectPointAtPointer(event) {
    selectPoint(scale.getIndex(event.clientX - plot.getBoundingClientRect().left));
  }

  function clearSelection() {
    selectedIndex = null;
    cursor.setAttribute("visibility", "hidden");
    tooltip.hidden = true;
  }

  function handleKeyDown(event) {
    const step = ARROW_STEPS.get(event.key);
    if (step && selectedIndex === null) selectPoint(step > 0 ? 0 : points.length - 1);
    else if (step) selectPoint(selectedIndex + step);
    else if (event.key === "Enter" && selectedIndex !== null) onActivate(points[selectedIndex]);
    else return;
    event.preventDefault();
  }

  plot.addEventListener("pointermove", selectPointAtPointer);
  plot.addEventListener("pointerleave", clearSelection);
  plot.addEventListener("blur", clearSelection);
  plot.addEventListener("keydown", handleKeyDown);
  plot.addEventListener("click", (event) => {
    selectPointAtPointer(event);
    onActivate(points[selectedIndex]);
  });
  // The chart is drawn in pixels, with no viewBox, so that its text keeps its size at any width.
  new ResizeObserver(([{ contentRect }]) => {
    if (!contentRect.width) return;
    scale = new ChartScale(points, contentRect.width);
    setChildren(plot,
      createGaps(points, scale),
      createValueAxis(scale),
      createPeriodAxis(points, scale),
      createModelChangeLines(points, scale),
      createIntervals(points, scale),
      createSeries(points, "raw", scale),
      createSeries(points, "corrected", scale),
      cursor);
  }).observe(plot);
  return [plot, tooltip];
}

function createGaps(points, scale) {
  return findRuns(points, (point) => point.raw == null).map((run) => createSvgElement("rect", {
    class: "gap",
    x: scale.getX(run[0] - 0.5),
    y: MARGIN_PX.top,
    width: run.length * scale.columnWidthPx,
    height: PLOT_HEIGHT_PX,
  }));
}

function createValueAxis(scale) {
  return scale.ticks.map((tick) => {
    const y = scale.getY(tick);
    const text = tick.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
    const right = scale.widthPx - MARGIN_PX.right;
    return [
      createSvgElement("line", { class: "gridline", x1: MARGIN_PX.left, x2: right, y1: y, y2: y }),
      createSvgElement("text", { x: MARGIN_PX.left - 7, y: y + 4, "text-anchor": "end" }, text),
    ];
  });
}

function createPeriodAxis(points, scale) {
  let labelStride = Math.ceil(MIN_LABEL_SPACING_PX / scale.columnWidthPx);
  const isHourly = points[0].period.includes("T");
  // Labels that are more than half a day apart all show the same hour.
  if (isHourly && labelStride > 12) labelStride = 24 * Math.ceil(labelStride / 24);

  return points.map((point, index) => {
    const x = scale.getX(index);
    if (index % labelStride !== 0 || x >= scale.widthPx - HALF_LABEL_WIDTH_PX) return null;
    const text = formatPeriodLabel(point.period, points[index - labelStride]?.period);
    return createSvgElement("text", { x, y: HEIGHT_PX - 7, "text-anchor": "middle" }, text);
  });
}

function createModelChangeLines(points, scale) {
  return points.map((point, index) => {
    if (!point.isModelChange) return null;
    const x = scale.getX(index);
    return createSvgElement("line", { class: "model-change", x1: x, x2: x, y1: MARGIN_PX.top, y2: PLOT_BOTTOM_PX });
  });
}

function createIntervals(points, scale) {
  return findRuns(points, (point) => point.low != null).map((run) => {
    const lowerEdge = formatPolyline(points, run, "low", scale);
    const upperEdge = formatPolyline(points, run.toReversed(), "high", scale);
    const className = run.length > 1 ? "interval-band" : "interval-bar";
    return createSvgElement("path", { class: className, d: `M${lowerEdge}L${upperEdge}Z` });
  });
}

function createSeries(points, valueName, scale) {
  const runs = findRuns(points, (point) => point[valueName] != null);
  const linePath = runs.map((run) => `M${formatPolyline(points, run, valueName, scale)}`).join("");
  // An isolated point has no line, so it gets a marker however dense the chart is.
  const markedRuns = runs.filter((run) => scale.columnWidthPx >= MIN_MARKER_SPACING_PX || run.length === 1);
  // A zero-length segment with a round cap is drawn as a dot.
  const markerPaths = markedRuns.flat().map((index) => `M${formatPolyline(points, [index], valueName, scale)}h0`);
  return [
    createSvgElement("path", { class: valueName, d: linePath }),
    createSvgElement("path", { class: `${valueName} markers`, d: markerPaths.join("") }),
  ];
}

/** Return SVG path data, without the leading "M", through the `valueName` of the points at `indexes`. */
function formatPolyline(points, indexes, valueName, scale) {
  return indexes
    .map((index) => `${scale.getX(index).toFixed(1)},${scale.getY(points[index][valueName]).toFixed(1)}`)
    .join("L");
}

/** Return the runs of consecutive points that satisfy `predicate`, each as an array of indexes. */
function findRuns(points, predicate) {
  const runs = [];
  for (const [index, point] of points.entries()) {
    if (!predicate(point)) continue;
    const lastRun = runs.at(-1);
    if (lastRun?.at(-1) === index - 1) lastRun.push(index);
    else runs.push([index]);
  }
  return runs;
}

/** Return ticks from 0 to at least `maxValue`, whose step is 1, 2 or 5 times a power of ten. */
function computeTicks(maxValue) {
  const powerOfTen = 10 ** Math.floor(Math.log10(maxValue / MAX_TICK_INTERVALS));
  // The tolerance absorbs the rounding error of `powerOfTen`.
  const isLargeEnough = (factor) => MAX_TICK_INTERVALS * factor * powerOfTen >= maxValue * (1 - 1e-9);
  const step = powerOfTen * [1, 2, 5, 10].find(isLargeEnough);
  return Array.from({ length: Math.ceil(maxValue / step) + 1 }, (_, index) => index * step);
}

/** A day's label has the year only if it differs from that of `previousPeriod`. */
function formatPeriodLabel(period, previousPeriod) {
  const [year, month, day, time] = period.split(/[-T]/);
  const monthName = MONTH_NAMES[month - 1];
  if (!day) return `${monthName} ${year}`;
  const date = `${Number(day)} ${monthName}`;
  if (time) return `${date} ${time}`;
  return previousPeriod?.startsWith(year) ? date : `${date} ${year}`;
}
