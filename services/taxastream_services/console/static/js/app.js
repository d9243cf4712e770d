// Entry point: renders the page that the URL fragment names.
//
// A page is an async function of `{ parameters, choices, signal }` that returns its elements. `parameters` is the
// query of the fragment, `choices` is the response of /api/choices, and `signal` aborts when the page is left.

import { fetchJson, getJson } from "./api.js";
import { createForm } from "./dialogs.js";
import { createElement, createEmptyState, createField, setChildren } from "./dom.js";
import { parseRoute, reloadPage } from "./navigation.js";
import { renderAbundancePage } from "./pages/abundance.js";
import { renderModelsPage } from "./pages/models.js";
import { renderApiPage } from "./pages/openapi.js";
import { renderOverviewPage } from "./pages/overview.js";
import { renderReviewPage } from "./pages/review.js";

const HTTP_UNAUTHORIZED = 401;
const DEFAULT_PAGE = "overview";
const PAGE_RENDERERS = new Map([
  ["overview", renderOverviewPage],
  ["abundance", renderAbundancePage],
  ["review", renderReviewPage],
  ["models", renderModelsPage],
  ["api", renderApiPage],
]);

const main = document.querySelector("main");
let pageController = new AbortController();

async function showCurrentPage() {
  pageController.abort();
  pageController = new AbortController();
  const { signal } = pageController;
  const route = parseRoute(location.hash);
  const pageName = PAGE_RENDERERS.has(route.pageName) ? route.pageName : DEFAULT_PAGE;
  markCurrentTab(pageName);
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();

  main.ariaBusy = "true";
  const content = await renderPage(pageName, route.parameters, signal);
  if (signal.aborted) return;
  replaceMainContent(content);
}

async function renderPage(pageName, parameters, signal) {
  try {
    const choices = await getJson("choices");
    setChildren(document.querySelector("#workspace"), choices.workspace);
    return await PAGE_RENDERERS.get(pageName)({ parameters, choices, signal });
  } catch (error) {
    if (error.status === HTTP_UNAUTHORIZED) return createSignInForm();
    return createEmptyState("This page cannot be shown", error.message);
  }
}

function markCurrentTab(pageName) {
  for (const tab of document.querySelectorAll("header nav a")) {
    const isCurrent = tab.hash === `#/${pageName}`;
    tab.ariaCurrent = isCurrent ? "page" : null;
    if (isCurrent) document.title = `${tab.textContent} · taxastream`;
  }
}

function replaceMainContent(content) {
  // A focused <select> keeps the focus. If it moved to the review grid, the next typed letters would store labels.
  const focusedCaption = getFieldCaption(document.activeElement);
  setChildren(main, content);
  main.ariaBusy = "false";
  const selects = [...main.querySelectorAll("select")];
  const sameSelect = focusedCaption && selects.find((select) => getFieldCaption(select) === focusedCaption);
  const focusTarget = sameSelect || main.querySelector("[autofocus]");
  focusTarget?.focus({ preventScroll: true });
}

function getFieldCaption(control) {
  return control?.closest("label.field")?.firstChild.textContent;
}

function createSignInForm() {
  const tokenInput = createElement("input", { type: "password", required: true, autofocus: true });

  async function signIn() {
    const headers = { Authorization: `Bearer ${tokenInput.value.trim()}` };
    try {
      await fetchJson("/api/session", { method: "POST", headers });
    } catch (error) {
      throw error.status === HTTP_UNAUTHORIZED ? new Error("The token is not valid.") : error;
    }
    reloadPage();
  }

  return createEmptyState(
    "This console requires its token",
    "Open the link that the console printed at start-up, or enter the token: the value of `TAXASTREAM_TOKEN` " +
      "if that is set, or else the content of `console.token` in the workspace.",
    createForm({ fields: createField("Token", tokenInput), submitText: "Sign in", onSubmit: signIn }),
  );
}

addEventListener("hashchange", showCurrentPage);
showCurrentPage();
