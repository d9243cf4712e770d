// The overview page: one panel per deployment, and the open alerts.

import { appendQuery, getJson } from "../api.js";
import {
  createElement, createNoImagesState, createSvgElement, renderInlineCode, setChildren, showToast,
} from "../dom.js";
import {
  MISSING_VALUE, formatCount, formatDuration, formatInteger, formatNumber, formatTimestamp,
} from "../format.js";
import { createGettingStartedPanels } from "../getting-started.js";
import { buildPageLink } from "../navigation.js";
import { createSimilarImagesLink, createThumbnail } from "../review/cards.js";

const REFRESH_INTERVAL_MS = 15000;
const NO_REJECTS = { open: 0, reasons: [] };

export async function renderOverviewPage({ signal }) {
  const page = createElement("div.stack");
  let overview;
  let rejectSummaries;
  let refreshTimer;

  function reportError(error) {
    if (!signal.aborted) showToast(error.message, { isError: true });
  }

  async function loadRejects() {
    rejectSummaries = await getJson("rejects");
    setChildren(page, createOverview(overview, rejectSummaries));
  }

  async function loadOverview() {
    const [figures, choices] = await Promise.all([getJson("overview"), getJson("choices")]);
    overview = { ...figures, choices, gettingStartedPanels: await createGettingStartedPanels(choices) };
    setChildren(page, createOverview(overview, rejectSummaries));
    // The first request for the rejects is slow, so the page does not wait for it.
    loadRejects().catch(reportError);
  }

  function scheduleRefresh() {
    if (signal.aborted) return;
    refreshTimer = setTimeout(async () => {
      if (!document.hidden) await loadOverview().catch(reportError);
      scheduleRefresh();
    }, REFRESH_INTERVAL_MS);
  }

  await loadOverview();
  scheduleRefresh();
  signal.addEventListener("abort", () => clearTimeout(refreshTimer));
  return page;
}

/** `rejectSummaries` is undefined until it has been loaded. */
function createOverview(overview, rejectSummaries) {
  const { deployments, alerts, now, choices, gettingStartedPanels, lag_messages: lagMessageCount } = overview;
  const imageCount = deployments.reduce((sum, summary) => sum + summary.images, 0);
  const deploymentNames = new Set(deployments.map((summary) => summary.deployment));
  // A source may have sent nothing but rejects.
  const rejectOnlySummaries = (rejectSummaries ?? [])
    .filter(({ deployment }) => !deploymentNames.has(deployment))
    .map(({ deployment }) => ({ deployment, images: 0, daily: [] }));

  const panels = [...deployments, ...rejectOnlySummaries].map((summary) => {
    const isOfDeployment = (row) => row.deployment === summary.deployment;
    const rejects = rejectSummaries && (rejectSummaries.find(isOfDeployment) ?? NO_REJECTS);
    const hasModel = !choices.lines_without_model.includes(summary.line);
    return createDeploymentPanel({ ...summary, hasModel }, now, alerts.filter(isOfDeployment), rejects);
  });
  const totals = `${formatCount(imageCount, "image")} from ${formatCount(panels.length, "deployment")}`;
  return [
    createElement("div.row", {},
      createElement("h1.grow", {}, "Overview"),
      createElement("span.muted", {}, totals),
      lagMessageCount != null &&
        createElement("span.badge", {}, `Kafka lag: ${formatCount(lagMessageCount, "message")}`),
      createElement(alerts.length ? "span.badge.warning" : "span.badge.success", {},
        formatCount(alerts.length, "open alert"))),
    alerts.filter((alert) => !deploymentNames.has(alert.deployment)).map((alert) => createAlertRow(alert)),
    gettingStartedPanels,
    panels,
    !panels.length && createNoImagesState(),
  ];
}

