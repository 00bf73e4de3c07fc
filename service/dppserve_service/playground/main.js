// Wiring: which view is open, and on which data.

import { byId, html } from "./dom.js";
import { keep, recall } from "./kept.js";
import { askForKey, onKey } from "./key.js";
import { showProblem } from "./report.js";
import { deleteStored, findSource, listStored, showMenu } from "./sources.js";
import { open } from "./stage.js";
import { onUpload } from "./upload.js";
import coreset from "./views/coreset.js";
import graph from "./views/graph.js";
import rerank from "./views/rerank.js";
import sample from "./views/sample.js";
import select from "./views/select.js";

const VIEWS = [sample, select, rerank, coreset, graph];
const links = VIEWS.map((view) => html("a", { href: `#${view.name}` }, view.label));
// The key of the data chosen for each view, by the view's name.
const chosen = recall("chosen") ?? {};

const currentView = () => VIEWS.find((view) => location.hash === `#${view.name}`) ?? sample;
const sourceFor = (view) => findSource(chosen[view.name]) ?? findSource(view.example);

function showView() {
  const view = currentView();
  links.forEach((link, index) => link.setAttribute("aria-current", VIEWS[index] === view && "page"));
  byId("title").textContent = view.title;
  byId("summary").textContent = view.summary;
  showMenu(sourceFor(view));
  open(view, sourceFor(view));
}

/** A stored dataset is chosen for every view that takes its kind, an example for one only. */
function choose(key) {
  const source = findSource(key);
  const suited = VIEWS.filter((view) => view.kinds.includes(source.kind));
  const view = suited.includes(currentView()) ? currentView() : suited[0];
  for (const each of source.fields.dataset ? suited : [view]) chosen[each.name] = key;
  keep("chosen", chosen);
  if (view === currentView()) showView();
  else location.hash = view.name;
}

/** List the stored datasets again, with that of `key` among them, and go on with `next`. */
const relist = (next, key) =>
  listStored([...Object.values(chosen), key]).then(next, (problem) => {
    showProblem(problem, { "Try again": start });
    byId("stage").setAttribute("aria-busy", false);
  });

function start() {
  relist(showView);
}

function deleteChosen() {
  const source = sourceFor(currentView());
  const names = source.names.length ? " Its name goes too, with the earlier versions that the name keeps." : "";
  if (!confirm(`Delete ${source.label} from the server, for everyone?${names} This cannot be undone.`)) return;
  deleteStored(source).then(start, (problem) =>
    showProblem(problem, problem.status === 403 ? { "Use another key": () => askForKey() } : {}),
  );
}

byId("views").append(...links);
byId("data").addEventListener("change", (event) => choose(event.target.value));
byId("delete").addEventListener("click", deleteChosen);
addEventListener("hashchange", showView);
onKey(start);
onUpload(
  () => (currentView() === graph ? "graph" : ""),
  (dataset) => relist(() => choose(dataset.id), dataset.id),
);
start();
