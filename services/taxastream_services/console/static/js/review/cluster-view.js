// The view of a ClusterQueue. A page starts selected: the reviewer deselects its outliers, and names the rest.

import { showDialog, showFormDialog } from "../dialogs.js";
import { createElement, renderInlineCode, setChildren, showToast } from "../dom.js";
import { formatCount, formatInteger } from "../format.js";
import { reloadPage } from "../navigation.js";
import { createGrowthGroup } from "./search-queues.js";
import { createProgressIndicator, runSearch } from "./searches.js";
import { createShortcutButton } from "./shortcuts.js";
import { ReviewView } from "./view.js";

// The server's limit for one request.
const MAX_PAGE_SIZE = 120;
// The gaps between the grid, the shortcut bar and the edge of the window.
const VERTICAL_MARGIN_PX = 24;
const ROUND_END_MESSAGE = "The images that you skipped or deselected are still as they were. A new round clusters " +
  "them again. `taxastream train --from-labels` trains a model on the labels so far.";

export class ClusterView extends ReviewView {
  #heading = createElement("div.row.cluster-heading");

  async show(container) {
    this.grid.classList.add("clusters");
    container.classList.add("fits-window");
    this.mount(container, this.#heading);
    // A click changes the selection, so the pointer alone enlarges an image.
    this.grid.addEventListener("mouseover", ({ target }) => {
      const card = this.pageCards.find(({ image_id: imageId }) => imageId === target.closest(".card")?.dataset.id);
      if (card) this.renderDetailPanel(card);
    });
    this.grid.addEventListener("mouseleave", () => this.focusedCard && this.renderDetailPanel(this.focusedCard));
    const hasPage = await this.fetchMorePages();
    if (hasPage) this.showPage(0);
    return hasPage;
  }

  get #group() {
    return this.queue.getGroup(this.pageCards);
  }

  listCommandShortcuts() {
    return [
      { key: "Enter", description: "Label", isInHeading: true, run: () => this.#applyProposedLabel() },
      { key: "/", description: "Label by search", run: () => this.labelBySearch() },
      { key: ".", description: "Same again", run: () => this.repeatLastLabels() },
      { key: " ", description: "Toggle", run: () => this.toggleFocusedSelection() },
      { key: "d", description: "Deselect rest", run: () => this.#deselectFromFocus() },
      { key: "s", description: "All", run: () => this.setSelection(this.pageCards) },
      { key: "Escape", description: "None", run: () => this.setSelection([]) },
      { key: "x", description: "Split", isInHeading: true, run: () => this.#splitGroup() },
      { key: "g", description: "Grow class", run: () => this.#growClass() },
      { key: "l", description: "More like this", run: () => this.showSimilarImages() },
      { key: "u", description: "Undo", run: () => this.undoLastChange() },
      { key: "p", description: "Previous", run: () => this.showPreviousPage() },
      { key: "n", description: "Next", run: () => this.showNextPage() },
      { key: "c", description: "Skip", isInHeading: true, run: () => this.#skipGroup() },
    ];
  }

  // Rendering

  renderState() {
    super.renderState();
    const group = this.#group;
    const label = this.queue.proposeLabel(this.pageCards);
    const selectionText = formatCount(this.selectedCards.size, "image");
    const order = group.isRanking ? "nearest first" : "most typical first";
    const remainder = group.remainingIds.length ? `, ${formatInteger(group.remainingIds.length)} more to come` : "";
    const createButton = (key, description, selector) =>
      createShortcutButton({ ...this.getShortcut(key), description }, () => this.isBusy, selector);
    setChildren(this.#heading,
      createElement("h2.truncated", {}, group.title),
      createElement("span.muted.grow.truncated", {},
        `${formatCount(this.pageCards.length, "image")} here${remainder} · ${order}`),
      createButton("x", "Split"),
      Boolean(this.lastLabels) && createButton("g", `Grow ${this.lastLabels[0]}`),
      createButton("c", group.isRanking ? "Stop" : "Skip"),
      createButton("Enter", label ? `Label ${selectionText} ${label}` : `Name ${selectionText}…`, "button.primary"));
  }

  describeProgress() {
    const labelledCount = new Set(this.queue.pages.flat().filter((card) => card.isReviewed)).size;
    return `${formatCount(labelledCount, "image")} labelled in this round`;
  }

  // Selection

  /** With nothing selected there is no target, since deselecting an image means that it must not be labelled. */
  get targetCards() {
    return this.pageCards.filter((card) => this.selectedCards.has(card));
  }

  /** One label would drop the other species of a frame, so such a frame is selected only by hand. */
  listInitialSelection() {
    const { isRanking, label, imageIds } = this.#group;
    const openCards = this.pageCards.filter((card) => this.queue.isOpen(card));
    // Most neighbours of a rare organism are something else, so only that image starts selected.
    if (isRanking && !label) return openCards.filter((card) => card.image_id === imageIds[0]);
    return openCards.filter((card) => (card.labels.length ? card.labels : card.guess).length <= 1);
  }

  /** A click toggles a card. With Shift, the cards up to it take the state of the focused one. */
  handleCardClick(index, event) {
    if (event.shiftKey) this.extendSelection(index);
    else this.toggleSelection(this.pageCards[index]);
    this.focusCard(index);
  }

  handleCardDoubleClick() {}

  extendSelection(index) {
    const shouldSelect = this.selectedCards.has(this.focusedCard);
    for (const card of this.listCardsUpTo(index)) {
      if (shouldSelect) this.selectedCards.add(card);
      else this.selectedCards.delete(card);
    }
  }

  #deselectFromFocus() {
    for (const card of this.listCardsUpTo(this.pageCards.length - 1)) this.selectedCards.delete(card);
    this.renderState();
  }

  // Paging

  /** A page has as many rows as fit above the shortcut bar, so that all of its images can be seen at once. */
  fetchMorePages() {
    const { gridAutoRows, rowGap } = getComputedStyle(this.grid);
    const gridTopPx = this.grid.getBoundingClientRect().top + scrollY;
    const freeHeightPx = innerHeight - gridTopPx - this.shortcutBar.offsetHeight - VERTICAL_MARGIN_PX;
    this.grid.parentElement.style.setProperty("--page-height", `${freeHeightPx}px`);
    const rowCount = Math.floor((freeHeightPx + parseFloat(rowGap)) / (parseFloat(gridAutoRows) + parseFloat(rowGap)));
    const maxRowCount = Math.floor(MAX_PAGE_SIZE / this.columnCount);
    this.queue.pageSize = this.columnCount * Math.max(1, Math.min(rowCount, maxRowCount));
    return this.queue.fetchMorePages();
  }

  reportEndOfQueue() {
    showFormDialog({
      title: "That was the last cluster",
      fields: createElement("p", {}, renderInlineCode(ROUND_END_MESSAGE)),
      submitText: "Start a new round",
      onSubmit: reloadPage,
    });
  }

  #skipGroup() {
    const group = this.#group;
    this.queue.closeGroup(group);
    const { pages } = this.queue;
    const index = pages.findIndex((page, pageIndex) =>
      pageIndex > this.pageIndex && this.queue.getGroup(page) !== group);
    this.showPageOrFetch(index === -1 ? pages.length : index);
  }

  // Labelling

  #applyProposedLabel() {
    const label = this.queue.proposeLabel(this.pageCards);
    if (label) this.labelTargets([label]);
    else this.labelBySearch();
  }

  /** In a split, a frame keeps the other species that people have named in it. */
  buildCardLabels(card, labels) {
    return [...new Set([...labels, ...card.otherLabels])];
  }

  /** The page stays while some of its selection has not been on screen. */
  advanceAfterLabelling() {
    if (this.selectedCards.size) return;
    // The matches only get worse after a page on which most were rejected.
    const rejectedCount = this.pageCards.filter((card) => this.queue.isOpen(card)).length;
    if (this.#group.isRanking && 2 * rejectedCount > this.pageCards.length) this.queue.closeGroup(this.#group);
    this.showNextPage();
  }

  showUndoneCards(cards) {
    this.showCard(cards[0]);
    this.setSelection(cards.filter((card) => this.pageCards.includes(card)));
  }

  // Searches

  async #splitGroup() {
    const group = this.#group;
    const request = { line: this.queue.modelName, image_ids: this.queue.listOpenIds(group) };
    const result = await this.#runSearch("Splitting the cluster", "split", request);
    if (!result) return;
    this.queue.closeGroup(group);
    const separator = group.isPart ? "." : ", part ";
    this.#showGroups(result.groups.map((imageIds, index) =>
      ({ title: `${group.title}${separator}${index + 1}`, imageIds, isPart: true })));
  }

