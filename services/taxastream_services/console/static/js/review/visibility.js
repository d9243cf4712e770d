// Decides whether the reviewer can see a card's image at this moment.

// A second key press must not label the images that the first one has just brought up.
const MIN_DISPLAY_TIME_MS = 300;
// The fraction of an image that may be cut off or covered at each edge.
const EDGE_TOLERANCE = 0.1;

const loadTimesByImage = new WeakMap();

export function recordImageLoad(image) {
  loadTimesByImage.set(image, performance.now());
}

/** Return whether the image of `cardElement` has loaded, lies in the viewport, and is not under other content. */
export function isImageOnScreen(cardElement) {
  const image = cardElement.querySelector("img");
  const loadedAt = loadTimesByImage.get(image);
  if (loadedAt === undefined || performance.now() - loadedAt < MIN_DISPLAY_TIME_MS) return false;
  const { left, top, width, height } = image.getBoundingClientRect();
  // A point outside the viewport has no element.
  return [EDGE_TOLERANCE, 1 - EDGE_TOLERANCE].every((fraction) =>
    cardElement.contains(document.elementFromPoint(left + fraction * width, top + fraction * height)));
}
