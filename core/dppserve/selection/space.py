"""Distances between items by matrix products: tables of them, nearest items, and cells of neighbours."""

from dataclasses import dataclass, replace

import numpy as np

from dppserve.coresets.bisection import bisect
from dppserve.coresets.centres import lifted, nearest, squared_lengths
from dppserve.kernels import Kernel, Similarity, entries
from dppserve.kernels.similarity import entry_seconds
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
        """Euclidean for the linear, Gaussian and Matérn kernels."""
        kind, kernel = similarity.form.kind, similarity.kernel
        if kind > entries.MATERN52:
            return cls(similarity)
        is_linear = kernel is not None and kernel.type == "linear" and kernel.approximation is None
        return cls.centred(similarity, is_linear or kind > entries.LINEAR).in_least_precision()

    @classmethod
    def centred(cls, similarity: Similarity, is_euclidean: bool) -> "Space":
        """Coordinates in float64 about a median item, which outliers cannot move."""
        space, n_items = cls(similarity, is_euclidean), similarity.n_items
        vectors = space._vectors(
            fixed_sample(n_items, _PROBED_ITEMS) if is_euclidean else np.arange(0, n_items, 1 + n_items // 32)
        )
        centre, unit = np.sort(vectors, axis=0)[len(vectors) // 2].astype(np.float64), 1.0
        if is_euclidean and (spreads := np.abs(vectors / 2 - centre / 2).max(axis=1, initial=0.0)).any():
            unit = max(float(np.median(spreads[spreads > 0])), 1e-300)
        return cls(similarity, is_euclidean, centre, unit)

    def in_least_precision(self) -> "Space":
        """This space in float32, if that tells apart the nearest neighbours of a fixed sample of the items."""
        points = self.points(fixed_sample(self.similarity.n_items, _PROBED_ITEMS))
        squares = lifted(points, 0) @ lifted(points, 1).T
        np.fill_diagonal(squares, np.inf)
        unresolved = squares.min(axis=1) < _RESOLVED_IN_FLOAT32 * squared_lengths(points)
        return self if unresolved.mean() > 0.1 else replace(self, dtype=np.float32)

    @property
    def width(self) -> int:
        """How many numbers of an item are read."""
        return entries.numbers_read(self.similarity.form)

    def points(self, items: Indices) -> Floats:
        """The coordinates (m, d) of `items`: of their features if `is_euclidean`, otherwise of their directions."""
        assert self.centre is not None
        if not self.is_euclidean:
            return np.subtract(self._vectors(items), self.centre, out=np.empty((len(items), self.width), self.dtype))
        with np.errstate(over="ignore"):
            points = self._vectors(items) - self.centre
            points /= self.unit
        return points.clip(-_FARTHEST, _FARTHEST, out=points).astype(self.dtype, copy=False)

    def table(self, rows: Indices, columns: Indices) -> Floats:
        """The distances (r, c), as float32, in O(r c d)."""
        if self.centre is None:
            return np.maximum(1 - self.similarity.correlations(rows, columns), 0).astype(np.float32)
        if rows is not columns:
            return self.between(self.points(rows), self.points(columns))
        points, table = self.points(rows), allocate((len(rows), len(rows)), np.float32)
        for_blocks(
            "measuring", self._mirror_block, len(rows), 4 * len(rows), lifted(points, 0), lifted(points, 1), table
        )
        return np.asarray(table)

    def between(self, rows: Floats, columns: Floats) -> Floats:
        """`table`, for items whose `points` are at hand."""
        return self._from_squares((lifted(rows, 0) @ lifted(columns, 1).T).astype(np.float32, copy=False))

    def nearest(self, items: Indices, among: Indices) -> tuple[Indices, Floats]:
        """For each of `items`, the position in `among` (k,) of its nearest, and the distance. O(n k d), in blocks."""
        places, distances = np.zeros(len(items), np.int64), np.full(len(items), np.inf)
        if len(among):
            centres = among if self.centre is None else self.points(among)
            row_bytes = min(4 * len(among), 1 << 14) + 16 * self.width
            for rows, *found in map_blocks("assigning", self._nearest_block, len(items), row_bytes, items, centres):
                places[rows], distances[rows] = found
        return places, distances

    def cells(self, items: Indices, most: int) -> list[Indices]:
        """Positions in `items`, divided into equal groups of at most `most` neighbours."""
        n_cells = -(-len(items) // most)
        if n_cells == 1:
            return [np.arange(len(items))]
        landmarks = items[fixed_sample(len(items), _N_LANDMARKS)]
        blocks = map_blocks("sorting", self._table_block, len(items), 16 * self.width + 256, items, landmarks)
        return np.array_split(bisect(np.concatenate(list(blocks)), np.full(len(items), n_cells / len(items))), n_cells)

    def _vectors(self, items: Indices) -> Floats:
        form = self.similarity.form
        rows = frozen(form.rows[items])
        return form.data.take(rows, axis=0) if self.is_euclidean else entries.unit_rows(form._replace(rows=rows))

    def _from_squares(self, squares: Floats) -> Floats:
        """Distances from the squared distances of `points`, in place. Between directions, 1 - C = ‖u - v‖² / 2."""
        np.abs(squares, out=squares)  # Rounding can leave a tiny negative number.
        return np.sqrt(squares, out=squares) if self.is_euclidean else np.multiply(squares, 0.5, out=squares)

    def _mirror_block(self, start: int, stop: int, left: Floats, right: Floats, table: Floats) -> None:
        """Some columns of a symmetric table from the diagonal down, and their mirror image, which halves the work."""
        block = table[start:, start:stop] = self._from_squares(left[start:] @ right[start:stop].T)
        for row in range(start, len(table), _MIRRORED_ROWS):
            table[start:stop, row : row + _MIRRORED_ROWS] = block[row - start :][:_MIRRORED_ROWS].T

    def _table_block(self, start: int, stop: int, rows: Indices, columns: Indices) -> Floats:
        return self.table(rows[start:stop], columns)

    def _nearest_block(
        self, start: int, stop: int, items: Indices, centres: np.ndarray
    ) -> tuple[slice, Indices, Floats]:
        """`centres` are `points`, or items if there are no coordinates."""
        if self.centre is None:
            table = self.table(items[start:stop], centres)
            return slice(start, stop), table.argmin(axis=1), table.min(axis=1)
        places, squares = nearest(self.points(items[start:stop]), centres)
        return slice(start, stop), places, self._from_squares(squares)


def has_coordinates(kernel: Kernel | None) -> bool:
    """Whether distances under `kernel`, which is None for a matrix, come from matrix products."""
    return kernel is not None and (kernel.rank is not None or kernel.type not in ("laplacian", "jaccard", "polynomial"))


def distance_seconds(kernel: Kernel | None, dimension: int) -> float:
    """The time of one distance in a large table."""
    if kernel is not None and has_coordinates(kernel):
        return 5e-10 + 3e-11 * (kernel.rank or dimension)
    return 1e-8 + entry_seconds(kernel, dimension)


def halved(similarity: Similarity) -> Similarity:
    """`similarity` with half its bandwidth."""
    kernel, form = similarity.kernel, similarity.form
    assert kernel is not None and kernel.bandwidth is not None
    bandwidth = max(kernel.bandwidth / 2, 1e-300)
    return replace(similarity, kernel=replace(kernel, bandwidth=bandwidth), form=form._replace(parameter=1 / bandwidth))
