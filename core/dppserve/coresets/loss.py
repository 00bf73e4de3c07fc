"""What each objective provides: sensitivities, trial parameters, and the items' costs at those parameters."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dppserve.coresets.frame import PILOT_SIZE, Frame, pilot
from dppserve.coresets.problem import CoresetProblem
from dppserve.runtime.arrays import Floats, Indices


@dataclass(frozen=True)
class Sensitivities:
    """`values` (n,): each item's largest share of the cost at any parameter, or a bound in proportion to it.

    They include the items' weights, and are above 0 wherever those are. `frame` holds the units of all later work.
    """

    values: Floats
    frame: Frame
    notes: tuple[str, ...] = ()


class Loss(Protocol):
    """An objective, as functions of the problem."""

    def sensitivities(self, problem: CoresetProblem) -> Sensitivities:
        """Deterministic, and linear in n."""

    def trials(self, problem: CoresetProblem, found: Sensitivities, count: int, rng: np.random.Generator) -> Floats:
        """`count` parameters, along the first axis, from near the optimum to far from it."""

    def fit(self, problem: CoresetProblem, frame: Frame, rows: Indices, weights: Floats) -> Floats:
        """The parameter that a user would fit to the coreset `rows`, whose `weights` sum to 1. Deterministic."""

    def costs(self, problem: CoresetProblem, frame: Frame, trials: Floats, rows: Indices) -> Floats:
        """f(x_i, θ_t) without weights, shape (trials, rows), in the frame's units."""


def weighted_pilot(
    problem: CoresetProblem, masses: Floats, rng: np.random.Generator, size: int = PILOT_SIZE
) -> tuple[Indices, Floats]:
    """A rough coreset drawn by `masses` (n,): its rows, and weights that sum to 1."""
    rows, shares = pilot(masses, size, rng)
    weights = shares / masses[rows] * problem.weights_of(rows)
    return rows, weights / weights.sum()
