"""What each objective provides, and what its steps cost."""

from typing import Protocol

import numpy as np

from dppserve.coresets import clustering, linear, logistic
from dppserve.coresets.frame import PILOT_SIZE, Frame, Sensitivities
from dppserve.coresets.problem import CoresetProblem, Shape
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.cost import DENSE_SECONDS, Cost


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


def loss_of(problem: CoresetProblem) -> Loss:
    """The functions that give the problem's sensitivities, trial parameters and costs."""
    if problem.objective == "linear_regression":
        return linear
    if problem.objective == "logistic_regression":
        return logistic
    return clustering


def sensitivities_cost(shape: Shape) -> Cost:
    """Of `Loss.sensitivities`: a few passes over the data, and a fit to a pilot."""
    n, d = shape.n_items, shape.dimension
    passes = Cost(n * (1e-7 + d * (1e-8 + DENSE_SECONDS * shape.width)), 64 * n + min(8e6, 32 * n * d))
    return passes + fit_cost(shape, min(n, max(PILOT_SIZE, 16 * shape.clusters)))


def fit_cost(shape: Shape, n_rows: float) -> Cost:
    """Of `Loss.fit`."""
    d, width = shape.dimension, shape.width
    products = 8 * DENSE_SECONDS * (n_rows + shape.is_regression * d) * (d + 16) * (width + 8)
    return Cost(5e-4 + 3e-5 * width + products, 40 * (n_rows + 2 * width) * d)


def evaluation_cost(shape: Shape, n_rows: float, n_trials: int) -> Cost:
    """Of `Loss.costs`, block by block."""
    each = 20 * shape.dimension + n_trials * (shape.clusters * (shape.dimension + 16) + 100)
    return Cost(
        DENSE_SECONDS * n_rows * each, 16 * n_trials * shape.clusters * shape.dimension + min(8e6, 3e3 * n_rows)
    )
