"""k-means and k-medians, f(x, θ) = min_j ‖x - θ_j‖² or its root. A `Loss`.

`uniform` and the caller's own sensitivities name no cost; the squared distance to one centre stands in for it.
"""

import numpy as np

from dppserve.coresets.centres import improved_centres, nearest, seeded_centres
from dppserve.coresets.frame import Frame, Sensitivities, usual_pilot_size, weighted_pilot
from dppserve.coresets.problem import CoresetProblem
from dppserve.linalg.algebra import inverse
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import allocate, map_blocks
from dppserve.runtime.compiling import vectorised

_CANCELLATION = 1e-13
_CENTRES_AT_ONCE = 128
_MOST_STEPS = 30
_MOST_POOLED_CLUSTERS = 32
_POOLED_A_TRIAL, _TRIALS_A_FIT = 4, 8


def sensitivities(problem: CoresetProblem) -> Sensitivities:
    """One centre: σ_i = w_i (1 / W + c_i / C), with c_i the cost at the mean. For k-means this is exact.

    More centres add w_i (c_i / C + C_j / (C W_j) + 1 / (k W_j)), the costs now being those of a rough clustering that
    puts i in cluster j. W and C are total weight and cost, W_j and C_j a cluster's. O(n k d).
    """
    frame = Frame.of(problem.features, problem.rows, centred=True, by_column=False)
    values = allocate((problem.n_items,))
    if problem.sensitivities is not None:
        values[:] = problem.sensitivities if problem.weights is None else problem.sensitivities * (problem.weights > 0)
        return Sensitivities(values, frame)
    if problem.objective == "uniform":
        values[:] = 1.0 if problem.weights is None else problem.weights
        return Sensitivities(values, frame)

    values[:] = 0.0
    sums = sum(map_blocks("sensitivities", _sum_block, problem.n_items, _row_bytes(problem), problem, frame))
    total_weight = problem.n_items if problem.weights is None else problem.weights.sum()
    _add_terms(problem, frame, np.atleast_2d(sums / total_weight), values, by_cluster=False)
    if problem.clusters == 1:
        return Sensitivities(values, frame)

    rng = np.random.default_rng(0)
    rows, weights = weighted_pilot(problem, values, rng, pilot_size(problem))
    points = frame.points(problem, rows)
    centres = improved_centres(
        points, weights, seeded_centres(points, weights, problem.clusters, _power(problem), rng), 2
    )
    cost = _add_terms(problem, frame, centres, values, by_cluster=True)
    if cost == 0 and len(centres) < problem.clusters:
        note = f"The data has fewer distinct points ({len(centres)}) than clusters, so each is a cluster of its own."
        return Sensitivities(values, frame, (note,))
    return Sensitivities(values, frame)


def trials(problem: CoresetProblem, found: Sensitivities, count: int, rng: np.random.Generator) -> Floats:
    """Sets of centres (count, k, d): random items, and in every fourth set centres fitted to a small sample."""
    rows, weights = weighted_pilot(problem, found.values, rng, pilot_size(problem))
    points = found.frame.points(problem, rows)
    clusters = min(problem.clusters, len(rows))
    centres = points[rng.choice(len(rows), (count, clusters), p=weights)]
    for trial in range(0, count, 4):
        few = rng.permutation(len(rows))[: max(256, 16 * clusters)]
        centres[trial] = improved_centres(points[few], weights[few], points[few[:clusters]], 2)
    return centres


def fit(problem: CoresetProblem, frame: Frame, rows: Indices, weights: Floats) -> Floats:
    """Centres (k, d), with k no more than the rows, as scikit-learn fits them: greedy k-means++, then Lloyd's steps."""
    points, count, power = frame.points(problem, rows), min(problem.clusters, len(rows)), _power(problem)
    centres = seeded_centres(points, weights, count, power, np.random.default_rng(5), tries=2 + int(np.log(count)))
    centres = improved_centres(points, weights, centres, _MOST_STEPS)
    if power < 1:
        centres = improved_centres(points, weights, centres, _MOST_STEPS, power)
    return centres[np.arange(count) % len(centres)]


