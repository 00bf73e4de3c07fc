// Runs the open view against the server, and puts the outcome on screen.
//
// A view has `controls(settings, source, scene)`, and `load(round)`, which makes its calls through `round.post` and
// gives a function that draws their answers. A call that `isAside` is listed after the others.

import { call } from "./api.js";
import { byId } from "./dom.js";
import { latest } from "./latest.js";
import { showCalls, showNotes, showProblem } from "./report.js";
import { sceneOf } from "./scene.js";
import { Settings } from "./settings.js";

const stage = byId("stage");
const run = latest(work, show);
const visits = new Map();
let visit;

function refresh(options) {
  stage.setAttribute("aria-busy", true);
  run(options);
}

/** Show `view` on `source`. Each such pair has settings of its own. */
export function open(view, source) {
  if (visits.get(view)?.source.key !== source.key)
    visits.set(view, { view, settings: new Settings(`${view.name}/${source.key}`, refresh) });
  visit = Object.assign(visits.get(view), { source });
  byId("controls").replaceChildren(...(visit.controls ?? []));
  stage.replaceChildren();
  stage.inert = false;
  showProblem();
  showNotes([]);
  showCalls([]);
  refresh({ abort: true });
}

function reset() {
  const { view, source, settings } = visit;
  settings.forget();
  visits.delete(view);
  open(view, source);
}

async function work(signal, isStale) {
  const own = visit;
  const { view, source, settings } = own;
  const calls = [];

  async function post(label, path, body, { isAside = false } = {}) {
    if (isStale()) throw new Error("Overtaken by newer settings.");
    const made = { label, path, body, isAside };
    calls.push(made);
    try {
      return (made.answer = await call("POST", path, { json: body, signal }));
    } finally {
      made.failed = !made.answer;
    }
  }

  try {
    if (!own.scene) {
      own.scene = sceneOf(await post("Layout", "v1/layout", source.fields));
      own.controls = view.controls(settings, source, own.scene);
      if (own === visit) byId("controls").replaceChildren(...own.controls);
      own.layoutCall = calls.pop();
    }
    const draw = await view.load({ view, source, scene: own.scene, settings, values: { ...settings.values }, post });
    return { calls, draw };
  } catch (problem) {
    return { calls, problem };
  }
}

function show({ calls, draw, problem }) {
  if (draw) {
    const focused = stage.contains(document.activeElement) && document.activeElement.id;
    stage.replaceChildren(...draw());
    if (focused) byId(focused)?.focus({ preventScroll: true });
  }
  stage.inert = !draw;
  stage.setAttribute("aria-busy", false);
  showProblem(problem, problem?.status === 422 ? { "Reset the settings": reset } : { "Try again": () => refresh() });
  const behind = [...calls.toSorted((one, other) => one.isAside - other.isAside), visit.layoutCall].filter(Boolean);
  showNotes(behind.flatMap((made) => made.answer?.notes ?? []));
  showCalls(behind);
}
