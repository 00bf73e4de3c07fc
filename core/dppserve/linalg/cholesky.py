"""Factorisations and triangular solves.

SciPy's wrappers of these routines hold the GIL, and so do NumPy's for results of up to 500 numbers. That would stall
every other request, so they are called by address.
"""

import ctypes
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache

import numpy as np

from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import compiled
from dppserve.runtime.machine_code import get_cython_function_address
from dppserve.runtime.threads import one_blas_thread

# What remains of a unit diagonal entry below this is rounding error.
NUMERICAL_ZERO = 2e-14

# Between these numbers of entries, SciPy's BLAS threads would spin for longer than they work, and slow NumPy's.
_TOO_SMALL_TO_SHARE, _WORTH_SHARING = 2000, 2500**2


def pivoted_triangle(matrix: Floats, tolerance: float) -> tuple[Floats, Indices]:
    """T (n, k), lower trapezoidal, and `order` (n,), with matrix[order][:, order] ≈ T Tᵀ, in O(n² k).

    It stops when no remaining diagonal entry is above `tolerance`.
    """
    if not matrix.diagonal().max(initial=0.0) > tolerance:
        return np.zeros((len(matrix), 0)), np.arange(len(matrix))
    n, packed = len(matrix), np.array(matrix, np.float64, order="C")
    order, rank = np.empty(n, np.intc), np.empty(1, np.intc)
    call_fortran("lapack", "dpstrf", b"L", n, packed, n, order, rank, np.array([tolerance]), np.empty(2 * n), 0)
    upper = packed if rank[0] == n else packed[: rank[0]].copy()
    _clear_below_diagonal(upper)
    return upper.T, order.astype(np.int64) - 1


def factorise(matrix: Floats) -> bool:
    """Put T, with matrix = T Tᵀ, in the lower triangle of a C-ordered float64 `matrix`. False if there is no such T."""
    if len(matrix) < 128:  # It starts no threads, and holds the GIL for less time than a call by address takes.
        from scipy.linalg.lapack import dpotrf  # slow to import

        return not matrix.size or not dpotrf(matrix.T, clean=False, overwrite_a=True)[1]
    failure = np.zeros(1, np.intc)
    call_fortran("lapack", "dpotrf", b"U", len(matrix), matrix, len(matrix), failure)
    return not failure[0]


def solve_rows(triangle: Floats, rows: Floats, *, transposed: bool = True) -> Floats:
    """rows (n, k) @ T⁻ᵀ for a lower triangle T (k, k), or rows @ T⁻¹ if not `transposed`. Overwrites `rows`."""
    triangle, rows = np.ascontiguousarray(triangle, np.float64), np.ascontiguousarray(rows, np.float64)
    (n, k), form = rows.shape, b"T" if transposed else b"N"
    if rows.size:
        call_fortran("blas", "dtrsm", b"L", b"U", form, b"N", k, n, np.ones(1), triangle, k, rows, k)
    return rows


def qr(matrix: Floats) -> tuple[Floats, Floats]:
    """As `np.linalg.qr`."""
    n, k = matrix.shape
    if n < k or k > 500 or n * k * k < 2e7:
        return np.linalg.qr(matrix)
    packed, scalars, work = np.array(matrix, np.float64, order="F"), np.empty(k), np.empty(64 * k)
    call_fortran("lapack", "dgeqrf", n, k, packed, n, scalars, work, len(work), 0)
    triangle = np.triu(packed[:k])
    call_fortran("lapack", "dorgqr", n, k, k, packed, n, scalars, work, len(work), 0)
    return packed, triangle


def determinants(matrices: np.ndarray) -> np.ndarray:
    """As `np.linalg.det`, for a C-ordered stack (k, n, n) of complex matrices, which it may overwrite."""
    if (n := matrices.shape[-1]) < 200:
        return np.asarray(np.linalg.det(matrices))
    pivots = np.empty(matrices.shape[:2], np.intc)
    for matrix, own in zip(matrices, pivots, strict=True):
        call_fortran("lapack", "zgetrf", n, n, matrix, n, own, 0)
    return np.asarray((matrices.diagonal(0, 1, 2) * np.where(pivots == np.arange(1, n + 1), 1, -1)).prod(axis=1))


@compiled
def _clear_below_diagonal(matrix: Floats) -> None:
    for i in range(len(matrix)):
        for j in range(i):
            matrix[i, j] = 0.0


def call_fortran(library: str, name: str, *arguments: bytes | int | np.ndarray) -> None:
    """Call a Fortran routine, which takes each argument by reference."""
    addresses: list[object] = []
    largest = 0
    for argument in arguments:
        if isinstance(argument, np.ndarray):
            addresses.append(argument.ctypes.data)
            largest = max(largest, argument.size)
        else:
            addresses.append(argument if isinstance(argument, bytes) else ctypes.byref(ctypes.c_int(argument)))
    with one_blas_thread() if _TOO_SMALL_TO_SHARE < largest < _WORTH_SHARING else nullcontext():
        _routine(library, name, len(addresses))(*addresses)


@cache
def _routine(library: str, name: str, n_arguments: int) -> Callable[..., None]:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)
