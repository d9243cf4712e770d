// The review page: the choice of a queue and its filters, around the labelling view.

import { getJson, postJson } from "../api.js";
import { createForm, showFormDialog } from "../dialogs.js";
import {
  createElement, createEmptyState, createField, createNoImagesState, createSelect, renderInlineCode, setChildren,
} from "../dom.js";
import { buildPageLink, navigateToPage, reloadPage } from "../navigation.js";
import { ClusterView } from "../review/cluster-view.js";
import { ReviewQueue } from "../review/queue.js";
import { ClusterQueue, RankedQueue, createGrowthGroup } from "../review/search-queues.js";
import { createProgressIndicator, runSearch } from "../review/searches.js";
import { ReviewView } from "../review/view.js";
import { DAY_RANGE_OPTIONS } from "./abundance.js";

const REVIEWER_STORAGE_KEY = "taxastream-reviewer";
// The keys are the queue names of the API. A queue with a `searchTitle` starts with a search by embedding, and one
// that `isLinkOnly` needs parameters that only a link has.
const QUEUES = new Map(Object.entries({
  clusters: {
    title: "Clusters",
    searchTitle: "Finding clusters",
    description: "Click the images that do not belong, and name the rest. Only images on screen get the label.",
    emptyMessage: "No such image is left. Images that an audit has drawn are never shown here.",
  },
  suggested: {
    title: "Suggested",
    searchTitle: "Choosing images",
    description: "The images whose labels would teach most. `taxastream train --from-labels` trains on them.",
    emptyMessage: "Every image here has a label or is in an audit. Run `taxastream train --from-labels`.",
  },
  doubtful: {
    title: "Uncertain",
    description: "The images with the lowest confidence. Their labels train the next model.",
    emptyMessage: "Every image here has a label or is in an audit. More appear as they are classified.",
  },
  audit: {
    title: "Random audit",
    description: "A random sample, with the prediction hidden. The answers correct abundance and give it intervals.",
    emptyMessage: "No image is pending. Draw an audit to correct abundance and give it intervals.",
  },
  taxon: {
    title: "One taxon",
    description: "Every image of one taxon, oldest first.",
    emptyMessage: "No image counts as this taxon, apart from any that are pending in the audit. Choose another.",
  },
  events: {
    title: "Camera events",
    description: "One card for each event, newest first. A label applies to all of its frames.",
    emptyMessage: "No frame of this camera has been classified or labelled as an animal yet.",
  },
  point: {
    title: "Chart point",
    isLinkOnly: true,
    description: "The images behind one point of a chart.",
    emptyMessage: "No image counts towards this point any more.",
  },
  similar: {
    title: "More like this",
    searchTitle: "Finding similar images",
    isLinkOnly: true,
    description: "The chosen image, and then its nearest neighbours, with or without a label.",
    emptyMessage: "There is no other image to compare it with.",
  },
}));
const CLUSTER_SCOPE_OPTIONS = [
  "unlabelled", ["novel", "high novelty"], ["class", "one class, to split"], ["growth", "like one class"],
];

export async function renderReviewPage({ parameters, choices, signal }) {
  if (!choices.lines.length) return createNoImagesState();
  const reviewer = localStorage.getItem(REVIEWER_STORAGE_KEY);
  if (!reviewer) {
    return createEmptyState(
      "Who is reviewing?", "Each label is stored with your name and the time.", createForm(buildReviewerForm()));
  }

  const { queue: requestedQueue, ...query } = parameters;
  query.line ??= choices.lines.includes(choices.default_line) ? choices.default_line : choices.lines[0];
  const hasModel = !choices.lines_without_model.includes(query.line);
  const defaultQueueName = hasModel ? "doubtful" : "clusters";
  const queueName = QUEUES.has(requestedQueue) ? requestedQueue : defaultQueueName;
  const deployments = choices.deployments.filter((deployment) => deployment.line === query.line);
  const taxa = await getJson("taxa", { line: query.line });
  if (queueName === "clusters") query.scope ??= "unlabelled";
  const needsTaxon = queueName === "taxon" || ["class", "growth"].includes(query.scope);
  query.taxon = needsTaxon ? query.taxon ?? chooseDefaultLabel(taxa, query.scope) : undefined;
  if (queueName === "events") {
    query.deployment ??= (deployments.find((deployment) => deployment.is_camera) ?? deployments[0])?.name;
  }

  const container = createElement("div.stack");
  const progressElement = createElement("span.muted");
  const page = { queueName, query, reviewer, choices, deployments, taxa, hasModel, container, progressElement, signal };
  const { description, searchTitle } = QUEUES.get(queueName);
  const hasCardsPromise = showQueue(page);
  // A search may take minutes, so the page appears first and shows its progress.
  const hasCards = !searchTitle && (await hasCardsPromise);
  const pointSummary = queueName === "point" &&
    ` ${query.path?.split("/").at(-2)}, ${query.deployment}, ${query.period}.`;
  return [
    createElement("div.row.filters", {},
      createQueueTabs(page, parameters),
      // An empty queue has this button in its message instead.
      hasCards && createDrawAuditButton(page, "button"),
      createFilters(page),
      createElement("button", { title: "Change the reviewer", onclick: showReviewerDialog }, reviewer)),
    createElement("div.row", {},
      createElement("p.muted.grow", {}, renderInlineCode(description), pointSummary),
      progressElement),
    container,
  ];
}

