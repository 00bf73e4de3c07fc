"""Ruling out most pairs of items at once, so that few similarities have to be computed.

Each item is sketched by its first r principal coordinates and the length of the rest. Sketches are never farther apart
than their items, so a product in r dimensions discards pairs without ever losing one that is alike.
"""

from dataclasses import dataclass

import numpy as np

from dppserve.kernels import Similarity, entries
from dppserve.runtime.arrays import Floats, Indices, fixed_sample
from dppserve.runtime.blocks import allocate, for_blocks
from dppserve.selection.space import Space, lifted, squared_lengths

_WIDTHS = (14, 22, 30, 46, 62, 94, 126, 190)
_PROBED_ITEMS = 400
# With fewer items, finding the principal directions takes longer than it saves.
_SKETCHED_FROM = 1200
# Computing one similarity costs as much as this many multiply-adds in a matrix product, for each feature.
_CONFIRMING = 40


@dataclass(frozen=True)
class Screen:
    """A pair can be more alike than `threshold` only if its `gaps` entry is at most `reach`.

    `sketches` (n, r + 2) has each item's sketch and then its squared length. It is None for a kernel whose
    similarities do not come from coordinates.
    """

    similarity: Similarity
    threshold: float
    reach: float
    sketches: Floats | None = None

    @classmethod
    def of(cls, similarity: Similarity, threshold: float) -> "Screen":
        """Chooses r on a fixed sample, and sketches every item in O(n d r)."""
        form = similarity.form
        if form.kind > entries.LAPLACIAN:
            return cls(similarity, threshold, 1 - threshold + 1e-6)
        space = Space.with_coordinates(similarity, is_euclidean=form.kind > entries.LINEAR)
        distance = radius(form.kind, threshold) / (space.unit * form.parameter if space.is_euclidean else 1.0)
        reach = 1.001 * min(distance, 1e18) ** 2 + 1e-30
        basis = None
        if similarity.n_items >= _SKETCHED_FROM:
            basis = _cheapest_basis(space.points(fixed_sample(similarity.n_items, _PROBED_ITEMS)), reach)
        width = form.data.shape[1] if basis is None else basis.shape[1]
        sketches = allocate((similarity.n_items, width + 2), space.dtype)
        for_blocks("sketching", _sketch_block, similarity.n_items, 16 * form.data.shape[1], space, basis, sketches)
        return cls(similarity, threshold, reach, sketches)

    def side(self, items: Indices, which: int) -> np.ndarray:
        """`items` in the form that `gaps` takes as its first (0) or second (1) argument."""
        if self.sketches is None:
            return items
        sketches = self.sketches.take(items, axis=0)
        return lifted(sketches[:, :-1], sketches[:, -1])[which]

    def gaps(self, rows: np.ndarray, columns: np.ndarray) -> Floats:
        """Lower bounds on how far apart the items of two `side`s are, as float32."""
        gaps = 1 - self.similarity.correlations(rows, columns) if self.sketches is None else rows @ columns.T
        return gaps.astype(np.float32, copy=False)


def radius(kind: int, threshold: float) -> float:
    """The Euclidean distance, in bandwidths or between directions, beyond which a similarity is below `threshold`."""
    if kind <= entries.LINEAR:
        return float(np.sqrt(2 - 2 * threshold))
    if kind == entries.LAPLACIAN:
        return float(-np.log(threshold))
    low, high = 0.0, 1000.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if entries.radial(kind, middle**2) > threshold else (low, middle)
    return high


def _cheapest_basis(sample: Floats, reach: float) -> Floats | None:
    """The leading directions (d, r) that make screening and confirming cheapest together, or None for all d axes."""
    dimension = sample.shape[1]
    if dimension <= 2 * _WIDTHS[0]:
        return None
    rows = sample[::2].astype(np.float64)
    directions = np.linalg.qr(rows.T @ (rows @ rows[: _WIDTHS[-1]].T))[0]
    best, least_cost = None, float(dimension)
    for width in _WIDTHS:
        if width < min(least_cost, directions.shape[1]):
            sketches = _sketches(sample[1::2], directions[:, :width])
            left, right = lifted(sketches[:, :-1], sketches[:, -1])
            passing = np.count_nonzero(np.triu(left @ right.T <= reach, 1)) * 2 / len(sketches) ** 2
            if (cost := width + passing * _CONFIRMING * dimension) < least_cost:
                best, least_cost = directions[:, :width].copy(), cost
    return best


def _sketches(points: Floats, basis: Floats | None) -> Floats:
    """The squared length is understated by more than rounding can add to a gap."""
    squares = squared_lengths(points)
    leading = points if basis is None else points @ basis.astype(points.dtype)
    rest = np.zeros_like(squares) if basis is None else np.sqrt(np.abs(squares - squared_lengths(leading)))
    return np.column_stack([leading, rest, squares * (1 - 4 * (points.shape[1] + 8) * np.finfo(points.dtype).eps)])


def _sketch_block(start: int, stop: int, space: Space, basis: Floats | None, sketches: Floats) -> None:
    sketches[start:stop] = _sketches(space.points(np.arange(start, stop)), basis)
