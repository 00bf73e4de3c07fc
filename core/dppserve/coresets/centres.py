"""Nearest centres, near neighbours and group means."""

from itertools import pairwise

import numpy as np

from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import lean_vectorised

# Products are made in tiles of about this many entries, which stay in the processor's cache.
TILE_ENTRIES = 1 << 17


def squared_lengths(points: Floats) -> Floats:
    """‖x‖² of each row."""
    return np.einsum("ij,ij->i", points, points)


def lifted(points: Floats, side: int, squares: Floats | None = None) -> Floats:
    """Rows (n, d + 2) such that one of side 0 times one of side 1 is ‖x‖² + ‖y‖² - 2 x · y, a squared distance.

    `squares` stand in for ‖x‖².
    """
    rows = np.empty((len(points), points.shape[1] + 2), points.dtype)
    np.multiply(points, -2 if side else 1, out=rows[:, :-2])
    rows[:, -1 - side], rows[:, -2 + side] = 1, squared_lengths(points) if squares is None else squares
    return rows


def nearest(points: Floats, centres: Floats) -> tuple[Indices, Floats]:
    """For `points` (n, d), the nearest of `centres` (k, d) in the same precision, and its squared distance. O(n k d).

    The distance is summed from differences, so it is 0 for a point that is a centre.
    """
    labels, squares = np.zeros((2, len(points)), points.dtype)
    step = max(256, TILE_ENTRIES // 4 // len(centres))
    for start in range(0, len(points), step):
        tile = slice(start, start + step)
        products = centres @ points[tile].T if len(centres) > 1 else centres[:0]
        _choose(points[tile], centres, products, labels[tile], squares[tile])
    return labels.astype(np.int64), squares


def least_columns(table: Floats, count: int) -> Indices:
    """The columns (rows, count) of each row's least entries, the least first. Those entries become infinite."""
    found, rows = np.empty((count, len(table)), np.int64), np.arange(len(table))
    for columns in found:
        table[rows, table.argmin(axis=1, out=columns)] = np.inf
    return found.T


def neighbours_in_runs(points: Floats, count: int, run: int, groups: Indices | None = None) -> Indices:
    """The nearest `count` others of each of `points` (n, d), nearest first, within runs of at most `run` points.

    Points of the same one of `groups` come before all others. Costs O(n run (d + count)).
    """
    n_points, n_runs = len(points), -(-len(points) // run)
    found = np.empty((n_points, min(count, n_points - 1)), np.int64)
    for low, high in pairwise(n_points * number // n_runs for number in range(n_runs + 1)):
        local = (points[low:high] - points[low:high].sum(axis=0) / (high - low)).astype(np.float32, copy=False)
        halves, step = squared_lengths(local) / 2, TILE_ENTRIES // run
        for start in range(low, high, step):
            gaps = local[start - low :][:step] @ local.T
            np.subtract(halves, gaps, out=gaps)
            if groups is not None:
                gaps += (groups[start:high, None][:step] != groups[low:high]) * (8 * halves.max() + np.float32(1e-30))
            np.fill_diagonal(gaps[:, start - low :], np.inf)
            found[start : start + len(gaps)] = low + least_columns(gaps, found.shape[1])
    return found


def group_means(points: Floats, masses: Floats, groups: Indices, empty: Floats) -> Floats:
    """The mass-weighted mean of each group of `points` (n, d). A group with no point gets its row of `empty` (g, d)."""
    totals = np.bincount(groups, masses, len(empty))
    means = empty * (totals == 0)[:, None]
    _add_to_groups(points, masses / totals[groups], groups, means)
    return means


@lean_vectorised
def _choose(points: Floats, centres: Floats, products: Floats, labels: Floats, squares: Floats) -> None:
    """Fill in `labels`, which are 0, and `squares`. `products` (k, n) may have no rows if there is one centre.

    The labels are floats, so that they fill SIMD registers as the scores do.
    """
    for centre in range(len(products)):
        half = products.dtype.type(0)
        for value in centres[centre]:
            half += value * value
        half, label = half / products.dtype.type(2), products.dtype.type(centre)
        for point in range(len(points)):
            score, best = half - products[centre, point], squares[point]
            is_closer = (score < best) | (centre == 0)
            labels[point] += (label - labels[point]) * products.dtype.type(is_closer)
            squares[point] = score if is_closer else best
    for point in range(len(points)):
        centre, total = int(labels[point]), points.dtype.type(0)
        for axis in range(points.shape[1]):
            gap = points[point, axis] - centres[centre, axis]
            total += gap * gap
        squares[point] = total


@lean_vectorised
def _add_to_groups(points: Floats, shares: Floats, groups: Indices, sums: Floats) -> None:
    for point in range(len(points)):
        group, share = groups[point], points.dtype.type(shares[point])
        for axis in range(points.shape[1]):
            sums[group, axis] += share * points[point, axis]
