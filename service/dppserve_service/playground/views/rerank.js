// A re-ranked list beside plain score order.

import { choice, slider } from "../controls.js";
import { html, svg } from "../dom.js";
import { fixed, number, percent } from "../format.js";
import { kernelControls, kernelOf, learnBandwidth } from "../kernel.js";
import { figures, panel, sideBySide } from "../panels.js";
import { circle, dotRadius, pixel, plot } from "../plot.js";
import { queryControls, search, withQuery } from "../query.js";
import { chosenRows, namer, rowsOf } from "../rows.js";

const STRATEGIES = { coverage: "Cover the query’s intents", dpp: "DPP: most unlike", mmr: "MMR: the classic rule" };

function controls(settings, source, { items }) {
  const hint = "0 is score order; higher is more varied.";
  return [
    ...queryControls(settings, source),
    choice(settings, "strategy", "Strategy", STRATEGIES),
    slider(settings, "diversity", "Diversity", { min: 0, max: 1, step: 0.05, value: 0.5, hint }),
    slider(settings, "size", "Results", { min: 1, max: Math.min(30, items.length), value: 10 }),
    ...kernelControls(settings, source),
  ];
}

async function load(round) {
  const { source, values, post } = round;
  const found = await search(round);
  const { scene, item, hits, fields } = found;
  const { strategy, diversity, size } = values;
  const query = { size, kernel: kernelOf(round), ...fields, ...source.fields };
  const [ours, plain] = await Promise.all([
    post("Re-ranked list", "v1/rerank", { strategy, diversity, with_metrics: true, ...query }),
    post("Score order", "v1/rerank", { diversity: 0, ...query }),
  ]);
  const ids = [...ours.results, ...plain.results, ...(item ? [item] : [])].map(({ id }) => id);
  const table = await rowsOf(round, ids);
  const nameAt = namer(table, ids);
  const named = (id) => itemName(scene.byId.get(id), nameAt(ids.indexOf(id)));
  const rows = { columns: table.columns, rows: table.rows.slice(0, ours.results.length) };

  return () => {
    learnBandwidth(round, ours);
    const { reranked, score_order } = ours.metrics;
    const picture = withQuery(hitPlot(scene, hits, ours.results, plain.results), "query", round.settings, found);
    const list = ({ results }) => ranking(scene, results, named);
    return [
      html("p", { id: "asked" }, item ? ["Items like ", named(item.id)] : `Hits for “${values.text}”`),
      ...sideBySide(
        [
          panel("ours", "Re-ranked", "Relevant, and not alike.", list(ours), metrics(reranked)),
          panel("baseline", "Score order", "The highest scores.", list(plain), metrics(score_order)),
          panel("", "The candidates", "Click an item to make it the query (×).", picture, legend(scene)),
        ],
        `The candidates are the ${hits.length} items of the whole data most like the query, on all their features.`,
        "Numbers mark the re-ranked list, and rings the plain one.",
        "Relevance is the share kept of score order’s, and distance is 1 − similarity.",
      ),
      chosenRows(round, rows, { score: ours.results.map(({ score }) => score) }),
    ];
  };
}

const itemName = ({ id, title }, name) =>
  html("span", { class: "item", title }, html("bdi", { class: "id" }, id), name && [" ", html("bdi", {}, name)]);

function ranking(scene, results, named) {
  const rows = results.map(({ id, index, score, novelty }, place) =>
    html(
      "li",
      {},
      html("span", { class: "rank" }, place + 1),
      html("span", { class: `swatch ${scene.byId.get(id).group}` }),
      named(id),
      index > place && html("span", { class: "was" }, `↑ from ${index + 1}`),
      html("span", { class: "score", title: `score; its novelty is ${number(novelty)}` }, fixed(score)),
    ),
  );
  return html("ol", { class: "ranking" }, rows);
}

const metrics = ({ relevance_kept, mean_distance, least_distance }) =>
  figures({
    relevance: percent(relevance_kept),
    "mean distance": fixed(mean_distance),
    "closest pair": fixed(least_distance),
  });

function hitPlot(scene, hits, reranked, plain) {
  const candidates = new Set(hits);
  const radius = dotRadius(scene.items.length);
  const itemsOf = (results) => results.map(({ id }) => scene.byId.get(id));
  const numbered = (item, place) => [
    circle(item, 12, `place ${item.group}`, item.title),
    svg("text", { x: pixel(item.x), y: pixel(item.y), dy: "0.36em" }, place + 1),
  ];
  return plot(
    "The candidates",
    scene.items.map((item) =>
      circle(item, radius, candidates.has(item) ? `dot ${item.group}` : "dot faint", item.title),
    ),
    itemsOf(plain).map((item) => circle(item, radius + 3, "ring baseline", item.title)),
    itemsOf(reranked).map(numbered).reverse(),
  );
}

const legend = ({ groups }) =>
  html(
    "div",
    { class: "legend" },
    groups.map((label, index) =>
      html("span", {}, html("span", { class: `swatch group-${index}` }), html("bdi", { class: "id" }, label)),
    ),
  );

export default {
  name: "rerank",
  label: "Re-rank",
  title: "Fewer near-duplicates on the first page",
  summary: "Drag the diversity slider, and see how much variety a little relevance buys.",
  kinds: ["features", "kernel_matrix"],
  example: "jaguar",
  controls,
  load,
};
