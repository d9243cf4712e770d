// The keyboard shortcuts of the review view, and the toolbar that lists them as buttons.
//
// A shortcut is `{ key, description, run }`. `key` is a KeyboardEvent.key; an upper-case letter needs Shift.

import { createElement } from "../dom.js";

const ARROW_DIRECTIONS = new Map([
  ["ArrowLeft", { columnStep: -1, rowStep: 0 }],
  ["ArrowRight", { columnStep: 1, rowStep: 0 }],
  ["ArrowUp", { columnStep: 0, rowStep: -1 }],
  ["ArrowDown", { columnStep: 0, rowStep: 1 }],
]);
const KEY_CAPTIONS = new Map([[" ", "Space"], ["Escape", "Esc"], ["A", "Shift A"], ["Enter", "Enter"]]);

/** Listen until `signal` aborts. `onArrowKey` receives `{ columnStep, rowStep, isShiftPressed }`. */
export function bindShortcuts({ shortcuts, onArrowKey, isBusy, signal }) {
  const shortcutsByKey = new Map(shortcuts.map((shortcut) => [shortcut.key, shortcut]));
  addEventListener("keydown", (event) => {
    if (isBusy() || !isShortcutEvent(event)) return;
    const key = normalizeKey(event);
    if (ARROW_DIRECTIONS.has(key)) {
      onArrowKey({ ...ARROW_DIRECTIONS.get(key), isShiftPressed: event.shiftKey });
      event.preventDefault();
    } else if (shortcutsByKey.has(key)) {
      // Auto-repeat must not label images that the reviewer has not looked at.
      if (!event.repeat) shortcutsByKey.get(key).run();
      event.preventDefault();
    }
  }, { signal });
}

/** Return false for a key that belongs to the browser, a dialog or a form control. */
function isShortcutEvent(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return false;
  if (document.querySelector("dialog[open]") || event.target.closest("input, select, dialog")) return false;
  if (event.key === "Enter") return !event.target.closest("button, a");
  return !(event.key === " " && event.target.closest("button"));
}

/** Take a letter's case from Shift alone, so that Caps Lock does not turn "Accept" into "Accept page". */
function normalizeKey(event) {
  if (!/^[a-z]$/i.test(event.key)) return event.key;
  return event.shiftKey ? event.key.toUpperCase() : event.key.toLowerCase();
}

export function createShortcutButton({ key, description, run }, isBusy, selector = "button") {
  const listeners = {
    onclick: () => {
      if (!isBusy()) run();
    },
    // The focus stays in the grid, so that Space still selects a card.
    onmousedown: (event) => event.preventDefault(),
  };
  return createElement(selector, listeners,
    createElement("kbd", {}, KEY_CAPTIONS.get(key) ?? key.toUpperCase()),
    createElement("span.truncated", {}, description));
}

/** `labelRow` is the element that holds the buttons of the labels' keys. */
export function createShortcutBar({ commandShortcuts, labelRow, isBusy }) {
  return createElement("div.panel.row.shortcut-bar", { role: "toolbar", "aria-label": "Keys" },
    createElement("span", {}, createElement("kbd", {}, "←↑↓→"), " Move"),
    commandShortcuts.map((shortcut) => createShortcutButton(shortcut, isBusy)),
    labelRow);
}
