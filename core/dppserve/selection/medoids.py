"""k-medoids on a table of costs, where table[j, i] is the cost of item i if j is the nearest chosen item.

Item i never costs more than ceilings[i]. Both are float32.
"""

import numpy as np

from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import lean, lean_vectorised

_MOST_SWEEPS = 4
# A swap must save this share of what the new item gains, so that rounding cannot make swaps go round in a circle.
_LEAST_SAVING = 1e-5
_FAR_SHORT, _FEW_ITEMS = 0.7, 1000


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
