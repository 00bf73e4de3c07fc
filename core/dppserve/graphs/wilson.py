"""The roots of a random spanning forest, by Wilson's loop-erased walks (Wilson, 1996; Avena and Gaudillière, 2018)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dppserve.graphs.laplacian import Laplacian
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.compiled import compiled
from dppserve.runtime.cost import Budget

_STEPS_BETWEEN_REPORTS = 20_000_000
_IN_FOREST, _ROOT = 1, 2


def walk_seconds(steps: float, n_nodes: int) -> float:
    """The modelled time of one forest. The first visit to a node costs most, as it misses the processor's caches."""
    return 3e-5 + 3e-8 * steps + 1e-7 * n_nodes


@dataclass(frozen=True)
class Walk:
    """One forest. `hazard` sums the chance of stopping over all `steps`; its mean is the expected number of roots."""

    roots: Indices
    steps: int
    hazard: float


class Walker:
    """Walks that leave node i along an edge in proportion to its weight, or stop in proportion to rate · mass_i."""

    def __init__(self, laplacian: Laplacian) -> None:
        graph = laplacian.graph
        self._masses = laplacian.masses
        self._edges = (frozen(graph.starts), frozen(graph.neighbours), np.empty(len(graph.weights)))
        _accumulate(self._edges[0], frozen(graph.weights), self._edges[2])

    def walk(self, rate: float, rng: np.random.Generator, budget: Budget | None = None) -> Walk:
        """Exact for `rate` > 0. Takes tr((D - W + rate · M)⁻¹ (D + rate · M)) steps on average, in O(n) memory."""
        n = len(self._masses)
        states, successors = np.zeros(n, np.uint8), np.empty(n, np.int32)
        start, node, steps, hazard = 0, 0, 0, 0.0
        while start < n:
            start, node, taken, risked = _grow(*self._edges, self._masses, rate, states, successors, start, node, rng)
            steps, hazard = steps + taken, hazard + risked
            if budget is not None:
                budget.spend("Random walks stay long in parts of this graph, so a forest", walk_seconds(taken, 0))
            if start < n:
                report("growing a forest", start, n)
        return Walk(np.flatnonzero(states == _ROOT), steps, hazard)


@compiled
def _accumulate(starts: Indices, weights: Floats, sums: Floats) -> None:
    for node in range(len(starts) - 1):
        total = 0.0
        for place in range(starts[node], starts[node + 1]):
            total += weights[place]
            sums[place] = total


@compiled
def _grow(
    starts: Indices,
    neighbours: NDArray[np.int32],
    sums: Floats,
    masses: Floats,
    rate: float,
    states: NDArray[np.uint8],
    successors: NDArray[np.int32],
    start: int,
    node: int,
    rng: np.random.Generator,
) -> tuple[int, int, int, float]:
    """Go on with the walk from `start`, now at `node`. Returns where it paused, the steps taken and their hazard."""
    steps, hazard = 0, 0.0
    while start < len(states) and steps < _STEPS_BETWEEN_REPORTS:
        if states[node]:
            # Each node remembers only its last exit, which erases the loops.
            node = start
            while not states[node]:
                states[node] = _IN_FOREST
                node = successors[node]
            start = node = start + 1
            continue
        low, high = starts[node], starts[node + 1] - 1
        degree, leak = sums[high] if high >= low else 0.0, rate * masses[node]
        steps, hazard = steps + 1, hazard + leak / (degree + leak)
        mark = rng.random() * (degree + leak)
        if mark >= degree:
            states[node] = _ROOT
            continue
        while low < high:
            middle = (low + high) // 2
            if sums[middle] > mark:
                high = middle
            else:
                low = middle + 1
        successors[node] = neighbours[low]
        node = neighbours[low]
    return start, node, steps, hazard
