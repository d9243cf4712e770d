// The labelling view of a review queue: a grid of cards, a detail panel, and the commands that act on them.

import { createElement, setChildren, showToast } from "../dom.js";
import { formatCount } from "../format.js";
import { navigateToPage } from "../navigation.js";
import {
  createCaption, createCardElement, createDetailImages, createDetailText, listVisibleImageIds,
} from "./cards.js";
import { LabelKeys } from "./label-keys.js";
import { PersonStatuses } from "./people.js";
import { SaveErrorBanner } from "./save-errors.js";
import { bindShortcuts, createShortcutBar } from "./shortcuts.js";
import { TaxonPicker } from "./taxon-picker.js";
import { isImageOnScreen } from "./visibility.js";

function hasConfirmedLabels(card) {
  return card.labels.length > 0 && !card.pendingLabels?.length;
}

function hasStoredOrPendingLabels(card) {
  return card.labels.length > 0 || card.pendingLabels?.length > 0;
}

/** ClusterView uses and overrides the public members. */
export class ReviewView {
  queue;
  signal;
  grid;
  shortcutBar;
  pageIndex = 0;
  pageCards = [];
  selectedCards = new Set();
  lastLabels = null;
  /** True until the first page is shown, and while another one loads. */
  isBusy = true;

  #options;
  #taxonPicker;
  #labelKeys;
  #personStatuses;
  #commandShortcuts;
  /** What one card is called in messages: "image" or "event". */
  #cardNoun;

  #detailPanel = createElement("aside.panel.stack.detail-panel");
  #errorBanner = new SaveErrorBanner({ onShow: (card) => this.showCard(card), onDismiss: () => this.renderState() });

  #focusIndex = 0;
  #shouldShowAttention = false;

