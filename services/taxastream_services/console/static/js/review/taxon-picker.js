// The dialogs that find a taxon by typed text, and that add a new one.

import { getJson, postJson } from "../api.js";
import { showDialog, showFormDialog } from "../dialogs.js";
import { createElement, createField, createSelect, setChildren } from "../dom.js";

const MAX_OPTIONS = 40;
const NO_MATCH = -1;
const ARROW_STEPS = new Map([["ArrowUp", -1], ["ArrowDown", 1]]);

function normalizeName(name) {
  return name.normalize("NFKC").replace(/[\s_-]+/g, " ").trim().toLowerCase();
}

/** Return 0 for an exact match, 1 for a prefix, 2 for a substring, 3 for words of the lineage, or NO_MATCH. */
function getMatchOrder(taxon, normalizedQuery) {
  const name = normalizeName(taxon.label);
  if (name === normalizedQuery) return 0;
  if (name.startsWith(normalizedQuery)) return 1;
  if (name.includes(normalizedQuery)) return 2;
  const nameWithLineage = normalizeName([taxon.label, ...taxon.lineage].join(" "));
  return normalizedQuery.split(" ").every((word) => nameWithLineage.includes(word)) ? 3 : NO_MATCH;
}

/** Return the matching taxa, best first, and then `{ label, isNew: true }` unless one matches exactly. */
function listOptions(taxa, query) {
  const normalizedQuery = normalizeName(query);
  const matches = taxa
    .map((taxon) => ({ taxon, order: getMatchOrder(taxon, normalizedQuery) }))
    .filter(({ order }) => order !== NO_MATCH)
    .sort((left, right) => left.order - right.order);
  const options = matches.slice(0, MAX_OPTIONS).map(({ taxon }) => taxon);
  const hasExactMatch = matches[0]?.order === 0;
  if (query && !hasExactMatch) options.push({ label: query, isNew: true });
  return options;
}

function createOptionElement(option, onClick) {
  const nearestAncestors = option.lineage?.filter(Boolean).slice(-3, -1).join(" › ");
  return createElement("div", { role: "option", onclick: onClick },
    createElement("span.truncated", {}, option.isNew ? `Add “${option.label}” as a new taxon…` : option.label),
    createElement("span.muted.small.truncated", {}, nearestAncestors));
}

/** `close` receives `{ option, earlierLabels }`: the last choice, and the labels chosen with Shift+Enter. */
function createSearchForm(title, taxa, close) {
  const heading = createElement("h2", {}, title);
  const optionList = createElement("div.option-list", { role: "listbox" });
  const searchInput = createElement("input", {
    autofocus: true,
    placeholder: "Type a name, existing or new",
    "aria-label": "Search taxa",
    oninput: renderOptions,
    onkeydown: handleKeyDown,
  });
  const earlierLabels = [];
  let options;
  let selectedIndex;

  function renderOptions() {
    options = listOptions(taxa, searchInput.value.trim());
    const elements = options.map((option) => createOptionElement(option, () => close({ option, earlierLabels })));
    setChildren(optionList, elements);
    // With no text nothing is chosen, since Enter also opens this dialog.
    selectedIndex = NO_MATCH;
    if (searchInput.value.trim()) selectOption(0);
  }

  function selectOption(index) {
    selectedIndex = (index + options.length) % options.length;
    for (const [optionIndex, element] of [...optionList.children].entries()) {
      element.ariaSelected = optionIndex === selectedIndex;
    }
    optionList.children[selectedIndex].scrollIntoView({ block: "nearest" });
  }

  function handleKeyDown(event) {
    const step = ARROW_STEPS.get(event.key);
    if (event.isComposing || !(step || event.key === "Enter")) return;
    event.preventDefault();
    const option = options[selectedIndex];
    if (step) {
      selectOption(option ? selectedIndex + step : Math.min(step, 0));
    } else if (!option) {
      return;
    } else if (event.shiftKey && !option.isNew) {
      earlierLabels.push(option.label);
      setChildren(heading, `${title}: ${earlierLabels.join(" + ")} +`);
      searchInput.value = "";
      renderOptions();
    } else {
      close({ option, earlierLabels });
    }
  }

  renderOptions();
  return createElement("div.stack", {},
    heading,
    searchInput,
    optionList,
    createElement("p.muted.small", {},
      createElement("kbd", {}, "Enter"), " choose  ",
      createElement("kbd", {}, "Shift Enter"), " add another in the same image"));
}

export class TaxonPicker {
  #taxa;
  #modelName;
  #ranks;

  /** `taxa` is the response of /api/taxa for `modelName`. */
  constructor(taxa, modelName, ranks) {
    this.#taxa = taxa;
    this.#modelName = modelName;
    this.#ranks = ranks;
  }

  /** Resolve to an array of labels, or to undefined if the user cancels. */
  async pickLabels(title) {
    const choice = await showDialog((close) => createSearchForm(title, this.#taxa, close));
    if (!choice) return undefined;
    const { option, earlierLabels } = choice;
    const label = option.isNew ? await this.#showNewTaxonDialog(option.label) : option.label;
    return label && [...new Set([...earlierLabels, label])];
  }

  /** Resolve to the label of the stored taxon, or to undefined if the user cancels. */
  #showNewTaxonDialog(initialLabel) {
    const labelInput = createElement("input", { value: initialLabel, required: true, maxlength: 200 });
    const parentInput = createElement("input", { list: "parents", autofocus: true, placeholder: "Optional" });
    const rankSelect = createSelect([["", "none"], ...this.#ranks]);
    const kindSelect = createSelect([["", "infer from the name"], "living", "non-living"]);
    const parentOptions = this.#taxa
      .filter((taxon) => taxon.lineage.some(Boolean))
      .map((taxon) => createElement("option", { value: taxon.label }));

    const createTaxon = async () => {
      const { label } = await postJson("taxa", {
        line: this.#modelName,
        label: labelInput.value,
        parent: parentInput.value || null,
        rank: rankSelect.value || null,
        living: kindSelect.value ? kindSelect.value === "living" : null,
      });
      this.#taxa = await getJson("taxa", { line: this.#modelName });
      return label;
    };
    return showFormDialog({
      title: "Add a taxon",
      fields: [
        createField("Name", labelInput),
        parentOptions.length > 0 && createField("Parent, whose lineage it takes", parentInput),
        createElement("datalist", { id: "parents" }, parentOptions),
        createField("Its own rank", rankSelect),
        createField("Kind", kindSelect),
      ],
      submitText: "Add and label",
      onSubmit: createTaxon,
    });
  }
}
