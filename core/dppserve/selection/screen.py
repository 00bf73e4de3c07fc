"""Finding the pairs of items that are more alike than a threshold, while computing few similarities.

Each item is sketched by its first r principal coordinates and the length of the rest. Sketches are never farther apart
than their items, so a product in r dimensions discards pairs without ever losing one that is alike.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from dppserve.coresets.centres import TILE_ENTRIES, lifted, squared_lengths
from dppserve.kernels import Similarity, entries
from dppserve.kernels.entries import Form
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import allocate, for_blocks
from dppserve.runtime.compiling import lean
from dppserve.selection.space import Space

_WIDTHS = (13, 21, 29, 45, 61, 93, 125, 189)
# The directions are chosen on one item in so many, and at most so many.
_PROBED_ONE_IN, _MOST_PROBED = 12, 500
# With fewer items, finding the directions takes longer than it saves.
_SKETCHED_FROM = 600
_SCANNED_AT_ONCE = 128
# Computing one similarity costs as much as this many multiply-adds in a matrix product, for each feature.
_CONFIRMING = 40


@dataclass(frozen=True)
class Screen:
    """A pair can be more alike than `threshold` only if its entry in `gaps` is at most `reach`.

    `sketches` (n, r + 3) are `lifted`, on side 0. They are None if the kernel does not go by a distance.
    """

    similarity: Similarity
    threshold: float
    reach: float
    sketches: Floats | None = None

    @classmethod
    def of(cls, similarity: Similarity, threshold: float) -> "Screen":
        """Chooses r on a fixed sample, and sketches every item in O(n d r)."""
        form, n_items = similarity.form, similarity.n_items
        if form.kind > entries.LAPLACIAN:
            return cls(similarity, threshold, 1 - threshold + 1e-6)
        space = Space.centred(similarity, is_euclidean=form.kind > entries.LINEAR)
        distance = radius(form.kind, threshold) / (space.unit * form.parameter if space.is_euclidean else 1.0)
        reach, basis = 1.001 * min(distance, 1e18) ** 2 + 1e-30, None
        sample = space.points(np.arange(0, n_items, max(_PROBED_ONE_IN, n_items // _MOST_PROBED)))
        if n_items >= _SKETCHED_FROM:
            basis = _cheapest_basis(sample, reach)
        # Neither precision loses a pair, but float32 may let too many through if its margin is beyond the reach.
        is_plain = (squared_lengths(sample) * _margin(space.width, np.float32) < reach).mean() > 0.9
        space = replace(space, dtype=np.float32) if is_plain else space.in_least_precision()
        sketches = allocate((n_items, space.width + 2 if basis is None else basis.shape[1] + 3), space.dtype)
        for_blocks("sketching", _sketch_block, n_items, 16 * space.width, space, basis, sketches)
        return cls(similarity, threshold, reach, sketches)

    def side(self, items: Indices, which: int) -> np.ndarray:
        """`items` in the form that `gaps` takes as its rows (1) or its columns (0)."""
        if self.sketches is None:
            return items
        sketches = self.sketches.take(items, axis=0)
        return lifted(sketches[:, :-2], 1, sketches[:, -2]) if which else sketches

    def gaps(self, rows: np.ndarray, columns: np.ndarray) -> Floats:
        """Lower bounds on how far apart the items of two `side`s are, as float32."""
        gaps = 1 - self.similarity.correlations(rows, columns) if self.sketches is None else rows @ columns.T
        return gaps.astype(np.float32, copy=False)

    def match(self, items: Indices, others: Indices, partners: Indices, similarities: Floats, fates: Indices) -> None:
        """Improve `partners` and `similarities`, one for each of `items`, from the earlier of `others`. Both ascend.

        `fates` is empty, or has every item's partner; those that have one by their turn are passed over.
        """
        rows, columns, items = self.side(items, 1), self.side(others, 0), frozen(items)
        settings = self.similarity.form, np.float32(self.reach), self.threshold, fates, frozen(others)
        step = max(128, TILE_ENTRIES // max(len(others), len(items)))
        for start in range(0, len(items), step):
            if n_earlier := others.searchsorted(items[start : start + step][-1]):
                gaps = self.gaps(rows[start : start + step], columns[:n_earlier])
                _confirm(*settings, gaps, items[start:], partners[start:], similarities[start:])


def radius(kind: int, threshold: float) -> float:
    """The Euclidean distance, in bandwidths or between directions, beyond which a similarity is below `threshold`."""
    if kind <= entries.LINEAR:
        return math.sqrt(2 - 2 * threshold)
    if kind == entries.LAPLACIAN:
        return -math.log(threshold)
    low, high = 0.0, 1000.0
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if entries.radial(kind, middle**2) > threshold else (low, middle)
    return high


def _cheapest_basis(sample: Floats, reach: float) -> Floats | None:
    """The leading directions (d, r) that make screening and confirming cheapest together, or None for all d axes."""
    fitted, tried, dimension = sample[::2], sample[1::2], sample.shape[1]
    directions = np.linalg.qr(fitted.T @ (fitted @ fitted[: min(2 * dimension // 3, _WIDTHS[-1])].T))[0]
    # A small sample lacks the rare pairs that pass, so those that nearly do stand in for them.
    best, least_cost, doubted = None, dimension - 8.0, reach * (1 + 8 / max(len(tried), 1))
    leading, squares = tried @ directions, squared_lengths(tried)
    least_products = (squares[:, None] + (squares - doubted)) / 2
    for width in _WIDTHS:
        if width < least_cost and width <= directions.shape[1]:
            products = leading[:, :width] @ leading[:, :width].T
            rests = np.sqrt(np.abs(squares - products.diagonal()))
            products += rests[:, None] * rests
            passing = (np.count_nonzero(products >= least_products) - len(tried)) / len(tried) ** 2
            if (cost := width + passing * _CONFIRMING * dimension) < least_cost:
                best, least_cost = directions[:, :width].copy(), cost
    return best


def _margin(dimension: int, dtype: DTypeLike) -> float:
    """More than rounding can add to a gap, as a share of the squared lengths, which are understated by as much."""
    return 4 * (dimension + 8) * float(np.finfo(dtype).eps)


def _sketch_block(start: int, stop: int, space: Space, basis: Floats | None, sketches: Floats) -> None:
    points = space.points(np.arange(start, stop))
    squares = squared_lengths(points)
    if basis is not None:
        leading = points @ basis.astype(points.dtype)
        points = np.column_stack([leading, np.sqrt(np.abs(squares - squared_lengths(leading)))])
    sketches[start:stop] = lifted(points, 0, squares * (1 - _margin(space.width, points.dtype)))


@lean
def _confirm(
    form: Form,
    reach: np.float32,
    threshold: float,
    fates: Indices,
    others: Indices,
    gaps: Floats,
    items: Indices,
    partners: Indices,
    similarities: Floats,
) -> None:
    """Compute the similarities of the pairs whose `gaps` are within `reach`."""
    n_earlier = 0
    for row in range(len(gaps)):
        item = items[row]
        while n_earlier < gaps.shape[1] and others[n_earlier] < item:
            n_earlier += 1
        for start in range(0, n_earlier, _SCANNED_AT_ONCE):
            stretch, n_near = gaps[row, start : min(start + _SCANNED_AT_ONCE, n_earlier)], np.int32(0)
            for place in range(len(stretch)):  # Without a branch this loop uses SIMD, and it clears most stretches.
                n_near = np.int32(n_near + (stretch[place] <= reach))
            for place in range(len(stretch) if n_near else 0):
                other = others[start + place]
                if stretch[place] <= reach and not (len(fates) and fates[other] >= 0):
                    lengths = entries.length(form, item), entries.length(form, other)
                    similarity = entries.correlation(form, item, other, lengths[0], lengths[1])
                    if similarity > max(threshold, similarities[row]):
                        partners[row], similarities[row] = other, similarity
