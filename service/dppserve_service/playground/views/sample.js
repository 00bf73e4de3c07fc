// An m-DPP sample beside independent draws with the same chances, so that only the repulsion differs.

import { choice, drawAgain, sizeSlider, slider } from "../controls.js";
import { count, number, percent } from "../format.js";
import { kernelControls, kernelOf, learnBandwidth } from "../kernel.js";
import { figures, panel, sideBySide } from "../panels.js";
import { circle, dotRadius, haloRadius, plot, ruler } from "../plot.js";
import { queryControls, search, withQuery } from "../query.js";
import { chosenRows, rowsOf } from "../rows.js";
import { asInline, sceneWith } from "../scene.js";

// The least sensitivity that the server takes. No draw reaches an item below it.
const LEAST_CHANCE = 1e-50;

const isScored = (values) => values.scores === "query";

const controls = (settings, source, scene) => [
  sizeSlider(settings, "Size", scene, { usual: 30, most: 100 }),
  ...kernelControls(settings, source),
  choice(settings, "scores", "Scores", { none: "None", query: "Near a query" }),
  ...queryControls(settings, source, isScored),
  slider(settings, "diversity", "Diversity", {
    min: 0.02,
    max: 1,
    step: 0.02,
    value: 0.2,
    hint: "Near 0 follows the scores; 1 ignores them.",
    isShown: isScored,
  }),
  drawAgain(settings),
];

async function load(round) {
  const { source, values, post } = round;
  const { size, seed } = values;
  const found = isScored(values) ? await search(round) : undefined;
  const law = {
    size,
    kernel: kernelOf(round),
    diversity: found && values.diversity,
    ...found?.fields,
    ...source.fields,
  };
  const drawn = await post("DPP sample", "v1/m-dpp/sample", { seed, ...law });
  const [{ ids }] = drawn.samples;

  // The chances of all items of a large dataset would cost far more than the sample, so its baseline is uniform.
  const pool = found?.hits ?? round.scene.items;
  const hasChances = Boolean(found) || !round.scene.isThinned;
  const probabilities = hasChances
    ? (await post("Inclusion probabilities", "v1/inclusion-probabilities", law)).probabilities
    : pool.map(() => 1);
  const chances = new Map(pool.map((item, index) => [item.id, probabilities[index]]));
  const independent = await post("Independent sample", "v1/coreset", {
    size,
    seed,
    method: "iid_sensitivity",
    sensitivities: probabilities.filter((chance) => chance > LEAST_CHANCE),
    ...asInline(pool.filter((item) => chances.get(item.id) > LEAST_CHANCE)),
  });
  const [scene, rows] = await Promise.all([found?.scene ?? sceneWith(round, ids), rowsOf(round, ids)]);

  async function measured(label, answer) {
    const ids = [...new Set(answer.samples[0].ids)];
    const chosen = { items: ids.map((id) => scene.byId.get(id)), figures: { "distinct items": count(ids.length) } };
    if (source.kind === "marginal_kernel") return chosen;
    const { metrics } = await post(`Distances in the ${label} sample`, "v1/rerank", {
      size: ids.length,
      diversity: 0,
      with_metrics: true,
      kernel: drawn.kernel ?? undefined,
      candidates: ids,
      scores: ids.map(() => 0),
      ...source.fields,
    });
    chosen.figures["closest pair"] = number(metrics.reranked.least_distance);
    return chosen;
  }

  const [ours, baseline] = await Promise.all([measured("DPP", drawn), measured("independent", independent)]);
  const bandwidth = scene.unit * drawn.kernel?.bandwidth;

  function card(tone, title, subtitle, chosen) {
    const picture = samplePlot(title, scene.items, hasChances && chances, chosen.items, haloRadius(pool, size));
    if (bandwidth > 0 && bandwidth <= 1) picture.append(ruler(bandwidth, "bandwidth"));
    if (found) withQuery(picture, `query-${tone}`, round.settings, found);
    return panel(tone, title, subtitle, picture, figures(chosen.figures));
  }

  return () => {
    learnBandwidth(round, drawn);
    const alike = hasChances ? "The same chances, with no repulsion." : "Uniform draws from the items shown.";
    return [
      ...sideBySide(
        [
          card("ours", "DPP sample", "Similar items repel each other.", ours),
          card("baseline", "Independent sample", alike, baseline),
        ],
        hasChances ? "A dot’s area is its inclusion probability." : "The DPP sample is drawn from the whole dataset.",
        source.kind !== "marginal_kernel" && "The closest pair’s distance is 1 − similarity.",
        found && `Both are drawn from the query’s ${pool.length} best hits. Click an item to make it the query (×).`,
      ),
      chosenRows(round, rows, hasChances ? { inclusion_probability: ids.map((id) => chances.get(id)) } : {}),
    ];
  };
}

/** Without `chances`, which maps ids to inclusion probabilities, all dots are of one size. */
function samplePlot(label, items, chances, chosen, halo) {
  const chance = (item) => (chances ? (chances.get(item.id) ?? 0) : 1);
  const mean = items.reduce((sum, item) => sum + chance(item), 0) / items.length;
  const scale = Math.min(dotRadius(items.length) / Math.sqrt(mean), 9 / Math.sqrt(Math.max(...items.map(chance))));
  const radius = (item) => Math.max(0.6, scale * Math.sqrt(chance(item)));
  const title = (item) => (chances ? `${item.title}\ninclusion probability: ${percent(chance(item))}` : item.title);
  return plot(
    label,
    chosen.map((item) => circle(item, halo, "halo")),
    items.map((item) => circle(item, radius(item), "dot", title(item))),
    chosen.map((item) => [circle(item, radius(item), "picked"), circle(item, radius(item) + 2.5, "ring", title(item))]),
  );
}

export default {
  name: "sample",
  label: "Sample",
  title: "Random, but spread out",
  summary:
    "Independent draws leave clumps and gaps. A determinantal point process (DPP) seldom picks two similar items.",
  kinds: ["features", "kernel_matrix", "marginal_kernel"],
  example: "disc",
  controls,
  load,
};
