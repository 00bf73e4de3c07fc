"""Cholesky factors of the correlations that grow one item at a time, in 16 digits or in 32.

An item's novelty is the share of it that some others P do not span: det C_{P + i} / det C_P. Close items under a wide
kernel have novelties far below 1e-16, and a large weight or an `include` can make those decide a law.
"""

import math

import numpy as np

from dppserve.kernels import Similarity
from dppserve.kernels.entries import GAUSSIAN, LAPLACIAN, MATERN52, Form, correlation, correlations, length
from dppserve.linalg.cholesky import NUMERICAL_ZERO
from dppserve.linalg.double_double import Long, add, decay, divide, multiply, root, subtract
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import compiled, inlined, inlined_strictly

# What remains of a unit diagonal entry below this is rounding error, even with 32 digits.
LONG_ZERO = 1e-29
# Items this many bandwidths apart in any one feature have a correlation of 0, to 32 digits.
_FAR = 100.0
_LOG_NEGLIGIBLE = math.log(1e-10)


@inlined
def append_row(form: Form, members: Indices, lengths: Floats, lower: Floats, k: int, fixed: int, floor: float) -> float:
    """Fill row k of the members' Cholesky factor `lower`, and `lengths[k]`, in O(k (d + k)).

    Returns member k's novelty beside the earlier ones, as a share of that beside the first `fixed`. If that is at
    most `floor`, it returns 0 as soon as it knows, and the row is unfinished.
    """
    item = members[k]
    own = lengths[k] = length(form, item)
    novelty = whole = 1.0 if own else 0.0
    for a in range(k):
        value = correlation(form, item, members[a], own, lengths[a])
        for b in range(a):
            value -= lower[k, b] * lower[a, b]
        value = lower[k, a] = value / lower[a, a]
        novelty = novelty - value * value if item != members[a] else 0.0
        whole = novelty if a < fixed else whole
        if not novelty > floor * whole:
            return 0.0
    lower[k, k] = math.sqrt(novelty)
    return novelty / whole if novelty else 0.0


class StepwiseFactor:
    """C ≈ columnsᵀ columns on all the items, exactly on the `pivots`. `long` asks for 32 digits, and needs a bandwidth.

    Once an item's novelty is rounding error, it and its later coordinates are 0: no weight makes a copy count twice.
    `earlier` holds the columns (k, n) and the novelty (n,) that some other pivots left, to go on from.
    """

    def __init__(self, similarity: Similarity, *, long: bool = False, earlier: tuple[Floats, Floats] | None = None):
        self._form, self._items = (form := similarity.form), np.arange(similarity.n_items)
        columns, novelty = earlier or (np.zeros((0, len(self._items))), similarity.log_diagonal() > -np.inf)
        self.pivots: list[int] = []
        self._rank, self._novelty = len(columns), np.zeros((1 + long, len(novelty)))  # 32 digits take two rows
        self._columns: Floats = np.empty((len(columns) + 16, *self._novelty.shape))
        #: Each item's, shape (n,).
        self.novelty = self._novelty[0]
        self.novelty[:], self.columns[:] = novelty, columns
        self._points = None
        if long:  # A missing item is NaN, and so far from every other.
            self._points = np.where(form.rows < 0, np.nan, form.data[form.rows].T).astype(np.float64, order="C")

    @property
    def columns(self) -> Floats:
        """Shape (k, n), rounded to floats."""
        return self._columns[: self._rank, 0]

    def append(self, pivot: int) -> bool:
        """Add a pivot, in O(n (d + k)). False if it has no novelty left."""
        novelty, step, form = self.novelty, self._rank, self._form
        if not novelty[pivot]:
            return False
        report("pivots", step, len(novelty))
        if step == len(self._columns):
            self._columns = np.concatenate([self._columns, np.empty_like(self._columns)])
        if self._points is None:
            column = correlations(form, self._items[pivot : pivot + 1], self._items)[0]
            column -= self.columns[:, pivot] @ self.columns
            _append_short(column, pivot, self._columns[step, 0], novelty)
        else:
            _append_long(form.kind, self._points, form.parameter, pivot, self._columns[: step + 1], self._novelty)
        novelty[pivot] = 0.0
        self.pivots.append(pivot)
        self._rank += 1
        return True

    def fill(self, log_weights: Floats, size: int | None, most: float = math.inf) -> float:
        """Add a likely sample of `size` in all, heaviest first, but stop at `most` pivots.

        Returns the log of the weighted novelty on offer for its last place: an item with far less is hardly ever
        drawn. With no `size`, that is 1, and the items that have more are added.
        """
        log_level, floor = (0.0, 0.0) if size is None else (math.inf, -math.inf)
        count = most if size is None else min(size, most)
        while len(self.pivots) < count:
            left = log_weights + log_of(self.novelty)
            if size is not None and len(self.pivots) + 1 == count:
                log_level = log_sum(left)
            if not (len(left) and left[best := int(left.argmax())] > floor):
                return floor
            self.append(best)
        return log_level

    def exhaust(self, log_weights: Floats, log_level: float, most: float = math.inf) -> None:
        """Go on until all that is left is under 1e-10 of exp(log_level), or there are `most` pivots."""
        while len(self.pivots) < most:
            if not log_sum(left := log_weights + log_of(self.novelty)) > log_level + _LOG_NEGLIGIBLE:
                break
            self.append(int(left.argmax()))


