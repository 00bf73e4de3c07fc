"""Checking a given kernel matrix, and repairing the faults that rounding explains."""

import math
from dataclasses import dataclass

import numpy as np

from dppserve.errors import InvalidInputError, InvalidKernelError
from dppserve.linalg.cholesky import NUMERICAL_ZERO, factorise, pivoted_triangle, qr
from dppserve.runtime.arrays import Floats
from dppserve.runtime.compiling import compiled
from dppserve.runtime.cost import EIGH_SECONDS, Cost, announce

COARSEST_PRECISION = 5e-4
_FLOAT32_PRECISION = 4e-6  # entries computed in float32 are off by several units in the last place
_FINEST_PRECISION = 5e-7  # float32 entries scaled in float64 no longer show where they came from
_TILE = 64


@dataclass(frozen=True)
class MatrixRepair:
    """What stands in for a matrix: `factor` @ `factor`.T, or `symmetric`, or (if both are None) the matrix itself."""

    factor: Floats | None = None
    symmetric: Floats | None = None
    notes: tuple[str, ...] = ()


def repair_matrix(matrix: Floats) -> MatrixRepair:
    """Judge symmetry and definiteness of `matrix` (n, n), on its unit-diagonal form, in O(n² rank) if it is sound.

    With p its `precision`, asymmetry up to 2 p and eigenvalues down to -4 √n p are repaired; worse is refused.
    """
    require_square(matrix, "kernel_matrix")
    announce("Checking kernel_matrix", repair_cost(len(matrix)))
    roots = _diagonal_roots(matrix)
    unit, notes = symmetrise(matrix, roots, "kernel_matrix")
    if _is_semi_definite(unit):
        return MatrixRepair(symmetric=unit * roots * roots[:, None] if notes else None, notes=notes)

    noise = precision(matrix, roots)
    lowest, values, vectors = _eigenpairs_above_noise(unit, noise)
    if lowest < -4 * math.sqrt(len(unit)) * noise:
        raise InvalidKernelError(
            f"kernel_matrix is not positive semi-definite: at unit diagonal it has the eigenvalue {lowest:.3g}, "
            f"and rounding explains only {-4 * math.sqrt(len(unit)) * noise:.2g}. Send the features, or a Gram matrix "
            "with at least three decimals."
        )
    kept = values > abs(lowest)
    note = (
        f"kernel_matrix has the eigenvalue {lowest:.2g} (at unit diagonal), which rounding explains; "
        f"eigenvalues up to that size were set to 0, leaving rank {kept.sum()}."
    )
    return MatrixRepair(factor=vectors[:, kept] * np.sqrt(values[kept]) * roots[:, None], notes=(*notes, note))


def repair_cost(n_items: int) -> Cost:
    """What `repair_matrix` costs for a sound matrix."""
    return Cost(1e-4 + n_items**2 * (1e-8 + 2.5e-11 * n_items), 24 * n_items**2)


def require_square(matrix: Floats, name: str) -> None:
    """Refuse a matrix that is not n x n."""
    if matrix.shape[0] != matrix.shape[1]:
        raise InvalidInputError(f"{name} must be square, but is {matrix.shape[0]} x {matrix.shape[1]}.")


def symmetrise(matrix: Floats, roots: Floats, name: str) -> tuple[Floats, tuple[str, ...]]:
    """The symmetric part of matrix_ij / (roots_i roots_j), and a note if the matrix was not symmetric already."""
    unit, gap, i, j = _symmetric_part(matrix, roots)
    if gap <= NUMERICAL_ZERO:
        return unit, ()
    if not gap <= 2.001 * precision(matrix, roots):
        raise InvalidKernelError(
            f"{name} is not symmetric: row {i}, column {j} is {matrix[i, j]:.9g}, but row {j}, column {i} is "
            f"{matrix[j, i]:.9g}. Send (L + Lᵀ) / 2 if that is what you mean."
        )
    return unit, (f"{name} was asymmetric by up to {gap:.2g}, which rounding explains; its two halves were averaged.",)


