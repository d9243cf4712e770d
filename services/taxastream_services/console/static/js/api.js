// The HTTP client of the console's API.

/** Return `path` with a query string of those `parameters` that are neither null nor empty. */
export function appendQuery(path, parameters = {}) {
  const entries = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return entries.length ? `${path}?${new URLSearchParams(entries)}` : path;
}

/** Return the parsed response body. An HTTP error throws an Error with the server's message and `status`. */
export async function fetchJson(url, options) {
  let response;
  try {
    response = await fetch(url, options);
  } catch {
    throw new Error("The console does not respond. Check that it is still running, then reload.");
  }
  const body = await response.json().catch(() => ({}));
  if (response.ok) return body;
  const error = new Error(body.error ?? `The console responded with status ${response.status}.`);
  error.status = response.status;
  throw error;
}

export function getJson(apiPath, parameters) {
  return fetchJson(appendQuery(`/api/${apiPath}`, parameters));
}

export function postJson(apiPath, body = {}) {
  return fetchJson(`/api/${apiPath}`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  });
}

export function getImageUrl(imageId) {
  return `/api/images/${encodeURIComponent(imageId)}`;
}