  async #growClass() {
    const [label] = this.lastLabels ?? (await this.pickLabels("Grow which class?")) ?? [];
    if (!label) return;
    const result = await this.#runSearch("Finding similar images", "growth", { ...this.queue.pool, label });
    if (!result) return;
    // The larger class has given a better ranking, which replaces the one on screen.
    if (this.#group.label === label) this.queue.closeGroup(this.#group);
    const rejectedIds = new Set(this.queue.listRejectedIds(label));
    const imageIds = result.groups[0].filter((imageId) => !rejectedIds.has(imageId));
    this.#showGroups([createGrowthGroup(label, imageIds)]);
  }

  async showSimilarImages() {
    const { image_id: imageId } = this.focusedCard;
    const title = "More like this";
    const result = await this.#runSearch(title, "similar", { image_id: imageId, pool: this.queue.pool });
    if (result) this.#showGroups([{ title, imageIds: [imageId, ...result.groups[0]], isRanking: true }]);
  }

  #showGroups(groups) {
    if (!groups.some((group) => this.queue.listOpenIds(group).length)) {
      showToast("No image is left to show for that.");
      return;
    }
    this.queue.insertGroups(groups);
    this.showPageOrFetch(this.queue.pages.length);
  }

  /** Resolve to the search's result, or to undefined if it fails or the reviewer closes its dialog. */
  async #runSearch(title, searchName, request) {
    const controller = new AbortController();
    const signal = AbortSignal.any([this.signal, controller.signal]);
    const { element, update } = createProgressIndicator(title);
    let closeDialog;
    showDialog((close) => {
      closeDialog = close;
      return [element, createElement("button", { onclick: () => close() }, "Cancel")];
    }).then(() => controller.abort());
    try {
      await this.queue.waitForWrites();
      const result = await runSearch(searchName, request, { signal, onProgress: update });
      if (result.notice && this.queue.pool.scope !== "class") showToast(result.notice);
      return result;
    } catch (error) {
      if (!signal.aborted) showToast(error.message, { isError: true });
      return undefined;
    } finally {
      closeDialog();
      this.grid.focus({ preventScroll: true });
    }
  }
}
