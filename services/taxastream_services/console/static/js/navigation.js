// Client-side routes, which have the form "#/PAGE?QUERY".

import { appendQuery } from "./api.js";

export function buildPageLink(pageName, parameters) {
  return appendQuery(`#/${pageName}`, parameters);
}

/** Return `{ pageName, parameters }`. `pageName` is undefined if `fragment` is not a route. */
export function parseRoute(fragment) {
  const [, pageName, query] = fragment.match(/^#\/(\w+)\??(.*)$/) ?? [];
  return { pageName, parameters: Object.fromEntries(new URLSearchParams(query)) };
}

export function navigateToPage(pageName, parameters) {
  const link = buildPageLink(pageName, parameters);
  if (location.hash === link) reloadPage();
  else location.hash = link;
}

/** Render the current route again, without reloading the document. */
export function reloadPage() {
  dispatchEvent(new Event("hashchange"));
}
