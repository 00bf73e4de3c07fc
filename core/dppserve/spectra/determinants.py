"""Determinants of principal submatrices. Their logarithms are -inf where the items are dependent to rounding."""

import math

import numpy as np

from dppserve.kernels import Similarity
from dppserve.kernels.entries import GAUSSIAN, LAPLACIAN, LINEAR, MATRIX, POLYNOMIAL, TINY
from dppserve.linalg.cholesky import NUMERICAL_ZERO, pivoted_triangle
from dppserve.linalg.graded import eliminate
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import compiled, inlined_strictly
from dppserve.runtime.cost import Cost, announce
from dppserve.spectra.factors import Factor, explicit_form, explicit_width
from dppserve.spectra.long import long_log_det
from dppserve.spectra.spectrum import CERTAIN, Spectrum
from dppserve.spectra.subsets import in_pieces

# Below this novelty a Cholesky factorisation in floats has lost half its digits.
_SQUARING_REACH = 1e-7
# Up to this many items, all of a subset's kernels come from one matrix product.
_FEW_ITEMS = 12


@compiled
def novelties(correlations: Floats) -> Floats:
    """det C[:k+1, :k+1] / det C[:k, :k] for each k; 0 from the first item that adds nothing. Overwrites C."""
    result = np.zeros(len(correlations))
    for k in range(len(correlations)):
        row = correlations[k]
        if not row[k] > NUMERICAL_ZERO:
            break
        result[k] = row[k]
        for i in range(k + 1, len(correlations)):
            target, source, share = correlations[i, i:], row[i:], row[i] / row[k]
            for j in range(len(target)):
                target[j] -= share * source[j]
    return result


@compiled
def _stacked_novelties(blocks: Floats) -> Floats:
    result = np.empty(blocks.shape[:2])
    for k in range(len(blocks)):
        for a, novelty in enumerate(novelties(blocks[k])):
            result[k, a] = novelty
    return result


def log_det_similarity(similarity: Similarity, sets: Indices) -> Floats:
    """log det S among each row of `sets` (k, m), in O(m² (d + m)) each."""
    (count, size), width = sets.shape, 1 if similarity.form.kind == MATRIX else similarity.form.data.shape[1]
    seconds = count * (1e-6 + size**2 * (1e-8 + 1e-10 * (size + width)))
    announce("Taking the determinants", Cost(seconds, 8 * size * (3 * size + width + 6 * count)))
    pieces = in_pieces(sets, size**2)
    shares = np.concatenate([_stacked_novelties(similarity.correlations_among(piece)) for piece in pieces])
    with np.errstate(divide="ignore"):
        log_dets = np.log(shares).sum(axis=1)
    if similarity.form.kind in (LINEAR, POLYNOMIAL, MATRIX):  # The others have a unit diagonal.
        log_dets += similarity.take(sets.ravel()).log_diagonal().reshape(sets.shape).sum(axis=1)
    delicate = np.flatnonzero(shares.min(axis=1, initial=1.0) < _SQUARING_REACH)
    if len(delicate):  # In 32 digits, or from the explicit features.
        each = 2e-4 + size**2 * (2e-7 + 2e-9 * size + 1e-8 * width)
        announce("Taking the determinants again", Cost(len(delicate) * each, 32 * size * (size + width)))
    for done, row in enumerate(delicate):
        report("probabilities", done, len(delicate))
        log_dets[row] = _log_det_pivoted(similarity.take(sets[row]))
    return np.asarray(log_dets)


def _log_det_pivoted(part: Similarity) -> float:
    if GAUSSIAN <= part.form.kind <= LAPLACIAN:
        return long_log_det(part)
    everything = np.arange(part.n_items)
    if explicit_width(part.form) * part.n_items < 1e7:
        factor = Factor(explicit_form(part.take(np.flatnonzero(part.form.rows >= 0)).form), None)
        whole = 0, factor.n_items
        _, log_pivots, _ = eliminate(factor.directions(*whole), factor.log_weights(*whole), part.floor)
        return 2 * float(log_pivots.sum()) if len(log_pivots) == factor.n_items else -math.inf
    roots = pivoted_triangle(part.correlations(everything, everything), NUMERICAL_ZERO)[0].diagonal()
    return float(2 * np.log(roots).sum() + part.log_diagonal().sum()) if len(roots) == part.n_items else -math.inf


