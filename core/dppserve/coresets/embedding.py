"""A space in which near items can replace each other.

A draw's variance is the spread, within segments, of f(x_i, θ) w_i / σ_i. So an item is described by that ratio at trial
parameters. Its position and log sensitivity are added, to cover the parameters that no trial came near.
The embedding only decides the order: a poor one costs variance, never bias.
"""

from dataclasses import dataclass

import numpy as np

from dppserve.coresets.centres import best_rows
from dppserve.coresets.frame import Sensitivities, pilot
from dppserve.coresets.objectives import loss_of
from dppserve.coresets.problem import CoresetProblem
from dppserve.linalg.algebra import inverse, leading_subspace, symmetric_power
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiled import compiled

_MOST_AXES = 64
_PILOT_SIZE = 2048
_MOST_TRIALS, _FEWEST_TRIALS = 128, 48
_TRIAL_WORK = 2.5e9
_NUMBERS_AT_ONCE = 1 << 15
_FARTHEST = 1e6
_POSITION_SHARE, _SENSITIVITY_SHARE = 0.6, 0.2


@dataclass(frozen=True)
class Embedding:
    """The map from an item's description to `description @ axes - origin`."""

    trials: Floats
    axes: Floats
    origin: Floats

    @classmethod
    def fit(cls, problem: CoresetProblem, found: Sensitivities, masses: Floats) -> "Embedding":
        """Find the principal axes of the descriptions, on a pilot drawn by `masses` (n,). Deterministic."""
        rng = np.random.default_rng(1)
        count = trial_count(problem)
        trials = loss_of(problem).trials(problem, found, count, rng) if count else np.empty(0)
        rows, shares = pilot(masses, _PILOT_SIZE, rng)
        described = _describe(problem, found, trials, rows)
        mean = shares @ described
        spread = (described - mean) * np.sqrt(shares)[:, None]
        positions, logs, ratios = np.split(spread, [-count - 1, spread.shape[1] - count], axis=1)
        width = min(_MOST_AXES, 4 * problem.dimension + 8)

        per_mean = inverse(mean[len(mean) - count :])
        by_position = _POSITION_SHARE * position_axes(positions, width, rng) if positions.size else np.empty((0, 0))
        sensitivity_scale = _SENSITIVITY_SHARE / (np.linalg.norm(logs) + 1e-6)
        ratio_scales = per_mean / (np.linalg.norm(ratios * per_mean) + 1e-6)
        axes = np.pad(by_position, (0, count + 1))
        axes[-count - 1 :, -count - 1 :] = np.diag([sensitivity_scale, *ratio_scales])
        axes = axes @ leading_subspace(spread @ axes, width, rng)
        return cls(trials, axes, mean @ axes)

    def points(self, problem: CoresetProblem, found: Sensitivities, rows: Indices) -> Floats:
        """The float32 coordinates (rows, r) of `rows`, whose sensitivities must be above 0."""
        out = np.empty((len(rows), len(self.origin)), np.float32)
        for part in self._parts(len(rows)):
            with np.errstate(over="ignore", invalid="ignore"):
                _narrow(_describe(problem, found, self.trials, rows[part]) @ self.axes, self.origin, out[part])
        return out

    def nearest(self, problem: CoresetProblem, found: Sensitivities, rows: Indices, centres: Floats) -> Indices:
        """For each of `rows`, the nearest of `centres` (c, r), without forming the coordinates."""
        labels = np.empty(len(rows), np.int64)
        normals, halves = centres @ self.axes.T, ((centres / 2 + self.origin) * centres).sum(axis=1)
        for part in self._parts(len(rows)):
            with np.errstate(over="ignore", invalid="ignore"):
                labels[part] = best_rows(normals @ _describe(problem, found, self.trials, rows[part]).T, halves)
        return labels

    def _parts(self, n_rows: int) -> list[slice]:
        step = max(256, _NUMBERS_AT_ONCE // len(self.axes))
        return [slice(start, start + step) for start in range(0, n_rows, step)]


def trial_count(problem: CoresetProblem) -> int:
    """As many trials as a fixed amount of work allows. Only regressions need some, and `uniform` has no cost to try."""
    if problem.objective == "uniform":
        return 0
    work = problem.n_items * (min(problem.clusters, problem.n_items) * (problem.dimension + 32) + 128)
    count = min(_MOST_TRIALS, int(_TRIAL_WORK / work))
    if count >= _FEWEST_TRIALS:
        return count
    return _FEWEST_TRIALS if problem.is_regression else 0


def _describe(problem: CoresetProblem, found: Sensitivities, trials: Floats, rows: Indices) -> Floats:
    """Rows of [position, log(σ / w), f(x, θ_t) w / σ for each trial]. Regressions leave out the position."""
    spare = 1 + len(trials)
    described = np.empty((len(rows), spare)) if problem.is_regression else found.frame.points(problem, rows, spare)
    unit_sensitivities = found.values[rows] / problem.weights_of(rows)
    described[:, -spare] = np.log(unit_sensitivities)
    if len(trials):
        costs = loss_of(problem).costs(problem, found.frame, trials, rows)
        np.divide(costs.T, unit_sensitivities[:, None], out=described[:, 1 - spare :])
    return described


def position_axes(spread: Floats, width: int, rng: np.random.Generator) -> Floats:
    """Axes that give positions unit variance, stretching wide directions further: centres vary most along those."""
    scale = inverse(np.abs(spread).max(keepdims=True))
    axes = scale * leading_subspace(spread * scale, width, rng)
    reduced = spread @ axes
    axes = axes @ symmetric_power(reduced.T @ reduced, 0.25)
    return axes * inverse(np.linalg.norm(spread @ axes, axis=None, keepdims=True))


@compiled
def _narrow(block: Floats, origin: Floats, out: Floats) -> None:
    """out = block - origin, held where sums of squares stay finite in float32. NaN goes to a corner."""
    for row in range(block.shape[0]):
        for axis in range(block.shape[1]):
            value = block[row, axis] - origin[axis]
            value = value if value > -_FARTHEST else -_FARTHEST
            out[row, axis] = value if value < _FARTHEST else _FARTHEST
