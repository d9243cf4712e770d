// The models page: the versions and retraining decisions of each model name, with promotion and rollback.

import { getJson, postJson } from "../api.js";
import { showFormDialog } from "../dialogs.js";
import { createElement, createEmptyState, createTable, renderInlineCode, showToast } from "../dom.js";
import { MISSING_VALUE, formatInteger, formatNumber, formatPercent, formatTimestamp } from "../format.js";
import { createGettingStartedPanels } from "../getting-started.js";
import { reloadPage } from "../navigation.js";

const VERSION_HEADINGS = ["Version", "Created", "Accuracy", "Macro F1", "Classes", "Members", "Reports", ""];
const DECISION_HEADINGS = ["Started", "Challenger", "Result", "Accuracy", "Test images", "p", "Reason"];
const CLASS_HEADINGS = ["Label", "Images", "Correct before", "Correct after"];
const SCORES_NOTE = "Scores are on each version's own validation images. `taxastream evaluate DATA` writes a report.";
const VERSION_CHANGE_NOTE = "A running service switches with its next batch. Stored predictions do not change, " +
  "so the time series has a discontinuity until they are backfilled.";

export async function renderModelsPage({ choices }) {
  const { versions, decisions } = await getJson("models");
  if (!choices.lines.length) {
    return createEmptyState("There is no model yet", "Run `taxastream models import SOURCE` or `taxastream train " +
      "DATA`. Or store unlabelled images with `taxastream classify PATH --deployment NAME`, and name them here.");
  }
  const modelNames = choices.lines.filter((modelName) => !choices.lines_without_model.includes(modelName));
  const panels = modelNames.map((modelName) => {
    const isOfModel = (row) => row.line === modelName;
    return createModelPanel(modelName, versions.filter(isOfModel), decisions.filter(isOfModel));
  });
  return [createElement("h1", {}, "Models"), await createGettingStartedPanels(choices), panels];
}

function createModelPanel(modelName, versions, decisions) {
  const rollBack = () => confirmVersionChange({
    title: `Roll back the model ${modelName}?`,
    submitText: "Roll back",
    notice: "It returns to the version that was current before this one.",
    sendRequest: () => postJson("models/rollback", { line: modelName }),
  });
  const versionRows = versions.map((model) =>
    createVersionCells(model, decisions.find((decision) => decision.challenger === model.version)));
  return createElement("section.panel.stack", { "aria-label": modelName },
    createElement("div.row", {},
      createElement("h2.grow", {}, `Model ${modelName}`),
      versions.length > 1 && createElement("button", { onclick: rollBack }, "Roll back")),
    createTable(VERSION_HEADINGS, versionRows),
    createElement("p.muted.small", {}, renderInlineCode(SCORES_NOTE)),
    decisions.length > 0 && [
      createElement("h2", {}, "Retraining"),
      createElement("div.decisions", {}, createTable(DECISION_HEADINGS, decisions.map(createDecisionCells))),
    ]);
}

/** `decision` is the retraining decision in which `model` was the challenger, if there is one. */
function createVersionCells(model, decision) {
  const promote = () => confirmVersionChange({
    title: `Promote ${model.version}?`,
    submitText: "Promote",
    notice: decision && !decision.passed && `Retraining rejected it: ${decision.reason}`,
    sendRequest: () => postJson("models/promote", { version: model.version }),
  });
  const reportLinks = model.reports.map((fileName) => createReportLink(fileName, model.version));
  return [
    createElement("code", {}, model.version),
    formatTimestamp(model.created_at),
    formatPercent(model.scores?.accuracy, 1),
    formatPercent(model.scores?.macro_f1, 1),
    createElement("span", { title: model.labels.join(", ") }, formatInteger(model.labels.length)),
    model.members.map((memberName) => createElement("div.small.muted", {}, memberName)),
    reportLinks.length ? reportLinks : MISSING_VALUE,
    model.current
      ? createElement("span.badge.success", {}, "current")
      : createElement("button", { onclick: promote }, "Promote"),
  ];
}

function createReportLink(fileName, version) {
  const text = fileName.replace(version, "").replace(/^-|-?\.html$/g, "") || "report";
  const href = `/reports/${encodeURIComponent(fileName)}`;
  return createElement("div", {}, createElement("a", { href, target: "_blank", rel: "noopener" }, text));
}

function createDecisionCells(decision) {
  const pValue = decision.p_value;
  return [
    [formatTimestamp(decision.started_at), createElement("div.small.muted", {}, decision.cause)],
    decision.challenger ? createElement("code", {}, decision.challenger) : MISSING_VALUE,
    decision.passed
      ? createElement("span.badge.success", {}, "passed")
      : createElement("span.badge.warning", {}, "rejected"),
    `${formatPercent(decision.champion_accuracy, 1)} → ${formatPercent(decision.challenger_accuracy, 1)}`,
    formatInteger(decision.test_images),
    pValue != null && pValue < 0.001 ? "< 0.001" : formatNumber(pValue),
    [decision.reason, decision.classes?.length > 0 && createClassDetails(decision.classes)],
  ];
}

function createClassDetails(classResults) {
  const rows = classResults.map((result) => [
    result.label,
    formatInteger(result.images),
    formatInteger(result.champion_right),
    formatInteger(result.challenger_right),
  ]);
  return createElement("details", {}, createElement("summary", {}, "By class"), createTable(CLASS_HEADINGS, rows));
}

async function confirmVersionChange({ title, submitText, notice, sendRequest }) {
  const currentModel = await showFormDialog({
    title,
    fields: [notice && createElement("p.notice", {}, notice), createElement("p", {}, VERSION_CHANGE_NOTE)],
    submitText,
    onSubmit: sendRequest,
  });
  if (!currentModel) return;
  showToast(`The model ${currentModel.line} now uses version ${currentModel.version}.`);
  reloadPage();
}
