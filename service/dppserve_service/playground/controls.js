// Labelled controls, each bound to one of a view's settings.

import { html } from "./dom.js";

const MOST_TYPED = 10_000;

/** A control's frame. `beside` goes on the label's line. */
export function framed(input, label, hint, ...beside) {
  if (hint) input.setAttribute("aria-describedby", `${input.id}-hint`);
  return html(
    "div",
    { class: "control" },
    html("div", { class: "head" }, html("label", { for: input.id }, label), beside),
    input,
    hint && html("small", { id: `${input.id}-hint` }, hint),
  );
}

export function slider(settings, name, label, { min, max, step = 1, value, hint, isShown = () => true }) {
  settings.start(name, Math.min(value, max));
  const input = html("input", {
    id: name,
    type: "range",
    min,
    max,
    step,
    value: settings.values[name],
    input: () => settings.set(name, input.valueAsNumber),
  });
  const output = html("output", { for: name, "aria-hidden": true });
  const control = framed(input, label, hint, output);
  settings.watch((values) => {
    output.textContent = step < 1 ? values[name].toFixed(2) : values[name];
    control.hidden = !isShown(values);
  });
  return control;
}

/** How many items to draw: a slider up to `most`, and a box for any number. `usual` at first, unless items are few. */
export function sizeSlider(settings, label, { items, nItems }, { usual, most }) {
  const value = Math.min(usual, Math.ceil(items.length / 8));
  const control = slider(settings, "size", label, { min: 1, max: Math.min(most, items.length), value });
  const box = html("input", {
    type: "number",
    min: 1,
    max: Math.min(nItems, MOST_TYPED),
    required: true,
    "aria-label": label,
    change: () => box.reportValidity() && settings.set("size", box.valueAsNumber),
  });
  control.querySelector("output").replaceWith(box);
  settings.watch(({ size }) => (box.value = control.querySelector("#size").value = size));
  return control;
}

/** `options` maps each value to its label. The first is chosen. */
export function choice(settings, name, label, options) {
  settings.start(name, Object.keys(options)[0]);
  const select = html(
    "select",
    { id: name, change: () => settings.set(name, select.value) },
    Object.entries(options).map(([value, text]) =>
      html("option", { value, selected: value === settings.values[name] }, text),
    ),
  );
  return framed(select, label);
}

export function drawAgain(settings) {
  settings.start("seed", 1);
  return html(
    "button",
    { class: "primary", click: () => settings.set("seed", settings.values.seed + 1) },
    "Draw again",
  );
}
