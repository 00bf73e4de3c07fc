"""k-means and k-medians."""

import numpy as np

from dppserve.coresets.centres import group_means, lifted, nearest, squared_lengths
from dppserve.coresets.loss import Frame, Loss, Sensitivities
from dppserve.coresets.problem import CoresetProblem
from dppserve.linalg.algebra import inverse
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import allocate, for_blocks, map_blocks, report

# A fit stops after so many steps, or once a step lowers its cost by less than this share.
_MOST_STEPS, _SETTLED = 30, 1e-3
_TRIALS_A_FIT = 5
_CENTRES_AT_ONCE = 160


class Clustering(Loss):
    """The squared distance from a point to the nearest of the centres θ (k, d), or for k-medians its root.

    `uniform` and the caller's own sensitivities name no cost, so the squared distance to one centre stands in.
    """

    @staticmethod
    def frame_for(problem: CoresetProblem) -> Frame:
        return Frame.of(problem.features, problem.rows, centred=True, by_column=False)

    def points(self, items: Indices) -> Floats:
        return self.frame.rows(self.problem.features, self.problem.rows_of(items))

    def sensitivities(self) -> Sensitivities:
        """One centre: σ_i = w_i (1 / W + c_i / C), with c_i the cost at the mean. For k-means this is exact.

        More centres add w_i (c_i / C + C_j / (C W_j) + 1 / (k W_j)), the costs now being those of a rough clustering
        that puts i in cluster j. W and C are total weight and cost, W_j and C_j a cluster's. O(n k d).
        """
        problem, values = self.problem, allocate((self.problem.n_items,))
        weights = 1.0 if problem.weights is None else problem.weights
        if problem.objective in (None, "uniform"):
            values[:] = weights if problem.sensitivities is None else problem.sensitivities * (weights > 0)
            return Sensitivities(values)
        sums = sum(map_blocks("sensitivities", self._sum_block, problem.n_items, 16 * len(self.frame.centre) + 64))
        total_weight = problem.n_items if problem.weights is None else problem.weights.sum()
        costs = self._assigned(np.atleast_2d(sums / total_weight))[1]
        np.multiply(costs, inverse(costs.sum(keepdims=True)), out=values)
        values += weights / total_weight
        if problem.clusters == 1:
            return Sensitivities(values)

        rng = np.random.default_rng(0)
        points, pilot_weights = self.pilot(values, rng)
        centres = _improved(points, pilot_weights, self._seeds(points, pilot_weights, rng, tries=1), 2)
        labels, costs = self._assigned(centres)
        costs *= inverse(costs.sum(keepdims=True))
        sizes = np.bincount(labels, problem.weights).astype(float)
        values += costs
        values += weights * ((1 / np.count_nonzero(sizes) + np.bincount(labels, costs)) * inverse(sizes))[labels]
        note = f"The data has fewer distinct points ({len(centres)}) than clusters, so each is a cluster of its own."
        return Sensitivities(values, (note,) if len(centres) < problem.clusters and not costs.any() else ())

    def costs(self, points: Floats, trials: Floats) -> Floats:
        """In the precision of `points`."""
        rows, least = _lifted_rows(points), np.full((len(trials), len(points)), np.inf, points.dtype)
        step = max(1, _CENTRES_AT_ONCE // len(trials))
        for start in range(0, trials.shape[1], step):
            centres = trials[:, start : start + step].swapaxes(0, 1).astype(points.dtype, order="C")
            for squares in (lifted(centres.reshape(-1, points.shape[1]), 1) @ rows.T).reshape(-1, *least.shape):
                np.minimum(least, squares, out=least)
        np.maximum(least, 0, out=least)
        return np.sqrt(least, out=least) if self._power < 1 else least

    def fit(self, points: Floats, weights: Floats) -> Floats:
        """As scikit-learn fits them: greedy k-means++, then Lloyd's steps. There are no more centres than points."""
        count = min(self.problem.clusters, len(points))
        seeds = self._seeds(points, weights, np.random.default_rng(5), tries=2 + int(np.log(count)))
        centres = _improved(points, weights, seeds, _MOST_STEPS)
        if self._power < 1:
            centres = _improved(points, weights, centres, _MOST_STEPS, self._power)
        return centres[np.arange(count) % len(centres)]

    def trials(self, points: Floats, weights: Floats, count: int, rng: np.random.Generator) -> Floats:
        """Random points as centres. The first fifth of the sets are then fitted roughly to a part of the points."""
        clusters = min(self.problem.clusters, len(points))
        trials = points[np.cumsum(weights).searchsorted(rng.random((count, clusters)) * (1 - 1e-9))]
        for centres in trials[: count // _TRIALS_A_FIT]:
            few = rng.permutation(len(points))[: max(256, len(points) // 4, 16 * clusters)]
            centres[:] = _improved(points[few], weights[few], centres, 2)
        return trials

    @property
    def _power(self) -> float:
        """A cost is the squared distance to this power."""
        return 0.5 if self.problem.objective == "kmedians" else 1.0

    def _seeds(self, points: Floats, weights: Floats, rng: np.random.Generator, tries: int) -> Floats:
        """k-means++: each centre is the best of `tries` draws by weight × cost. It stops once every cost is 0."""
        chosen: list[int] = []
        ends, least = np.cumsum(weights), np.full(len(points), np.inf)
        rows, centres = _lifted_rows(points), lifted(points, 1)
        while len(chosen) < self.problem.clusters and ends[-1] > 1e-300:
            report("seeding", len(chosen), self.problem.clusters)
            tried = ends.searchsorted(rng.random(tries) * ends[-1])
            options = np.minimum(np.maximum(centres[tried] @ rows.T, 0) ** self._power, least)
            best = (options @ weights).argmin()
            chosen.append(tried[best])
            least = options[best]
            ends = (least * weights).cumsum()
        return points[chosen]

    def _assigned(self, centres: Floats) -> tuple[Indices, Floats]:
        """Each item's nearest of `centres`, and its weighted cost there."""
        n_items, row_bytes = self.problem.n_items, 16 * centres.shape[1] + 64
        labels, costs = allocate((n_items,), np.int64), allocate((n_items,))
        for_blocks("sensitivities", self._assign_block, n_items, row_bytes, centres, labels, costs)
        return labels, costs

    def _assign_block(self, start: int, stop: int, centres: Floats, labels: Indices, costs: Floats) -> None:
        items = np.arange(start, stop)
        labels[start:stop], squares = nearest(self.points(items), centres)
        costs[start:stop] = squares**self._power * self.problem.weights_of(items)

    def _sum_block(self, start: int, stop: int) -> Floats:
        items = np.arange(start, stop)
        return np.einsum("i,ij->j", self.problem.weights_of(items), self.points(items))


def _lifted_rows(points: Floats) -> Floats:
    """Lengths are understated by more than rounding can add, so that a point that is a centre costs 0 or less."""
    return lifted(points, 0, squared_lengths(points) * (1 - 1e-13))


def _improved(points: Floats, weights: Floats, centres: Floats, steps: int, power: float = 1.0) -> Floats:
    """`centres` (k, d) after up to `steps` of Lloyd's algorithm; with a `power` of 1/2, of Weiszfeld's for medians.

    A centre that attracts no point stays where it is.
    """
    cost = np.inf
    for step in range(steps):
        report("fitting", step, steps)
        labels, squares = nearest(points, centres)
        cost, earlier = float(weights @ squares**power), cost
        if not 0 < cost < (1 - _SETTLED) * earlier:
            break
        pulls = weights if power == 1 else weights * (squares / squares.max() + 1e-20) ** (power - 1)
        centres = group_means(points, pulls, labels, centres)
    return centres
