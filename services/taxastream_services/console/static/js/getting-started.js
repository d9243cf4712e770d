// The panel that leads from unclassified images to the first model.

import { getJson } from "./api.js";
import { createElement, renderInlineCode } from "./dom.js";
import { formatCount, formatInteger } from "./format.js";
import { buildPageLink } from "./navigation.js";

const MAX_LISTED_CLASSES = 12;

/** Resolve to one panel for each model name that has images and no model. */
export function createGettingStartedPanels(choices) {
  return Promise.all(choices.lines_without_model.map(async (modelName) =>
    createPanel(modelName, await getJson("taxa", { line: modelName }))));
}

function createPanel(modelName, taxa) {
  const classes = taxa.filter((taxon) => taxon.images > 0).sort((left, right) => right.images - left.images);
  const labelCount = classes.reduce((sum, taxon) => sum + taxon.images, 0);
  const modelOption = modelName === "default" ? "" : ` --model ${modelName}`;
  const canTrain = classes.length >= 2;
  const createQueueLink = (queue, text, isNextStep) => createElement(isNextStep ? "a.button.primary" : "a.button", {
    href: buildPageLink("review", { queue, line: modelName }),
  }, text);
  const classBadges = classes.slice(0, MAX_LISTED_CLASSES).map(({ label, images }) =>
    createElement("span.badge.truncated", {}, `${label} ${formatInteger(images)}`));

  const title = modelOption ? `There is no model named ${modelName} yet` : "There is no model yet";
  const classCount = `${formatInteger(classes.length)} ${classes.length === 1 ? "class" : "classes"}`;
  return createElement("section.panel.stack", { "aria-label": "Getting started" },
    createElement("h2", {}, title),
    createElement("ol.steps", {},
      createStep("Name clusters", "Similar images are grouped, so that one name labels a page of them.",
        createQueueLink("clusters", "Name clusters", !canTrain)),
      createStep("Label suggested images", "These are the ones whose labels would teach a model most.",
        createQueueLink("suggested", "Label suggestions", canTrain)),
      createStep("Train", "The first model classifies the stored images too.",
        createElement("code", {}, `taxastream train --from-labels${modelOption}`))),
    labelCount > 0 && createElement("div.row.votes", {},
      createElement("span", {}, `${formatCount(labelCount, "label")} in ${classCount}:`), classBadges),
    createElement("p.muted", {}, renderInlineCode(
      `If you have a model, run \`taxastream models import SOURCE${modelOption}\`. ` +
      `With labelled images in class directories, run \`taxastream train DATA${modelOption}\`.`)));
}

function createStep(title, description, action) {
  return createElement("li", {}, createElement("strong", {}, title), createElement("p.muted", {}, description), action);
}
