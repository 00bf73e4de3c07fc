"""A similarity matrix that is never formed: entries and blocks are computed when asked for."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels import entries
from dppserve.kernels.entries import Form
from dppserve.kernels.kernel import AUTO, Kernel
from dppserve.kernels.matrices import MatrixRepair, repair_matrix
from dppserve.linalg.cholesky import NUMERICAL_ZERO
from dppserve.runtime.arrays import Floats, Indices, as_matrix, frozen
from dppserve.runtime.blocks import allocate
from dppserve.runtime.compiled import compiled

_KINDS = {
    "cosine": entries.COSINE,
    "linear": entries.LINEAR,
    "gaussian": entries.GAUSSIAN,
    "matern32": entries.MATERN32,
    "matern52": entries.MATERN52,
    "laplacian": entries.LAPLACIAN,
    "jaccard": entries.JACCARD,
    "polynomial": entries.POLYNOMIAL,
}
# Blocks with more multiplications than this are worth a matrix product.
_PRODUCT_FROM = 200_000
# Beyond this many squared bandwidths from the centre, expanding ‖x - y‖² would cancel too many digits.
_EXPANDABLE_SQUARES = 16.0
_LISTED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Similarity:
    """The n x n matrix S of a kernel on some items.

    `kernel` has its defaults resolved, and is None for a matrix that was given. `error` is None unless S is an
    approximation; then it is the root mean square error of its correlations on a fixed sample of items.
    `floor` is the novelty below which explicit features are mere rounding error, if they came from a matrix.
    """

    form: Form
    kernel: Kernel | None = None
    notes: tuple[str, ...] = ()
    error: float | None = None
    floor: float = 0.0

    @classmethod
    def of_features(
        cls, features: ArrayLike, kernel: Kernel | None = None, rows: Indices | None = None
    ) -> "Similarity":
        """S for `features` (n, d), or for their `rows` alone. Checks every number once, in O(n d)."""
        return cls.of_checked_features(as_matrix(features, "features"), kernel or AUTO, rows)

    @classmethod
    def of_checked_features(cls, features: Floats, kernel: Kernel, rows: Indices | None = None) -> "Similarity":
        """`of_features` for an array from `as_matrix`. Its cost does not depend on the rows left out."""
        kernel = kernel.resolved(features)
        parameter = 1.0 / kernel.bandwidth if kernel.bandwidth else float(kernel.degree or 0)
        form = Form(
            _KINDS[kernel.type], features, frozen(every_row(len(features)) if rows is None else rows), parameter
        )
        if kernel.type in ("jaccard", "polynomial"):
            _check_domain(form)
        if kernel.approximation is None:
            return cls(form, kernel)
        from dppserve.kernels.approximations import approximate  # it builds on this module

        return approximate(cls(form, kernel), kernel)

    @classmethod
    def of_matrix(cls, matrix: ArrayLike) -> "Similarity":
        """S given whole. It is checked, and repaired as far as rounding explains its faults, in O(n² rank)."""
        checked = as_matrix(matrix, "kernel_matrix")
        return cls.of_checked_matrix(checked, repair_matrix(checked))

    @classmethod
    def of_checked_matrix(cls, matrix: Floats, repair: MatrixRepair) -> "Similarity":
        """`of_matrix`, given the outcome of `repair_matrix`."""
        rows = frozen(np.arange(len(matrix)))
        if repair.factor is not None:
            return cls(Form(entries.LINEAR, frozen(repair.factor), rows, 0.0), notes=repair.notes, floor=NUMERICAL_ZERO)
        symmetric = matrix if repair.symmetric is None else frozen(repair.symmetric)
        return cls(Form(entries.MATRIX, symmetric, rows, 0.0), notes=repair.notes)

    @property
    def n_items(self) -> int:
        """n."""
        return len(self.form.rows)

    def take(self, positions: Indices) -> "Similarity":
        """S among some items, read in place. Position -1 is a missing item: unlike every other, with S_ii = 1."""
        rows = np.full(len(positions), -1)
        known = positions >= 0
        rows[known] = self.form.rows[positions[known]]
        return replace(self, form=self.form._replace(rows=frozen(rows)))

    def log_diagonal(self) -> Floats:
        """log S_ii, shape (n,); -inf for a zero vector."""
        return entries.log_diagonals(self.form)

    def correlations(self, rows: Indices, columns: Indices) -> Floats:
        """The block C[rows, columns] of the unit-diagonal matrix C_ij = S_ij / sqrt(S_ii S_jj), in float64."""
        form = self.form
        if _suits_product(form, len(rows) * len(columns)):
            left, right = form.rows[rows], form.rows[columns]
            block = _by_product(form, left, right) if min(left.min(), right.min()) >= 0 else None
            if block is not None:
                return block
        if rows is columns:
            return _symmetric_blocks(form, frozen(rows[None]))[0]
        return entries.correlations(form, frozen(rows), frozen(columns))

    def correlations_among(self, sets: Indices) -> Floats:
        """The blocks (k, m, m) of C among each row of `sets` (k, m)."""
        if _suits_product(self.form, sets.shape[1] ** 2):
            return np.stack([self.correlations(items, items) for items in sets])
        return _symmetric_blocks(self.form, frozen(sets))


def _suits_product(form: Form, n_entries: int) -> bool:
    return form.kind <= entries.MATERN52 and n_entries * (form.data.shape[1] - 8) > _PRODUCT_FROM


@compiled
def _symmetric_blocks(form: Form, sets: Indices) -> Floats:
    size = sets.shape[1]
    blocks, lengths = np.empty((len(sets), size, size)), np.empty(size)
    for k in range(len(sets)):
        for a in range(size):
            lengths[a] = entries.length(form, sets[k, a])
            for b in range(a + 1):
                entry = entries.correlation(form, sets[k, a], sets[k, b], lengths[a], lengths[b])
                blocks[k, a, b] = blocks[k, b, a] = entry
    return blocks


def unit_rows(form: Form) -> Floats:
    """The items' feature vectors at unit length, in float64. Zero vectors and missing items are all zero."""
    return scaled_rows(form, np.zeros(len(form.rows)), True)


