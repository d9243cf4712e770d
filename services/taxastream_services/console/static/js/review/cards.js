// Renders a card of a review queue, in the grid and in the detail panel.
//
// A card is one image, or one event with its `frames`. `guess` holds the labels that accepting it would store.
// A card of the audit queue has no `guess`, nor any other output of the model. An unclassified card has an
// empty one.

import { getImageUrl } from "../api.js";
import { createElement } from "../dom.js";
import { MISSING_VALUE, formatCount, formatDuration, formatPercent, formatTimestamp } from "../format.js";
import { buildPageLink } from "../navigation.js";
import { recordImageLoad } from "./visibility.js";

const MAX_STRIP_FRAMES = 16;
const AUDIT_INSTRUCTIONS = "The model's prediction is hidden, so that it cannot bias your answer. If you cannot " +
  "tell, answer “unidentified”: skipping the hard ones would bias the result.";

/** The ids of the images whose last load failed, and which the reviewer has therefore not seen. */
const failedImageIds = new Set();

/** Return the frames of an event, or the card itself as its only frame. */
export function getFrames(card) {
  return card.frames ?? [card];
}

/** Return the ids of the card's images on screen: its cover and, if it is focused, its frame strip. */
export function listVisibleImageIds(card, { isFocused }) {
  const stripFrames = isFocused && card.frames ? selectStripFrames(card.frames) : [];
  return [card, ...stripFrames].map((frame) => frame.image_id).filter((imageId) => !failedImageIds.has(imageId));
}

/** Return up to MAX_STRIP_FRAMES frames, evenly spaced from the first to the last. */
function selectStripFrames(frames) {
  const stripLength = Math.min(frames.length, MAX_STRIP_FRAMES);
  const intervalCount = Math.max(1, stripLength - 1);
  const lastIndex = frames.length - 1;
  return Array.from({ length: stripLength }, (_, index) => frames[Math.round((index * lastIndex) / intervalCount)]);
}

/** Return the labels being saved, or else the stored ones, or else the predicted ones, or else undefined. */
function formatCardLabels(card) {
  const labels = card.pendingLabels?.at(-1) ?? (card.labels.length ? card.labels : card.guess);
  return labels?.join(" + ") || undefined;
}

export function createThumbnail(imageId, { isAttentionMap = false } = {}) {
  return createElement("img.thumbnail", {
    src: isAttentionMap ? `${getImageUrl(imageId)}/attention` : getImageUrl(imageId),
    alt: isAttentionMap ? "Attention map" : "Image",
    draggable: "false",
    onload: ({ target }) => {
      failedImageIds.delete(imageId);
      recordImageLoad(target);
    },
    onerror: ({ target }) => {
      failedImageIds.add(imageId);
      target.replaceWith(createElement("div.thumbnail", {}, isAttentionMap ? "No attention map" : "No stored image"));
    },
  });
}

/** Return a link around `content` to the images that are similar to `imageId`. */
export function createSimilarImagesLink(imageId, modelName, content) {
  const href = buildPageLink("review", { queue: "similar", line: modelName, image: imageId });
  return createElement("a.image-link", { href, title: "More like this" }, content);
}

export function createCardElement(card, { isAttentionMap = false } = {}) {
  return createElement(card.labels.length ? "figure.card.labelled" : "figure.card", { "data-id": card.image_id },
    createThumbnail(card.image_id, { isAttentionMap }),
    createCaption(card));
}

export function createCaption(card, personBadge = null) {
  const labelText = formatCardLabels(card);
  const voteMarkers = (card.member_labels?.length > 1 ? card.member_labels : []).map((vote) =>
    createElement(vote === card.label ? "i.vote" : "i.vote.dissenting", { title: vote }));
  return createElement("figcaption", {},
    createElement(labelText ? "span.name.truncated" : "span.name.truncated.muted", { title: labelText },
      labelText ?? "No label yet"),
    card.guess && createElement("span.row", {},
      createElement("span.grow.truncated", {}, formatSubtitle(card)),
      voteMarkers),
    createSaveStatus(card),
    personBadge);
}

