"""A subset with a large det(L_S + εI): chosen greedily, and then changed one item at a time."""

import math

import numpy as np

from dppserve.coresets.centres import squared_lengths
from dppserve.kernels import Similarity, entries
from dppserve.linalg.cholesky import solve_rows
from dppserve.linalg.dots import add_rows, native_dot
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import BLOCK_BYTES, report
from dppserve.runtime.compiling import lean_vectorised

_RIDGE = 1e-9
# float32 errs by about 1e-6 of the largest L_ii, so it serves only while every gain is above this share of that.
_CLEAR_IN_FLOAT32 = 0.01
# Rows whose lengths are within this factor of 1 can be multiplied as they are, even in float32.
_PLAIN_LENGTH = 1e12


class Subset:
    """`size` of `items`, at first the greedy choice, in O(n (size + h) (size + h + d)) for h items in `have`.

    `chosen` are positions in `items`. `coordinates` (size, n) are every item's in an orthonormal basis of the chosen
    items' span, and `residuals` (n,) what is left of L_ii + ε outside it: the factor that the item would add to the
    determinant. The span of `have` is taken out of both. `gains` are the greedy choice's factors.

    Under the cosine and linear kernels, float32 features are worked on in float32 if that is precise enough.
    """

    def __init__(self, similarity: Similarity, log_diagonal: Floats, items: Indices, have: Indices, size: int) -> None:
        form = similarity.form
        self.items, self._form = items, form._replace(rows=frozen(form.rows[items]))
        self._lengths, self.chosen = np.exp(log_diagonal[items] / 2), np.empty(size, np.int64)
        self._known: Floats = np.zeros((len(items), 0))
        if len(have):
            diagonal = np.exp(log_diagonal[have])
            block = similarity.correlations(have, have) + np.diag(_ridge(diagonal) / diagonal)
            self._known = solve_rows(np.linalg.cholesky(block), similarity.correlations(items, have))
            self._known *= self._lengths[:, None]
        if form.kind <= entries.LINEAR and self._form.rows.min() >= 0:
            norms = entries.lengths(self._form)
            if max(norms.max(), 1 / norms.min(), self._lengths.max()) < _PLAIN_LENGTH:
                self._scales: Floats | None = (self._lengths / norms).astype(form.data.dtype)
                if self._choose(form.data.dtype):
                    return
        self._scales = None
        self._choose(np.dtype(np.float64))

    def _choose(self, dtype: np.dtype) -> bool:
        """Choose greedily. False if `dtype` proves too coarse."""
        diagonal, size = self._lengths**2, len(self.chosen)
        ridges, least = _ridge(diagonal), _CLEAR_IN_FLOAT32 * diagonal.max() * (dtype == np.float32)
        self.residuals = residuals = (diagonal - squared_lengths(self._known) + ridges).astype(dtype)
        self.gains, self.coordinates = np.empty(size), np.empty((size, len(diagonal)), dtype)
        self._columns: dict[int, Floats] = {}
        for slot, row in enumerate(self.coordinates):
            report("choosing", slot, size)
            item = self.chosen[slot] = int(residuals.argmax())
            gain = self.gains[slot] = max(residuals.item(item), ridges.item(item))
            if gain < least:
                return False
            self._write_column(item, row)
            _add_direction(row, self.coordinates[:slot], item, gain, residuals)
        return True

    def _write_column(self, item: int, column: Floats) -> None:
        """Column `item` of L, given `have`. Where it comes entry by entry, those of a small problem are kept."""
        if self._scales is not None:
            _scaled_products(self._form.data, self._form.rows, self._scales, item, column)
        elif item in self._columns:
            column[:] = self._columns[item]
        else:
            correlations = entries.correlations(self._form, np.array([item]), np.arange(len(column)))[0]
            np.multiply(correlations, self._lengths * self._lengths[item], out=column)
            if len(self._columns) * column.nbytes < 4 * BLOCK_BYTES:
                self._columns[item] = column.copy()
        if self._known.size:
            column -= self._known @ self._known[item]

    def prepare_swaps(self, among: int) -> None:
        """Work out afresh what swaps need, for the chosen items and the `among` that come nearest to replacing one.

        Row j of `_duals` (size, size) is orthogonal to the coordinates of every chosen item but that in slot j. Item i
        is nearest to the sum of the chosen ones with the factors `_mixtures[:, i]`. In its best slot, it would
        multiply the determinant by `promise[i]`.
        """
        self._duals = np.linalg.inv(self.coordinates[:, self.chosen])
        self._mixtures, self.promise = self._duals @ self.coordinates, np.empty_like(self.residuals)
        self._squares = squared_lengths(self._duals)
        _find_promise(self._mixtures, self._squares, self.residuals, self.promise)
        if len(self.items) > among + len(self.chosen):
            kept = np.append(self.chosen, np.sort(np.argpartition(-self.promise, among)[:among]))
            self.items, self._lengths, self._known = self.items[kept], self._lengths[kept], self._known[kept]
            self._form = self._form._replace(rows=frozen(self._form.rows[kept]))
            self._scales = None if self._scales is None else self._scales[kept]
            self.coordinates, self._mixtures = self.coordinates.take(kept, axis=1), self._mixtures.take(kept, axis=1)
            self.residuals, self.promise = self.residuals[kept], self.promise[kept]
            self.chosen, self._columns = np.arange(len(self.chosen)), {}

    def ratios(self, slots: int | slice, items: int | slice) -> Floats:
        """The factors by which some `items` in one slot, or one item in some `slots`, would change the determinant."""
        return np.square(self._mixtures[slots, items]) + self._squares[slots] * self.residuals[items]

    def swap(self, slot: int, item: int) -> float:
        """Put `item` in `slot`, in O(n (size + h + d)), and return the rise in log det."""
        direction, residuals = self._duals[slot] / math.sqrt(self._squares[slot]), self.residuals
        freed, row = direction @ self.coordinates, np.empty_like(residuals)
        self._write_column(item, row)
        row += freed[item] * freed
        residuals[old := self.chosen[slot]], self.chosen[slot] = 0, item
        residuals += freed * freed
        _add_direction(row, self.coordinates, item, gain := residuals.item(item), residuals)
        _turn(self.coordinates, self._mixtures, self._duals, self._squares, direction, freed, row, slot, item)
        _find_promise(self._mixtures, self._squares, residuals, self.promise)
        return math.log(gain / freed.item(old) ** 2)


