"""Logistic regression with an intercept, f((x, y), θ) = log(1 + exp(-y [x, 1] · θ)) for y = ±1. A `Loss`."""

import numpy as np
import scipy

from dppserve.coresets.frame import Frame, Sensitivities, weighted_pilot
from dppserve.coresets.linear import random_moves, whitening_of
from dppserve.coresets.problem import CoresetProblem
from dppserve.linalg.algebra import exact_whitening, inverse
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import allocate, map_blocks, report

_NEWTON_STEPS = 20
_PILOT_RIDGE = 1e-4
# Just enough to keep the coefficients finite when the classes can be separated.
_LEAST_RIDGE = 1e-7


def sensitivities(problem: CoresetProblem) -> Sensitivities:
    """Equal shares of three terms: the root of the leverage, the same mass for each class, and a pilot fit's gradient.

    The first two bound the sensitivity up to a factor that grows as the classes become separable. The third favours
    the items that decide the fit. O(n d²).
    """
    frame = Frame.of(problem.features, problem.rows, centred=True, by_column=True)
    classes = (problem.targets_of(slice(None)) > 0).astype(np.int64)
    balanced = allocate((problem.n_items,))
    np.take(inverse(np.bincount(classes, problem.weights).astype(float)), classes, out=balanced)
    if problem.weights is not None:
        balanced *= problem.weights
    _, _, fitted = _pilot_fit(problem, frame, balanced, np.random.default_rng(0))
    whitening = exact_whitening(_weighted_design, problem.n_items, len(fitted), problem, frame)
    terms, totals = allocate((problem.n_items, 3)), np.zeros(3)
    arguments = problem, frame, whitening, fitted, balanced, terms
    for sums in map_blocks("sensitivities", _terms_block, problem.n_items, 16 * len(fitted), *arguments):
        totals += sums
    return Sensitivities(np.einsum("ij,j->i", terms, inverse(totals), out=allocate((problem.n_items,))), frame)


def trials(problem: CoresetProblem, found: Sensitivities, count: int, rng: np.random.Generator) -> Floats:
    """Coefficients (count, d + 1): a pilot fit, moved so that the logits change by 0.1 to 4. Every third is shrunk."""
    inputs, whitening, fitted = _pilot_fit(problem, found.frame, found.values, rng)
    kept = np.ones((count, 1))
    kept[::3] = rng.random(kept[::3].shape)
    return kept * fitted + random_moves(inputs, whitening, count, rng) * np.geomspace(0.1, 4, count)[:, None]


def fit(problem: CoresetProblem, frame: Frame, rows: Indices, weights: Floats) -> Floats:
    """The coefficients (d + 1,) of least log loss, with next to no penalty."""
    return _ridge_fit(_signed_design(problem, frame, rows), weights, _LEAST_RIDGE)[2]


def costs(problem: CoresetProblem, frame: Frame, trials: Floats, rows: Indices) -> Floats:
    """Log losses, (trials, rows)."""
    margins = trials @ _signed_design(problem, frame, rows).T
    return np.log1p(np.exp(-np.abs(margins))) - np.minimum(margins, 0)


def _signed_design(problem: CoresetProblem, frame: Frame, rows: Indices) -> Floats:
    """Rows of y [x, 1]."""
    design = frame.points(problem, rows, spare=1)
    design[:, -1] = 1.0
    design *= problem.targets_of(rows)[:, None]
    return design


def _weighted_design(start: int, stop: int, problem: CoresetProblem, frame: Frame) -> Floats:
    rows = np.arange(start, stop)
    return _signed_design(problem, frame, rows) * np.sqrt(problem.weights_of(rows))[:, None]


def _pilot_fit(
    problem: CoresetProblem, frame: Frame, masses: Floats, rng: np.random.Generator
) -> tuple[Floats, Floats, Floats]:
    """On rows drawn by `masses`: their weighted design, its whitening, and a ridge fit."""
    rows, weights = weighted_pilot(problem, masses, rng)
    return _ridge_fit(_signed_design(problem, frame, rows), weights, _PILOT_RIDGE * (problem.dimension + 1))


def _ridge_fit(design: Floats, weights: Floats, ridge: float) -> tuple[Floats, Floats, Floats]:
    """The weighted design, its whitening, and the coefficients that Newton's method finds, with halved steps."""
    inputs = design * np.sqrt(weights)[:, None]
    whitening = whitening_of(inputs)
    whitened, fitted = design @ whitening, np.zeros(design.shape[1])

    def loss(coefficients: Floats) -> float:
        return float(weights @ np.logaddexp(0, -(whitened @ coefficients)) + ridge / 2 * coefficients @ coefficients)

    for done in range(_NEWTON_STEPS):
        report("fitting", done, _NEWTON_STEPS)
        wrong = scipy.special.expit(-(whitened @ fitted))
        curved = whitened * np.sqrt(weights * wrong * (1 - wrong))[:, None]
        descent = (weights * wrong) @ whitened - ridge * fitted
        step, before = np.linalg.solve(curved.T @ curved + ridge * np.eye(len(fitted)), descent), loss(fitted)
        while loss(fitted + step) > before:
            step /= 2
        fitted += step
        if step @ descent < 1e-4 * before:
            break
    return inputs, whitening, whitening @ fitted


def _terms_block(
    start: int,
    stop: int,
    problem: CoresetProblem,
    frame: Frame,
    whitening: Floats,
    fitted: Floats,
    balanced: Floats,
    terms: Floats,
) -> Floats:
    rows = np.arange(start, stop)
    design = _signed_design(problem, frame, rows)
    lengths = problem.weights_of(rows) * np.linalg.norm(design @ whitening, axis=1)
    block = np.column_stack([lengths, balanced[start:stop], lengths * scipy.special.expit(-(design @ fitted))])
    terms[start:stop] = block
    return block.sum(axis=0)