function createDeploymentPanel(summary, now, alerts, rejects) {
  const { deployment, line: modelName } = summary;
  const lastImage = summary.last_captured_at && createElement("img.last-image", {
    src: appendQuery("/api/images/last", { deployment, captured_at: summary.last_captured_at }),
    alt: "Last image",
    onerror: ({ target }) => target.remove(),
  });
  const heading = createElement("div.row", {},
    createElement("h2", {}, deployment),
    summary.live && createElement("span.badge.success", {}, "live"),
    summary.backlog > 0 && createElement("span.badge.warning", {}, `${formatInteger(summary.backlog)} unclassified`),
    createElement("span.muted.grow.small", {}, [modelName, summary.model_version].filter(Boolean).join(" · ")),
    summary.images > 0 && [
      createElement("a.button", { href: buildPageLink("abundance", { deployment }) }, "Abundance"),
      createElement("a.button", { href: buildPageLink("review", { line: modelName, deployment }) }, "Review"),
    ]);
  const rate = summary.per_hour == null ? MISSING_VALUE : `${formatNumber(summary.per_hour)} / h`;
  const metrics = createElement("dl.metrics", {},
    createLastImageMetric(summary, now),
    createMetric("Rate", rate, "in its last 24 hours"),
    createMetric("Lag", formatDuration(summary.lag_s), "from capture to label"),
    createAgreementMetric(summary),
    createRejectsMetric(rejects),
    createMetric("Its last 30 days", createSparkline(summary.daily), `${formatCount(summary.images, "image")} in all`));
  return createElement("section.panel.deployment-panel", { "aria-label": deployment },
    lastImage,
    createElement("div.stack", {},
      heading, metrics, createBacklogNotice(summary), alerts.map((alert) => createAlertRow(alert, modelName))));
}

function createBacklogNotice({ backlog: backlogCount, hasModel, line: modelName }) {
  if (!backlogCount || !hasModel) return null;
  return createElement("p.notice", {}, renderInlineCode(
    `To classify the images that arrived before the first model, run \`taxastream backfill --model ${modelName}\`.`));
}

function createMetric(name, value, caption) {
  return createElement("div", {},
    createElement("dt", {}, name),
    createElement("dd.value", {}, value),
    createElement("dd.muted.small", {}, caption));
}

function createLastImageMetric({ last_captured_at: lastCapturedAt, images: imageCount }, now) {
  if (!lastCapturedAt) return createMetric("Last image", MISSING_VALUE, imageCount ? "no capture times" : "none yet");
  const ageSeconds = (Date.parse(now) - Date.parse(lastCapturedAt)) / 1000;
  const age = ageSeconds < 0 ? "in the future" : `${formatDuration(ageSeconds)} ago`;
  return createMetric("Last image", age, formatTimestamp(lastCapturedAt));
}

function createAgreementMetric({ agreement, recent_agreement: recentAgreement }) {
  if (agreement == null) return createMetric("Agreement", MISSING_VALUE, "needs an ensemble");
  if (recentAgreement == null) return createMetric("Agreement", agreement.toFixed(3));
  return createMetric("Agreement", recentAgreement.toFixed(3), `last 24 hours; ${agreement.toFixed(3)} overall`);
}

function createRejectsMetric(rejects) {
  if (!rejects) return createMetric("Open rejects", "…");
  const allReasons = rejects.reasons.map(([reason, count]) => `${count}: ${reason}`).join("\n");
  const commonestReason = rejects.reasons[0]?.[0];
  return createMetric(
    "Open rejects",
    createElement(rejects.open ? "span.warning" : "span", {}, formatInteger(rejects.open)),
    createElement("div.truncated", { title: allReasons }, commonestReason));
}

function createSparkline(dailyCounts) {
  const maxCount = Math.max(1, ...dailyCounts);
  const bars = dailyCounts.map((count, dayIndex) => {
    const height = count / maxCount;
    return createSvgElement("rect", { x: dayIndex, y: 1 - height, width: 0.75, height });
  });
  return createSvgElement("svg", {
    class: "sparkline", viewBox: "0 0 30 1", preserveAspectRatio: "none", role: "img", "aria-label": "Images by day",
  }, bars);
}

function createAlertRow(alert, modelName) {
  const details = [alert.kind, alert.taxon, `since ${formatTimestamp(alert.raised_at)}`].filter(Boolean);
  return createElement("div.notice.alert", {},
    createElement("div.grow", {},
      createElement("strong", {}, alert.message),
      createElement("div.small", {}, details.join(" · "))),
    alert.evidence.map((imageId) => createSimilarImagesLink(imageId, modelName, createThumbnail(imageId))));
}
