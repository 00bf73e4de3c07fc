"""A space in which near items can replace each other.

A draw's variance is the spread, within segments, of f(x_i, θ) w_i / σ_i. So an item is described by that ratio at trial
parameters. Its position and log sensitivity are added, to cover the parameters that no trial came near.
The embedding only decides the order: a poor one costs variance, never bias. It is therefore in single precision.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dppserve.coresets.centres import group_means, nearest, squared_lengths
from dppserve.coresets.clustering import Clustering
from dppserve.coresets.loss import Frame, Loss, Shape, pilot
from dppserve.linalg.algebra import inverse, leading_subspace
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import lean_vectorised

_USUAL_TRIALS, _TRIALS_IF_WIDE, _MOST_TRIALS = 32, 48, 128
_CLUSTERING_AXES, _REGRESSION_AXES = 32, 64
# On more items a clustering goes by position alone, so that it stays quicker than a fit to all of them.
_MOST_TRIED_ITEMS = 1 << 16
_MOST_TRIED_CLUSTERS = 32
# One trial in so many is fitted. The others choose among so many times the centres of one.
_TRIALS_A_FIT, _SHARED_SETS = 5, 16
_NUMBERS_AT_ONCE = 1 << 16
# Values are held within this many typical sizes, where sums of their squares stay finite in float32.
_FARTHEST = 1e6
# How much positions and log sensitivities vary, where the ratios vary by 1.
_POSITION_SHARE, _SENSITIVITY_SHARE = 0.8, 0.3


@dataclass(frozen=True)
class Embedding:
    """The map from an item's description to `description @ axes - origin`. `typical` is the mean of w / σ.

    A regression's `trials` are its parameters. A clustering's are rows of numbers of `centres`, which they share, so
    that few distances serve them all.
    """

    loss: Loss
    sensitivities: Floats
    typical: float
    trials: np.ndarray
    centres: Floats
    axes: Floats
    origin: Floats

    @classmethod
    def fit(cls, loss: Loss, sensitivities: Floats, masses: Floats) -> "Embedding":
        """Find the principal axes of the descriptions, on a pilot drawn by `masses` (n,). Deterministic."""
        problem, rng = loss.problem, np.random.default_rng(1)
        items, shares = pilot(masses, Shape.of_problem(problem).pilot_size, rng)
        factors = problem.weights_of(items) / sensitivities[items]
        typical = float(shares @ factors)
        loss, trials, centres = _trials(loss, items, shares, shares * factors / typical, rng)
        unfitted = cls(loss, sensitivities, typical, trials, centres, np.empty(0), np.empty(0))

        described, shares = unfitted._describe(items[::2]).astype(np.float64), shares[::2] / shares[::2].sum()
        mean, count = shares @ described, 1 + len(trials)
        spread = (described - mean) * np.sqrt(shares)[:, None]
        positions, others = spread[:, :-count], spread[:, -count:]
        by_position = _POSITION_SHARE * position_axes(positions) if positions.size else np.empty((0, 0))
        scales = inverse(np.maximum(mean[-count:], 1e-20))
        scales /= np.linalg.norm(others[:, 1:] * scales[1:]) + 1e-3
        scales[0] = _SENSITIVITY_SHARE / (np.linalg.norm(others[:, 0]) + 1e-3)
        scaled = np.hstack([positions @ by_position, others * scales])
        width = min(_CLUSTERING_AXES if positions.size else _REGRESSION_AXES, 4 * problem.features.shape[1] + 8)
        leading = np.linalg.eigh(scaled.T @ scaled)[1][:, : -width - 1 : -1]
        axes = np.vstack([by_position @ leading[:-count], scales[:, None] * leading[-count:]])
        return replace(unfitted, axes=axes.astype(np.float32), origin=(mean @ axes).astype(np.float32))

    def points(self, items: Indices) -> Floats:
        """The float32 coordinates (items, r) of `items`, whose sensitivities must be above 0."""
        out, step = np.empty((len(items), len(self.origin)), np.float32), max(512, _NUMBERS_AT_ONCE // len(self.axes))
        for start in range(0, len(items), step):
            block = np.matmul(self._describe(items[start : start + step]), self.axes, out=out[start : start + step])
            block -= self.origin
            block.clip(-_FARTHEST, _FARTHEST, out=block)
        return out

    def _describe(self, items: Indices) -> Floats:
        """Rows of [position, log(w / σ), f(x, θ_t) w / σ for each trial]. Regressions leave out the position."""
        loss, points = self.loss, self.loss.points(items)
        width = points.shape[1] if isinstance(loss, Clustering) else 0
        factors = loss.problem.weights_of(items) / self.sensitivities[items] / self.typical
        columns = np.empty((width + 1 + len(self.trials), len(items)), np.float32)
        columns[width] = np.log(factors)
        factors = np.minimum(factors, _FARTHEST).astype(np.float32)
        if not width:
            np.minimum(loss.costs(points, self.trials) * factors, _FARTHEST, out=columns[1:])
        else:
            positions, ratios = points.T.clip(-_FARTHEST, _FARTHEST, out=columns[:width]), columns[width + 1 :]
            if len(self.trials):
                squares = squared_lengths(self.centres), np.einsum("ij,ij->j", positions, positions)
                _least_squares(self.centres @ positions, *squares, self.trials, ratios)
                np.multiply(np.sqrt(ratios) if loss.problem.objective == "kmedians" else ratios, factors, out=ratios)
                np.minimum(ratios, _FARTHEST, out=ratios)
        return columns.T


def position_axes(spread: Floats) -> Floats:
    """Axes that give centred positions a total square of 1. They stretch wide directions, along which centres vary."""
    if spread.shape[1] > _CLUSTERING_AXES:
        basis = leading_subspace(spread, _CLUSTERING_AXES, np.random.default_rng(0))
        return basis @ position_axes(spread @ basis)
    variances, axes = np.linalg.eigh(spread.T @ spread)
    stretches = np.abs(variances) ** 0.25
    return axes * (stretches / (math.sqrt(stretches**2 @ np.abs(variances)) + 1e-20)) @ axes.T


def _trials(
    loss: Loss, items: Indices, shares: Floats, weights: Floats, rng: np.random.Generator
) -> tuple[Loss, np.ndarray, Floats]:
    """The loss to describe items by, its trials and their centres, from a pilot's `items`, `shares` and `weights`."""
    problem, points = loss.problem, loss.points(items)
    if not isinstance(loss, Clustering):
        return loss, loss.trials(points, weights, _MOST_TRIALS, rng), np.empty(0)
    # The frame goes by the farthest item. Single precision needs one in which typical items are near 1.
    reach = np.maximum(loss.frame.reach * (shares @ np.abs(points).max(axis=1)), 1e-300)
    clusters = min(problem.clusters, _MOST_TRIED_CLUSTERS)
    loss = Clustering(replace(problem, clusters=clusters), Frame(loss.frame.centre, reach))
    # Trials pay more the wider the data. On many items of very few columns they are cheap, so those get more too.
    n, d = problem.n_items, points.shape[1]
    count = min(max(min(8 * d, _USUAL_TRIALS + d // 8, _TRIALS_IF_WIDE), n // (256 + 16 * d**2)), _MOST_TRIALS)
    if problem.objective == "uniform" or n > _MOST_TRIED_ITEMS:
        return loss, np.empty(0), np.empty(0)
    points = loss.points(items).clip(-_FARTHEST, _FARTHEST)
    return loss, *_shared_centres(points, weights, count, min(clusters, len(points)), rng)


def _shared_centres(
    points: Floats, weights: Floats, count: int, clusters: int, rng: np.random.Generator
) -> tuple[Indices, Floats]:
    """`count` trials (count, clusters), and the centres that they number. Most are sets of random `points`.

    The first few have centres of their own, which then take one of Lloyd's steps on a part of the points.
    """
    n_fitted, n_shared = count // _TRIALS_A_FIT, min(count, _SHARED_SETS)
    n_own = n_fitted * clusters
    centres = points[weights.cumsum().searchsorted(rng.random(n_own + n_shared * clusters) * (1 - 1e-9))]
    stride = min(max(len(points) // (16 * clusters), 1), 3)
    for number, own in enumerate(centres[:n_own].reshape(n_fitted, clusters, -1)):
        some, their_weights = points[number % stride :: stride].copy(), weights[number % stride :: stride]
        own[:] = group_means(some, their_weights, nearest(some, own)[0], own)
    shuffles = n_own + rng.random((-(-count // n_shared), n_shared * clusters)).argsort()
    return np.append(np.arange(n_own), shuffles)[: count * clusters].reshape(count, -1), centres.astype(np.float32)


@lean_vectorised
def _least_squares(products: Floats, centre_squares: Floats, squares: Floats, sets: Indices, out: Floats) -> None:
    """Each point's squared distance to the nearest centre of each of the `sets`, from `products` (centres, points)."""
    for number in range(len(sets)):
        least = out[number]
        for point in range(len(least)):
            least[point] = np.inf
        for centre in sets[number]:
            row, own = products[centre], centre_squares[centre]
            for point in range(len(least)):
                square = own + squares[point] - np.float32(2) * row[point]
                least[point] = abs(min(square, least[point]))  # A bare min compiles to a slow masked store.