def log_dets_spectrum(spectrum: Spectrum, sets: Indices, *, whole_samples: bool = True) -> Floats:
    """`log_det_spectrum` for each row of `sets`. A missing item, -1, is left out."""
    (count, size), log_dets = sets.shape, np.empty(len(sets))
    announce("Taking the determinants", Cost(count * (2e-4 + spectrum.rank * size * (6e-8 + 1e-9 * size))))
    for row, items in enumerate(sets):
        report("probabilities", row, count)
        log_dets[row] = log_det_spectrum(spectrum, items[items >= 0], whole_sample=whole_samples)
    return log_dets


def log_det_spectrum(spectrum: Spectrum, items: Indices, *, whole_sample: bool = True) -> float:
    """log det L[items, items], in O(r m²). A `whole_sample` must use up all the infinite eigenvalues."""
    rows = spectrum.rows(items)
    sizes = np.abs(rows).max(axis=1, initial=0.0)
    if not sizes.all():
        return -math.inf
    rows /= sizes[:, None]
    rows[:, : spectrum.n_certain][np.abs(rows[:, : spectrum.n_certain]) < 1e-12] = 0.0
    factor, whole = Factor.of_rows(rows.T, frozen(spectrum.log_values / 2)), (0, spectrum.rank)
    multipliers, log_pivots, _ = eliminate(factor.directions(*whole), factor.log_weights(*whole), 1e-22)
    certain = spectrum.n_certain if whole_sample else 0
    if len(log_pivots) < len(items) or np.count_nonzero(log_pivots > CERTAIN / 5) < certain:
        return -math.inf
    return float(2 * (log_pivots.sum() + np.log(sizes).sum()) + np.linalg.slogdet(multipliers.T @ multipliers)[1])


def weighted_determinants(rows: Floats, eigenvalues: np.ndarray) -> np.ndarray:
    """det (R diag(k) Rᵀ), shape (s, z), for each R in `rows` (s, m, r) and each complex k in `eigenvalues` (z, r)."""
    size = rows.shape[1]
    if size > _FEW_ITEMS:
        kernels = ((rows * k.real) @ rows.mT + 1j * ((rows * k.imag) @ rows.mT) for k in eigenvalues)
        return np.column_stack([np.linalg.det(kernel) for kernel in kernels])
    parts = np.ascontiguousarray(eigenvalues.T, np.complex128).view(np.float64)
    entries = (_pair_products(frozen(rows)) @ parts).view(np.complex128)
    return _packed_determinants(entries.reshape(len(rows), -1, len(eigenvalues)), size)


@compiled
def _pair_products(rows: Floats) -> Floats:
    """R_a R_b, entry by entry, for each R and each b <= a."""
    count, size, rank = rows.shape
    products, pair = np.empty((count * size * (size + 1) // 2, rank)), 0
    for k in range(count):
        for a in range(size):
            for b in range(a + 1):
                for j in range(rank):
                    products[pair, j] = rows[k, a, j] * rows[k, b, j]
                pair += 1
    return products


@compiled
def _packed_determinants(entries: np.ndarray, size: int) -> np.ndarray:
    """Of the symmetric matrices whose lower triangles are `entries[k, :, z]`. A LAPACK call each costs more."""
    result, matrix = np.empty((len(entries), entries.shape[2]), np.complex128), np.empty((size, size), np.complex128)
    for k in range(len(entries)):
        for z in range(entries.shape[2]):
            for a in range(size):
                for b in range(a + 1):
                    matrix[a, b] = matrix[b, a] = entries[k, a * (a + 1) // 2 + b, z]
            result[k, z] = _determinant(matrix)
    return result


@inlined_strictly
def _determinant(matrix: np.ndarray) -> complex:
    """By elimination with partial pivoting. Overwrites `matrix`."""
    size, product = len(matrix), 1 + 0j
    for step in range(size):
        best, largest = step, 0.0
        for row in range(step, size):
            magnitude = abs(matrix[row, step].real) + abs(matrix[row, step].imag)
            if magnitude > largest:
                best, largest = row, magnitude
        if largest < TINY:
            return 0j
        pivot = matrix[best, step]
        product *= pivot if best == step else -pivot
        inverse = 1 / pivot
        for column in range(step, size):
            matrix[step, column], matrix[best, column] = matrix[best, column], matrix[step, column]
        for row in range(step + 1, size):
            share = matrix[row, step] * inverse
            for column in range(step + 1, size):
                matrix[row, column] -= share * matrix[step, column]
    return product
