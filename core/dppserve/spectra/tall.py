"""The spectrum of B Bᵀ from a tall factor B (n, d), in O(n d²) and without an n x n matrix."""

import math
from dataclasses import dataclass

import numpy as np

from dppserve.linalg.graded import ROUNDING, eliminate, graded_svd
from dppserve.runtime.arrays import Floats
from dppserve.runtime.blocks import allocate, for_blocks, map_blocks
from dppserve.runtime.memo import Memo, forgetful
from dppserve.spectra.factors import Factor

EPSILON = float(np.finfo(float).eps)

# The least ratios of singular values that one Gram matrix, and two in turn, resolve to about eight digits.
_GRAM_REACH = 1e-4
_SECOND_GRAM_REACH = 1e-8
# Rows whose log weights differ by less cannot hide a direction from the rank, or turn rounding error into one.
_MILD_SPREAD = math.log(1e3)
_LIKE_COLUMNS = 30.0
_SHARED_FROM = 1 << 22


@dataclass(frozen=True)
class Rotation:
    """The small half of a decomposition: the eigenvectors are B @ `matrix` (d, r).

    `strengths` (r,) are B's singular values once its columns are on one scale, relative to the largest.
    """

    matrix: Floats
    log_values: Floats
    strengths: Floats


def eigenpairs(factor: Factor, memo: Memo = forgetful) -> tuple[Floats, Floats, Floats]:
    """Eigenvectors (n, r), falling log eigenvalues, and the `uncertainty` that `Spectrum` describes."""
    least, log_unit = factor.weight_range()
    graded = log_unit - least > _MILD_SPREAD
    if factor.width <= factor.n_items and not (graded and factor.floor):
        shared = memo if factor.n_items * factor.width > _SHARED_FROM else forgetful
        rotation = shared("rotation", Rotation, lambda: _rotation(factor, log_unit, np.zeros(factor.width)))
        full_rank = len(rotation.strengths) == factor.width and rotation.strengths.min(initial=1.0) > _SECOND_GRAM_REACH
        if not graded or (full_rank and log_unit - least < 300):
            return _vectors(factor, log_unit, rotation), rotation.log_values, EPSILON / rotation.strengths

    directions = allocate((factor.n_items, factor.width))
    for_blocks("features", _direction_block, factor.n_items, 8 * factor.width, factor, directions)
    multipliers, log_pivots, novelties = eliminate(directions, factor.log_weights(0, factor.n_items), factor.floor)
    vectors, log_values = scaled_eigenpairs(multipliers, log_pivots)
    return vectors, log_values, factor.floor / np.minimum.accumulate(novelties)[: len(log_values)]


def scaled_eigenpairs(multipliers: Floats, log_pivots: Floats) -> tuple[Floats, Floats]:
    """Eigenvectors and falling log eigenvalues of X diag(exp(2 log_pivots)) Xᵀ, for well-conditioned X (n, k)."""
    reduced = Factor.of_rows(multipliers, None)
    rotation = _rotation(reduced, 0.0, log_pivots)
    return _vectors(reduced, 0.0, rotation), rotation.log_values


def _rotation(factor: Factor, log_unit: float, log_scales: Floats) -> Rotation:
    """For B diag(exp(log_scales)): make B orthonormal, then decompose the small matrix that is left over."""
    shape = factor.n_items, 8 * factor.width
    gram = sum(map_blocks("gram", _gram_block, *shape, factor, log_unit), np.zeros((factor.width, factor.width)))
    live = np.flatnonzero(gram.diagonal() > 0)
    if not len(live):
        return Rotation(np.zeros((factor.width, 0)), np.zeros(0), np.zeros(0))
    norms = np.sqrt(gram.diagonal()[live])
    alike = norms.max() <= _LIKE_COLUMNS * norms.min() and not log_scales.any()
    if alike:
        norms[:] = norms.max()

    squares, axes = np.linalg.eigh(gram[np.ix_(live, live)] / norms / norms[:, None])
    matrix = np.zeros((factor.width, len(live)))
    if squares[0] > _GRAM_REACH**2 * squares[-1]:
        values, axes = np.sqrt(squares[::-1]), axes[:, ::-1]
    else:  # Stretch the weak directions and look again: two Gram matrices are as accurate as a QR factorisation.
        values = np.sqrt(np.maximum(squares, 1e-14 * squares[-1]))
        matrix[live] = axes / values / norms[:, None]
        squares, turn = np.linalg.eigh(sum(map_blocks("gram", _gram_block, *shape, factor, log_unit, matrix)))
        _, values, transposed = np.linalg.svd((turn * np.sqrt(np.maximum(squares, 0.0))).T * values)
        kept = values > ROUNDING * values[0]
        values, axes, matrix = values[kept], axes @ transposed[kept].T, matrix[:, kept]

    log_norms = np.log(norms) + log_scales[live]
    if alike:
        matrix[live], log_singular = axes / values / norms[0], np.log(values * norms[0])
    elif len(values) == len(live):  # In a triangle, light items keep their relative accuracy however small they are.
        order = np.argsort(-log_norms, kind="stable")
        triangle = np.asarray(np.linalg.qr((axes[order] * values).T, mode="r"))
        turn, log_singular = graded_svd(triangle, log_norms[order])
        matrix[live[order]] = np.linalg.solve(triangle, turn) / norms[order, None]
    else:
        turn, log_singular = graded_svd((axes * values).T, log_norms)
        matrix[live] = (axes / values / norms[:, None]) @ turn
    return Rotation(matrix, 2 * (log_singular + log_unit), values / values[0])


def _vectors(factor: Factor, log_unit: float, rotation: Rotation) -> Floats:
    vectors = allocate((factor.n_items, rotation.matrix.shape[1]))
    for_blocks(
        "eigenvectors", _vector_block, factor.n_items, 8 * factor.width, factor, log_unit, rotation.matrix, vectors
    )
    return vectors


def _gram_block(start: int, stop: int, factor: Factor, log_unit: float, stretch: Floats | None = None) -> Floats:
    block = factor.block(start, stop, log_unit)
    block = block if stretch is None else block @ stretch
    return block.T @ block


def _vector_block(start: int, stop: int, factor: Factor, log_unit: float, matrix: Floats, vectors: Floats) -> None:
    np.matmul(factor.block(start, stop, log_unit), matrix, out=vectors[start:stop])


def _direction_block(start: int, stop: int, factor: Factor, directions: Floats) -> None:
    directions[start:stop] = factor.directions(start, stop)
