// Generated data. It is sent inline with each request, so nothing is stored.

/** The Park-Miller generator, so that the examples are the same on every visit. */
function generator(seed) {
  const uniform = () => (seed = (seed * 48271) % 2147483647) / 2147483647;
  const normal = () => Math.sqrt(-2 * Math.log(uniform())) * Math.cos(2 * Math.PI * uniform());
  return { uniform, normal };
}

const times = (count, make) => Array.from({ length: count }, (_, index) => make(index));

const short = (point) => point.map((value) => Number(value.toFixed(3)));

const blob = ({ normal }, count, x, y, spread) =>
  times(count, () => short([x + spread * normal(), y + spread * normal()]));

function disc() {
  const { uniform } = generator(20240);
  const points = times(760, () => short([uniform(), uniform()]));
  return { features: points.filter(([x, y]) => Math.hypot(x - 0.5, y - 0.5) < 0.5) };
}

function clusters() {
  const random = generator(77001);
  const shapes = [
    [520, 0.3, 0.34, 0.09],
    [250, 0.7, 0.58, 0.07],
    [100, 0.3, 0.8, 0.05],
    [22, 0.88, 0.12, 0.025],
    [8, 0.94, 0.95, 0.015],
  ];
  return { features: shapes.flatMap((shape) => blob(random, ...shape)) };
}

function jaguar() {
  const random = generator(31415);
  const topics = [
    ["car", 0.36, 0.56, 0.05, ["review", "price", "dealer", "lease", "specs", "parts"]],
    ["animal", 0.7, 0.68, 0.05, ["habitat", "diet", "photos", "cubs"]],
    ["team", 0.66, 0.26, 0.04, ["tickets", "roster", "scores"]],
    ["guitar", 0.28, 0.22, 0.04, ["pickups", "demo"]],
    ["film", 0.42, 0.9, 0.03, ["trailer"]],
  ];
  const pages = topics.flatMap(([topic, x, y, spread, words]) =>
    blob(random, 6 * words.length, x, y, spread).map((point, index) => ({
      point,
      topic,
      id: `${topic}-${words[index % words.length]}-${Math.floor(index / words.length) + 1}`,
    })),
  );
  return {
    ids: pages.map((page) => page.id),
    attributes: { topic: pages.map((page) => page.topic) },
    features: pages.map((page) => page.point),
  };
}

/** Points on a shaken lattice with a lake in it, each joined to those in reach. */
function sensors() {
  const { uniform } = generator(4242);
  const points = times(400, (index) => [
    (index % 20) + 0.7 * uniform(),
    Math.floor(index / 20) + 0.7 * uniform(),
  ]).filter(([x, y]) => Math.hypot(x - 10, y - 10) < 10.5 && Math.hypot(x - 12, y - 8) > 2.6);
  const graph = { sources: [], targets: [] };
  points.forEach(([x, y], source) =>
    points.slice(0, source).forEach(([otherX, otherY], target) => {
      if (Math.hypot(x - otherX, y - otherY) > 1.55) return;
      graph.sources.push(source);
      graph.targets.push(target);
    }),
  );
  return { graph };
}

const example = (key, label, fields, bandwidth) => ({
  key,
  label,
  fields,
  bandwidth,
  kind: fields.graph ? "graph" : "features",
});

export const EXAMPLES = [
  example("disc", "Points in a disc", disc(), 0.2),
  example("clusters", "Uneven clusters", clusters(), 0.12),
  example("jaguar", "Search hits for “jaguar”", jaguar(), 0.1),
  example("sensors", "Sensor network", sensors()),
];
