// What the server said beside its answers, and the command for each call behind the screen.

import { copyButton } from "./clipboard.js";
import { curl } from "./curl.js";
import { byId, html } from "./dom.js";
import { askForKey } from "./key.js";
import { inPlainWords } from "./problems.js";

const menu = byId("call");
let calls = [];
let preferred;

/** `ways` maps the label of each button that leads on to what it does. */
export function showProblem(problem, ways = {}) {
  byId("problem").hidden = !problem;
  if (!problem) return byId("problem").replaceChildren();
  const buttons = Object.entries(ways).map(([label, click]) => html("button", { click }, label));
  byId("problem").replaceChildren(html("p", {}, inPlainWords(problem)), html("div", { class: "buttons" }, buttons));
  if (problem.status === 401) askForKey(problem);
}

export function showNotes(notes) {
  byId("notes").hidden = !notes.length;
  byId("notes")
    .querySelector("ul")
    .replaceChildren(...[...new Set(notes)].map((note) => html("li", {}, note)));
}

/** `made` are {label, path, body, answer, failed}. A call that failed is shown first. */
export function showCalls(made) {
  calls = made;
  byId("command").hidden = !calls.length;
  if (!calls.length) return;
  menu.replaceChildren(...calls.map(({ label }) => html("option", {}, label)));
  const shown = calls.find((call) => call.failed) ?? calls.find((call) => call.label === preferred) ?? calls[0];
  menu.selectedIndex = calls.indexOf(shown);
  showCommand();
}

function showCommand() {
  const { path, body, answer } = calls[menu.selectedIndex];
  byId("curl").textContent = curl(path, body);
  const facts = ["method", "exact", "cache"].filter((name) => answer?.[name] !== undefined);
  byId("facts").textContent = answer ? facts.map((name) => `${name}: ${answer[name]}`).join(" · ") : "no answer";
}

menu.addEventListener("change", () => {
  preferred = calls[menu.selectedIndex].label;
  showCommand();
});

byId("facts").after(copyButton("copy", () => byId("curl").textContent));