def precision(matrix: Floats, roots: Floats) -> float:
    """How far rounding may have moved an entry of the unit-diagonal matrix, judged from the digits its values have."""
    values = np.abs(matrix[:: max(1, len(matrix) // 100)]).astype(np.float64)
    values = values[(values > 1e-30) & (values < 1e30)]
    if not len(values):
        return _FINEST_PRECISION
    single = _have_digits(values, 24, 0.0, base=2)
    slack = 1.2e-7 if single else 1e-14
    smallest = float(roots[roots > 0].min(initial=1e150)) ** 2
    found = [_FINEST_PRECISION]
    found += [0.5 * 10.0**-places / smallest for places in range(7) if _have_digits(values, places, slack)]
    found += [0.5 * 10.0**-places for places in range(6) if _have_digits(values, places + 1, slack, base=10)]
    if single or _have_digits(values, 9, slack, base=10):
        found.append(COARSEST_PRECISION if _have_digits(values, 11, 0.0, base=2) else _FLOAT32_PRECISION)
    return min(max(found), COARSEST_PRECISION)


def _have_digits(values: Floats, digits: int, slack: float, base: int | None = None) -> bool:
    """Whether all `values`, but for a share `slack`, have only so many decimals, or significant digits in a `base`."""
    for part in values[:50], values:  # The first few usually settle it.
        if base == 2:
            whole = np.frexp(part)[0] * 2**digits
        else:
            whole = part * 10.0 ** (digits - (0 if base is None else np.floor(np.log10(part)) + 1))
        if np.count_nonzero(np.abs(whole - np.rint(whole)) > slack * whole):
            return False
    return True


def _diagonal_roots(matrix: Floats) -> Floats:
    diagonal = matrix.diagonal().astype(np.float64)
    for row in np.flatnonzero(diagonal <= 0):
        if max(np.abs(matrix[row]).max(), np.abs(matrix[:, row]).max()) > NUMERICAL_ZERO * max(diagonal.max(), 0.0):
            raise InvalidKernelError(
                f"kernel_matrix has a negative eigenvalue: its diagonal is {diagonal[row]:g} at row {row}, which is "
                "possible only if that whole row is 0. Send similarities, not distances, with their diagonal."
            )
    return np.sqrt(np.maximum(diagonal, 0.0))


def _is_semi_definite(unit: Floats) -> bool:
    """Whether a Cholesky factor gives back the whole matrix, to float64 rounding."""
    if factorise(unit.copy()):  # Without pivoting it is quicker, but needs full rank.
        return True
    triangle, order = pivoted_triangle(unit, NUMERICAL_ZERO)
    left, factor = order[triangle.shape[1] :], triangle[triangle.shape[1] :]  # The pivots' rows are given back anyway.
    return all(
        np.abs(unit[left[start : start + 64]][:, left] - factor[start : start + 64] @ factor.T).max()
        <= 100 * NUMERICAL_ZERO
        for start in range(0, len(left), 64)
    )


def _eigenpairs_above_noise(unit: Floats, noise: float) -> tuple[float, Floats, Floats]:
    """The lowest eigenvalue, and eigenpairs that include all those larger than it in size.

    A large matrix of low rank is solved on the span of a few of its columns, if what remains is mere noise.
    """
    n = len(unit)
    triangle, order = pivoted_triangle(unit, 30 * noise) if n >= 200 else (unit, np.arange(n))
    if (rank := triangle.shape[1]) + 10 < (width := min(2 * rank + 20, n // 5)):
        from scipy.sparse.linalg import eigsh  # slow to import, and rarely needed

        if triangle.diagonal().min(initial=1.0) ** 2 > 1000 * noise:  # The pivots end abruptly, so they span it.
            basis = qr(unit @ triangle[np.argsort(order)])[0]
        else:
            basis = np.random.default_rng(0).standard_normal((n, width))
            for _ in range(3):
                basis = qr(unit @ basis)[0]
        values, rotation = np.linalg.eigh(basis.T @ unit @ basis)
        vectors = basis @ rotation
        rest = (vectors * -np.maximum(values, 0.0)) @ vectors.T
        rest += unit
        ends = eigsh(rest, 2, which="BE", v0=np.cos(np.arange(n)), tol=0.02, return_eigenvectors=False)
        if ends.max() <= -1.05 * ends.min():
            return float(ends.min()), values, vectors
    announce("Repairing kernel_matrix", Cost(EIGH_SECONDS * n**3 + 1e-7 * n**2, 40 * n**2))
    values, vectors = np.linalg.eigh(unit)
    return float(values[0]), values, vectors


@compiled
def _symmetric_part(matrix: Floats, roots: Floats) -> tuple[Floats, float, int, int]:
    """Also returns the largest asymmetry, and its place."""
    n = len(matrix)
    unit = np.zeros((n, n))
    worst, worst_i, worst_j = 0.0, 0, 0
    for top in range(0, n, _TILE):
        for left in range(top, n, _TILE):
            for i in range(top, min(top + _TILE, n)):
                for j in range(max(left, i), min(left + _TILE, n)):
                    if roots[i] > 0 and roots[j] > 0:
                        scale = roots[i] * roots[j]
                        upper, lower = matrix[i, j] / scale, matrix[j, i] / scale
                        unit[i, j] = unit[j, i] = max(-1e100, min(0.5 * (upper + lower), 1e100))
                        if abs(upper - lower) > worst:
                            worst, worst_i, worst_j = abs(upper - lower), i, j
    return unit, worst, worst_i, worst_j
