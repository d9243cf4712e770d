// Modal dialogs and forms.

import { createElement, renderInlineCode, setChildren } from "./dom.js";

/** Show the result of `createContent(close)`. Resolve to the argument of `close`, or to undefined on Escape. */
export function showDialog(createContent, { isWide = false } = {}) {
  const { promise, resolve } = Promise.withResolvers();
  const dialog = createElement(isWide ? "dialog.wide" : "dialog", { onclose: () => close() });

  function close(result) {
    dialog.close();
    dialog.remove();
    resolve(result);
  }

  setChildren(dialog, createContent(close));
  document.body.append(dialog);
  dialog.showModal();
  return promise;
}

/** Return a form that shows the error if `onSubmit` throws. It has a Cancel button only with `onCancel`. */
export function createForm({ fields, submitText, onSubmit, onCancel }) {
  const errorMessage = createElement("p.error", { role: "alert", hidden: true });
  const submitButton = createElement("button.primary", {}, submitText);
  const cancelButton = onCancel && createElement("button", { type: "button", onclick: () => onCancel() }, "Cancel");

  async function handleSubmit(event) {
    event.preventDefault();
    submitButton.disabled = true;
    errorMessage.hidden = true;
    try {
      await onSubmit();
    } catch (error) {
      setChildren(errorMessage, renderInlineCode(error.message));
      errorMessage.hidden = false;
    }
    submitButton.disabled = false;
  }

  return createElement("form.stack", { onsubmit: handleSubmit },
    fields,
    errorMessage,
    createElement("div.row", {}, submitButton, cancelButton));
}

/** Resolve to the result of `onSubmit`, or to undefined if the user cancels. */
export function showFormDialog({ title, fields, submitText, onSubmit }) {
  return showDialog((close) => createForm({
    fields: [createElement("h2", {}, title), fields],
    submitText,
    onSubmit: async () => close(await onSubmit()),
    onCancel: close,
  }));
}
