// Storing the user's file as a dataset, and showing how it was read. The server reads the file; the page never does.

import { call, Problem } from "./api.js";
import { columnTable } from "./columns.js";
import { byId, html, say } from "./dom.js";
import { count } from "./format.js";
import { askForKey } from "./key.js";
import { inPlainWords } from "./problems.js";
import { mayBeStored } from "./sources.js";

const dialog = byId("upload");
const form = dialog.querySelector("form");
const alert = form.querySelector("[role=alert]");
const { file: chooser, send, cancel, kind } = form.elements;

let sending;
// The last reading of the chosen file: {dataset, isNew, columns, isChanged}.
let last;

/** `usualKind()` is the `kind` to offer first. Calls `stored(dataset)` after each upload. */
export function onUpload(usualKind, stored) {
  byId("open-upload").addEventListener("click", () => {
    form.reset();
    kind.value = usualKind();
    showReading();
    dialog.showModal();
  });
  cancel.addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => sending?.abort());
  form.addEventListener("change", ({ target }) => {
    if (target === chooser) return showReading();
    if (!last) return;
    // The roles were those of the columns as last read, and a new kind or delimiter gives other columns.
    if (target.name && target.name !== "standardize") showColumns();
    else if (!target.name) last.hasRoles = true;
    last.isChanged = true;
    send.textContent = "Read it again";
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (last && !last.isChanged) dialog.close();
    else upload(stored);
  });
}

async function upload(stored) {
  const { file, other, ...fields } = Object.fromEntries(new FormData(form));
  const options = new URLSearchParams(other.trim());
  const given = Object.entries({ filename: file.name, keep_rows: "true", ...fields }).filter(([, value]) => value);
  const roles = last?.hasRoles ? last.columns.options() : [];
  for (const pair of [...given, ...roles].filter(([name]) => !options.has(name))) options.append(...pair);
  sending = new AbortController();
  send.disabled = true;
  say(alert, "");
  say(byId("progress"), `Sending and reading ${file.name}…`);
  try {
    const dataset = await sendFile(`v1/datasets/upload?${options}`, file);
    const isSame = dataset.id === last?.dataset.id;
    if (last?.isNew && !isSame) await call("DELETE", `v1/datasets/${last.dataset.id}`).catch(() => {});
    showReading({ dataset, isNew: isSame ? last.isNew : !mayBeStored(dataset.id), hasRoles: last?.hasRoles });
    stored(dataset);
  } catch (problem) {
    say(alert, inPlainWords(problem));
    if ([401, 403].includes(problem.status)) askForKey(problem, () => upload(stored));
    else if (problem.status === 422 && !last) form.querySelector("details").open = true;
  } finally {
    send.disabled = false;
    say(byId("progress"), "");
  }
}

/** A browser gives one and the same error for a server that is down and for the two causes looked for here. */
async function sendFile(path, file) {
  try {
    return await call("POST", path, { file, signal: sending.signal });
  } catch (problem) {
    if (problem.code !== "no_answer" || sending.signal.aborted) throw problem;
    await file
      .slice(0, 1)
      .arrayBuffer()
      .catch(() => {
        chooser.value = "";
        throw new Problem({ detail: `${file.name} has changed since you chose it. Choose it again.` });
      });
    // A server that refuses a large file may hang up before it has been sent. With no body, it can say why.
    const refusal = await call("POST", path, { file: new Blob() }).catch((refusal) => refusal);
    if (refusal.status !== 422) throw refusal;
    throw new Problem({ detail: `The server hung up while ${file.name} was being sent. It may be too large for it.` });
  }
}

function showReading(reading) {
  last = reading;
  say(alert, "");
  send.textContent = last ? "Done" : "Upload and store";
  cancel.hidden = Boolean(last);
  byId("reading").hidden = !last;
  if (!last) return;
  const { n_items, kind, notes } = last.dataset;
  byId("stored").textContent = `Stored ${count(n_items)} ${kind === "graph" ? "nodes" : "items"}`;
  byId("reading-notes").replaceChildren(...notes.map((note) => html("li", {}, note)));
  showColumns(last.dataset.reading && columnTable(last.dataset));
}

function showColumns(columns) {
  Object.assign(last, { columns, hasRoles: columns && last.hasRoles });
  byId("columns").replaceChildren(columns?.table ?? "");
}
