// Marks the frames that are withheld for privacy, and lets a reviewer clear one frame at a time.

import { getImageUrl, postJson } from "../api.js";
import { showDialog } from "../dialogs.js";
import { createElement, renderInlineCode, setChildren } from "../dom.js";
import { formatCount } from "../format.js";
import { getFrames } from "./cards.js";

// The keys are the values of the server's PersonStatus, strongest first.
const STATUS_DESCRIPTIONS = new Map(Object.entries({
  person: "Person",
  possible_person: "Possible person",
  restricted: "Marked not public by its source",
  vehicle: "Vehicle",
  near_person: "Within a minute of a person",
  unscreened: "Not checked for people",
}));
const CLEARANCE_NOTE = "“No person here” makes this one frame public in exports and alerts, under your name.";

export class PersonStatuses {
  #reviewer;
  /** By image id. A public image has no entry. */
  #statuses = new Map();
  #requestCount = 0;

  constructor(reviewer) {
    this.#reviewer = reviewer;
  }

  async loadStatuses(cards) {
    this.#requestCount += 1;
    const requestNumber = this.#requestCount;
    const imageIds = cards.flatMap(getFrames).map((frame) => frame.image_id);
    const statuses = await postJson("people/statuses", { image_ids: imageIds });
    // A slow response must not overwrite that of a later request.
    if (requestNumber === this.#requestCount) this.#statuses = new Map(Object.entries(statuses));
  }

  /** Return null for a card without evidence of a person, since most frames are merely unscreened. */
  createBadge(card) {
    const status = this.#getStrongestStatus(card);
    if (!status || status === "unscreened") return null;
    return createElement("span.badge.warning.truncated.person-badge", {}, STATUS_DESCRIPTIONS.get(status));
  }

  /** Return the detail panel's notice of the card's withheld frames, or null if it has none. */
  createNotice(card, onDialogClose) {
    const withheldImageIds = getFrames(card)
      .map((frame) => frame.image_id)
      .filter((imageId) => this.#statuses.has(imageId));
    if (!withheldImageIds.length) return null;
    const reason = STATUS_DESCRIPTIONS.get(this.#getStrongestStatus(card));
    const scope = card.frames ? `${formatCount(withheldImageIds.length, "frame")} withheld` : "Withheld";
    const checkFrames = () => this.#showClearanceDialog(withheldImageIds).then(onDialogClose);
    return createElement("div.notice.stack", {},
      createElement("p", {}, `${reason}. ${scope} from exports and alerts.`),
      createElement("button", { onclick: checkFrames }, "Check for people…"));
  }

  #getStrongestStatus(card) {
    const cardStatuses = new Set(getFrames(card).map((frame) => this.#statuses.get(frame.image_id)));
    return [...STATUS_DESCRIPTIONS.keys()].find((status) => cardStatuses.has(status));
  }

  /** The dialog never advances by itself, so a double click cannot clear a frame that nobody has looked at. */
  #showClearanceDialog(imageIds) {
    return showDialog((close) => {
      const body = createElement("div.stack");
      const showFrame = (index) => {
        const { image, statusText, clearButton } = this.#createFrameControls(imageIds[index]);
        const isLast = index === imageIds.length - 1;
        setChildren(body,
          createElement("div.row", {},
            createElement("h2.grow", {}, `Frame ${index + 1} of ${imageIds.length}`),
            createElement("button", { autofocus: true, onclick: () => close() }, "Close")),
          image,
          createElement("p.muted", {}, CLEARANCE_NOTE),
          createElement("div.row", {},
            statusText,
            createElement("button", { disabled: index === 0, onclick: () => showFrame(index - 1) }, "Previous"),
            createElement("button", { disabled: isLast, onclick: () => showFrame(index + 1) }, "Next"),
            clearButton));
      };
      showFrame(0);
      return body;
    }, { isWide: true });
  }

  /** The button that clears the frame is enabled only once the image has loaded. */
  #createFrameControls(imageId) {
    const status = this.#statuses.get(imageId);
    const statusText = createElement("p.grow", { role: "status" }, STATUS_DESCRIPTIONS.get(status) ?? "Cleared.");
    const clearButton = createElement("button.primary", { disabled: true }, "No person here");
    clearButton.addEventListener("click", async () => {
      clearButton.disabled = true;
      try {
        await postJson("people/clearances", { image_id: imageId, by: this.#reviewer });
        this.#statuses.delete(imageId);
        setChildren(statusText, "Cleared.");
      } catch (error) {
        setChildren(statusText, createElement("span.error", {}, "Not stored. ", renderInlineCode(error.message)));
        clearButton.disabled = false;
      }
    });
    const image = createElement("img.inspected-frame", {
      src: getImageUrl(imageId),
      alt: "The frame to check",
      onload: () => {
        clearButton.disabled = !status;
      },
      onerror: ({ target }) => target.replaceWith(createElement("p.error", {}, "This image cannot be shown.")),
    });
    return { image, statusText, clearButton };
  }
}
