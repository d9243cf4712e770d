// Element builders. A string only ever becomes a text node, so a label or a file name cannot inject markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const TYPE_AHEAD_DELAY_MS = 800;
const TOAST_DURATION_MS = 3000;
const ERROR_TOAST_DURATION_MS = 12000;

let toastTimer;

/** Replace the children of `element`. Nested arrays are flattened, and null, undefined and false are skipped. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
}

/** An attribute "onEVENT" adds a listener, true gives an empty attribute, and false or null gives none. */
function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
}

/** `selector` is a tag name with optional classes, such as "div.row.filters". */
export function createElement(selector, attributes = {}, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...classNames);
  setAttributes(element, attributes);
  setChildren(element, children);
  return element;
}

export function createSvgElement(tagName, attributes, ...children) {
  const element = document.createElementNS(SVG_NAMESPACE, tagName);
  setAttributes(element, attributes);
  setChildren(element, children);
  return element;
}

/** Return the nodes of `text`, with each span between backticks in a <code> element. */
export function renderInlineCode(text) {
  return text.split("`").map((part, index) => (index % 2 ? createElement("code", {}, part) : part));
}

export function createEmptyState(title, message, ...actions) {
  return createElement("section.panel.empty-state", {},
    createElement("h2", {}, title),
    createElement("p", {}, renderInlineCode(message)),
    actions);
}

export function createNoImagesState() {
  return createEmptyState("No images yet", "Store some with `taxastream classify PATH --deployment NAME`, which " +
    "needs no model, or try `taxastream demo`.");
}

export function createField(caption, control) {
  return createElement("label.field", {}, createElement("span", {}, caption), control);
}

/** An item of `options` is a value or a `[value, text]` pair. `onChange` receives the new value. */
export function createSelect(options, selectedValue, onChange = () => {}) {
  const optionElements = options.map((option) => {
    const [value, text] = Array.isArray(option) ? option : [option, option];
    return createElement("option", { value, selected: String(value) === String(selectedValue) }, text);
  });
  const select = createElement("select", {}, optionElements);
  let reportedValue = select.value;
  let typeAheadTimer = null;

  function reportChange() {
    typeAheadTimer = null;
    if (!select.isConnected || select.value === reportedValue) return;
    reportedValue = select.value;
    onChange(select.value);
  }

  // Each typed letter changes the value. Rendering the page at once would restart the search at the next letter.
  select.addEventListener("keydown", (event) => {
    if (event.key.length > 1) return;
    clearTimeout(typeAheadTimer);
    typeAheadTimer = setTimeout(reportChange, TYPE_AHEAD_DELAY_MS);
  });
  select.addEventListener("change", () => {
    if (!typeAheadTimer) reportChange();
  });
  return select;
}

/** `rows` holds one array of cell contents per row. */
export function createTable(headings, rows) {
  const createRow = (cellTag, cells) =>
    createElement("tr", {}, cells.map((cell) => createElement(cellTag, {}, cell)));
  return createElement("div.table-container", {},
    createElement("table", {},
      createElement("thead", {}, createRow("th", headings)),
      createElement("tbody", {}, rows.map((cells) => createRow("td", cells)))));
}

export function showToast(message, { isError = false } = {}) {
  const toast = document.querySelector("#toast");
  setChildren(toast, renderInlineCode(message));
  toast.classList.toggle("error", isError);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => setChildren(toast), isError ? ERROR_TOAST_DURATION_MS : TOAST_DURATION_MS);
}
