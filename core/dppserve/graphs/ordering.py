"""An elimination order with little fill, and so the cost of factorising a Laplacian before any arithmetic is done.

This is approximate minimum degree (Amestoy, Davis and Duff, 1996). SciPy orders only as part of factorising, which
cannot be stopped when a social network turns out to fill the whole matrix.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from dppserve.graphs.graph import Graph
from dppserve.runtime.arrays import Indices, frozen
from dppserve.runtime.compiled import compiled


@dataclass(frozen=True)
class Elimination:
    """Step k removes node `order[k]`, then joined to the later steps `rows[starts[k]:starts[k + 1]]`, sorted.

    `work` counts the multiply-adds of one factorisation.
    """

    order: Indices
    starts: Indices
    rows: NDArray[np.int32]
    work: float


def plan_elimination(graph: Graph, max_work: float, max_fill: float = np.inf) -> Elimination | None:
    """The elimination of `graph`, or None as soon as it is seen to exceed `max_work` or `max_fill` entries."""
    n = graph.n_nodes
    is_hub = np.diff(graph.starts) > max(16, 10 * np.sqrt(n))
    hubs = np.flatnonzero(is_hub)
    max_work, max_fill = max_work - len(hubs) ** 3 / 6, max_fill - len(hubs) ** 2 / 2
    if min(max_work, max_fill) < 0:
        return None
    order, starts = np.empty(n, np.int64), np.zeros(n + 1, np.int64)
    lists, lengths = graph.neighbours.copy(), np.diff(graph.starts)
    steps, rows = _minimum_degree(frozen(graph.starts), lists, lengths, is_hub, order, starts, max_work, max_fill)
    if steps < n - len(hubs):
        return None

    # Hubs go last, as one dense block: keeping their long lists up to date would take quadratic time.
    order[steps:] = hubs
    starts[steps + 1 :] = starts[steps] + np.cumsum(np.arange(len(hubs))[::-1])
    step_of = np.argsort(order).astype(np.int32)
    rows = step_of[np.concatenate([rows[: starts[steps]], *(hubs[k + 1 :] for k in range(len(hubs)))])]
    pattern = sparse.csc_array((np.ones(len(rows), np.bool_), rows, starts), shape=(n, n))
    pattern.sort_indices()
    work = float(np.square(np.diff(starts), dtype=np.float64).sum() / 2)
    return Elimination(frozen(order), frozen(starts), frozen(pattern.indices.astype(np.int32, copy=False)), work)


@compiled
def _minimum_degree(
    first: Indices,
    lists: NDArray[np.int32],
    lengths: Indices,
    is_hub: NDArray[np.bool_],
    order: Indices,
    starts: Indices,
    max_work: float,
    max_fill: float,
) -> tuple[int, NDArray[np.int32]]:
    """Fill `order` and `starts` for the nodes that are not hubs. Returns the steps done and their cliques.

    Removing a node joins its neighbours into a clique, which is stored once under that node. A live node's list holds
    the live nodes it is joined to directly, and the removed nodes whose cliques it is in.
    """
    n = len(lengths)
    cliques = np.empty(len(lists) + n, np.int32)
    step_of, marked, outside = np.empty(n, np.int64), np.empty(n, np.int64), np.empty(n, np.int64)
    # Nodes of equal degree d form a ring through slot n + d.
    after, before = np.empty(2 * n + 1, np.int64), np.empty(2 * n + 1, np.int64)
    for slot in range(2 * n + 1):
        after[slot] = before[slot] = slot
    for node in range(n):
        step_of[node] = marked[node] = -1
        if not is_hub[node]:
            _move(after, before, node, n + lengths[node])
    absorbed, lowest, work = n, n, 0.0

    for step in range(n):
        while lowest <= 2 * n and after[lowest] == lowest:
            lowest += 1
        if lowest > 2 * n:
            return step, cliques
        pivot = after[lowest]
        after[lowest], before[after[pivot]] = after[pivot], lowest
        begin = end = starts[step]
        if begin + n > len(cliques):
            grown = np.empty(2 * len(cliques), np.int32)
            for place in range(begin):
                grown[place] = cliques[place]
            cliques = grown

        marked[pivot] = step
        for entry in lists[first[pivot] : first[pivot] + lengths[pivot]]:
            if step_of[entry] < 0 and marked[entry] != step:
                marked[entry], cliques[end] = step, entry
                end += 1
            elif 0 <= step_of[entry] < absorbed:
                for node in cliques[starts[step_of[entry]] : starts[step_of[entry] + 1]]:
                    if marked[node] != step:
                        marked[node], cliques[end] = step, node
                        end += 1
                step_of[entry] = absorbed
        order[step], starts[step + 1], step_of[pivot] = pivot, end, absorbed
        size = float(end - begin)
        work += size * size / 2
        if work + size * size * size / 6 > max_work or end + size * size / 2 > max_fill:
            return step, cliques

        # Count each older clique's nodes outside the new one; their sum bounds a node's degree.
        for node in cliques[begin:end]:
            for entry in lists[first[node] : first[node] + (0 if is_hub[node] else lengths[node])]:
                if 0 <= step_of[entry] < absorbed:
                    if marked[entry] != step:
                        marked[entry], outside[entry] = step, starts[step_of[entry] + 1] - starts[step_of[entry]]
                    outside[entry] -= 1
        for node in cliques[begin:end]:
            if is_hub[node]:
                continue
            kept, degree = first[node], end - begin - 1
            for entry in lists[first[node] : first[node] + lengths[node]]:
                if step_of[entry] >= 0 and (step_of[entry] == absorbed or outside[entry] == 0):
                    step_of[entry] = absorbed
                elif step_of[entry] >= 0 or marked[entry] != step:
                    degree += outside[entry] if step_of[entry] >= 0 else 1
                    lists[kept] = entry
                    kept += 1
            lists[kept], lengths[node] = pivot, kept + 1 - first[node]
            slot = n + min(degree, n - step)
            _move(after, before, node, slot)
            lowest = min(lowest, slot)
        step_of[pivot] = step
    return n, cliques


@compiled
def _move(after: Indices, before: Indices, node: int, slot: int) -> None:
    """Take `node` out of its ring and put it first in that of `slot`."""
    after[before[node]], before[after[node]] = after[node], before[node]
    after[node], before[node] = after[slot], slot
    before[after[slot]] = node
    after[slot] = node