def centre_pool(
    points: Floats, weights: Floats, clusters: int, count: int, rng: np.random.Generator
) -> tuple[Floats, Indices]:
    """A few centres (c, d), and `count` sets of them (count, k) that serve as trials at the price of one product.

    The first sets are fitted to samples of `points`, and the others are random. Many clusters are tried as fewer.
    """
    clusters = min(clusters, len(points), _MOST_POOLED_CLUSTERS)
    n_random, n_fitted = _POOLED_A_TRIAL * count, count // _TRIALS_A_FIT
    pool = [points[np.cumsum(weights).searchsorted(rng.random(n_random) * (1 - 1e-9))]]
    members = rng.integers(n_random + n_fitted * clusters, size=(count, clusters))
    for trial in range(n_fitted):
        few = rng.permutation(len(points))[: max(256, 16 * clusters)]
        pool.append(improved_centres(points[few], weights[few], points[few[:clusters]], 2))
        members[trial] = n_random + trial * clusters + np.arange(clusters)
    return np.vstack(pool), members


def costs(problem: CoresetProblem, frame: Frame, trials: Floats, rows: Indices) -> Floats:
    """Each row's cost at each set of centres, (trials, rows)."""
    points = frame.points(problem, rows)
    lengths = np.einsum("ij,ij->i", points, points)
    least, step = np.full((len(trials), len(rows)), np.inf), max(1, _CENTRES_AT_ONCE // len(trials))
    for first in range(0, trials.shape[1], step):
        centres = trials[:, first : first + step].reshape(-1, trials.shape[2])
        _lower(least, centres @ points.T, frozen(np.einsum("cd,cd->c", centres, centres)))
    least += lengths
    least *= least > _CANCELLATION * lengths
    return np.sqrt(least, out=least) if problem.objective == "kmedians" else least


@vectorised
def _lower(least: Floats, products: Floats, squares: Floats) -> None:
    """least = min(least, ‖θ‖² - 2 θ · x). `products` has a row for each centre θ, trial after trial."""
    for centre in range(len(products)):
        trial, square = centre // (len(products) // len(least)), squares[centre]
        for row in range(least.shape[1]):
            cost = square - 2 * products[centre, row]
            least[trial, row] = cost if cost < least[trial, row] else least[trial, row]


def pilot_size(problem: CoresetProblem) -> int:
    """How many rows a rough clustering is fitted to."""
    return max(usual_pilot_size(problem), 16 * problem.clusters)


def _power(problem: CoresetProblem) -> float:
    return 0.5 if problem.objective == "kmedians" else 1.0


def _row_bytes(problem: CoresetProblem) -> int:
    return 16 * (problem.dimension + 4)


def _add_terms(problem: CoresetProblem, frame: Frame, centres: Floats, values: Floats, *, by_cluster: bool) -> float:
    """Add to `values` the terms that `centres` give, and return the total cost at those centres."""
    n_items = problem.n_items
    labels, item_costs = allocate((n_items,), np.int32), allocate((n_items,))
    totals = np.zeros((2, len(centres)))
    arguments = problem, frame, centres, labels, item_costs
    for block_totals in map_blocks("sensitivities", _assign_block, n_items, _row_bytes(problem), *arguments):
        totals += block_totals
    cluster_weights, cluster_costs = totals
    per_cost = inverse(cluster_costs.sum(keepdims=True))
    shared = (1 / np.count_nonzero(cluster_weights) + by_cluster * cluster_costs * per_cost) * inverse(cluster_weights)
    item_costs *= per_cost
    item_costs += shared[labels]
    values += item_costs if problem.weights is None else item_costs * problem.weights
    return float(cluster_costs.sum())


def _sum_block(start: int, stop: int, problem: CoresetProblem, frame: Frame) -> Floats:
    rows = np.arange(start, stop)
    return np.einsum("i,ij->j", problem.weights_of(rows), frame.points(problem, rows))


def _assign_block(
    start: int, stop: int, problem: CoresetProblem, frame: Frame, centres: Floats, labels: Indices, item_costs: Floats
) -> Floats:
    rows = np.arange(start, stop)
    found, distances = nearest(frame.points(problem, rows), centres)
    distances **= _power(problem)
    labels[start:stop], item_costs[start:stop] = found, distances
    weights = problem.weights_of(rows)
    return np.array([np.bincount(found, weights, len(centres)), np.bincount(found, weights * distances, len(centres))])
