"""A space in which near items can replace each other.

A draw's variance is the spread, within segments, of f(x_i, θ) w_i / σ_i. So an item is described by that ratio at trial
parameters. Its position and log sensitivity are added, to cover the parameters that no trial came near.
The embedding only decides the order: a poor one costs variance, never bias. It is therefore in single precision.
"""

from dataclasses import dataclass, replace

import numpy as np

from dppserve.coresets.centres import best_rows
from dppserve.coresets.clustering import centre_pool
from dppserve.coresets.frame import Sensitivities, pilot, usual_pilot_size
from dppserve.coresets.objectives import loss_of
from dppserve.coresets.problem import REGRESSIONS, CoresetProblem
from dppserve.linalg.algebra import inverse, leading_subspace, symmetric_power
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import vectorised

_FEWEST_TRIALS, _MOST_TRIALS, _ITEMS_A_TRIAL = 32, 128, 160
# On more items a clustering goes by position alone, so that it stays quicker than a fit to all of them.
_MOST_TRIED_ITEMS = 1 << 16
_CLUSTERING_AXES, _REGRESSION_AXES = 32, 64
_ROWS_AT_ONCE = 512
# Values are held within this many typical sizes, where sums of their squares stay finite in float32.
_FARTHEST = 1e6
_POSITION_SHARE, _SENSITIVITY_SHARE = 0.8, 0.3


