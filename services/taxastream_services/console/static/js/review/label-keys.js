// The labels of the keys 1 to 9.

import { createElement, setChildren } from "../dom.js";
import { createShortcutButton } from "./shortcuts.js";

const LABEL_KEY_COUNT = 9;

/**
 * The model's first classes take the keys, and a label that the reviewer uses takes the next free one. With no
 * model, the browser stores the assignment, so that a key keeps its label from one page to the next.
 */
export class LabelKeys {
  element = createElement("div.row.label-shortcuts");
  #labels;
  #storageKey;
  #callbacks;

  /**
   * `taxa` is the response of /api/taxa. `scopeName` identifies the workspace and the model name. `callbacks` holds
   * `onLabel(label)` and `isBusy()`.
   */
  constructor(taxa, scopeName, callbacks) {
    this.#callbacks = callbacks;
    const listLabels = (isIncluded) => taxa.filter(isIncluded).map((taxon) => taxon.label);
    let labels = listLabels((taxon) => taxon.learned);
    if (!labels.length) {
      this.#storageKey = `taxastream-label-keys ${scopeName}`;
      const usedLabels = listLabels((taxon) => taxon.images > 0);
      const storedLabels = JSON.parse(localStorage.getItem(this.#storageKey)) ?? [];
      labels = [...new Set([...storedLabels.filter((label) => usedLabels.includes(label)), ...usedLabels])];
    }
    this.#labels = labels.slice(0, LABEL_KEY_COUNT);
    this.#render();
  }

  /** A key that has no label yet has no `description`, and does nothing. */
  listShortcuts() {
    return Array.from({ length: LABEL_KEY_COUNT }, (_, index) => ({
      key: String(index + 1),
      description: this.#labels[index],
      run: () => this.#labels[index] && this.#callbacks.onLabel(this.#labels[index]),
    }));
  }

  assignFreeKey(label) {
    if (!this.#labels.includes(label) && this.#labels.length < LABEL_KEY_COUNT) this.#labels.push(label);
    if (this.#storageKey) localStorage.setItem(this.#storageKey, JSON.stringify(this.#labels));
    this.#render();
  }

  #render() {
    const buttons = this.listShortcuts()
      .filter((shortcut) => shortcut.description)
      .map((shortcut) => createShortcutButton(shortcut, this.#callbacks.isBusy));
    const hint = createElement("span.muted", {}, "The first nine names that you use get the keys 1 to 9.");
    setChildren(this.element, buttons.length ? buttons : hint);
  }
}
