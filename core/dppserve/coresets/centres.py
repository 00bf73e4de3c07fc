"""Nearest centres, group means, near neighbours and k-means."""

import numpy as np

from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import vectorised

_SCORES_AT_ONCE = 1 << 15
_ROWS_AT_ONCE = 128
# A fit stops once a step lowers its cost by less than this share.
_SETTLED = 1e-3


def nearest(points: Floats, centres: Floats) -> tuple[Indices, Floats]:
    """For float64 `points` (n, d), the nearest of `centres` (k, d) and the squared distance to it. O(n k d).

    The distance is summed from differences, so it is 0 for a point that is a centre.
    """
    labels, distances = np.zeros(len(points), np.int64), np.empty(len(points))
    if len(centres) > 1:
        halves = 0.5 * np.square(centres).sum(axis=1)
        step = max(256, _SCORES_AT_ONCE // len(centres))
        for start in range(0, len(points), step):
            labels[start : start + step] = best_rows(centres @ points[start : start + step].T, halves)
    _measure(points, np.array(centres, order="C"), labels, distances)
    return labels, distances


def best_rows(products: Floats, halves: Floats) -> Indices:
    """For each column of `products` (k, n), the first row at which products - halves (k,) is largest."""
    labels = np.zeros(products.shape[1], np.int64)
    _choose(products, halves, labels, np.full(len(labels), np.inf))
    return labels


def group_means(points: Floats, masses: Floats, groups: Indices) -> Floats:
    """The mass-weighted mean (g, d) of each group of `points` (n, d), in their precision; 0 for an empty group."""
    totals = np.bincount(groups, masses)
    means = np.zeros((len(totals), points.shape[1]), points.dtype)
    _add_to_groups(frozen(points), (masses / totals[groups]).astype(points.dtype), frozen(groups), means)
    return means


def neighbours_in_runs(points: Floats, count: int, run: int, groups: Indices | None = None) -> Indices:
    """The nearest `count` others of each of `points` (n, d), nearest first, within runs of about `run` points.

    Points of the same one of `groups` come before all others. Costs O(n run (d + count)).
    """
    neighbours = np.empty((len(points), min(count, len(points) - 1)), np.int64)
    groups = np.zeros(len(points), np.int64) if groups is None else groups
    for members in np.array_split(np.arange(len(points)), -(-len(points) // run)):
        local = (points[members] - points[members].mean(axis=0)).astype(np.float32)
        halves, own_groups = 0.5 * np.einsum("ij,ij->i", local, local), groups[members]
        found = np.zeros((len(members), neighbours.shape[1]), np.int64)
        for first in range(0, len(members), _ROWS_AT_ONCE):
            _keep_nearest(local[first : first + _ROWS_AT_ONCE] @ local.T, halves, own_groups, first, found)
        neighbours[members] = members[found]
    return neighbours


def seeded_centres(
    points: Floats, weights: Floats, count: int, power: float, rng: np.random.Generator, tries: int = 1
) -> Floats:
    """Up to `count` of `points` by k-means++: each is the best of `tries` draws by weight × (squared distance)^power.

    Fewer come back if they are all the distinct points.
    """
    chosen: list[int] = []
    ends, least = np.cumsum(weights), np.full(len(points), np.inf)
    labels, options = np.zeros(len(points), np.int64), np.empty((tries, len(points)))
    while len(chosen) < count and ends[-1] > 1e-300:
        report("seeding", len(chosen), count)
        tried = ends.searchsorted(rng.random(tries) * ends[-1])
        for point, option in zip(tried, options, strict=True):
            _measure(points, points[point : point + 1], labels, option)
        np.minimum(options**power, least, out=options)
        best = (options @ weights).argmin()
        chosen.append(tried[best])
        least = options[best].copy()
        ends = (least * weights).cumsum()
    return points[chosen]


def improved_centres(points: Floats, weights: Floats, centres: Floats, steps: int, power: float = 1.0) -> Floats:
    """`centres` (k, d) after up to `steps` of Lloyd's algorithm; with a `power` of 1/2, of Weiszfeld's for medians.

    A centre that attracts no point stays where it is.
    """
    centres, cost = centres.copy(), np.inf
    for step in range(steps):
        report("fitting", step, steps)
        labels, squares = nearest(points, centres)
        cost, earlier = float(weights @ squares**power), cost
        if not 0 < cost < (1 - _SETTLED) * earlier:
            break
        pulls = weights if power == 1 else weights * (squares / squares.max() + 1e-20) ** (power - 1)
        used = np.flatnonzero(np.bincount(labels))
        centres[used] = group_means(points, pulls, labels)[used]
    return centres


@vectorised
def _add_to_groups(points: Floats, shares: Floats, groups: Indices, sums: Floats) -> None:
    for point in range(len(points)):
        group, share = groups[point], shares[point]
        for axis in range(points.shape[1]):
            sums[group, axis] += share * points[point, axis]


@vectorised
def _keep_nearest(products: Floats, halves: Floats, groups: Indices, first: int, found: Indices) -> None:
    """Fill the rows of `found` from `first` on, given those points' `products` with all the points."""
    kept, last, penalty = np.empty(found.shape[1]), found.shape[1] - 1, 0.0
    for half in halves:
        penalty = max(penalty, 8.0 * half + 1e-30)
    for point in range(first, first + len(products)):
        row, group, worst = products[point - first], groups[point], np.inf
        for rank in range(len(kept)):
            kept[rank] = np.inf
        for other in range(len(halves)):
            if halves[other] - row[other] < worst and other != point:
                distance, rank = halves[other] - row[other] + penalty * (groups[other] != group), last
                if distance < worst:
                    while rank and distance < kept[rank - 1]:
                        kept[rank], found[point, rank] = kept[rank - 1], found[point, rank - 1]
                        rank -= 1
                    kept[rank], found[point, rank] = distance, other
                    worst = kept[last]


@vectorised
def _choose(products: Floats, halves: Floats, labels: Indices, best: Floats) -> None:
    for centre in range(len(halves)):
        half = halves[centre]
        for point in range(len(best)):
            score = half - products[centre, point]
            closer = score < best[point]
            labels[point] += (centre - labels[point]) * closer
            best[point] = min(score, best[point])


@vectorised
def _measure(points: Floats, centres: Floats, labels: Indices, distances: Floats) -> None:
    for point in range(len(points)):
        centre, total = labels[point], 0.0
        for axis in range(points.shape[1]):
            gap = points[point, axis] - centres[centre, axis]
            total += gap * gap
        distances[point] = total
