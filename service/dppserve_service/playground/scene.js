// A layout from the server, fitted to the unit square with its proportions kept.

const MOST_GROUPS = 8;

/**
 * `items` are {id, x, y, group, title}. `unit` is the length of one of the data's units, if the plot has such.
 * Given a `base` scene, its items keep their places, and others that fall outside it are drawn at its edge.
 */
export function sceneOf(layout, base) {
  const [across, upwards] = base?.extents ?? [layout.x, layout.y].map(extentOf);
  const inside = (share) => Math.min(1.04, Math.max(-0.04, share));
  const reach = Math.max(across.reach, upwards.reach) || 1;
  const attributes = Object.entries(layout.attributes);
  const labels = attributes.map(([, values]) => values).find((values) => new Set(values).size <= MOST_GROUPS);
  const groups = [...new Set(labels)].sort();
  const items = layout.ids.map((id, index) => ({
    id,
    x: inside(0.5 + (layout.x[index] - across.middle) / reach / 2),
    y: inside(0.5 - (layout.y[index] - upwards.middle) / reach / 2),
    group: labels ? `group-${groups.indexOf(labels[index])}` : "",
    title: [id, ...attributes.map(([name, values]) => `${name}: ${values[index]}`)].join("\n"),
  }));
  return {
    items,
    groups,
    extents: [across, upwards],
    nItems: layout.n_items,
    byId: new Map(items.map((item) => [item.id, item])),
    edges: layout.sources.map((source, edge) => [items[source], items[layout.targets[edge]]]),
    unit: layout.method === "identity" ? 0.5 / reach : null,
    isThinned: items.length < layout.n_items,
  };
}

/** Halved first, so that no difference overflows. */
function extentOf(values) {
  const [low, high] = [Math.min(...values) / 2, Math.max(...values) / 2];
  return { middle: low + high, reach: high - low };
}

/** The round's scene, with those of `ids` added that thinning left out. */
export async function sceneWith({ scene, source, post }, ids) {
  const include = [...new Set(ids)].filter((id) => !scene.byId.has(id));
  if (!include.length) return scene;
  return sceneOf(await post("Places of the chosen items", "v1/layout", { include, ...source.fields }));
}

/** `items` as inline data, for a draw that needs only their ids. */
export const asInline = (items) => ({ ids: items.map((item) => item.id), features: items.map(() => [0]) });
