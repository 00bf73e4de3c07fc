// The cards that a view puts side by side.

import { html } from "./dom.js";

/** `tone` is "ours", "baseline" or "". */
export const panel = (tone, title, subtitle, body, ...footer) =>
  html(
    "section",
    { class: `panel ${tone}` },
    html("hgroup", {}, html("h2", {}, title), html("p", {}, subtitle)),
    body,
    html("footer", {}, footer),
  );

export const sideBySide = (panels, ...sentences) => [
  html("div", { class: "panels" }, panels),
  html("p", { class: "caption" }, sentences.filter(Boolean).join(" ")),
];

/** `entries` maps each figure's name to its text. */
export const figures = (entries) =>
  html(
    "dl",
    { class: "figures" },
    Object.entries(entries).map(([name, text]) => html("div", {}, html("dt", {}, name), html("dd", {}, text))),
  );
