// Asking for the bearer key.

import { hasKey, setKey } from "./api.js";
import { byId, say } from "./dom.js";

const dialog = byId("key");
const form = dialog.querySelector("form");

let interrupted;

/** `retry` runs once a key has been given. */
export function askForKey(problem, retry) {
  interrupted = retry;
  byId("change-key").hidden = false;
  say(form.querySelector("[role=alert]"), problem && hasKey() ? problem.message : "");
  if (!dialog.open) dialog.showModal();
}

export function onKey(changed) {
  byId("change-key").hidden = !hasKey();
  byId("change-key").addEventListener("click", () => askForKey());
  form.elements.cancel.addEventListener("click", () => dialog.close());
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    setKey(form.elements.key.value.trim());
    form.reset();
    dialog.close();
    changed();
    interrupted?.();
  });
}
