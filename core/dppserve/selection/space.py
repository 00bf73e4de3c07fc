"""Distances between items by matrix products: tables of them, nearest items, and cells of neighbours."""

from dataclasses import dataclass, replace

import numpy as np

from dppserve.coresets.bisection import bisect
from dppserve.kernels import Kernel, Similarity, entries
from dppserve.runtime.arrays import Floats, Indices, fixed_sample, frozen
from dppserve.runtime.blocks import allocate, for_blocks, map_blocks

_PROBED_ITEMS = 256
_N_LANDMARKS = 16
_MIRRORED_ROWS = 128
# Coordinates are cut off at this many typical spreads, so that sums of their squares fit in float32.
_FARTHEST = 1e12
# A float32 product cannot order squared distances that are a smaller share than this of the squared lengths.
_RESOLVED_IN_FLOAT32 = 1e-3


@dataclass(frozen=True)
class Space:
    """The items of `similarity`, and how far apart they are.

    If `is_euclidean`, a distance is ‖x - y‖ / `unit`. Otherwise it is 1 - C, with C the unit-diagonal kernel.
    `centre` is None for a kernel whose distances do not come from coordinates.
    """

    similarity: Similarity
    is_euclidean: bool = False
    centre: Floats | None = None
    unit: float = 1.0
    dtype: type = np.float64

    @classmethod
    def of(cls, similarity: Similarity) -> "Space":
        """Euclidean for the linear, Gaussian and Matérn kernels. Reads a fixed sample of the items."""
        kind, kernel = similarity.form.kind, similarity.kernel
        if kind > entries.MATERN52:
            return cls(similarity)
        is_linear = kernel is not None and kernel.type == "linear" and kernel.approximation is None
        return cls.with_coordinates(similarity, is_linear or kind > entries.LINEAR)

    @classmethod
    def with_coordinates(cls, similarity: Similarity, is_euclidean: bool) -> "Space":
        """Coordinates about a median item, in float32 if that tells the sample's nearest neighbours apart."""
        space, sample = cls(similarity, is_euclidean), fixed_sample(similarity.n_items, _PROBED_ITEMS)
        vectors = space._vectors(sample).astype(np.float64)
        centre = np.sort(vectors, axis=0)[len(sample) // 2]
        spreads = np.abs(vectors / 2 - centre / 2).max(axis=1, initial=0.0)
        unit = max(np.median(spreads[spreads > 0]), 1e-300) if is_euclidean and spreads.any() else 1.0
        space = replace(space, centre=centre, unit=float(unit))
        points = space.points(sample)
        squared = _squared_distances(points, points) + np.diag(np.full(len(sample), np.inf))
        unresolved = squared.min(axis=1) < _RESOLVED_IN_FLOAT32 * np.square(points).sum(axis=1)
        return space if unresolved.mean() > 0.1 else replace(space, dtype=np.float32)

    def _vectors(self, items: Indices) -> Floats:
        form = self.similarity.form
        rows = frozen(form.rows[items])
        return form.data.take(rows, axis=0) if self.is_euclidean else entries.unit_rows(form._replace(rows=rows))

    def points(self, items: Indices) -> Floats:
        """The coordinates (m, d) of `items`: of their features if `is_euclidean`, otherwise of their directions."""
        assert self.centre is not None
        with np.errstate(over="ignore"):
            points = self._vectors(items) - self.centre
            if self.is_euclidean:
                points /= self.unit
                np.clip(points, -_FARTHEST, _FARTHEST, out=points)
        return points.astype(self.dtype, copy=False)

    def table(self, rows: Indices, columns: Indices) -> Floats:
        """The distances (r, c), as float32, in O(r c d)."""
        if self.centre is None:
            return np.maximum(1 - self.similarity.correlations(rows, columns), 0).astype(np.float32)
        return self.between(self.points(rows), self.points(columns))

    def square_table(self, items: Indices) -> Floats:
        """`table` of `items` with themselves, for half the work."""
        if self.centre is None:
            return self.table(items, items)
        points, table = self.points(items), allocate((len(items), len(items)), np.float32)
        for_blocks("measuring", _square_block, len(items), 4 * len(items), self, *lifted(points), table)
        return np.asarray(table)

    def between(self, rows: Floats, columns: Floats) -> Floats:
        """`table`, for items whose `points` are at hand."""
        return self.from_squared(_squared_distances(rows, columns).astype(np.float32, copy=False))

    def from_squared(self, squared: Floats) -> Floats:
        """Distances from the squared distances of `points`, in place. Between directions, 1 - C = ‖u - v‖² / 2."""
        np.abs(squared, out=squared)  # Rounding can leave a tiny negative number.
        return np.sqrt(squared, out=squared) if self.is_euclidean else np.multiply(squared, 0.5, out=squared)

    def nearest(self, items: Indices, among: Indices) -> tuple[Indices, Floats]:
        """For each of `items`, the position in `among` (k,) of its nearest, and the distance. O(n k d), in blocks."""
        places, distances = np.zeros(len(items), np.int64), np.full(len(items), np.inf)
        if len(among):
            centres = None if self.centre is None else self.points(among)
            row_bytes = min(4 * len(among), 1 << 14) + 16 * self.similarity.form.data.shape[1]
            for rows, *found in map_blocks("assigning", _nearest, len(items), row_bytes, self, items, among, centres):
                places[rows], distances[rows] = found
        return places, distances

    def cells(self, items: Indices, most: int) -> list[Indices]:
        """Positions in `items`, divided into equal groups of at most `most` neighbours."""
        n_cells = -(-len(items) // most)
        if n_cells == 1:
            return [np.arange(len(items))]
        landmarks, row_bytes = items[fixed_sample(len(items), _N_LANDMARKS)], 16 * self.similarity.form.data.shape[1]
        places = np.concatenate(list(map_blocks("sorting", _table, len(items), row_bytes, self, items, landmarks)))
        return np.array_split(bisect(places, np.full(len(items), n_cells / len(items))), n_cells)


def entry_seconds(kernel: Kernel | None, dimension: int, *, in_products: bool = True) -> float:
    """The time of one similarity or distance: as part of a matrix product where the kernel allows, or by itself."""
    if kernel is None:
        return 1e-8
    if kernel.rank is None and kernel.type in ("laplacian", "jaccard", "polynomial"):
        return 2e-8 + 4e-10 * dimension if kernel.degree is None else 1e-7 + 3e-9 * dimension * kernel.degree
    width = kernel.rank or dimension
    return 5e-10 + 3e-11 * width if in_products else 2e-8 + 4e-10 * width


def halved(similarity: Similarity) -> Similarity:
    """`similarity` with half its bandwidth."""
    kernel, form = similarity.kernel, similarity.form
    assert kernel is not None and kernel.bandwidth is not None
    kernel = replace(kernel, bandwidth=max(kernel.bandwidth / 2, 1e-300))
    return replace(similarity, kernel=kernel, form=form._replace(parameter=1 / (kernel.bandwidth or 1.0)))


def lifted(points: Floats, squares: Floats | None = None) -> tuple[Floats, Floats]:
    """A and B (m, d + 2) with A_i · B_j = squares_i + squares_j - 2 points_i · points_j: a squared distance."""
    squares = squared_lengths(points) if squares is None else squares
    ones = np.ones_like(squares)
    return np.column_stack([points, squares, ones]), np.column_stack([-2 * points, ones, squares])


def squared_lengths(points: Floats) -> Floats:
    """‖x‖² of each row."""
    return np.einsum("ij,ij->i", points, points)


def _squared_distances(rows: Floats, columns: Floats) -> Floats:
    return lifted(rows)[0] @ lifted(columns)[1].T


def _square_block(start: int, stop: int, space: Space, left: Floats, right: Floats, table: Floats) -> None:
    block = space.from_squared(left[start:] @ right[start:stop].T)
    table[start:, start:stop] = block
    for row in range(start, len(table), _MIRRORED_ROWS):
        table[start:stop, row : row + _MIRRORED_ROWS] = block[row - start :][:_MIRRORED_ROWS].T


def _table(start: int, stop: int, space: Space, rows: Indices, columns: Indices) -> Floats:
    return space.table(rows[start:stop], columns)


def _nearest(
    start: int, stop: int, space: Space, items: Indices, among: Indices, centres: Floats | None
) -> tuple[slice, Indices, Floats]:
    if centres is None:
        table = space.table(items[start:stop], among)
        return slice(start, stop), table.argmin(axis=1), table.min(axis=1)
    points = space.points(items[start:stop])
    scores = points @ centres.T
    scores -= squared_lengths(centres) / 2
    places = scores.argmax(axis=1)
    points -= centres[places]
    return slice(start, stop), places, space.from_squared(squared_lengths(points))
