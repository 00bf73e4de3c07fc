// A k-means coreset beside one from independent draws.

import { choice, drawAgain, sizeSlider, slider } from "../controls.js";
import { number, percent } from "../format.js";
import { figures, panel, sideBySide } from "../panels.js";
import { circle, dotRadius, plot } from "../plot.js";
import { chosenRows, rowsOf } from "../rows.js";
import { sceneWith } from "../scene.js";

const BASELINES = { iid_uniform: "Uniform draws", iid_sensitivity: "Draws by sensitivity" };

const controls = (settings, source, scene) => [
  sizeSlider(settings, "Size", scene, { usual: 40, most: 200 }),
  slider(settings, "clusters", "Clusters", {
    min: 1,
    max: Math.min(20, scene.items.length),
    value: 5,
    hint: "The k of the k-means cost to preserve.",
  }),
  choice(settings, "baseline", "Compare with", BASELINES),
  drawAgain(settings),
];

async function load(round) {
  const { size, clusters, seed, baseline } = round.values;
  const request = { size, clusters, seed, with_error: true, ...round.source.fields };
  const answers = await Promise.all([
    round.post("DPP coreset", "v1/coreset", request),
    round.post(BASELINES[baseline], "v1/coreset", { method: baseline, ...request }),
  ]);
  const [ours, independent] = answers.map((answer) => answer.samples[0]);
  const scene = await sceneWith(round, [...ours.ids, ...independent.ids]);
  const rows = await rowsOf(round, ours.ids);
  const scale = Math.min(16, 80 / Math.sqrt(size)) / Math.sqrt(Math.max(...ours.weights, ...independent.weights));

  function card(tone, title, subtitle, { ids, weights, mean_error, max_error }) {
    const items = ids.map((id) => scene.byId.get(id));
    const picture = plot(
      title,
      scene.items.map((item) => circle(item, 0.8 * dotRadius(scene.items.length), "dot", item.title)),
      items.map((item, index) =>
        circle(item, scale * Math.sqrt(weights[index]), "weight", `${item.title}\nweight: ${number(weights[index])}`),
      ),
    );
    const errors = figures({ "mean cost error": percent(mean_error), worst: percent(max_error) });
    return panel(tone, title, subtitle, picture, errors);
  }

  return () => [
    ...sideBySide(
      [
        card("ours", "DPP coreset", "Spread out, with more where the cost is sensitive.", ours),
        card("baseline", BASELINES[baseline], "As many items, drawn independently.", independent),
      ],
      "A circle’s area is its weight: how many items it stands for.",
      "The errors are those of this one draw’s k-means cost, over trial sets of centres.",
      scene.isThinned && "Both are drawn from the whole dataset.",
    ),
    chosenRows(round, rows, { weight: ours.weights }),
  ];
}

export default {
  name: "coreset",
  label: "Coreset",
  title: "A few weighted items that stand in for all",
  summary: "Fit a model on the coreset, and its cost is close to that on the whole data.",
  kinds: ["features"],
  example: "clusters",
  controls,
  load,
};