  /**
   * `options` holds the ReviewQueue `queue`, the responses `taxa` and `choices`, the `progressElement` to fill, and
   * `shouldCheckPeople`, `hasFrames` and `shouldRequireVisibility`. The last restricts a label to the images that
   * are on screen. The shortcuts are bound until `signal` aborts.
   */
  constructor(options) {
    const { queue, taxa, choices, hasFrames, signal } = options;
    this.#options = options;
    this.queue = queue;
    this.signal = signal;
    this.#taxonPicker = new TaxonPicker(taxa, queue.modelName, choices.ranks);
    this.#labelKeys = new LabelKeys(taxa, `${choices.workspace} ${queue.modelName}`, {
      onLabel: (label) => this.labelTargets([label]),
      isBusy: () => this.isBusy,
    });
    this.#personStatuses = new PersonStatuses(queue.reviewer);
    this.#cardNoun = queue.name === "events" ? "event" : "image";
    this.grid = createElement(hasFrames ? "div.card-grid.frames" : "div.card-grid", {
      role: "listbox", "aria-label": "Images", "aria-multiselectable": "true", tabindex: 0, autofocus: true,
    });
  }

  /** Render the first page into `container`. Resolve to false if the queue is empty. */
  async show(container) {
    if (!(await this.fetchMorePages())) return false;
    this.mount(container);
    this.showPage(0);
    return true;
  }

  mount(container, heading) {
    const isBusy = () => this.isBusy;
    this.#commandShortcuts = this.listCommandShortcuts();
    bindShortcuts({
      shortcuts: [...this.#commandShortcuts, ...this.#labelKeys.listShortcuts()],
      onArrowKey: (direction) => this.#handleArrowKey(direction),
      isBusy,
      signal: this.signal,
    });
    const labelRow = this.#labelKeys.element;
    const commandShortcuts = this.#commandShortcuts.filter((shortcut) => !shortcut.isInHeading);
    this.shortcutBar = createShortcutBar({ commandShortcuts, labelRow, isBusy });
    const layout = createElement("div.review-layout", {}, this.grid, this.#detailPanel);
    setChildren(container, this.#errorBanner.element, heading, layout, this.shortcutBar);
    if (document.activeElement === document.body) this.grid.focus({ preventScroll: true });
  }

  get focusedCard() {
    return this.pageCards[this.#focusIndex];
  }

  /** The cards that a command applies to: the selection, or else the focused card. */
  get targetCards() {
    return this.selectedCards.size ? [...this.selectedCards] : [this.focusedCard];
  }

  get columnCount() {
    return getComputedStyle(this.grid).gridTemplateColumns.split(" ").length;
  }

  getShortcut(key) {
    return this.#commandShortcuts.find((shortcut) => shortcut.key === key);
  }

  listCommandShortcuts() {
    const isAudit = this.queue.name === "audit";
    const hasModel = !this.#options.choices.lines_without_model.includes(this.queue.modelName);
    const predictionShortcuts = [
      { key: "a", description: "Accept", run: () => this.#acceptTargets() },
      { key: "A", description: "Accept page", run: () => this.#acceptPage() },
      { key: "m", description: "Attention", run: () => this.#toggleAttentionMaps() },
    ];
    return [
      { key: " ", description: "Select", run: () => this.toggleFocusedSelection() },
      { key: "s", description: "Select all", run: () => this.setSelection(this.pageCards) },
      { key: "Escape", description: "Clear", run: () => this.setSelection([]) },
      { key: "/", description: "Label by search", run: () => this.labelBySearch() },
      { key: ".", description: "Same again", run: () => this.repeatLastLabels() },
      ...(isAudit || !hasModel ? [] : predictionShortcuts),
      ...(isAudit ? [] : [{ key: "l", description: "More like this", run: () => this.showSimilarImages() }]),
      { key: "u", description: "Undo", run: () => this.undoLastChange() },
      { key: "p", description: "Previous", run: () => this.showPreviousPage() },
      { key: "n", description: "Next", run: () => this.showNextPage() },
    ];
  }

  // Rendering

  #renderGrid() {
    const cardElements = this.pageCards.map((card, index) => {
      const element = createCardElement(card, { isAttentionMap: this.#shouldShowAttention });
      element.role = "option";
      element.addEventListener("click", (event) => this.handleCardClick(index, event));
      element.addEventListener("dblclick", () => this.handleCardDoubleClick());
      return element;
    });
    setChildren(this.grid, cardElements);
    this.renderState();
    this.#loadPersonStatuses();
  }

  /** Update everything but the thumbnails of the grid, which would flicker if they were recreated. */
  renderState() {
    for (const [index, card] of this.pageCards.entries()) {
      const element = this.grid.children[index];
      element.classList.toggle("focused", index === this.#focusIndex);
      element.classList.toggle("labelled", hasConfirmedLabels(card));
      element.ariaSelected = this.selectedCards.has(card);
      element.lastChild.replaceWith(createCaption(card, this.#personStatuses.createBadge(card)));
    }
    this.renderDetailPanel(this.focusedCard);
    this.#errorBanner.render(this.queue.pages.flat(), this.#cardNoun);
    setChildren(this.#options.progressElement, this.describeProgress());
  }

  renderDetailPanel(card) {
    setChildren(this.#detailPanel,
      createDetailImages(card, { shouldShowAttention: this.#shouldShowAttention }),
      this.#personStatuses.createNotice(card, () => this.#loadPersonStatuses()),
      createDetailText(card, this.queue.modelName, () => this.showSimilarImages()));
  }

  describeProgress() {
    const labelledCount = this.queue.pages.flat().filter(hasConfirmedLabels).length;
    const { totalCount } = this.queue;
    const countText = totalCount
      ? `${labelledCount} of ${formatCount(totalCount, this.#cardNoun)}`
      : formatCount(labelledCount, this.#cardNoun);
    return `Page ${this.pageIndex + 1} · ${countText} labelled`;
  }

  #loadPersonStatuses() {
    if (!this.#options.shouldCheckPeople || this.signal.aborted) return;
    this.#personStatuses.loadStatuses(this.pageCards).then(
      () => this.renderState(),
      (error) => showToast(`Cannot mark the frames with people. ${error.message}`, { isError: true }));
  }

  #toggleAttentionMaps() {
    this.#shouldShowAttention = !this.#shouldShowAttention;
    this.#renderGrid();
  }

  // Focus and selection

  focusCard(index) {
    this.#focusIndex = Math.min(this.pageCards.length - 1, index);
    this.renderState();
    this.grid.children[this.#focusIndex].scrollIntoView({ block: "nearest" });
  }

  #handleArrowKey({ columnStep, rowStep, isShiftPressed }) {
    const unboundedIndex = this.#focusIndex + columnStep + rowStep * this.columnCount;
    const index = Math.max(0, Math.min(this.pageCards.length - 1, unboundedIndex));
    if (isShiftPressed) this.extendSelection(index, { shouldSkipBetween: true });
    this.focusCard(index);
  }

  handleCardClick(index, event) {
    if (event.shiftKey) this.extendSelection(index);
    else if (event.ctrlKey || event.metaKey) this.toggleSelection(this.pageCards[index]);
    else this.selectedCards.clear();
    this.focusCard(index);
  }

  handleCardDoubleClick() {
    this.labelBySearch();
  }

  /** Return the cards from the focused one to `index`, in page order. */
  listCardsUpTo(index) {
    return this.pageCards.slice(Math.min(index, this.#focusIndex), Math.max(index, this.#focusIndex) + 1);
  }

  extendSelection(index, { shouldSkipBetween = false } = {}) {
    const cards = shouldSkipBetween ? [this.focusedCard, this.pageCards[index]] : this.listCardsUpTo(index);
    for (const card of cards) this.selectedCards.add(card);
  }

  listInitialSelection() {
    return [];
  }

  toggleSelection(card) {
    if (this.selectedCards.has(card)) this.selectedCards.delete(card);
    else this.selectedCards.add(card);
  }

  toggleFocusedSelection() {
    this.toggleSelection(this.focusedCard);
    this.renderState();
  }

  setSelection(cards) {
    this.selectedCards = new Set(cards);
    this.renderState();
  }

  // Paging

  showPage(pageIndex, focusIndex = 0) {
    this.pageIndex = pageIndex;
    this.pageCards = this.queue.pages[pageIndex];
    this.#focusIndex = focusIndex;
    this.selectedCards = new Set(this.listInitialSelection());
    this.isBusy = false;
    this.#renderGrid();
    this.focusCard(focusIndex);
  }

  showCard(card) {
    const pageIndex = this.queue.pages.findLastIndex((cards) => cards.includes(card));
    this.showPage(pageIndex, this.queue.pages[pageIndex].indexOf(card));
    this.grid.focus({ preventScroll: true });
  }

  showPreviousPage() {
    if (this.pageIndex > 0) this.showPage(this.pageIndex - 1);
  }

  showNextPage() {
    return this.showPageOrFetch(this.pageIndex + 1);
  }

  /** `pageIndex` may be one past the last page that has been fetched. */
  async showPageOrFetch(pageIndex) {
    this.isBusy = true;
    try {
      const hasPage = pageIndex < this.queue.pages.length || (await this.fetchMorePages());
      if (hasPage) this.showPage(pageIndex);
      // The report would hide the toast of a failed save.
      else if (this.#errorBanner.element.hidden && !this.signal.aborted) this.reportEndOfQueue();
    } catch (error) {
      showToast(error.message, { isError: true });
    }
    this.isBusy = false;
  }

  fetchMorePages() {
    return this.queue.fetchMorePages();
  }

  reportEndOfQueue() {
    showToast("That was the last page.");
  }

  showSimilarImages() {
    navigateToPage("review", { queue: "similar", line: this.queue.modelName, image: this.focusedCard.image_id });
  }

  // Labelling

  /** Return those of `cards` that a label may apply to at this moment. If none is left, tell the reviewer why. */
  #selectShownCards(cards) {
    if (!this.#options.shouldRequireVisibility) return cards;
    const shownCards = cards.filter((card) => isImageOnScreen(this.grid.children[this.pageCards.indexOf(card)]));
    if (!shownCards.length) {
      showToast(cards.length ? "Nothing was labelled: the images are not on screen yet." : "No image is selected.");
    }
    return shownCards;
  }

  /** Start saving `labelsByCard`, a Map. Those of `requestedCards` that it lacks stay selected. */
  #saveLabels(labelsByCard, requestedCards) {
    // An image that failed to load has no <img>, and will never be on screen.
    const unseenCards = requestedCards.filter((card) =>
      !labelsByCard.has(card) && this.grid.children[this.pageCards.indexOf(card)].querySelector("img"));
    const unseenNote = unseenCards.length ? ` Not on screen, and still selected: ${unseenCards.length}.` : "";
    if (labelsByCard.size) {
      const visibleImageIds = [...labelsByCard.keys()].flatMap((card) =>
        listVisibleImageIds(card, { isFocused: card === this.focusedCard }));
      this.queue.saveLabels(labelsByCard, new Set(visibleImageIds)).then((failedCards) => {
        if (failedCards.length) showToast(failedCards[0].saveError, { isError: true });
        else showToast(`Stored ${formatCount(labelsByCard.size, this.#cardNoun)}.${unseenNote}`);
        this.renderState();
        this.#loadPersonStatuses();
      });
    }
    this.setSelection(unseenCards);
  }

  /** Save `labels` for `cards`, which are the target cards that were shown, and advance. */
  labelTargets(labels, cards = this.#selectShownCards(this.targetCards)) {
    if (!cards.length) return;
    const isCorrection = cards.every(hasStoredOrPendingLabels);
    this.lastLabels = labels;
    for (const label of labels) this.#labelKeys.assignFreeKey(label);
    this.#saveLabels(new Map(cards.map((card) => [card, this.buildCardLabels(card, labels)])), this.targetCards);
    this.advanceAfterLabelling({ isCorrection });
  }

  buildCardLabels(_card, labels) {
    return labels;
  }

  /** Focus the next unlabelled card, on this page or the next. */
  advanceAfterLabelling({ isCorrection }) {
    const nextIndex = this.pageCards.findIndex((card, index) =>
      index > this.#focusIndex && !hasStoredOrPendingLabels(card));
    if (nextIndex !== -1) this.focusCard(nextIndex);
    else if (!isCorrection && this.pageCards.every(hasStoredOrPendingLabels)) this.showNextPage();
  }

  repeatLastLabels() {
    if (this.lastLabels) this.labelTargets(this.lastLabels);
  }

  async pickLabels(title) {
    const labels = await this.#taxonPicker.pickLabels(title);
    this.grid.focus({ preventScroll: true });
    return labels;
  }

  async labelBySearch() {
    // The dialog covers the grid, so an image that loads while it is open has not been seen.
    const cards = this.#selectShownCards(this.targetCards);
    if (!cards.length) return;
    const labels = await this.pickLabels(`Label ${formatCount(cards.length, this.#cardNoun)}`);
    if (labels) this.labelTargets(labels, cards);
  }

  /** Return whether all of `cards` were shown. */
  #acceptPredictions(cards) {
    const acceptableCards = cards.filter((card) => card.guess.length && !hasStoredOrPendingLabels(card));
    const shownCards = acceptableCards.length ? this.#selectShownCards(acceptableCards) : [];
    this.#saveLabels(new Map(shownCards.map((card) => [card, card.guess])), acceptableCards);
    return !this.selectedCards.size;
  }

  #acceptTargets() {
    if (this.#acceptPredictions(this.targetCards)) this.focusCard(this.#focusIndex + 1);
  }

  #acceptPage() {
    if (this.#acceptPredictions(this.pageCards)) this.showNextPage();
  }

  showUndoneCards(cards) {
    this.showCard(cards[0]);
  }

  async undoLastChange() {
    let result;
    try {
      result = await this.queue.undoLastChange();
    } catch (error) {
      showToast(`Not undone. ${error.message}`, { isError: true });
      return;
    }
    if (!result) {
      showToast("There is nothing to undo.");
      return;
    }
    this.showUndoneCards(result.cards);
    if (result.conflictCount) {
      showToast(`Undone, except ${formatCount(result.conflictCount, "image")} labelled since.`, { isError: true });
    } else {
      showToast("Undone.");
    }
  }
}
