"""Sparse LDLᵀ factors of a shifted Laplacian, computed without a subtraction.

Eliminating a node from a graph whose nodes leak leaves another such graph, so each pivot is a sum of weights and a leak
(Grassmann, Taksar and Heyman, 1985). A general solver subtracts to get it, and loses every edge below 1e-16 of its
neighbours; here each entry keeps full relative accuracy at any spread of weights.
"""

import numpy as np
from numpy.typing import NDArray

from dppserve.graphs.laplacian import Laplacian
from dppserve.graphs.ordering import Elimination
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.compiled import compiled, vectorised

_WORK_BETWEEN_REPORTS = 2e8
# Weights are at most 1 each. Raised by this factor, the least of them times a tiny shift does not underflow.
_HEADROOM = 2.0**940


class Factor:
    """The factors of a fixed multiple of (1 + damping) D - W + shift · M.

    Costs `elimination.work`, and 12 bytes for each entry of the fill.
    """

    def __init__(self, laplacian: Laplacian, elimination: Elimination, shift: float, damping: float = 0.0) -> None:
        graph, order, n = laplacian.graph, elimination.order, laplacian.n_nodes
        shift *= _HEADROOM
        self._elimination, self._shift = elimination, shift
        self._root_masses = np.sqrt(laplacian.masses[order])[:, None]
        self._shares, self.pivots = np.empty(len(elimination.rows)), np.empty(n)
        self._step_of = np.argsort(order)
        edges = (frozen(graph.starts), frozen(graph.neighbours), graph.weights * _HEADROOM, order, self._step_of)
        leaks = shift * laplacian.masses + damping * _HEADROOM * laplacian.degrees
        factors = (elimination.starts, elimination.rows, self._shares, self.pivots, leaks[order])
        scratch = (np.zeros(n), np.full(n, -1), np.full(n, -1), elimination.starts.copy())
        done = 0
        while done < n:
            done = _factorise(done, *edges, *factors, *scratch)
            report("factorising the Laplacian", done, n)

    def smooth(self, signals: Floats) -> Floats:
        """shift · (Laplacian + shift)⁻¹ applied to `signals` (n, k)."""
        plan = self._elimination
        solution = np.ascontiguousarray(signals[plan.order] * self._root_masses)
        _solve(plan.starts, plan.rows, self._shares, self._shift / self.pivots, solution)
        solution *= self._root_masses
        return solution[self._step_of]


@compiled
def _factorise(
    done: int,
    edge_starts: Indices,
    neighbours: NDArray[np.int32],
    weights: Floats,
    order: Indices,
    step_of: Indices,
    starts: Indices,
    rows: NDArray[np.int32],
    shares: Floats,
    pivots: Floats,
    leaks: Floats,
    column: Floats,
    waiting: Indices,
    next_waiting: Indices,
    cursors: Indices,
) -> int:
    """Compute some columns after the first `done`, and return how many are then done.

    A column's `shares` are its node's weights over its pivot. Each finished column waits, in a linked list, at the
    next row it has to update.
    """
    work = 0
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


@vectorised
def _solve(starts: Indices, rows: NDArray[np.int32], shares: Floats, scales: Floats, signals: Floats) -> None:
    """Forward substitution, scaling and back substitution, in place."""
    n, width = signals.shape
    own = np.empty(width)
    for step in range(n):
        for k in range(width):
            own[k] = signals[step, k]
        for place in range(starts[step], starts[step + 1]):
            share, row = shares[place], np.uint32(rows[place])
            for k in range(width):
                signals[row, k] += share * own[k]
    for step in range(n - 1, -1, -1):
        for k in range(width):
            own[k] = signals[step, k] * scales[step]
        for place in range(starts[step], starts[step + 1]):
            share, row = shares[place], np.uint32(rows[place])
            for k in range(width):
                own[k] += share * signals[row, k]
        for k in range(width):
            signals[step, k] = own[k]
