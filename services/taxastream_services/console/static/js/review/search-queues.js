// The review queues over the image ids that a search has returned.

import { postJson } from "../api.js";
import { PAGE_SIZE, ReviewQueue } from "./queue.js";

/** Resolve to the cards of `imageIds`, without those that an audit has drawn in the meantime. */
async function fetchCardsByIds(imageIds) {
  const { cards } = await postJson("review/cards", { image_ids: imageIds });
  return cards;
}

/** Return the most frequent of `values`, or undefined if it is not a majority. */
function findMajority(values) {
  return values.find((value) => 2 * values.filter((other) => other === value).length > values.length);
}

export function createGrowthGroup(label, imageIds) {
  return { title: `Growing ${label}`, imageIds, label, isRanking: true };
}

/** One list of images, in the order of the search. */
export class RankedQueue extends ReviewQueue {
  #imageIds;
  #similarities;

  constructor(name, query, reviewer, { imageIds, similarities }) {
    super(name, query, reviewer);
    this.#imageIds = imageIds;
    this.#similarities = similarities;
  }

  async fetchCards(offset = 0) {
    const nextOffset = offset + PAGE_SIZE;
    const cards = await fetchCardsByIds(this.#imageIds.slice(offset, nextOffset));
    for (const card of cards) card.similarity = this.#similarities[card.image_id];
    return { cards, next: nextOffset < this.#imageIds.length ? nextOffset : null };
  }
}

/**
 * Groups of images, each shown a page at a time. `pages` is the history of the pages that were shown.
 *
 * A group is `{ title, imageIds, remainingIds, label, isRanking, isPart, isClosed }`. `remainingIds` have been on
 * no page of it yet. A ranking is the result of a similarity search, and `label` is the class that it grows. A part
 * comes from a split.
 */
export class ClusterQueue extends ReviewQueue {
  /** The number of cards on the next page. */
  pageSize = PAGE_SIZE;
  /** The body of a search request for this queue's images. */
  pool;
  /** If the queue splits a class, the spellings of that class. */
  classLabels;

  /** The groups to take the next pages from, in order. */
  #upcomingGroups;
  #groupsByPage = new WeakMap();
  /** One card per image id, since an image can be on several pages. Its `otherLabels` are not being split. */
  #cardsById = new Map();

  constructor(query, reviewer, { pool, groups, classLabels = [] }) {
    super("clusters", query, reviewer);
    this.pool = pool;
    this.classLabels = classLabels;
    this.#upcomingGroups = groups.map((group) => this.#createGroup(group));
  }

  getGroup(page) {
    return this.#groupsByPage.get(page);
  }

  async fetchMorePages() {
    while (this.#upcomingGroups.length) {
      const [group] = this.#upcomingGroups;
      group.remainingIds = group.remainingIds.filter((imageId) => this.#isOpenId(imageId));
      if (!group.remainingIds.length) {
        this.#upcomingGroups.shift();
        continue;
      }
      const pageIds = group.remainingIds.slice(0, this.pageSize);
      const fetchedCards = await fetchCardsByIds(pageIds);
      group.remainingIds.splice(0, pageIds.length);
      const page = fetchedCards.filter((card) => this.#isInPool(card)).map((card) => this.#adoptCard(card));
      if (page.length) {
        this.#groupsByPage.set(page, group);
        this.pages.push(page);
        return true;
      }
    }
    return false;
  }

  /** Return whether `card` has neither been labelled in this queue, nor is being saved. */
  isOpen(card) {
    return !card.isReviewed && !card.pendingLabels?.length;
  }

  listOpenIds(group) {
    return group.imageIds.filter((imageId) => this.#isOpenId(imageId));
  }

  /** Return the label that Enter gives on `page`, or undefined if the reviewer must choose one. */
  proposeLabel(page) {
    const group = this.getGroup(page);
    if (group.label) return group.label;
    const reviewedCards = this.#listShownCards(group).filter((card) => !this.isOpen(card));
    const givenLabels = reviewedCards.map((card) => (card.pendingLabels?.at(-1) ?? card.labels)[0]);
    if (givenLabels.length) return findMajority(givenLabels);
    // In the other pools, the prediction is what the reviewer has come to replace.
    if (this.pool.scope !== "unlabelled") return undefined;
    return findMajority(page.map((card) => card.guess[0]));
  }

  /** Return the ids that were left out when their page was labelled `label`. */
  listRejectedIds(label) {
    const labelledPages = this.pages.filter((page) =>
      page.some((card) => card.isReviewed && card.labels.includes(label)));
    return labelledPages.flat().filter((card) => this.isOpen(card)).map((card) => card.image_id);
  }

  /** Make `groups` the next to be shown. The groups that they interrupt continue afterwards. */
  insertGroups(groups) {
    const lastPage = this.pages.at(-1);
    if (lastPage.every((card) => this.isOpen(card) && !card.saveError)) {
      const interruptedGroup = this.getGroup(this.pages.pop());
      if (!interruptedGroup.isClosed) {
        interruptedGroup.remainingIds.unshift(...lastPage.map((card) => card.image_id));
        if (!this.#upcomingGroups.includes(interruptedGroup)) this.#upcomingGroups.unshift(interruptedGroup);
      }
    }
    this.#upcomingGroups.unshift(...groups.map((group) => this.#createGroup(group)));
  }

  /** Show no further page of `group`. */
  closeGroup(group) {
    group.remainingIds = [];
    group.isClosed = true;
  }

  #createGroup(fields) {
    return { ...fields, remainingIds: [...fields.imageIds] };
  }

  #listShownCards(group) {
    return this.pages.filter((page) => this.getGroup(page) === group).flat();
  }

  #isOpenId(imageId) {
    return !this.#cardsById.has(imageId) || this.isOpen(this.#cardsById.get(imageId));
  }

  /** Return false for an image that a colleague has labelled since the search. */
  #isInPool(card) {
    return !card.labels.length || card.labels.some((label) => this.classLabels.includes(label));
  }

  #adoptCard(card) {
    if (!this.#cardsById.has(card.image_id)) {
      card.otherLabels = card.labels.filter((label) => !this.classLabels.includes(label));
      this.#cardsById.set(card.image_id, card);
      this.trackCards([card]);
    }
    return this.#cardsById.get(card.image_id);
  }
}