/** Only a class that people have labelled can grow. */
function chooseDefaultLabel(taxa, scope) {
  return (taxa.find((taxon) => taxon.images > 0 || (taxon.learned && scope !== "growth")) ?? taxa[0]).label;
}

/** Fill `page.container` with the queue or a message, and resolve to whether there is anything to review. */
async function showQueue(page) {
  const { queueName, query, hasModel, container } = page;
  let message;
  if (queueName === "events" && !query.deployment) {
    message = createEmptyState("No camera uses this model", "Choose another model.");
  } else if (!hasModel && (queueName === "doubtful" || query.scope === "novel")) {
    const href = buildPageLink("review", { queue: "clusters", line: query.line });
    message = createEmptyState(
      "This queue needs a model",
      "Name some clusters, and run `taxastream train --from-labels`. Or run `taxastream models import SOURCE`.",
      createElement("a.button.primary", { href }, "Name clusters"));
  } else {
    try {
      if (await showQueueView(page)) return true;
      const drawButton = createDrawAuditButton(page, "button.primary");
      message = createEmptyState("Nothing to review", QUEUES.get(queueName).emptyMessage, drawButton);
    } catch (error) {
      message = createEmptyState("This queue cannot be shown", error.message);
    }
  }
  setChildren(container, message);
  return false;
}

async function showQueueView(page) {
  const { queueName, query, reviewer, choices, deployments, container } = page;
  const isSearch = Boolean(QUEUES.get(queueName).searchTitle);
  const { queue, result } = isSearch
    ? await openSearchQueue(page)
    : { queue: new ReviewQueue(queueName, query, reviewer) };
  const isCameraModel = choices.frame_lines.includes(query.line) || Boolean(result?.has_frames) ||
    deployments.some((deployment) => deployment.is_camera);
  const View = queueName === "clusters" ? ClusterView : ReviewView;
  const view = new View({
    ...page,
    queue,
    // Plankton images need no person check, which would be slow among millions of crops. In the audit, a person
    // status could reveal the prediction.
    shouldCheckPeople: (isCameraModel || queueName === "events") && queueName !== "audit",
    hasFrames: queueName === "events" || (isSearch && isCameraModel),
    shouldRequireVisibility: isSearch,
  });
  if (result?.notice) container.before(createElement("p.notice", {}, renderInlineCode(result.notice)));
  return view.show(container);
}

/** Run the queue's search, with its progress in `container`. Resolve to `{ queue, result }`. */
async function openSearchQueue({ queueName, query, reviewer, container, signal }) {
  const { element, update } = createProgressIndicator(QUEUES.get(queueName).searchTitle);
  setChildren(container, createElement("section.panel.empty-state", {}, element));
  const search = (searchName, request) => runSearch(searchName, request, { signal, onProgress: update });
  const { line, deployment, scope, taxon, image: imageId } = query;

  if (queueName !== "clusters") {
    const isSimilar = queueName === "similar";
    const result = await search(queueName, isSimilar ? { image_id: imageId } : { line, deployment });
    const imageIds = isSimilar ? [imageId, ...result.groups[0]] : result.groups[0];
    const similarities = isSimilar ? { ...result.similarities, [imageId]: 1 } : {};
    return { queue: new RankedQueue(queueName, query, reviewer, { imageIds, similarities }), result };
  }
  if (scope === "growth") {
    const pool = { line, deployment, scope: "unlabelled" };
    const result = await search("growth", { ...pool, label: taxon });
    const groups = [createGrowthGroup(taxon, result.groups[0])];
    return { queue: new ClusterQueue(query, reviewer, { pool, groups }), result };
  }
  const pool = { line, deployment, scope, taxon };
  const result = await search("clusters", pool);
  const groups = result.groups.map((imageIds, index) =>
    ({ title: `Cluster ${index + 1} of ${result.groups.length}`, imageIds }));
  return { queue: new ClusterQueue(query, reviewer, { pool, groups, classLabels: result.class_labels }), result };
}

