// The searches by embedding, which the server runs in the background, and the display of their progress.

import { getJson, postJson } from "../api.js";
import { createElement, renderInlineCode, setChildren } from "../dom.js";
import { formatCount, formatInteger } from "../format.js";

const EMBEDDING_NOTE = "The first search loads a network and computes embeddings, which can take minutes. They are " +
  "stored for later ones. `taxastream embed` computes them in advance.";
const NOTE_DELAY_MS = 3000;

/** Resolve to `{ groups, similarities, notice, has_frames }`. Reject once `signal` has aborted. */
export async function runSearch(searchName, request, { signal, onProgress }) {
  let response = await postJson(`searches/${searchName}`, request);
  // The server holds each poll for a moment, so this loop needs no timer.
  while (response.task && !signal.aborted) {
    onProgress(response);
    response = await getJson(`searches/${response.task}`);
  }
  signal.throwIfAborted();
  return response;
}

/** Return `{ element, update }`. `update` is an `onProgress` callback of `runSearch`. */
export function createProgressIndicator(title) {
  const bar = createElement("progress", { "aria-label": title });
  const caption = createElement("p", { role: "status" }, "Searching…");
  const startedAt = performance.now();
  const note = createElement("p.muted.small", { hidden: true }, renderInlineCode(EMBEDDING_NOTE));

  function update({ done: completedCount, total: totalCount }) {
    const isEmbedding = completedCount < totalCount;
    if (isEmbedding) bar.value = completedCount / totalCount;
    else bar.removeAttribute("value");
    note.hidden = performance.now() - startedAt < NOTE_DELAY_MS;
    setChildren(caption, isEmbedding
      ? `Embedded ${formatInteger(completedCount)} of ${formatCount(totalCount, "image")}`
      : "Searching…");
  }

  const element = createElement("div.search-progress", {}, createElement("h2", {}, title), bar, caption, note);
  return { element, update };
}