@dataclass(frozen=True)
class Embedding:
    """The map from an item's description to `description @ axes - origin`.

    A regression's `trials` are coefficients. A clustering's are centres, and row t of `members` lists those of trial t.
    Positions are multiplied by `scale`, which brings typical ones near 1, and sensitivities by `per_sensitivity`.
    """

    problem: CoresetProblem
    found: Sensitivities
    trials: Floats
    members: Indices
    scale: float
    per_sensitivity: float
    axes: Floats
    origin: Floats

    @classmethod
    def fit(cls, problem: CoresetProblem, found: Sensitivities, masses: Floats) -> "Embedding":
        """Find the principal axes of the descriptions, on a pilot drawn by `masses` (n,). Deterministic."""
        rng = np.random.default_rng(1)
        rows, shares = pilot(masses, usual_pilot_size(problem) // 2, rng)
        weights = problem.weights_of(rows) / found.values[rows]
        count, members, scale = _trial_count(problem.n_items, problem.objective), np.empty((0, 1), np.int64), 1.0
        if problem.is_regression:
            trials = loss_of(problem).trials(problem, found, count, rng)
        else:
            points = found.frame.points(problem, rows)
            scale = 1 / max(float(shares @ np.abs(points).max(axis=1)), 1e-280)
            trials = np.empty((0, problem.dimension))
            if count:
                own = shares * weights / (shares @ weights)
                trials, members = centre_pool(_single(points, scale).astype(float), own, problem.clusters, count, rng)
        unfitted = cls(problem, found, trials, members, scale, float(shares @ weights), np.empty((0, 0)), np.empty(0))

        described = unfitted._describe(rows).T.astype(np.float64)
        mean = shares @ described
        spread = (described - mean) * np.sqrt(shares)[:, None]
        positions, logs, ratios = np.split(spread, [-count - 1, spread.shape[1] - count], axis=1)
        width = min(_REGRESSION_AXES if problem.is_regression else _CLUSTERING_AXES, 4 * problem.dimension + 8)
        per_mean = inverse(np.maximum(mean[len(mean) - count :], 1e-20))
        by_position = _POSITION_SHARE * position_axes(positions, width, rng) if positions.size else np.empty((0, 0))
        sensitivity_scale = _SENSITIVITY_SHARE / (np.linalg.norm(logs) + 1e-3)
        scales = np.append(sensitivity_scale, per_mean / (np.linalg.norm(ratios * per_mean) + 1e-3))
        scaled = np.hstack([positions @ by_position, spread[:, -count - 1 :] * scales])
        leading = np.linalg.eigh(scaled.T @ scaled)[1][:, : -width - 1 : -1]
        axes = np.vstack([by_position @ leading[: -count - 1], scales[:, None] * leading[-count - 1 :]])
        return replace(unfitted, axes=axes.astype(np.float32), origin=(mean @ axes).astype(np.float32))

    def points(self, rows: Indices) -> Floats:
        """The float32 coordinates (rows, r) of `rows`, whose sensitivities must be above 0."""
        out = np.empty((len(rows), len(self.origin)), np.float32)
        for part in self._parts(len(rows)):
            with np.errstate(over="ignore", invalid="ignore"):
                np.matmul(self._describe(rows[part]).T, self.axes, out=out[part])
        out -= self.origin
        _narrow(out.reshape(-1), 1.0, out.reshape(-1))
        return out

    def nearest(self, rows: Indices, centres: Floats) -> Indices:
        """For each of `rows`, the nearest of `centres` (c, r), without forming the coordinates."""
        labels = np.empty(len(rows), np.int64)
        normals, halves = centres @ self.axes.T, ((centres / 2 + self.origin) * centres).sum(axis=1)
        for part in self._parts(len(rows)):
            with np.errstate(over="ignore", invalid="ignore"):
                labels[part] = best_rows(normals @ self._describe(rows[part]), halves)
        return labels

    def _parts(self, n_rows: int) -> list[slice]:
        step = max(_ROWS_AT_ONCE, 128 * _ROWS_AT_ONCE // len(self.axes))
        return [slice(start, start + step) for start in range(0, n_rows, step)]

    def _describe(self, rows: Indices) -> Floats:
        """Columns of [position, log(w / σ), f(x, θ_t) w / σ for each trial]. Regressions leave out the position."""
        problem, found = self.problem, self.found
        factors = problem.weights_of(rows) / found.values[rows] / self.per_sensitivity
        width, count = (0, len(self.trials)) if problem.is_regression else (problem.dimension, len(self.members))
        out = np.empty((width + 1 + count, len(rows)), np.float32)
        out[width] = np.log(factors)
        if problem.is_regression:
            costs = loss_of(problem).costs(problem, found.frame, self.trials, rows) * factors
            out[1:] = _single(costs, 1.0)
            return out
        points = _single(found.frame.points(problem, rows), self.scale)
        out[:width] = points.T
        if count:
            centres = self.trials.astype(np.float32)
            lengths = np.einsum("ij,ij->i", points, points)
            _pooled_costs(
                centres @ points.T, np.einsum("ij,ij->i", centres, centres), lengths, self.members, out[-count:]
            )
            if problem.objective == "kmedians":
                np.sqrt(out[-count:], out=out[-count:])
            out[-count:] *= _single(factors, 1.0)
        return out


def _trial_count(n_items: int, objective: str | None) -> int:
    """Regressions have only their trials to go by, and `uniform` has no cost to try. A clustering's follow its size."""
    if objective in REGRESSIONS:
        return _MOST_TRIALS
    if objective == "uniform" or n_items > _MOST_TRIED_ITEMS:
        return 0
    return min(max(n_items // _ITEMS_A_TRIAL, _FEWEST_TRIALS), _MOST_TRIALS)


def position_axes(spread: Floats, width: int, rng: np.random.Generator) -> Floats:
    """Axes that give positions unit variance, stretching wide directions further: centres vary most along those."""
    axes = leading_subspace(spread, width, rng)
    reduced = spread @ axes
    axes = axes @ symmetric_power(reduced.T @ reduced, 0.25)
    return axes / (np.linalg.norm(spread @ axes) + 1e-20)


def _single(values: Floats, scale: float) -> Floats:
    out = np.empty(values.shape, np.float32)
    _narrow(values.reshape(-1), scale, out.reshape(-1))
    return out


@vectorised
def _narrow(values: Floats, scale: float, out: Floats) -> None:
    """out = values · scale, held within `_FARTHEST`. NaN goes to the lower end."""
    for place in range(len(values)):
        value = values[place] * scale
        value = value if value > -_FARTHEST else -_FARTHEST
        out[place] = value if value < _FARTHEST else _FARTHEST


@vectorised
def _pooled_costs(products: Floats, squares: Floats, lengths: Floats, members: Indices, out: Floats) -> None:
    """out[t, i] is point i's least squared distance to the centres in `members[t]`. Overwrites `products` (c, n)."""
    n_points = len(lengths)
    for centre in range(len(products)):
        row, square = products[centre], squares[centre]
        for point in range(n_points):
            distance = square + lengths[point] - (row[point] + row[point])
            row[point] = distance if distance > 0 else np.float32(0)
    # Floats of 0 or more are ordered as their bits are, and the least of whole numbers is quicker to take.
    distances, leasts = products.view(np.int32), out.view(np.int32)
    for trial in range(len(members)):
        for point in range(n_points):
            leasts[trial, point] = distances[members[trial, 0], point]
        for centre in members[trial, 1:]:
            for point in range(n_points):
                leasts[trial, point] = min(leasts[trial, point], distances[centre, point])
