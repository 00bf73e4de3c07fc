"""A similarity matrix that is never formed: entries and blocks are computed when asked for."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels import entries
from dppserve.kernels.approximations import approximate
from dppserve.kernels.entries import Form
from dppserve.kernels.kernel import Kernel, as_kernel
from dppserve.kernels.matrices import MatrixRepair, repair_matrix
from dppserve.linalg.cholesky import NUMERICAL_ZERO
from dppserve.runtime.arrays import Floats, Indices, as_matrix, frozen
from dppserve.tables import as_features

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
        return cls.of_checked_features(as_features(features), as_kernel(kernel), rows)

    @classmethod
    def of_checked_features(cls, features: Floats, kernel: Kernel, rows: Indices | None = None) -> "Similarity":
        """`of_features` for an array from `as_matrix`. Its cost does not depend on the rows left out."""
        kernel = kernel.resolved(features)
        parameter = 1.0 / kernel.bandwidth if kernel.bandwidth else float(kernel.degree or 0)
        form = Form(
            _KINDS[kernel.type], features, frozen(entries.every_row(len(features)) if rows is None else rows), parameter
        )
        if kernel.type in ("jaccard", "polynomial"):
            _check_domain(form)
        if kernel.approximation is None:
            return cls(form, kernel)
        stand_in, note, error = approximate(form, kernel)
        return cls(stand_in, kernel, (note,), error)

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

    def take(self, positions: ArrayLike) -> "Similarity":
        """S among some items, read in place. Position -1 is a missing item: unlike every other, with S_ii = 1."""
        positions = np.asarray(positions)
        rows = np.full(len(positions), -1)
        known = positions >= 0
        rows[known] = self.form.rows[positions[known]]
        return replace(self, form=self.form._replace(rows=frozen(rows)))

    def log_diagonal(self) -> Floats:
        """log S_ii, shape (n,); -inf for a zero vector."""
        return entries.log_diagonals(self.form)

    def correlations(self, rows: Indices, columns: Indices) -> Floats:
        """The block C[rows, columns] of the unit-diagonal matrix C_ij = S_ij / sqrt(S_ii S_jj), in float64."""
        return entries.block(self.form, rows, columns)

    def correlations_among(self, sets: Indices) -> Floats:
        """The blocks (k, m, m) of C among each row of `sets` (k, m)."""
        return entries.blocks_among(self.form, sets)


def entry_seconds(kernel: Kernel | None, dimension: int) -> float:
    """The time of one entry in a large block of `correlations`, whatever the bandwidth. None stands for a matrix."""
    if kernel is not None and kernel.rank is not None:
        return entries.seconds_each(entries.LINEAR, kernel.rank)
    return entries.seconds_each(entries.MATRIX if kernel is None else _KINDS[kernel.type], dimension)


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