def _ridge(diagonal: Floats) -> Floats:
    """ε for items with this L_ii: more for a very long one, whose rounding errors would exceed it."""
    return _RIDGE * np.maximum(1, 0.01 * diagonal)


@lean_vectorised
def _scaled_products(data: Floats, rows: Indices, scales: Floats, item: int, column: Floats) -> None:
    own = data[rows[item]]
    for i in range(len(column)):
        column[i] = native_dot(own, data[np.uint64(rows[i])]) * scales[i] * scales[item]


@lean_vectorised
def _add_direction(row: Floats, coordinates: Floats, item: int, gain: float, residuals: Floats) -> None:
    """Turn `row` from the column of `item` into every item's coordinate along what `item` adds to the span."""
    add_rows(row, coordinates, coordinates[:, item], -1.0)
    row[item], scale = gain, row.dtype.type(1 / math.sqrt(gain))
    for i in range(len(row)):
        row[i] *= scale
        residuals[i] -= row[i] * row[i]
    residuals[item] = -np.inf


@lean_vectorised
def _find_promise(mixtures: Floats, squares: Floats, residuals: Floats, promise: Floats) -> None:
    """Two slots a pass: with one, LLVM stores under a mask, which can take seven times as long."""
    for i in range(len(promise)):
        promise[i] = 0
    for slot in range(0, len(mixtures), 2):
        other = min(slot + 1, len(mixtures) - 1)
        x, y, a, b = mixtures[slot], mixtures[other], squares[slot], squares[other]
        for i in range(len(promise)):
            promise[i] = max(promise[i], x[i] * x[i] + a * residuals[i], y[i] * y[i] + b * residuals[i])


@lean_vectorised
def _turn(
    coordinates: Floats,
    mixtures: Floats,
    duals: Floats,
    squares: Floats,
    direction: Floats,
    freed: Floats,
    row: Floats,
    slot: int,
    item: int,
) -> None:
    """`item` takes `slot`. Coordinates along `direction`, which only that slot spans, go from `freed` to `row`."""
    own, pivot, length = row.dtype.type, row[item], math.sqrt(squares[slot])
    for j in range(len(duals)):
        along, turn = direction[j], own(native_dot(duals[j], direction))
        share = own(length - 1 / pivot) if j == slot else (mixtures[j, item] - turn * freed[item]) / pivot + turn
        for i in range(len(row)):
            coordinates[j, i] += along * (row[i] - freed[i])
            mixtures[j, i] += turn * (row[i] - freed[i]) - share * row[i]
        square = own(0)
        for i in range(len(duals)):
            duals[j, i] -= share * direction[i]
            square += duals[j, i] * duals[j, i]
        squares[j] = square
