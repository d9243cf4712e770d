// The client's state of a review queue: its pages of cards, their labels, and the undo history.
//
// A card's `labels` and `labelled_by` are what the server has confirmed. This module adds `pendingLabels`, with one
// array of labels per unfinished write, `saveError`, the reason why the last write was not applied, and
// `isReviewed`, which is true once this queue has stored a label for the card.

import { getJson, postJson } from "../api.js";
import { formatCount } from "../format.js";
import { getFrames } from "./cards.js";

export const PAGE_SIZE = 24;

// Writes outlive the page that started them, so their order is global.
let lastWrite = Promise.resolve();
let unfinishedWriteCount = 0;

addEventListener("beforeunload", (event) => {
  if (unfinishedWriteCount) event.preventDefault();
});

/** Run the async function `write` after all earlier writes have finished, and resolve to its result. */
function enqueueWrite(write) {
  unfinishedWriteCount += 1;
  const result = lastWrite.then(write).finally(() => {
    unfinishedWriteCount -= 1;
  });
  lastWrite = result.catch(() => {});
  return result;
}

export class ReviewQueue {
  /** Arrays of up to PAGE_SIZE cards. */
  pages = [];
  /** The number of cards in the whole queue, if the server reports it. */
  totalCount = null;

  #query;
  /** Undefined: request from the start, since labelled images leave the queue. Null: the queue has ended. */
  #cursor;
  #undoStack = [];
  /** By `buildFrameKey`, the card that each fetched frame belongs to. */
  #cardsByFrameKey = new Map();
  /** By image id, the last judgement that the server reported. Its `version` guards the next write. */
  #judgements = new Map();
  /** For each write that has not been sent, the versions by image id that the page showed when it was made. */
  #queuedVersions = new Set();

  /** `query` holds the parameters of /api/review/NAME. */
  constructor(name, query, reviewer) {
    this.name = name;
    this.modelName = query.line;
    this.reviewer = reviewer;
    this.#query = query;
  }

