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
from dppserve.runtime.compiling import lean, lean_vectorised
from dppserve.runtime.cost import Cost
from dppserve.selection.space import Space, distance_seconds, has_coordinates

CELL_ITEMS = 4096
_POOLED_PER_CHOICE = 24
_N_ANCHORS = _N_CENTRAL = 16
_OWN_SHARE = 0.9
_MOST_SWEEPS = 4
# A swap must save this share of what the new item gains, so that rounding cannot make swaps go round in a circle.
_LEAST_SAVING = 1e-5
# Among more than a few items, one whose gain is under this share of what its swap would lose is not tried again.
_FAR_SHORT, _FEW_ITEMS = 0.7, 1000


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
    """A table whose [j, i] is item i's cost if j is its nearest choice, and each cost's ceiling given `served_by`.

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


def greedy_medoids(table: Floats, ceilings: Floats, size: int) -> tuple[Indices, Floats]:
    """Greedy facility location: `size` items, each lowering the total cost most, and how much each lowered it."""
    chosen, gains = np.empty(size, np.int64), np.empty(size)
    _add_greedily(table, ceilings.copy(), np.full(len(table), np.inf), chosen, gains)
    return chosen, gains


def swapped_medoids(table: Floats, ceilings: Floats, chosen: Indices) -> Indices:
    """`chosen` after swaps that each lower the total cost, by FasterPAM (Schubert and Rousseeuw). O(m²) a sweep."""
    chosen, is_passed = chosen.copy(), np.zeros(len(table), np.bool_)
    is_passed[chosen] = True
    slots, costs = np.zeros((2, len(table)), np.int64), np.stack([ceilings, ceilings])
    _swap(table, ceilings, chosen, is_passed, slots, costs, np.empty((2, len(chosen))))
    return chosen


@lean_vectorised
def _add_greedily(table: Floats, costs: Floats, bounds: Floats, chosen: Indices, gains: Floats) -> None:
    """An item's gain only falls, so its last one, in `bounds`, rules most items out unseen."""
    for step in range(len(chosen)):
        best, most = 0, -1.0
        for item in range(len(table)):
            if bounds[item] > most:
                gain = np.float32(0)
                for other in range(len(costs)):
                    gain += max(costs[other] - table[item, other], np.float32(0))
                bounds[item] = gain
                if gain > most:
                    best, most = item, bounds[item]
        chosen[step], gains[step], bounds[best] = best, most, -np.inf
        for other in range(len(costs)):
            costs[other] = min(costs[other], table[best, other])


@lean
def _swap(
    table: Floats, ceilings: Floats, chosen: Indices, is_passed: np.ndarray, slots: Indices, costs: Floats, work: Floats
) -> None:
    """`slots` and `costs` (2, m) hold each item's nearest and second nearest in `chosen`, and its cost with each.

    `is_passed` marks the items that are not tried: the chosen ones, and those that once fell far short.
    """
    losses, net_losses = work[0], work[1]
    last_swap = cheapest = 0
    _reassign(table, ceilings, chosen, cheapest, slots, costs, losses)
    for turn in range(_MOST_SWEEPS * len(table)):
        item = turn % len(table)
        if turn > last_swap + len(table):
            break
        if is_passed[item]:
            continue
        gain = 0.0
        for slot in range(len(chosen)):
            net_losses[slot] = losses[slot]
        for other in range(len(table)):
            if table[item, other] < costs[1, other]:
                cost, first = np.float64(table[item, other]), np.float64(costs[0, other])
                gain += max(first - cost, 0.0)
                net_losses[slots[0, other]] -= costs[1, other] - max(cost, first)
        cheapest = 0
        for slot in range(len(chosen)):
            if net_losses[slot] < net_losses[cheapest]:
                cheapest = slot
        if max(net_losses[cheapest], 0.0) < gain * (1 - _LEAST_SAVING):
            is_passed[chosen[cheapest]], is_passed[item] = False, True
            chosen[cheapest], last_swap = item, turn
            _reassign(table, ceilings, chosen, cheapest, slots, costs, losses)
        elif gain < _FAR_SHORT * net_losses[cheapest] and len(table) > _FEW_ITEMS:
            is_passed[item] = True


@lean
def _reassign(
    table: Floats, ceilings: Floats, chosen: Indices, changed: int, slots: Indices, costs: Floats, losses: Floats
) -> None:
    """Update `slots` and `costs` for a new item in slot `changed`, and `losses`: the cost of emptying each slot."""
    for slot in range(len(chosen)):
        losses[slot] = 0.0
    for item in range(len(table)):
        low, high = changed, changed + 1
        if slots[0, item] == changed or slots[1, item] == changed:
            low, high = 0, len(chosen)
            costs[0, item] = costs[1, item] = ceilings[item]
        for slot in range(low, high):
            cost = table[chosen[slot], item]
            if cost < costs[0, item]:
                slots[1, item], costs[1, item] = slots[0, item], costs[0, item]
                slots[0, item], costs[0, item] = slot, cost
            elif cost < costs[1, item]:
                slots[1, item], costs[1, item] = slot, cost
        losses[slots[0, item]] += np.float64(costs[1, item]) - costs[0, item]