@compiled
def scaled_rows(form: Form, log_factors: Floats, unit: bool) -> Floats:
    """The items' directions times exp(log_factors), and unless `unit` times sqrt(S_ii)."""
    block = np.zeros((len(form.rows), form.data.shape[1]))
    for i in range(len(block)):
        size = entries.length(form, i)
        if form.rows[i] >= 0 and size > 0:
            weight = math.exp(log_factors[i] + (0.0 if unit else 0.5 * entries.log_diagonal(form, size)))
            source, row, shift = form.data[form.rows[i]], block[i], 1.0
            if not entries.TINY < size < entries.HUGE:  # So far out, the length has lost digits.
                shift = 2.0**600 if size < 1 else 2.0**-600
                for c in range(len(row)):
                    row[c] = source[c] * shift
                size = math.sqrt(entries.dot(row, row))
            inverse = 1.0 / size
            for c in range(len(row)):
                row[c] = source[c] * shift * inverse * weight
    return block


def every_row(n_items: int) -> Indices:
    """0 to n - 1, in the workspace's memory if they are many."""
    if n_items <= _LISTED_AT_ONCE:
        return np.arange(n_items)
    rows = allocate((n_items,), np.int64)
    for start in range(0, n_items, _LISTED_AT_ONCE):
        rows[start : start + _LISTED_AT_ONCE] = np.arange(start, min(start + _LISTED_AT_ONCE, n_items))
    return rows


def _by_product(form: Form, left: Indices, right: Indices) -> Floats | None:
    """A block of C through one matrix product, or None where that would lose accuracy."""
    square = np.array_equal(left, right)
    if form.kind <= entries.LINEAR:
        units = unit_rows(form._replace(rows=frozen(left)))
        return units @ (units if square else unit_rows(form._replace(rows=frozen(right)))).T
    with np.errstate(over="ignore", invalid="ignore"):
        centre = form.data[right].mean(axis=0, dtype=np.float64)
        a = (form.data[left] - centre) * form.parameter
        b = a if square else (form.data[right] - centre) * form.parameter
        a_squares, b_squares = np.einsum("ij,ij->i", a, a), np.einsum("ij,ij->i", b, b)
    if not (a_squares.max() <= _EXPANDABLE_SQUARES and b_squares.max() <= _EXPANDABLE_SQUARES):
        return None
    block = a @ b.T
    entries.apply_radial(form.kind, block, a_squares, b_squares)
    return block


def _check_domain(form: Form) -> None:
    rows = form.rows[form.rows >= 0]
    if form.kind == entries.JACCARD:
        for start in range(0, len(rows), 4096):
            negative = np.argwhere(form.data[rows[start : start + 4096]] < 0)
            if len(negative):
                place = f"row {rows[start + negative[0, 0]]}, column {negative[0, 1]}"
                raise InvalidInputError(f"The jaccard kernel needs features of 0 or more, but {place} is negative.")
    sizes = entries.lengths(form)
    if not sizes.max(initial=0.0) < math.sqrt(np.finfo(float).max):
        row = form.rows[np.argmax(sizes)]
        raise InvalidInputError(f"The kernel overflows at row {row} of features; scale them down or lower the degree.")
