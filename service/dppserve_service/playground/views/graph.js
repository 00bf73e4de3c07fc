// A signal on a graph, rebuilt from a DPP sample of nodes and from as many independent ones.

import { choice, drawAgain, sizeSlider, slider } from "../controls.js";
import { html } from "../dom.js";
import { count, number } from "../format.js";
import { figures, panel, sideBySide } from "../panels.js";
import { circle, dotRadius, lines, plot } from "../plot.js";
import { chosenRows, rowsOf } from "../rows.js";
import { asInline, sceneWith } from "../scene.js";

const NODES_PER_EIGENVECTOR = 2;

const controls = (settings, source, scene) => [
  sizeSlider(settings, "Nodes to measure", scene, { usual: 20, most: 80 }),
  slider(settings, "waves", "Detail of the signal", {
    min: 0.5,
    max: 3,
    step: 0.25,
    value: 1,
    hint: "Finer detail needs more nodes.",
  }),
  choice(settings, "method", "Method", {
    spectral: "Spectral",
    polynomial: "Polynomial filter",
    forest: "Random forest roots",
  }),
  drawAgain(settings),
];

async function load(round) {
  const { size, method, seed, waves } = round.values;
  const graph = { component: "largest", ...round.source.fields };
  const [drawn] = (await round.post("DPP sample", "v1/graph/sample", { size, method, seed, ...graph })).samples;
  const uniform = { size: drawn.ids.length, method: "iid_uniform", seed, ...asInline(round.scene.items) };
  const [independent] = (await round.post("Independent sample", "v1/coreset", uniform)).samples;
  const scene = await sceneWith(round, drawn.ids);
  const rows = await rowsOf(round, drawn.ids);
  // With as many eigenvectors as nodes, the fit swings wildly between them.
  const bandwidth = Math.ceil(Math.min(drawn.ids.length, new Set(independent.ids).size) / NODES_PER_EIGENVECTOR);
  const wave = (share) => Math.sin(2 * Math.PI * waves * (share - 0.5));
  const signal = ({ x, y }) => Number((0.6 * wave(0.8 * x + 0.25) + 0.4 * wave(y)).toFixed(4));

  async function rebuilt(tone, title, subtitle, { ids }) {
    const nodes = [...new Set(ids)];
    const measured = nodes.map((id) => scene.byId.get(id));
    const request = { nodes, values: measured.map(signal), bandwidth, ...graph };
    const answer = await round.post(title, "v1/graph/reconstruct", request);
    const values = new Map(answer.ids.map((id, index) => [id, answer.values[index]]));
    const error = rootMeanSquare(scene.items.map((item) => values.get(item.id) - signal(item)));
    return panel(
      tone,
      title,
      subtitle,
      signalPlot(title, scene, (item) => values.get(item.id), measured),
      figures({ nodes: count(nodes.length), error: number(error), "noise gain": number(answer.noise_gain) }),
    );
  }

  const reconstructions = await Promise.all([
    rebuilt("ours", "From DPP nodes", "Rebuilt from the ringed nodes.", drawn),
    rebuilt("baseline", "From independent nodes", "As many draws, made uniformly.", independent),
  ]);
  const ramp = html("div", { class: "legend" }, "low", html("span", { class: "ramp" }), "high");
  return () => [
    ...sideBySide(
      [
        panel("", "The signal", "A smooth wave across the plot.", signalPlot("The signal", scene, signal, []), ramp),
        ...reconstructions,
      ],
      `Both are rebuilt from the ${bandwidth} smoothest eigenvectors.`,
      `The error is the root mean square over the nodes shown; that of the signal is ${number(rootMeanSquare(scene.items.map(signal)))}.`,
      "Noise gain is the error that noise of size 1 on the measurements would cause: lower is better.",
      "Values beyond the colour scale are drawn at its ends.",
      scene.isThinned && "The independent nodes are drawn from those shown.",
    ),
    chosenRows(round, rows),
  ];
}

const rootMeanSquare = (values) => Math.hypot(...values) / Math.sqrt(values.length);

function signalPlot(label, scene, valueOf, measured) {
  const radius = 1.7 * dotRadius(scene.items.length);
  const title = (item) => `${item.title}\nvalue: ${number(valueOf(item))}`;
  const node = (item) => {
    const mark = circle(item, radius, "node", title(item));
    const [end, share] = [valueOf(item) < 0 ? "--low" : "--high", Math.min(1, Math.abs(valueOf(item)))];
    mark.style.fill = `color-mix(in oklab, var(${end}) ${Math.round(100 * share)}%, var(--middle))`;
    return mark;
  };
  const rings = measured.map((item) => circle(item, radius + 2, "ring measured", title(item)));
  return plot(label, lines(scene.edges), scene.items.map(node), rings);
}

export default {
  name: "graph",
  label: "Graph",
  title: "Measure a few nodes, rebuild the rest",
  summary: "A DPP picks the nodes that pin down a smooth signal on a graph, such as where to put sensors.",
  kinds: ["graph"],
  example: "sensors",
  controls,
  load,
};
