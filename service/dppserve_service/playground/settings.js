// The values behind a view's controls.

import { keep, recall } from "./kept.js";

export class Settings {
  #watchers = [];

  /** The values are kept under `name` across reloads. `changed` runs each time the user sets one. */
  constructor(name, changed) {
    Object.assign(this, { name, changed, values: recall(name) ?? {} });
  }

  /** Give a control its first value, unless one was kept. */
  start(name, value) {
    if (!(name in this.values)) this.learn(name, value);
  }

  /** Set a value for the user: a new round follows. */
  set(name, value) {
    this.learn(name, value);
    this.changed();
  }

  /** Set a value that needs no new round. */
  learn(name, value) {
    this.values[name] = value;
    keep(this.name, this.values);
    for (const watcher of this.#watchers) watcher(this.values);
  }

  /** Run `watcher(values)` now and after each change. */
  watch(watcher) {
    this.#watchers.push(watcher);
    watcher(this.values);
  }

  /** Drop the kept values, so that the next visit starts afresh. */
  forget() {
    keep(this.name, {});
  }
}
