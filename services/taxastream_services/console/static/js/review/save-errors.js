// The banner that lists the cards whose last write was not applied.
//
// A toast is not enough: the next one replaces it, and the failed card may be on another page.

import { createElement, setChildren } from "../dom.js";
import { formatCount } from "../format.js";

export class SaveErrorBanner {
  element = createElement("div.notice.row.save-errors", { role: "alert", hidden: true });
  #callbacks;

  /** `callbacks` holds `onShow(card)` and `onDismiss()`. */
  constructor(callbacks) {
    this.#callbacks = callbacks;
  }

  render(cards, cardNoun) {
    const failedCards = [...new Set(cards)].filter((card) => card.saveError);
    const dismissErrors = () => {
      for (const card of failedCards) card.saveError = null;
      this.#callbacks.onDismiss();
    };
    this.element.hidden = !failedCards.length;
    setChildren(this.element, failedCards.length > 0 && [
      createElement("span.grow", {},
        `${formatCount(failedCards.length, cardNoun)} to check. ${failedCards[0].saveError}`),
      createElement("button", { onclick: () => this.#callbacks.onShow(failedCards[0]) }, "Show"),
      createElement("button", { onclick: dismissErrors }, "Dismiss"),
    ]);
  }
}