function createQueueTabs({ queueName, query }, parameters) {
  const tabs = [...QUEUES].map(([tabQueueName, { title, isLinkOnly }]) => {
    const isCurrent = tabQueueName === queueName;
    if (isLinkOnly && !isCurrent) return null;
    const tabParameters = isCurrent
      ? parameters
      : { queue: tabQueueName, line: query.line, deployment: parameters.deployment };
    const href = buildPageLink("review", tabParameters);
    return createElement("a", { href, "aria-current": isCurrent && "page" }, title);
  });
  return createElement("nav.tabs.grow", { "aria-label": "Queues" }, tabs);
}

function createFilters({ queueName, query, choices, deployments, taxa }) {
  if (QUEUES.get(queueName).isLinkOnly) return [];
  const setScope = (scope) => navigateToPage("review", { queue: queueName, ...query, scope });
  const setTaxon = (taxon) => navigateToPage("review", { queue: queueName, ...query, taxon });
  const setDeployment = (deployment) => navigateToPage("review", { queue: queueName, ...query, deployment });
  // Another model has other taxa and deployments, so the other filters are reset.
  const setModelName = (modelName) => navigateToPage("review", { queue: queueName, line: modelName });

  const labels = [...new Set([...taxa.map((taxon) => taxon.label), query.taxon])];
  const deploymentOptions = deployments.map(({ name }) => name);
  if (queueName !== "events") deploymentOptions.unshift(["", "all"]);
  return [
    queueName === "clusters" && createField("Images", createSelect(CLUSTER_SCOPE_OPTIONS, query.scope, setScope)),
    query.taxon && createField("Taxon", createSelect(labels, query.taxon, setTaxon)),
    choices.lines.length > 1 && createField("Model", createSelect(choices.lines, query.line, setModelName)),
    createField("Deployment", createSelect(deploymentOptions, query.deployment ?? "", setDeployment)),
  ];
}

/** Return the options of `createForm` for the form that stores the reviewer's name. */
function buildReviewerForm() {
  const nameInput = createElement("input", {
    required: true,
    autofocus: true,
    maxlength: 200,
    pattern: ".*\\S.*",
    value: localStorage.getItem(REVIEWER_STORAGE_KEY),
  });
  return {
    fields: createField("Your name", nameInput),
    submitText: "Start reviewing",
    onSubmit() {
      localStorage.setItem(REVIEWER_STORAGE_KEY, nameInput.value.trim());
      reloadPage();
    },
  };
}

function showReviewerDialog() {
  showFormDialog({ title: "Who is reviewing?", ...buildReviewerForm() });
}

function createDrawAuditButton({ queueName, query, deployments }, selector) {
  if (queueName !== "audit" || !deployments.length) return null;
  return createElement(selector, { onclick: () => showDrawAuditDialog(deployments, query) }, "Draw an audit");
}

async function showDrawAuditDialog(deployments, query) {
  const deploymentSelect = createSelect(deployments.map(({ name }) => name), query.deployment);
  const periodSelect = createSelect(["day", "week", "month"], "week");
  const rangeSelect = createSelect(DAY_RANGE_OPTIONS, 30);
  const imageCountInput = createElement("input", {
    type: "number", value: 200, min: 1, max: 100000, required: true, autofocus: true,
  });
  const draw = await showFormDialog({
    title: "Draw a random audit",
    fields: [
      createElement("p.muted", {},
        "A draw cannot be undone. Its images are excluded from the other queues until they are answered."),
      createField("Deployment", deploymentSelect),
      createField("Images", imageCountInput),
      createField("Range, back from its last image", rangeSelect),
      createField("Spread over each", periodSelect),
    ],
    submitText: "Draw",
    onSubmit: () => postJson("review/draws", {
      deployment: deploymentSelect.value,
      images: imageCountInput.valueAsNumber,
      by: periodSelect.value,
      days: Number(rangeSelect.value),
    }),
  });
  if (!draw) return;
  // The filter "all" already includes the new draw.
  const deployment = query.deployment && deploymentSelect.value;
  navigateToPage("review", { queue: "audit", line: query.line, deployment });
}
