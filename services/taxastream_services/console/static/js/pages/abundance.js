// The abundance page: one chart per taxon and depth layer of a deployment.

import { appendQuery, getJson } from "../api.js";
import { createChart } from "../chart.js";
import { showDialog } from "../dialogs.js";
import { createElement, createEmptyState, createField, createSelect, renderInlineCode, setChildren } from "../dom.js";
import { formatCount, formatInteger, formatNumber } from "../format.js";
import { buildPageLink, navigateToPage } from "../navigation.js";
import { createCardElement, createSimilarImagesLink } from "../review/cards.js";

export const DAY_RANGE_OPTIONS = [[7, "7 days"], [30, "30 days"], [90, "90 days"], [365, "A year"], [0, "Everything"]];

const INITIAL_CHART_COUNT = 12;
const ADDITIONAL_CHART_COUNT = 48;
const MAX_PREVIEW_CARDS = 24;
const LEGEND_TEXT_BY_CLASS = {
  "corrected": "Corrected by the random audit",
  "interval-band": "95% interval",
  "raw": "As labelled",
  "gap": "Not known, which is not zero",
  "model-change": "New model",
};

export async function renderAbundancePage({ parameters, choices }) {
  if (!choices.deployments.length) {
    return createEmptyState(
      "Nothing to count yet", "Classify some images with `taxastream classify PATH --deployment NAME`.");
  }
  const defaultDeployment = choices.deployments.find((deployment) => deployment.has_images) ?? choices.deployments[0];
  const { show: valueMode, ...query } = { deployment: defaultDeployment.name, by: "day", days: 90, ...parameters };
  const modelName = choices.deployments.find((deployment) => deployment.name === query.deployment)?.line;

  const hasModel = !choices.lines_without_model.includes(modelName);
  const body = await getJson("abundance", query).then(
    (chartData) => createChartList(chartData, { query, modelName, hasModel, shouldShowCounts: valueMode === "counts" }),
    (error) => createEmptyState("This selection cannot be drawn", error.message));
  return [createFilterRow(query, valueMode, choices), body];
}

function createFilterRow(query, valueMode, choices) {
  function setParameter(name, value) {
    navigateToPage("abundance", { ...query, show: valueMode, [name]: value });
  }

  function createFilter(caption, parameterName, options, selectedValue) {
    return createField(caption, createSelect(options, selectedValue, (value) => setParameter(parameterName, value)));
  }

  const endDateInput = createElement("input", {
    type: "date",
    value: query.ending,
    min: "1900-01-01",
    max: "2200-12-31",
    onchange: ({ target }) => {
      // Each typed digit of a year fires this event, and only the last gives a valid date.
      if (target.validity.valid) setParameter("ending", target.value);
    },
  });
  return createElement("div.row.filters", {},
    createElement("h1.grow", {}, "Abundance"),
    createFilter("Deployment", "deployment", choices.deployments.map(({ name }) => name), query.deployment),
    createFilter("By", "by", ["hour", "day", "week", "month"], query.by),
    createFilter("Rank", "rank", [["", "label"], ...choices.ranks], query.rank ?? ""),
    createFilter("Show", "show", [["", "rates, if known"], "counts"], valueMode ?? ""),
    createFilter("Range", "days", DAY_RANGE_OPTIONS, query.days),
    createField("Up to", endDateInput),
    createElement("a.button", { href: appendQuery("/api/abundance.csv", query), download: true }, "Download CSV"));
}

/** `view` holds the page's `query`, the deployment's `modelName`, `hasModel`, and `shouldShowCounts`. */
function createChartList(chartData, view) {
  const notices = chartData.notes.map((note) => createElement("p.notice", {}, renderInlineCode(note)));
  if (!chartData.series.length) {
    return [notices, createEmptyState("Nothing was sampled in this range", "Choose a longer or another one.")];
  }
  const chartGrid = createElement("div.chart-grid");
  const showMoreButton = createElement("button", {
    onclick: () => showCharts(chartGrid.children.length + ADDITIONAL_CHART_COUNT),
  });
  const searchInput = createElement("input", {
    type: "search",
    placeholder: "Find a taxon",
    "aria-label": "Find a taxon",
    oninput: () => showCharts(INITIAL_CHART_COUNT),
  });

  function showCharts(maxCount) {
    const searchText = searchInput.value.toLowerCase();
    const matchingSeries = chartData.series.filter((series) => series.path.toLowerCase().includes(searchText));
    const remainingCount = matchingSeries.length - maxCount;
    const panels = matchingSeries.slice(0, maxCount).map((series) => createChartPanel(series, chartData, view));
    setChildren(chartGrid, panels);
    setChildren(showMoreButton, `Show more (${remainingCount} left)`);
    showMoreButton.hidden = remainingCount <= 0;
  }

  showCharts(INITIAL_CHART_COUNT);
  const legendEntries = Object.entries(LEGEND_TEXT_BY_CLASS).map(([className, text]) =>
    createElement("span", {}, createElement(`i.${className}`), text));
  const isAudited = chartData.series.some((series) => series.count_low.some((low) => low != null));
  const { deployment } = view.query;
  const auditLink = buildPageLink("review", { queue: "audit", line: view.modelName, deployment });
  return [
    createElement("div.row.legend", {},
      legendEntries,
      createElement("span.grow", {}, "Click a point to see its images."),
      searchInput),
    notices,
    !view.hasModel && createElement("p.muted", {},
      "There is no model yet. ",
      createElement("a", { href: buildPageLink("review", { line: view.modelName }) }, "Name clusters"),
      " to train the first one."),
    view.hasModel && !isAudited && createElement("p.muted", {},
      "These figures are uncorrected. ",
      createElement("a", { href: auditLink }, "Answer a random audit"),
      " to get intervals."),
    chartGrid,
    createElement("div", {}, showMoreButton),
  ];
}