function formatSubtitle(card) {
  if (card.frames) return `${formatCount(card.frames.length, "frame")} · ${formatTimestamp(card.captured_at)}`;
  if (card.similarity != null) return `similarity ${card.similarity.toFixed(2)}`;
  if (!card.label) return "unclassified";
  const isRelabelled = card.labels.length > 0 && formatCardLabels(card) !== card.guess.join(" + ");
  return isRelabelled ? `was ${card.label}` : formatPercent(card.confidence);
}

function createSaveStatus(card) {
  if (card.pendingLabels?.length) return createElement("span.muted", {}, "Saving…");
  return card.saveError && createElement("span.error.truncated", { title: card.saveError }, card.saveError);
}

/** Return the upper part of the detail panel: the image, optionally its attention map, and an event's frames. */
export function createDetailImages(card, { shouldShowAttention }) {
  const imagePair = createElement("div.image-pair", {},
    createImageLink(card.image_id, "Open at full size"),
    shouldShowAttention && createThumbnail(card.image_id, { isAttentionMap: true }));
  if (getFrames(card).length === 1) return imagePair;
  const frameLinks = selectStripFrames(card.frames).map((frame) => createImageLink(frame.image_id));
  const stripTitle = `${formatCount(card.frames.length, "frame")} in ${formatDuration(card.seconds)}`;
  return [imagePair, createSection(stripTitle, createElement("div.frame-strip", {}, frameLinks))];
}

/** Return the lower part of the detail panel: the labels, the prediction and the source of the image. */
export function createDetailText(card, modelName, onShowSimilar) {
  if (!card.guess) {
    return [
      createElement("h2", {}, formatCardLabels(card) ?? "What does it show?"),
      createElement("p.muted", {}, AUDIT_INSTRUCTIONS),
    ];
  }
  const attribution = `${card.labels.length ? "Labelled" : "Some frames labelled"} by ${card.labelled_by}`;
  const taxon = card.labels[0] ?? card.guess[0];
  const createQueueLink = (text, parameters) =>
    createElement("a.truncated", { href: buildPageLink("review", { line: modelName, taxon, ...parameters }) }, text);
  return [
    createElement("div", {},
      createElement("h2", {}, formatCardLabels(card) ?? "No label yet"),
      Boolean(card.labelled_by) && createElement("p.muted", {}, attribution)),
    createElement("div", {}, createElement("button", { onclick: onShowSimilar }, "More like this")),
    card.top_labels?.length > 0 && createProbabilitiesSection(card),
    card.member_labels?.length > 1 && createVotesSection(card),
    createElement("div.muted.small", {},
      createElement("p", {}, `${card.deployment} · ${formatTimestamp(card.captured_at)}`),
      createElement("p", { title: card.source }, card.source?.split(/[/\\]/).at(-1))),
    taxon && createQueueLink(`Check every ${taxon}`, { queue: "taxon" }),
    taxon && createQueueLink(`Split ${taxon} by clusters`, { queue: "clusters", scope: "class" }),
  ];
}

function createImageLink(imageId, title) {
  return createElement("a", { href: getImageUrl(imageId), target: "_blank", title }, createThumbnail(imageId));
}

function createSection(title, content) {
  return createElement("div", {}, createElement("h3", {}, title), content);
}

function createProbabilitiesSection(card) {
  const rows = card.top_labels.map((label, index) => {
    const probability = card.top_probabilities[index];
    return [
      createElement("span.truncated", { title: label }, label),
      createElement("progress", { value: probability }),
      createElement("span", {}, formatPercent(probability)),
    ];
  });
  const title = card.member_labels?.length > 1 ? "The ensemble's probabilities" : "The model's probabilities";
  return createSection(title, createElement("div.probabilities", {}, rows));
}

function createVotesSection(card) {
  const badges = card.member_labels.map((vote) =>
    createElement(`span.badge.truncated.${vote === card.label ? "success" : "warning"}`, {}, vote));
  const title = `The members' votes; agreement ${card.agreement?.toFixed(2) ?? MISSING_VALUE}`;
  return createSection(title, createElement("div.row.votes", {}, badges));
}
