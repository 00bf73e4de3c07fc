// The menu of data. A source is {key, label, kind, fields}, where `fields` name it in a request.

import { call } from "./api.js";
import { byId, html } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { count } from "./format.js";

const menu = byId("data");
let stored = [];
let isComplete = false;

const sizeOf = ({ kind, n_items, dimension }) =>
  kind === "graph" ? `${count(n_items)} nodes` : `${count(n_items)} × ${count(dimension)}`;

function sourceOf(dataset, names) {
  const own = names.filter((name) => name.dataset === dataset.id).map((name) => name.name);
  const title = own.join(", ") || dataset.filename;
  return {
    key: dataset.id,
    label: `${title || dataset.id.slice(0, 10)} (${sizeOf(dataset)})`,
    kind: dataset.kind,
    fields: { dataset: dataset.id },
    names: own,
    isNamed: Boolean(title),
    hasText: dataset.reading?.some(({ role }) => role === "text"),
  };
}

export const findSource = (key) => [...EXAMPLES, ...stored].find((source) => source.key === key);

/** Whether the last listing had this dataset, or may have missed it. */
export const mayBeStored = (id) => !isComplete || findSource(id) !== undefined;

/** Read the server's first page of datasets, and those beyond it that have a name or are among `keys`. */
export async function listStored(keys) {
  const [page, { names }] = await Promise.all([call("GET", "v1/datasets?limit=1000"), call("GET", "v1/names")]);
  const wanted = new Set([...names.map((name) => name.dataset), ...keys.filter((key) => /^[0-9a-f]{64}$/.test(key))]);
  const beyond = [...wanted].filter((id) => page.next !== null && id > page.next);
  const others = await Promise.all(beyond.map((id) => call("GET", `v1/datasets/${id}`).catch(unlessGone)));
  const datasets = [...page.datasets, ...others.filter(Boolean)];
  stored = datasets.map((dataset) => sourceOf(dataset, names)).sort((one, other) => other.isNamed - one.isNamed);
  isComplete = page.next === null;
}

/** The server keeps a dataset while a name points at it, so its names go first. */
export async function deleteStored({ key, names }) {
  for (const name of names) {
    const now = await call("GET", `v1/names/${name}`).catch(unlessGone);
    if (now?.dataset === key) await call("DELETE", `v1/names/${name}`);
  }
  await call("DELETE", `v1/datasets/${key}`).catch(unlessGone);
}

function unlessGone(problem) {
  if (problem.status !== 404) throw problem;
}

export function showMenu(chosen) {
  const group = (label, sources) =>
    html(
      "optgroup",
      { label },
      sources.map((source) => html("option", { value: source.key }, source.label)),
    );
  menu.replaceChildren(group("Generated examples", EXAMPLES));
  if (stored.length)
    menu.append(group(isComplete ? "Stored on this server" : "Stored (named, and the first 1,000)", stored));
  menu.value = chosen.key;
  byId("delete").hidden = !chosen.fields.dataset;
}