def log_of(values: Floats) -> Floats:
    """log `values`, which are 0 or more, without a warning at 0."""
    with np.errstate(divide="ignore"):
        return np.log(values)


def log_sum(logs: Floats) -> float:
    """log Σ exp(`logs`)."""
    top = float(logs.max(initial=-np.inf))
    return top + math.log(np.exp(logs - top).sum()) if math.isfinite(top) else top


@compiled
def _append_short(residuals: Floats, pivot: int, column: Floats, novelty: Floats) -> None:
    """Fill `column` from what the earlier ones leave of the pivot's correlations, and lower `novelty`."""
    residuals[pivot] = novelty[pivot]
    own = math.sqrt(novelty[pivot])
    for i in range(len(column)):
        column[i] = residuals[i] / own if novelty[i] else 0.0
        left = novelty[i] - column[i] * column[i]
        novelty[i] = left if left > NUMERICAL_ZERO else 0.0


@compiled
def _append_long(kind: int, points: Floats, scale: float, pivot: int, columns: Floats, novelty: Floats) -> None:
    """Fill the last of `columns` (k, 2, n), and lower `novelty` (2, n). `points` is (d, n)."""
    high, low = columns[-1, 0], columns[-1, 1]
    for i in range(len(high)):
        high[i], low[i] = (1.0, 0.0) if i == pivot else _correlation(kind, points, scale, i, pivot)
    for step in range(len(columns) - 1):
        earlier_high, earlier_low = columns[step, 0], columns[step, 1]
        own = earlier_high[pivot], earlier_low[pivot]
        for i in range(len(high)):
            high[i], low[i] = subtract((high[i], low[i]), multiply((earlier_high[i], earlier_low[i]), own))
    divisor = root((novelty[0, pivot], novelty[1, pivot]))
    for i in range(len(high)):
        entry = divide((high[i], low[i]), divisor) if novelty[0, i] else (0.0, 0.0)
        high[i], low[i] = entry
        left = subtract((novelty[0, i], novelty[1, i]), multiply(entry, entry))
        novelty[0, i], novelty[1, i] = left if left[0] > LONG_ZERO else (0.0, 0.0)


@inlined_strictly
def _correlation(kind: int, points: Floats, scale: float, i: int, j: int) -> Long:
    """`entries.correlation` in 32 digits, for the kernels with a bandwidth."""
    distance = (0.0, 0.0)
    for feature in range(len(points)):
        gap = multiply(subtract((points[feature, i], 0.0), (points[feature, j], 0.0)), (scale, 0.0))
        if not abs(gap[0]) < _FAR:
            return 0.0, 0.0
        distance = add(distance, multiply(gap, (np.sign(gap[0]), 0.0) if kind == LAPLACIAN else gap))
    reach, polynomial = distance, (1.0, 0.0)
    if kind == GAUSSIAN:
        reach = distance[0] / 2, distance[1] / 2
    elif kind != LAPLACIAN:
        squared = multiply(distance, (5.0 if kind == MATERN52 else 3.0, 0.0))
        reach = root(squared)
        polynomial = add(polynomial, reach)
        if kind == MATERN52:
            polynomial = add(polynomial, divide(squared, (3.0, 0.0)))
    return multiply(polynomial, decay(reach)) if reach[0] < _FAR else (0.0, 0.0)
