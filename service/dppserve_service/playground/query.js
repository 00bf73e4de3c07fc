// A stand-in for a search engine. The query is an item picked on the plot, or a typed text, and the hits are the items
// of the whole data that are most like it, judged on all their features.

import { framed } from "./controls.js";
import { html, svg } from "./dom.js";
import { rounded } from "./format.js";
import { pixel, pointOf } from "./plot.js";
import { sceneOf } from "./scene.js";

const FIRST_POINT = { x: 0.46, y: 0.5 };
const N_HITS = 200;
const STEP = 0.04;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** A box for a typed query, if the server embedded the data's text itself. */
export function queryControls(settings, source, isShown = () => true) {
  if (!source.hasText) return [];
  const input = html("input", { id: "text", type: "search", change: () => settings.set("text", input.value.trim()) });
  const control = framed(input, "Query", "Type and press Enter, or click an item on the plot.");
  settings.watch((values) => {
    if (document.activeElement !== input) input.value = values.text ?? "";
    control.hidden = !isShown(values);
  });
  return [control];
}

function nearest(items, { x, y }) {
  const distance = (item) => Math.hypot(item.x - x, item.y - y);
  return items.reduce((best, item) => (distance(item) < distance(best) ? item : best));
}

/** {scene, item, hits, fields}: `item` is the query unless it was typed, and `fields` send the hits and their scores. */
export async function search({ source, scene: base, values, post }) {
  const like = values.text ? undefined : (values.item ?? nearest(base.items, FIRST_POINT).id);
  let typed;
  if (values.text) {
    const request = { query_text: values.text, size: Math.min(N_HITS, base.nItems), diversity: 0, ...source.fields };
    const { results } = await post("The query’s hits", "v1/rerank", request, { isAside: true });
    typed = { hits: results.map(({ id }) => id), scores: results.map(({ score }) => score) };
  }
  const places = { like, include: typed?.hits, ...source.fields };
  const layout = await post("Places of the hits", "v1/layout", places, { isAside: true });
  const [scene, { hits, scores }] = [sceneOf(layout, base), typed ?? layout];
  return {
    scene,
    item: scene.byId.get(like),
    hits: hits.map((id) => scene.byId.get(id)),
    fields: { candidates: hits, scores: scores.map((score) => rounded(score, 6)) },
  };
}

/** Mark the query of a `search` on `plot`, and let a click or the arrow keys pick another item. */
export function withQuery(plot, id, settings, { scene, item }) {
  function pick(items, point) {
    settings.learn("text", "");
    if (items.length) settings.set("item", nearest(items, point).id);
  }
  if (item)
    plot.append(svg("path", { class: "query", d: `M${pixel(item.x)} ${pixel(item.y)}m-7 -7l14 14m0 -14l-14 14` }));
  plot.id = id;
  plot.setAttribute("tabindex", 0);
  plot.setAttribute("role", "application");
  plot.setAttribute("aria-label", `${plot.getAttribute("aria-label")}. The arrow keys move the query.`);
  plot.addEventListener("click", (event) => pick(scene.items, pointOf(event, plot)));
  plot.addEventListener("keydown", (event) => {
    if (!(event.key in ARROWS)) return;
    event.preventDefault();
    const [[across, down], { x, y }] = [ARROWS[event.key], item ?? FIRST_POINT];
    const ahead = scene.items.filter((other) => across * (other.x - x) + down * (other.y - y) > STEP);
    pick(ahead, { x, y });
  });
  return plot;
}
