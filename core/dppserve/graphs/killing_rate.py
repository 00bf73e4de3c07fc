"""The killing rate q at which forests have a given expected number of roots, Σ q / (q + λ)."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dppserve.errors import BeyondLimitsError
from dppserve.graphs.factor import Factor
from dppserve.graphs.laplacian import Laplacian
from dppserve.graphs.ordering import Elimination, plan_elimination
from dppserve.graphs.wilson import Walker, walk_seconds
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import Budget

_SOLVED_NODES = 20_000
_SOLVED_WORK = 3e7
_PILOT_STEPS = 4e7
_FEWEST_PILOTS = 16
_PILOT_ERROR = 0.003
_LEAST_RATE = 1e-305


@dataclass(frozen=True)
class Tuning:
    """The rate, the standard error of its expected size (0 if solved exactly), and the mean steps of one forest."""

    rate: float
    error: float
    steps: float


def tune_rate(laplacian: Laplacian, size: int, budget: Budget) -> Tuning:
    """The rate for components < `size` < nodes."""
    graph = laplacian.graph
    # By Jensen's inequality the rate is highest when all non-zero eigenvalues equal their mean.
    mean = float(laplacian.diagonal.sum()) / (graph.n_nodes - graph.n_components)
    highest = mean * (size - graph.n_components) / (graph.n_nodes - size)
    elimination = plan_elimination(graph, _SOLVED_WORK) if graph.n_nodes <= _SOLVED_NODES else None
    if elimination is None:
        pilots = partial(_by_pilots, Walker(laplacian), size, graph.n_components, highest)
        with suppress(BeyondLimitsError):
            short_walks = _FEWEST_PILOTS * walk_seconds(_PILOT_STEPS + 20 * graph.n_nodes, 0)
            return pilots(replace(budget, seconds=min(budget.seconds, short_walks)))
        # Walks are long on thin graphs, and those factorise cheaply.
        elimination = plan_elimination(graph, 20 * _SOLVED_WORK, budget.bytes / 48)
        if elimination is None:
            return pilots(budget)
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
        above, below = (Factor(laplacian, elimination, np.exp(log_rate + step)).pivots for step in (1e-4, -1e-4))
        return float(np.log(above / below).sum()) / 2e-4 - size

    high = np.log(highest) + 1
    width, lowest = 4.0, np.log(_LEAST_RATE * max(1.0, 1e-280 / laplacian.masses.min()))
    while high > lowest:
        low = max(high - width, lowest)
        if excess(low) <= 0:
            return float(np.exp(brentq(excess, low, high, xtol=1e-9)))
        high, width = low, 2 * width
    raise budget.refusal("This graph's weights are too far apart for random walks to cross it")


def _by_pilots(walker: Walker, size: int, n_components: int, rate: float, budget: Budget) -> Tuning:
    """Secant steps on log(roots beyond one a component) against log q, with more pilot forests as they close in."""
    rng, wanted = np.random.default_rng(0), size - n_components
    n_pilots, slope, earlier = 2, 1.0, None
    while True:
        hazards, steps = np.empty(n_pilots), 0
        for pilot in range(n_pilots):
            report("tuning the forest", pilot, n_pilots)
            # Tuning takes many forests, so one that needs more than its share ends it early.
            walk = walker.walk(rate, rng, replace(budget, seconds=budget.seconds / _FEWEST_PILOTS))
            budget.spend("Tuning the forest", walk_seconds(walk.steps, 0))
            hazards[pilot], steps = walk.hazard, steps + walk.steps
        error = float(hazards.std(ddof=1) / np.sqrt(n_pilots))
        measured = max(float(hazards.mean()) - n_components, min(error, wanted / 2), 1e-3 * wanted)
        if earlier is not None and abs(np.log(rate / earlier[0])) > 0.3:
            slope = float(np.clip(np.log(measured / earlier[1]) / np.log(rate / earlier[0]), 0.2, 1))
        earlier = (rate, measured)
        rate *= float(np.clip((wanted / measured) ** (1 / slope), 0.01, 4))
        if abs(measured - wanted) <= 3 * error + 0.02 * wanted:
            enough = min(_PILOT_STEPS * n_pilots / steps, n_pilots * (error / (_PILOT_ERROR * size)) ** 2)
            if n_pilots >= max(8, enough / 2):
                return Tuning(rate, error, steps / n_pilots)
            n_pilots = int(np.clip(enough, 8, 16 * n_pilots))
