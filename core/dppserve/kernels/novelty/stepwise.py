"""A Cholesky factor of the correlations that grows one pivot at a time, in 16 digits or in 32.

An item's novelty is the share of it that the pivots do not span: det C_{P + i} / det C_P. Close items under a wide
kernel have novelties far below 1e-16, and a large weight or an `include` can make those decide a law.
"""

import numpy as np

from dppserve.kernels import Similarity
from dppserve.kernels.entries import GAUSSIAN, LAPLACIAN, MATERN52, correlations
from dppserve.linalg.cholesky import NUMERICAL_ZERO
from dppserve.linalg.double_double import Long, add, decay, divide, multiply, root, subtract
from dppserve.runtime.arrays import Floats, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import compiled, inlined_strictly

# What remains of a unit diagonal entry below this is rounding error, even with 32 digits.
LONG_ZERO = 1e-29
# Items this many bandwidths apart in any one feature have a correlation of 0, to 32 digits.
_FAR = 100.0


class StepwiseFactor:
    """C ≈ columnsᵀ columns, exactly on the `pivots`. `long` asks for 32 digits, and needs a bandwidth.

    Once an item's novelty is rounding error, it and its later coordinates are 0: no weight makes a copy count twice.
    """

    def __init__(self, similarity: Similarity, *, long: bool = False) -> None:
        self.pivots: list[int] = []
        self._similarity, form = similarity, similarity.form
        self._zero = LONG_ZERO if long else NUMERICAL_ZERO
        self._novelty = np.zeros((1 + long, similarity.n_items))  # with 32 digits, the second row is the low half
        self._novelty[0] = similarity.log_diagonal() > -np.inf
        self._columns: Floats = np.empty((16, *self._novelty.shape))
        self._rank = 0
        self._points = None
        if long:  # A missing item is NaN, and so far from every other.
            self._points = np.where(form.rows < 0, np.nan, form.data[form.rows].T).astype(np.float64, order="C")

    @classmethod
    def after(cls, similarity: Similarity, columns: Floats, novelty: Floats, room: int) -> "StepwiseFactor":
        """Go on from the `columns` (k, n) and `novelty` (n,) that other pivots left, with `room` for so many more."""
        factor = cls(similarity)
        factor._columns, factor._rank = np.pad(columns, [(0, room), (0, 0)])[:, None], len(columns)
        factor.novelty[:] = novelty
        return factor

    @property
    def novelty(self) -> Floats:
        """Each item's, shape (n,)."""
        return self._novelty[0]

    @property
    def columns(self) -> Floats:
        """Shape (k, n), rounded to floats."""
        return self._columns[: self._rank, 0]

    def log_residuals(self, log_weights: Floats) -> Floats:
        """log(w_i novelty_i): the diagonal of L given the pivots."""
        with np.errstate(divide="ignore"):
            return log_weights + np.log(self.novelty)

    def append(self, pivot: int) -> bool:
        """Add a pivot, in O(n (d + k)). False if it has no novelty left."""
        novelty, step, form = self.novelty, self._rank, self._similarity.form
        if not novelty[pivot]:
            return False
        report("pivots", step, len(novelty))
        if step == len(self._columns):
            self._columns = np.concatenate([self._columns, np.empty_like(self._columns)])
        spanned = novelty == 0
        if self._points is None:
            column = correlations(form, frozen(np.arange(len(novelty))), frozen(np.array([pivot])))[:, 0]
            self._columns[step, 0] = (column - self.columns[:, pivot] @ self.columns) / np.sqrt(novelty[pivot])
            self._columns[step, 0, pivot] = np.sqrt(novelty[pivot])
            novelty -= np.square(self._columns[step, 0])
        else:
            _append_long(form.kind, self._points, form.parameter, pivot, self._columns[: step + 1], self._novelty)
        np.copyto(self._columns[step], 0.0, where=spanned)
        np.copyto(self._novelty, 0.0, where=novelty <= self._zero)
        novelty[pivot] = 0.0
        self.pivots.append(pivot)
        self._rank += 1
        return True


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
    length = root((novelty[0, pivot], novelty[1, pivot]))
    for i in range(len(high)):
        entry = divide((high[i], low[i]), length)
        high[i], low[i] = entry
        novelty[0, i], novelty[1, i] = subtract((novelty[0, i], novelty[1, i]), multiply(entry, entry))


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
