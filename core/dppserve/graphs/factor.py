"""Sparse LDLᵀ factors of a shifted Laplacian, computed without a subtraction.

Eliminating a node from a graph whose nodes leak leaves another such graph, so each pivot is a sum of weights and a leak
(Grassmann, Taksar and Heyman, 1985). A general solver subtracts to get it, and loses every edge below 1e-16 of its
neighbours; here each entry keeps full relative accuracy at any spread of weights.

The order of elimination is by approximate minimum degree (Amestoy, Davis and Duff, 1996), which gives the cost before
any arithmetic is done. SciPy orders only as part of factorising, which cannot be stopped when a social network turns
out to fill the whole matrix.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from dppserve.graphs.graph import Graph
from dppserve.graphs.laplacian import Laplacian
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import lean
from dppserve.runtime.cost import Budget

_WORK_BETWEEN_REPORTS = 2e8
# Weights are at most 1 each. Raised by this factor, the least of them times a tiny shift does not underflow.
_HEADROOM = 2.0**940


class Elimination(NamedTuple):
    """Step k removes node `order[k]`, then joined to the later steps `rows[starts[k]:starts[k + 1]]`, sorted.

    `work` counts the multiply-adds of one factorisation.
    """

    order: Indices
    starts: Indices
    rows: NDArray[np.int32]
    work: float


def eliminate(graph: Graph, budget: Budget, max_work: float = np.inf) -> Elimination | None:
    """The elimination of `graph`, or None as soon as it is seen to exceed `max_work`.

    The fill shows only as it goes, so it starts again with more room whenever it runs out.
    """
    n = graph.n_nodes
    is_hub = np.diff(graph.starts) > max(16, 10 * np.sqrt(n))
    hubs = np.flatnonzero(is_hub)
    max_work -= len(hubs) ** 3 / 6
    order, starts = np.empty(n, np.int64), np.zeros(n + 1, np.int64)
    steps, max_fill = -1, 4.0 * (len(graph.neighbours) + 8 * n)
    while steps < 0:
        budget.spend("Factorising this graph's Laplacian", 3e-8 * max_fill, 24 * (max_fill + len(hubs) ** 2 / 2))
        lists = frozen(graph.starts), graph.neighbours.copy(), np.diff(graph.starts)
        rows = np.empty(int(max_fill) + n, np.int32)
        scratch = (*np.full((3, n), -1), np.arange(2 * n + 1), np.arange(2 * n + 1))
        steps = _minimum_degree(lists, is_hub, (order, starts, rows), scratch, max_work, max_fill)
        max_fill *= 3
    if steps < n - len(hubs) or max_work < 0:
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


@lean
def _minimum_degree(
    graph: tuple[Indices, NDArray[np.int32], Indices],
    is_hub: NDArray[np.bool_],
    found: tuple[Indices, Indices, NDArray[np.int32]],
    scratch: tuple[Indices, ...],
    max_work: float,
    max_fill: float,
) -> int:
    """Write the order of the nodes that are not hubs, and each one's clique, into `found`. Returns the steps done.

    It stops early at `max_work`; at `max_fill` it gives -1 steps.

    Removing a node joins its neighbours into a clique, which is stored once under that node. A live node's list holds
    the live nodes it is joined to directly, and the removed nodes whose cliques it is in.
    """
    (first, lists, lengths), (order, starts, cliques), n = graph, found, len(is_hub)
    # `step_of` is -1 for a live node, and `absorbed` once a later clique holds all of its own. `marked` is the last
    # step that met a node. Nodes of equal degree d form a ring, by `after` and `before`, through slot n + d.
    step_of, marked, outside, after, before = scratch
    for node in range(n):
        if not is_hub[node]:
            _move(after, before, node, n + lengths[node])
    absorbed, lowest, work = n, n, 0.0

    for step in range(n):
        while lowest <= 2 * n and after[lowest] == lowest:
            lowest += 1
        if lowest > 2 * n:
            return step
        pivot = after[lowest]
        after[lowest], before[after[pivot]] = after[pivot], lowest
        begin = end = starts[step]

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
        if work + size * size * size / 6 > max_work:
            return step
        if end + size * size / 2 > max_fill:
            return -1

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
    return n


@lean
def _move(after: Indices, before: Indices, node: int, slot: int) -> None:
    """Take `node` out of its ring and put it first in that of `slot`."""
    after[before[node]], before[after[node]] = after[node], before[node]
    after[node], before[node] = after[slot], slot
    before[after[slot]] = node
    after[slot] = node


class Factor:
    """The factors of a fixed multiple of (1 + damping) D - W + shift · M.

    Costs `elimination.work`, and 12 bytes for each entry of the fill.
    """

    def __init__(self, laplacian: Laplacian, elimination: Elimination, shift: float, damping: float = 0.0) -> None:
        graph, order, n = laplacian.graph, elimination.order, laplacian.n_nodes
        self._shares, self.pivots = np.empty(len(elimination.rows)), np.empty(n)
        self._elimination, self._shift, self._roots = elimination, shift * _HEADROOM, np.sqrt(laplacian.masses[order])
        edges = frozen(graph.starts), frozen(graph.neighbours), graph.weights * _HEADROOM, np.argsort(order)
        leaks = (self._shift * laplacian.masses + damping * _HEADROOM * laplacian.degrees)[order]
        done, scratch = 0, (np.zeros(n), np.full(n, -1), np.full(n, -1), elimination.starts.copy())
        while done < n:
            done = _factorise(done, edges, elimination, self._shares, self.pivots, leaks, scratch)
            report("factorising the Laplacian", done, n)

    def smooth(self, signals: Floats) -> Floats:
        """shift · (Laplacian + shift)⁻¹ applied to each row of `signals` (k, n)."""
        (order, starts, rows, _), signals = self._elimination, signals.copy()
        scales, panel = self._shift / self.pivots, np.empty((len(order), 4))
        for begin in range(0, len(signals), 4):
            _solve((order, starts, rows), self._shares, scales, self._roots, signals[begin : begin + 4], panel)
        return signals


@lean
def _factorise(
    done: int,
    edges: tuple[Indices, NDArray[np.int32], Floats, Indices],
    elimination: Elimination,
    shares: Floats,
    pivots: Floats,
    leaks: Floats,
    scratch: tuple[Floats, Indices, Indices, Indices],
) -> int:
    """Compute some columns after the first `done`, and return how many are then done.

    A column's `shares` are its node's weights over its pivot. Each finished column waits, in a linked list, at the
    next row it has to update.
    """
    (edge_starts, neighbours, weights, step_of), (order, starts, rows, _) = edges, elimination
    (column, waiting, next_waiting, cursors), work = scratch, 0
    for step in range(done, len(order)):
        if work > _WORK_BETWEEN_REPORTS:
            return step
        for place in range(edge_starts[order[step]], edge_starts[order[step] + 1]):
            if step_of[neighbours[place]] > step:
                column[step_of[neighbours[place]]] = weights[place]
        earlier = waiting[step]
        while earlier >= 0:
            following, cursor, end = next_waiting[earlier], cursors[earlier], starts[earlier + 1]
            leaks[step] += shares[cursor] * leaks[earlier]
            weight = shares[cursor] * pivots[earlier]
            for offset in range(np.uint64(cursor + 1), np.uint64(end)):
                column[np.uint32(rows[offset])] += weight * shares[offset]
            work += end - cursor
            cursors[earlier] = cursor + 1
            if cursor + 1 < end:
                next_waiting[earlier], waiting[rows[cursor + 1]] = waiting[rows[cursor + 1]], earlier
            earlier = following

        pivots[step] = leaks[step]
        for place in range(starts[step], starts[step + 1]):
            pivots[step] += column[rows[place]]
        for place in range(starts[step], starts[step + 1]):
            shares[place] = column[rows[place]] / pivots[step]
            column[rows[place]] = 0.0
        if starts[step] < starts[step + 1]:
            next_waiting[step], waiting[rows[starts[step]]] = waiting[rows[starts[step]]], step
    return len(order)


@lean
def _solve(
    pattern: tuple[Indices, Indices, NDArray[np.int32]],
    shares: Floats,
    scales: Floats,
    roots: Floats,
    signals: Floats,
    panel: Floats,
) -> None:
    """Forward substitution, scaling and back substitution, in place, on up to four signals.

    `panel` (n, 4) holds them in the order of elimination. Naming all four keeps them in registers.
    """
    order, starts, rows = pattern
    for step in range(len(panel)):
        for k in range(4):
            panel[step, k] = signals[k, np.uint64(order[step])] * roots[step] if k < len(signals) else 0.0
    for step in range(len(panel)):
        a, b, c, d = panel[step, 0], panel[step, 1], panel[step, 2], panel[step, 3]
        for place in range(np.uint64(starts[step]), np.uint64(starts[step + 1])):
            share, row = shares[place], np.uint32(rows[place])
            panel[row, 0], panel[row, 1] = panel[row, 0] + share * a, panel[row, 1] + share * b
            panel[row, 2], panel[row, 3] = panel[row, 2] + share * c, panel[row, 3] + share * d
    for step in range(len(panel) - 1, -1, -1):
        scale = scales[step]
        a, b, c, d = scale * panel[step, 0], scale * panel[step, 1], scale * panel[step, 2], scale * panel[step, 3]
        for place in range(np.uint64(starts[step]), np.uint64(starts[step + 1])):
            share, row = shares[place], np.uint32(rows[place])
            a, b = a + share * panel[row, 0], b + share * panel[row, 1]
            c, d = c + share * panel[row, 2], d + share * panel[row, 3]
        panel[step, 0], panel[step, 1], panel[step, 2], panel[step, 3] = a, b, c, d
        for k in range(len(signals)):
            signals[k, np.uint64(order[step])] = panel[step, k] * roots[step]
