"""Items such that every item has a chosen one nearby: k-medoids, in memory that is linear in the number of items.

A weighted pool stands in for the items, and is divided into cells whose tables of distances are small. The cells share
out the size by their greedy gains, and improve their choices by swaps. Last, each choice moves to the middle of all the
items that it stands for.
"""

import numpy as np

from dppserve.coresets.centres import squared_lengths
from dppserve.kernels import Kernel
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import map_blocks, report
from dppserve.runtime.cost import Cost
from dppserve.selection.medoids import greedy_medoids, swapped_medoids
from dppserve.selection.space import Space, distance_seconds, has_coordinates

CELL_ITEMS = 4096
_POOLED_PER_CHOICE = 24
_N_ANCHORS = 16
_N_CENTRAL = 16
_OWN_SHARE = 0.9


def representatives(
    space: Space, items: Indices, weights: Floats, have: Indices, size: int, rng: np.random.Generator
) -> Indices:
    """`size` of the distinct `items` that, with `have`, leave a small Σ weight × distance to the nearest."""
    pool, pool_weights, pool_size = items, weights, _pool_size(len(items), size)
    if pool_size < len(items):
        # Far items are drawn more often, and weigh less, so that a small remote cluster is not missed.
        distances = space.nearest(items, have if len(have) else rng.choice(items, _N_ANCHORS))[1]
        remoteness = 1 + distances / (np.average(distances, weights=weights) or 1.0)
        drawn, chances = priority_sample(weights * remoteness, pool_size, rng)
        pool, pool_weights = items[drawn], weights[drawn] / chances
    chosen = _medoids(space, pool, pool_weights / pool_weights.max(), have, size)
    if pool is items or space.centre is None:
        return chosen
    return _centred(space, items, weights, have, chosen)


def representatives_cost(n_items: int, n_have: int, size: int, kernel: Kernel | None, dimension: int) -> Cost:
    """What `representatives` costs."""
    n_pooled, entry = _pool_size(n_items, size), distance_seconds(kernel, dimension)
    cell, n_rounds = min(n_pooled, CELL_ITEMS), 1 if n_pooled <= CELL_ITEMS else 2
    seconds = n_pooled * (n_rounds * cell * (entry / 2 + 5e-9) + (size + 2 * n_have) * entry)
    if n_pooled < n_items:
        seconds += n_items * ((size + 2 * n_have + 32) * entry + 2e-8 * dimension) + 2e-4 * size
    return Cost(seconds, cell * (cell * (4 if has_coordinates(kernel) else 20) + 32 * dimension))


def priority_sample(masses: Floats, size: int, rng: np.random.Generator) -> tuple[Indices, Floats]:
    """`size` distinct positions drawn by `masses`, all above 0, and the chances that make weighted sums unbiased."""
    if size >= len(masses):
        return np.arange(len(masses)), np.ones(len(masses))
    priorities = masses / (1 - rng.random(len(masses)))
    order = np.argpartition(-priorities, size)
    drawn = np.sort(order[:size])
    return drawn, np.minimum(1, masses[drawn] / priorities[order[size]])


def _pool_size(n_items: int, size: int) -> int:
    return min(n_items, max(1, _POOLED_PER_CHOICE * size // CELL_ITEMS) * CELL_ITEMS)


def _medoids(space: Space, pool: Indices, weights: Floats, have: Indices, size: int) -> Indices:
    if len(pool) <= CELL_ITEMS:
        costs = _costs(space, pool, weights, have)
        report("choosing", 0, 1)
        return pool[swapped_medoids(*costs, greedy_medoids(*costs, size)[0])]
    cells, choices, gains = space.cells(pool, CELL_ITEMS), [], []
    for number, cell in enumerate(cells):
        report("choosing", number, len(cells))
        choice, gain = greedy_medoids(*_costs(space, pool[cell], weights[cell], have), min(size, len(cell)))
        if not len(have):
            gain[0] = np.inf  # With nothing chosen, a cell's cost has no bound.
        choices.append(choice)
        gains.append(gain)
    chosen = [pool[cell[choice[:n]]] for cell, choice, n in zip(cells, choices, shares(gains, size), strict=True)]
    for number, cell in enumerate(cells):
        report("swapping", number, len(cells))
        if count := len(chosen[number]):
            elsewhere = np.concatenate([have, *chosen[:number], *chosen[number + 1 :]])
            choice = swapped_medoids(*_costs(space, pool[cell], weights[cell], elsewhere), choices[number][:count])
            chosen[number] = pool[cell[choice]]
    return np.concatenate(chosen)


def shares(gains: list[Floats], size: int) -> Indices:
    """How many of the `size` largest gains each cell has. A tie goes to the cell that has had fewer."""
    cells = np.repeat(np.arange(len(gains)), [len(gain) for gain in gains])
    turns = np.concatenate([np.arange(len(gain)) for gain in gains])
    return np.bincount(cells[np.lexsort((turns, -np.concatenate(gains)))[:size]], minlength=len(gains))


def _costs(space: Space, items: Indices, weights: Floats, served_by: Indices) -> tuple[Floats, Floats]:
    """The table and ceilings of `medoids`, for `items` that can also go to the nearest of `served_by`.

    An item's distance to itself counts as most of that to its nearest neighbour, since that is how near new items
    will come. Otherwise a large size is spent on lone items, and a model learns less from them. Items that are
    very remote or heavy keep their claim.
    """
    table = space.table(items, items)
    beyond_all = 4 * table[0].max() + 1e-30
    np.fill_diagonal(table, beyond_all)
    gaps = table.min(axis=1)
    lightness = weights.mean() / np.maximum(weights, weights.mean())
    np.fill_diagonal(table, _OWN_SHARE * lightness * np.minimum(gaps, 2 * np.median(gaps)))
    if weights.min() < 1:
        table *= weights.astype(np.float32)
    ceilings = space.nearest(items, served_by)[1] if len(served_by) else beyond_all
    return table, (weights * ceilings).astype(np.float32)


def _centred(space: Space, items: Indices, weights: Floats, have: Indices, chosen: Indices) -> Indices:
    """`chosen`, each replaced by the item that best serves those nearest to it."""
    groups = space.nearest(items, np.concatenate([chosen, have]))[0]
    groups[np.searchsorted(items, chosen)] = np.arange(len(chosen))
    order = np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")
    bounds = np.concatenate([[0], np.cumsum(np.bincount(groups))])
    group_bytes = 16 * space.width * len(items) // len(chosen)
    arguments = space, items[order], weights[order], bounds, chosen
    return np.concatenate(list(map_blocks("centring", _centre_groups, len(chosen), group_bytes, *arguments)))


def _centre_groups(
    start: int, stop: int, space: Space, items: Indices, weights: Floats, bounds: Indices, chosen: Indices
) -> Indices:
    centred = chosen[start:stop].copy()
    for group in range(start, stop):
        # Of a very large group, evenly spaced items are enough.
        rows = slice(bounds[group], bounds[group + 1], 1 + (bounds[group + 1] - bounds[group]) // (4 * CELL_ITEMS))
        members, points = items[rows], space.points(items[rows])
        shares = (weights[rows] / weights[rows].sum()).astype(points.dtype)
        central = np.argsort(squared_lengths(points - shares @ points))[:_N_CENTRAL]
        rivals = np.append(chosen[group], members[central])
        centred[group - start] = rivals[(space.between(space.points(rivals), points) @ shares).argmin()]
    return centred
