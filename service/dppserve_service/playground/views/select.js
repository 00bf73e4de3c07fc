// Items to label or keep, chosen from the whole data.

import { choice, sizeSlider } from "../controls.js";
import { number } from "../format.js";
import { figures, panel, sideBySide } from "../panels.js";
import { circle, dotRadius, plot } from "../plot.js";
import { chosenRows, rowsOf } from "../rows.js";
import { sceneWith } from "../scene.js";

const GOALS = {
  representative: ["Representative", "Every item has a chosen one nearby."],
  spread: ["Spread", "As unlike each other as can be: rare cases and extremes."],
};

const controls = (settings, source, scene) => [
  sizeSlider(settings, "Size", scene, { usual: 30, most: 300 }),
  choice(settings, "goal", "Goal", Object.fromEntries(Object.entries(GOALS).map(([goal, [label]]) => [goal, label]))),
];

async function load(round) {
  const { size, goal } = round.values;
  const answer = await round.post("Selection", "v1/select", { size, goal, seed: 1, ...round.source.fields });
  const { ids, weights } = answer;
  const [scene, rows] = await Promise.all([sceneWith(round, ids), rowsOf(round, ids)]);
  const scale = Math.min(16, 80 / Math.sqrt(size)) / Math.sqrt(weights?.[0] || 1);
  const mark = (item, index) =>
    weights
      ? circle(item, Math.max(2, scale * Math.sqrt(weights[index])), "weight", item.title)
      : circle(item, dotRadius(size), "picked", item.title);
  const picture = plot(
    "The chosen items",
    scene.items.map((item) => circle(item, 0.8 * dotRadius(scene.items.length), `dot ${item.group}`, item.title)),
    ids.map((id, index) => mark(scene.byId.get(id), index)),
  );
  const distances =
    weights &&
    figures({
      "mean distance to a chosen item": number(answer.mean_distance),
      "after a uniform draw": number(answer.uniform_mean_distance),
    });
  return () => [
    ...sideBySide(
      [panel("ours", ...GOALS[goal], picture, distances)],
      weights && "A circle’s area is its weight: how many items it stands for.",
      scene.isThinned && "The items are chosen from the whole dataset.",
    ),
    chosenRows(round, rows, weights ? { weight: weights } : {}),
  ];
}

export default {
  name: "select",
  label: "Select",
  title: "Pick the rows to label, test or keep",
  summary: "Choose how many, and take the rows away as a table.",
  kinds: ["features", "kernel_matrix"],
  example: "clusters",
  controls,
  load,
};
