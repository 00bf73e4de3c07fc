"""Least squares, f((x, y), θ) = (y - x · θ)². A `Loss`."""

import numpy as np

from dppserve.coresets.frame import Frame, Sensitivities, weighted_pilot
from dppserve.coresets.problem import CoresetProblem
from dppserve.linalg.algebra import exact_whitening, inverse, symmetric_power
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import allocate, map_blocks


def sensitivities(problem: CoresetProblem) -> Sensitivities:
    """The leverages of the rows of √w [X, y], or √w [X, 1, y] with an intercept. Exact, O(n d²)."""
    parts = (problem.features, problem.rows), (problem.targets_of(slice(None))[:, None], None)
    frames = [Frame.of(*part, centred=problem.intercept, by_column=True) for part in parts]
    frame = Frame(np.concatenate([one.centre for one in frames]), np.concatenate([one.reach for one in frames]))
    n_items, width = problem.n_items, problem.dimension + 2
    whitening = exact_whitening(_weighted_design, n_items, width, problem, frame)
    values = allocate((n_items,))
    n_empty = sum(map_blocks("sensitivities", _leverage_block, n_items, 16 * width, problem, frame, whitening, values))
    note = f"Rows that are 0 throughout, target included ({n_empty}), cost nothing; they were given sensitivity 1 / n."
    return Sensitivities(values, frame, (note,) if n_empty else ())


def trials(problem: CoresetProblem, found: Sensitivities, count: int, rng: np.random.Generator) -> Floats:
    """Vectors (count, d + 2) that give residuals: a pilot fit, moved so as to add 0.04 to 100 times its loss."""
    rows, weights = weighted_pilot(problem, found.values, rng)
    rooted = _design(problem, found.frame, rows) * np.sqrt(weights)[:, None]
    inputs, outputs = rooted[:, :-1], rooted[:, -1]
    whitening = whitening_of(inputs)
    fitted = whitening @ (whitening.T @ (inputs.T @ outputs))
    error = max(np.linalg.norm(outputs - inputs @ fitted), 1e-4 * np.linalg.norm(outputs), 1e-50)
    moves = random_moves(inputs, whitening, count, rng) * error * np.geomspace(0.2, 10, count)[:, None]
    return np.column_stack([fitted + moves, np.full(count, -1.0)])


def fit(problem: CoresetProblem, frame: Frame, rows: Indices, weights: Floats) -> Floats:
    """Weighted least squares, as a vector (d + 2,) that gives residuals."""
    rooted = _design(problem, frame, rows) * np.sqrt(weights)[:, None]
    scales = inverse(np.linalg.norm(rooted[:, :-1], axis=0))
    return np.append(scales * np.linalg.lstsq(rooted[:, :-1] * scales, rooted[:, -1], rcond=1e-12)[0], -1.0)


def costs(problem: CoresetProblem, frame: Frame, trials: Floats, rows: Indices) -> Floats:
    """Squared residuals, (trials, rows)."""
    residuals = trials @ _design(problem, frame, rows).T
    return np.square(residuals, out=residuals)


def whitening_of(inputs: Floats) -> Floats:
    """M (d, d) such that `inputs` @ M has nearly orthonormal columns, whatever the columns' units."""
    scales = inverse(np.linalg.norm(inputs, axis=0))
    scaled = inputs * scales
    return scales[:, None] * symmetric_power(scaled.T @ scaled, -0.5)


def random_moves(inputs: Floats, whitening: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Changes of coefficients (count, d), each of which changes the predictions `inputs` @ θ by a norm of 1.

    Half treat all directions of the predictions alike, and half all columns.
    """
    moves = rng.standard_normal((count, inputs.shape[1]))
    moves[::2] = moves[::2] @ whitening.T
    moves[1::2] *= inverse(np.linalg.norm(inputs, axis=0))
    return moves * inverse(np.linalg.norm(inputs @ moves.T, axis=0))[:, None]


def _design(problem: CoresetProblem, frame: Frame, rows: Indices) -> Floats:
    """Rows of [X, 1 or 0, y]. The frame's last entry is that of the targets."""
    design = frame.points(problem, rows, spare=2)
    design[:, -2] = problem.intercept
    design[:, -1] = (problem.targets_of(rows) / 2 - frame.centre[-1] / 2) / frame.reach[-1]
    return design


def _weighted_design(start: int, stop: int, problem: CoresetProblem, frame: Frame) -> Floats:
    rows = np.arange(start, stop)
    return _design(problem, frame, rows) * np.sqrt(problem.weights_of(rows))[:, None]


def _leverage_block(
    start: int, stop: int, problem: CoresetProblem, frame: Frame, whitening: Floats, values: Floats
) -> int:
    whitened = _weighted_design(start, stop, problem, frame) @ whitening
    leverages = np.einsum("ij,ij->i", whitened, whitened)
    empty = (leverages < 1e-150) & (problem.weights_of(np.arange(start, stop)) > 0)
    values[start:stop] = np.where(empty, 1 / problem.n_items, leverages)
    return int(empty.sum())
