"""Random spanning forests by Wilson's loop-erased walks (Wilson, 1996; Avena and Gaudillière, 2018).

A walk stops, and leaves a root, at the killing rate q. `tune_rate` finds the q at which the expected number of roots,
Σ q / (q + λ), is the size that was asked for.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppserve.graphs.factor import Elimination, Factor, eliminate
from dppserve.graphs.laplacian import Laplacian
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import lean
from dppserve.runtime.cost import SCALAR_SECONDS, Budget
from dppserve.runtime.streams import first_above

_STEPS_BETWEEN_REPORTS = 20_000_000
_IN_FOREST, _ROOT = 1, 2
# Up to these many nodes and multiply-adds a factorisation, the rate is solved exactly.
_SOLVED_NODES, _SOLVED_WORK = 20_000, 3e7
# Otherwise pilot forests are grown until they have taken these many steps, or know the mean size to this share.
_PILOT_STEPS, _PILOT_ERROR = 4e7, 0.003


def walk_seconds(steps: float, n_nodes: int) -> float:
    """The modelled time of one forest. The first visit to a node costs most, as it misses the processor's caches."""
    return 3e-5 + 3e-8 * steps + 1e-7 * n_nodes


class Walker:
    """Walks that leave node i along an edge in proportion to its weight, or stop in proportion to rate · mass_i."""

    def __init__(self, laplacian: Laplacian) -> None:
        graph = laplacian.graph
        self._masses = laplacian.masses
        self._edges = (frozen(graph.starts), frozen(graph.neighbours), np.empty(len(graph.weights)))
        _accumulate(self._edges[0], frozen(graph.weights), self._edges[2])

    def walk(
        self, rate: float, rng: np.random.Generator, watch: Callable[[int], None] | None = None
    ) -> tuple[Indices, int, float]:
        """One forest's roots, its steps, and its hazard: the chance of stopping, summed over those steps.

        The hazard's mean is the expected number of roots, and the steps' is tr((D - W + rate · M)⁻¹ (D + rate · M)).
        `watch` is told the steps so far, now and then, and may raise to end the walk.
        """
        n = len(self._masses)
        states, successors = np.zeros(n, np.uint8), np.empty(n, np.int32)
        start, node, steps, hazard = 0, 0, 0, 0.0
        while start < n:
            start, node, taken, risked = _grow(*self._edges, self._masses, rate, states, successors, start, node, rng)
            steps, hazard = steps + taken, hazard + risked
            if watch is not None:
                watch(steps)
            if start < n:
                report("growing a forest", start, n)
        return np.flatnonzero(states == _ROOT), steps, hazard


@lean
def _accumulate(starts: Indices, weights: Floats, sums: Floats) -> None:
    for node in range(len(starts) - 1):
        total = 0.0
        for place in range(starts[node], starts[node + 1]):
            total += weights[place]
            sums[place] = total


@lean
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
        successors[node] = neighbours[first_above(sums, low, high, mark)]
        node = successors[node]
    return start, node, steps, hazard


class Tuning(NamedTuple):
    """The rate, the standard error of its expected size (0 if solved exactly), and the mean steps of one forest."""

    rate: float
    error: float
    steps: float


class _LongWalkError(Exception):
    """A pilot forest took more steps than it was given."""


def tune_rate(laplacian: Laplacian, size: int, budget: Budget) -> Tuning:
    """The rate for components < `size` < nodes."""
    graph = laplacian.graph
    # By Jensen's inequality the rate is highest when all non-zero eigenvalues equal their mean.
    mean = float(laplacian.diagonal.sum()) / (graph.n_nodes - graph.n_components)
    highest = mean * (size - graph.n_components) / (graph.n_nodes - size)
    elimination = eliminate(graph, budget, _SOLVED_WORK) if graph.n_nodes <= _SOLVED_NODES else None
    if elimination is None:
        with suppress(_LongWalkError):
            return _by_pilots(laplacian, size, highest, budget, _PILOT_STEPS + 20 * graph.n_nodes)
        # Walks are long on thin graphs, and those factorise cheaply.
        elimination = eliminate(graph, budget, 20 * _SOLVED_WORK)
        if elimination is None:
            return _by_pilots(laplacian, size, highest, budget, np.inf)
    rate = _by_determinants(laplacian, elimination, size, highest, budget)
    # The steps that follow an edge, tr((Laplacian + q)⁻¹ D), are the slope of the log determinant as D grows.
    damped, plain = (Factor(laplacian, elimination, rate, damping).pivots for damping in (1e-13, 0.0))
    return Tuning(rate, 0.0, size + float(np.expm1(np.clip(np.log(damped / plain).sum(), 0, 100))) / 1e-13)


def _by_determinants(
    laplacian: Laplacian, elimination: Elimination, size: int, highest: float, budget: Budget
) -> float:
    """The expected size is the slope of log det(Laplacian + q) in log q."""
    from scipy.optimize import brentq  # slow to import

    def excess(log_rate: float) -> float:
        budget.spend("Tuning the forest", 2 * (elimination.work * SCALAR_SECONDS + 1e-7 * laplacian.n_nodes))
        above, below = (Factor(laplacian, elimination, np.exp(log_rate + step)).pivots for step in (1e-4, -1e-4))
        return float(np.log(above / below).sum()) / 2e-4 - size

    high = np.log(highest) + 1
    width, lowest = 4.0, np.log(laplacian.least_shift)
    while high > lowest:
        low = max(high - width, lowest)
        if excess(low) <= 0:
            return float(np.exp(brentq(excess, low, high, xtol=1e-9)))
        high, width = low, 2 * width
    raise budget.refusal("This graph's weights are too far apart for random walks to cross it")


def _by_pilots(laplacian: Laplacian, size: int, rate: float, budget: Budget, max_steps: float) -> Tuning:
    """Secant steps on log(roots beyond one a component) against log q, with more pilot forests as they close in."""
    walker, n_components = Walker(laplacian), laplacian.graph.n_components
    rng, wanted = np.random.default_rng(0), size - n_components
    n_pilots, slope, earlier = 2, 1.0, None

    def watch(steps: int) -> None:
        if steps > max_steps:
            raise _LongWalkError
        # Tuning takes 16 forests or more, so it is refused as soon as one needs more than its share.
        budget.require("Random walks stay long in parts of this graph, so tuning", 16 * walk_seconds(steps, 0))

    while True:
        hazards, steps = np.empty((2, n_pilots))
        for pilot in range(n_pilots):
            report("tuning the forest", pilot, n_pilots)
            _, steps[pilot], hazards[pilot] = walker.walk(rate, rng, watch)
            budget.spend("Tuning the forest", walk_seconds(steps[pilot], 0))
        error = float(hazards.std(ddof=1) / np.sqrt(n_pilots))
        measured = max(float(hazards.mean()) - n_components, min(error, wanted / 2), 1e-3 * wanted)
        if earlier is not None and abs(np.log(rate / earlier[0])) > 0.3:
            slope = float(np.clip(np.log(measured / earlier[1]) / np.log(rate / earlier[0]), 0.2, 1))
        earlier = (rate, measured)
        rate *= float(np.clip((wanted / measured) ** (1 / slope), 0.01, 4))
        if abs(measured - wanted) <= 3 * error + 0.02 * wanted:
            enough = min(_PILOT_STEPS / steps.mean(), n_pilots * (error / (_PILOT_ERROR * size)) ** 2)
            if n_pilots >= max(8, enough / 2):
                return Tuning(rate, error, float(steps.mean()))
            n_pilots = int(np.clip(enough, 8, 16 * n_pilots))