  /** Resolve to whether any page was added. */
  async fetchMorePages() {
    await lastWrite;
    const previousPageCount = this.pages.length;
    while (this.#cursor !== null && this.pages.length === previousPageCount) {
      const { cards, next, total } = await this.fetchCards(this.#cursor);
      this.#addCards(cards.filter((card) => !this.#cardsByFrameKey.has(buildFrameKey(card.image_id, card))));
      this.totalCount ??= total;
      this.#cursor = next;
      if (!next) break;
    }
    return this.pages.length > previousPageCount;
  }

  /** Resolve to `{ cards, next, total }`. */
  fetchCards(cursor) {
    return getJson(`review/${this.name}`, { ...this.#query, after: cursor });
  }

  waitForWrites() {
    return lastWrite;
  }

  /**
   * Store `labelsByCard`, a Map, and resolve to those of its cards that have a `saveError` afterwards.
   * `visibleImageIds` is the Set of frames that the reviewer can see. An event's other frames get inferred labels.
   */
  saveLabels(labelsByCard, visibleImageIds) {
    const cards = [...labelsByCard.keys()];
    const imageIds = cards.flatMap(getFrames).map((frame) => frame.image_id);
    const versions = Object.fromEntries(imageIds.map((imageId) => [imageId, this.#judgements.get(imageId).version]));
    this.#queuedVersions.add(versions);
    for (const [card, labels] of labelsByCard) {
      card.pendingLabels ??= [];
      card.pendingLabels.push(labels);
    }
    return enqueueWrite(async () => {
      this.#queuedVersions.delete(versions);
      try {
        await this.#sendLabels(labelsByCard, versions, visibleImageIds);
      } catch (error) {
        for (const card of cards) card.saveError = `Not stored. ${error.message}`;
      }
      for (const card of cards) card.pendingLabels.shift();
      return cards.filter((card) => card.saveError);
    });
  }

  /** Resolve to `{ cards, conflictCount }`, or to null if no change is left. A conflict was labelled since. */
  undoLastChange() {
    return enqueueWrite(async () => {
      if (!this.#undoStack.length) return null;
      // The entry is removed only after the request, so that a failed undo can be repeated.
      const { changeId, previousStates } = this.#undoStack.at(-1);
      const response = await postJson(`labels/${changeId}/undo`);
      this.#undoStack.pop();
      this.#recordJudgements(response);
      for (const [card, previousState] of previousStates) updateCard(card, response, previousState, "Not undone");
      return { cards: [...previousStates.keys()], conflictCount: response.kept };
    });
  }

  /** Record the stored labels of `cards`, which `saveLabels` needs. */
  trackCards(cards) {
    for (const card of cards) {
      for (const { image_id: imageId, version = "", labels, is_inferred } of getFrames(card)) {
        this.#cardsByFrameKey.set(buildFrameKey(imageId, card), card);
        if (!this.#judgements.has(imageId)) this.#judgements.set(imageId, { version, labels, is_inferred });
      }
    }
  }

  #addCards(cards) {
    this.trackCards(cards);
    for (let start = 0; start < cards.length; start += PAGE_SIZE) {
      this.pages.push(cards.slice(start, start + PAGE_SIZE));
    }
  }

  async #sendLabels(labelsByCard, versions, visibleImageIds) {
    const { labelsByImage, directImageIds } = this.#expandToFrames(labelsByCard, visibleImageIds);
    const response = await postJson("labels", {
      line: this.modelName,
      queue: this.name,
      by: this.reviewer,
      labels: labelsByImage,
      versions,
      shown_frames: directImageIds,
    });
    this.#recordJudgements(response);

    const previousStates = new Map();
    for (const [card, labels] of labelsByCard) {
      const previousState = { labels: card.labels, labelled_by: card.labelled_by, isReviewed: card.isReviewed };
      const intendedState = { labels, labelled_by: this.reviewer, isReviewed: true };
      const isApplied = updateCard(card, response, intendedState, "Not stored");
      if (isApplied) previousStates.set(card, previousState);
    }
    if (previousStates.size) this.#undoStack.push({ changeId: response.change, previousStates });
  }

  /** Return the labels of each frame of the cards, and the ids of the frames whose labels are not inferred. */
  #expandToFrames(labelsByCard, visibleImageIds) {
    const labelsByImage = {};
    const seenImageIds = new Set();
    const unconfirmedImageIds = new Set();
    for (const [card, cardLabels] of labelsByCard) {
      for (const frame of getFrames(card)) {
        const imageId = frame.image_id;
        const otherSpecies = this.#resolveOtherSpecies(frame, labelsByCard);
        labelsByImage[imageId] = [...new Set([...cardLabels, ...otherSpecies.flatMap(({ labels }) => labels)])];

        const judgement = this.#judgements.get(imageId);
        const hasDirectLabel = judgement.labels.length > 0 && !judgement.is_inferred;
        if (visibleImageIds.has(imageId) || (hasDirectLabel && judgement.isFromThisPage)) seenImageIds.add(imageId);
        // A species that only the model has named must not be stored as one that a person saw.
        if (!hasDirectLabel && otherSpecies.some(({ isReviewed }) => !isReviewed)) unconfirmedImageIds.add(imageId);
      }
    }
    return { labelsByImage, directImageIds: [...seenImageIds.difference(unconfirmedImageIds)] };
  }

  /** Return `{ labels, isReviewed }` for each other species in `frame`, under the labels that its event now has. */
  #resolveOtherSpecies(frame, labelsByCard) {
    return (frame.others ?? []).map((species) => {
      const eventCard = this.#cardsByFrameKey.get(buildEventFrameKey(frame.image_id, species));
      const reviewedLabels = labelsByCard.get(eventCard) ?? eventCard?.labels ?? [];
      const isReviewed = reviewedLabels.length > 0;
      return { labels: isReviewed ? reviewedLabels : [species], isReviewed };
    });
  }

  #recordJudgements({ judgements, conflicts, superseded }) {
    const conflictIds = new Set(conflicts);
    const refusedIds = new Set([...conflicts, ...superseded]);
    for (const [imageId, judgement] of Object.entries(judgements)) {
      const isFromThisPage = !refusedIds.has(imageId) && judgement.labelled_by === this.reviewer;
      this.#judgements.set(imageId, { ...judgement, isFromThisPage });
      // A write that was queued before the reviewer could see a conflict keeps its version, and is refused too.
      if (conflictIds.has(imageId)) continue;
      for (const versions of this.#queuedVersions) {
        if (imageId in versions) versions[imageId] = judgement.version;
      }
    }
  }
}

/** A frame with several species belongs to one event card per species. */
function buildEventFrameKey(imageId, species) {
  return `${imageId} ${species}`;
}

function buildFrameKey(imageId, card) {
  return card.frames ? buildEventFrameKey(imageId, card.guess[0]) : imageId;
}

/**
 * Set the labels and `saveError` of `card` from the server's `response` to a write or an undo.
 * Return whether any frame took `intendedState`, which holds `labels`, `labelled_by` and `isReviewed`.
 */
function updateCard(card, response, intendedState, errorPrefix) {
  const refusedIds = new Set([...response.conflicts, ...response.superseded]);
  const frames = getFrames(card);
  const refusedFrames = frames.filter((frame) => refusedIds.has(frame.image_id));
  if (!refusedFrames.length) {
    Object.assign(card, intendedState, { saveError: null });
    return true;
  }

  const storedState = getStoredState(refusedFrames, response.judgements);
  const isPartlyApplied = refusedFrames.length < frames.length;
  const scope = isPartlyApplied ? ` for ${formatCount(refusedFrames.length, "frame")}` : "";
  const saveError = `${errorPrefix}${scope}: ${describeRefusal(refusedFrames, storedState, response.conflicts)}`;
  Object.assign(card, isPartlyApplied ? intendedState : storedState, { saveError });
  return isPartlyApplied;
}

/** Return the `labels` and `labelled_by` that the server holds for `frames`, without their other events' species. */
function getStoredState(frames, judgementsByImage) {
  const labels = frames.flatMap(({ image_id: imageId, others: otherSpecies = [] }) => {
    const storedLabels = judgementsByImage[imageId].labels;
    const eventLabels = storedLabels.filter((label) => !otherSpecies.includes(label));
    return eventLabels.length ? eventLabels : storedLabels;
  });
  const authors = frames.map((frame) => judgementsByImage[frame.image_id].labelled_by).filter(Boolean);
  return { labels: [...new Set(labels)], labelled_by: [...new Set(authors)].join(", ") };
}

function describeRefusal(refusedFrames, storedState, conflictIds) {
  const author = storedState.labelled_by || "someone else";
  const pronoun = refusedFrames.length > 1 ? "them" : "it";
  const action = storedState.labels.length
    ? `labelled ${pronoun} ${storedState.labels.join(" + ")}`
    : "changed the label";
  const remedy = refusedFrames.some((frame) => conflictIds.includes(frame.image_id))
    ? "Label it again to replace that."
    : "A label for the event does not replace it. Reload to review that on its own.";
  return `${author} has ${action}. ${remedy}`;
}
