// The API page: the server's OpenAPI document, with a form to try each operation.

import { appendQuery, fetchJson } from "../api.js";
import { createForm } from "../dialogs.js";
import { createElement, createField, createSelect, createTable, renderInlineCode, setChildren } from "../dom.js";

export async function renderApiPage({ choices }) {
  const { paths, components } = await fetchJson("/openapi.json");
  return [
    createElement("div.row", {},
      createElement("h1.grow", {}, "API"),
      createElement("a.button", { href: "/openapi.json" }, "openapi.json")),
    Object.entries(paths).map(([path, operations]) => createElement("div.two-columns", {},
      createReferencePanel(path, operations.post, components.schemas),
      createRequestPanel(path, choices))),
  ];
}

function formatSchemaType(schema) {
  if (schema.anyOf) return schema.anyOf.map(formatSchemaType).join(" or ");
  return schema.items ? `list of ${formatSchemaType(schema.items)}` : schema.type;
}

function createFieldCells(name, schema, description) {
  return [createElement("code", {}, name), createElement("span.muted", {}, formatSchemaType(schema)), description];
}

function createReferencePanel(path, operation, schemasByName) {
  const responseReference = operation.responses[200].content["application/json"].schema.$ref;
  const responseSchema = schemasByName[responseReference.split("/").at(-1)];
  const parameterRows = operation.parameters.map(({ name, schema, description }) =>
    createFieldCells(name, schema, description));
  const responseRows = Object.entries(responseSchema.properties).map(([name, schema]) =>
    createFieldCells(name, schema, schema.description));
  const statusRows = Object.entries(operation.responses).map(([status, response]) => [status, response.description]);
  return createElement("section.panel.stack", {},
    createElement("div.row", {},
      createElement("span.http-method", {}, "POST"),
      createElement("h2", {}, path),
      createElement("span.muted", {}, operation.summary)),
    createElement("p", {}, renderInlineCode(operation.description), " ", operation.requestBody.description),
    createTable(["Parameter", "Type", "Meaning"], parameterRows),
    createTable(["Response field", "Type", "Meaning"], responseRows),
    createTable(["Status", "Meaning"], statusRows));
}

function createRequestPanel(path, choices) {
  const fileInput = createElement("input", { type: "file", required: true });
  const modelSelect = createSelect(choices.lines, choices.default_line);
  const responseOutput = createElement("pre.response", { hidden: true });

  async function classifyFile() {
    responseOutput.hidden = true;
    const url = appendQuery(path, { model: modelSelect.value });
    const prediction = await fetchJson(url, { method: "POST", body: fileInput.files[0] });
    setChildren(responseOutput, JSON.stringify(prediction, null, 2));
    responseOutput.hidden = false;
  }

  return createElement("section.panel.stack", {},
    createElement("h2", {}, "Try it"),
    createElement("pre", {}, `curl --data-binary @image.jpg ${location.origin}${path}`),
    createForm({
      fields: [createField("Image", fileInput), createField("Model", modelSelect)],
      submitText: "Classify",
      onSubmit: classifyFile,
    }),
    responseOutput);
}