function createChartPanel(series, chartData, view) {
  const isRate = Boolean(series.unit) && !view.shouldShowCounts;
  const unit = isRate ? series.unit : "images";
  const title = series.layer ? `${series.taxon}, ${series.layer} m` : series.taxon;
  return createElement("section.panel.chart", { "aria-label": title },
    createElement("div.row", {},
      createElement("h2", {}, title),
      series.kind !== "organism" && series.kind !== series.taxon && createElement("span.badge", {}, series.kind),
      createElement("span.muted.small.grow", {}, unit),
      createElement("span.muted.small", {}, formatCount(series.total, "image"))),
    createChart({
      title,
      points: buildPoints(series, chartData, isRate ? "abundance" : "count"),
      createTooltipContent: (point) => createTooltipContent(point, unit),
      onActivate: (point) => showPointImages(title, series, point, view),
    }));
}

/** Return one point per period of `chartData`. `valueColumn` is "abundance" or "count". */
function buildPoints(series, chartData, valueColumn) {
  const rowIndexByPeriod = new Map(series.periods.map((period, rowIndex) => [period, rowIndex]));
  // The model versions of a period are one space-separated string, or null if it has no image.
  let previousVersions = null;
  return chartData.periods.map((period, periodIndex) => {
    const getValue = (column) => series[column][rowIndexByPeriod.get(period)] ?? null;
    const versions = chartData.models[periodIndex];
    const isModelChange = Boolean(
      previousVersions && versions?.split(" ").some((version) => !previousVersions.includes(version)));
    previousVersions = versions ?? previousVersions;
    return {
      period,
      isModelChange,
      raw: getValue(valueColumn),
      corrected: getValue(`corrected_${valueColumn}`),
      low: getValue(`${valueColumn}_low`),
      high: getValue(`${valueColumn}_high`),
      imageCount: getValue("count"),
      correction: getValue("correction"),
      auditAnswerCount: getValue("audited"),
    };
  });
}

function createTooltipContent(point, unit) {
  const lines = [];
  if (point.corrected != null) {
    const interval = `${formatNumber(point.low)} to ${formatNumber(point.high)}`;
    lines.push(`Corrected: ${formatNumber(point.corrected)} (${interval})`);
  }
  if (point.raw != null) lines.push(`As labelled: ${formatNumber(point.raw)} ${unit}`);
  if (point.imageCount == null) {
    lines.push(point.correction ? "The model had not learned this taxon" : "Not sampled");
  } else {
    const status = point.raw == null ? "no rate is known" : point.correction;
    lines.push(`${formatCount(point.imageCount, "image")}; ${status}`);
  }
  if (point.auditAnswerCount) lines.push(`Audit answers in this period: ${formatInteger(point.auditAnswerCount)}`);
  return [createElement("strong", {}, formatPeriod(point.period)), lines.map((line) => createElement("div", {}, line))];
}

function formatPeriod(period) {
  return period.replace("T", " ");
}

async function showPointImages(title, series, point, view) {
  const { deployment, by, rank } = view.query;
  const pointQuery = { deployment, by, rank, period: point.period, path: series.path, layer: series.layer };
  const reviewLink = buildPageLink("review", { queue: "point", line: view.modelName, ...pointQuery });
  const body = createElement("div.stack", {}, createElement("p.muted", {}, "Finding the images…"));
  showDialog((close) => createElement("div.stack", {},
    createElement("div.row", {},
      createElement("h2.grow", {}, `${title} · ${formatPeriod(point.period)}`),
      point.imageCount > 0 && createElement("a.button.primary", { href: reviewLink }, "Review these"),
      createElement("button", { onclick: () => close(), autofocus: true }, "Close")),
    body), { isWide: true });

  try {
    const { cards, total } = await getJson("review/point", pointQuery);
    const previewCards = cards.slice(0, MAX_PREVIEW_CARDS);
    setChildren(body,
      createElement("div.card-grid", {}, previewCards.map((card) =>
        createSimilarImagesLink(card.image_id, view.modelName, createCardElement(card)))),
      createElement("p.muted", {},
        total ? `${previewCards.length} of ${formatCount(total, "image")}.` : "There are no images to show.",
        total < point.imageCount && " Images that are pending in the random audit are omitted."));
  } catch (error) {
    setChildren(body, createElement("p.error", {}, renderInlineCode(error.message)));
  }
}
