"""A DPP given by its marginal kernel K, whose L has the eigenvalues p / (1 - p)."""

import math
from dataclasses import replace

import numpy as np

from dppserve.errors import ImpossibleConditionError, InvalidKernelError
from dppserve.kernels import Kernel, Similarity
from dppserve.kernels.matrices import precision, repair_cost, require_square, symmetrise
from dppserve.linalg.cholesky import call_fortran, factorise
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.cost import announce
from dppserve.spectra.decomposition import decompose, require_affordable
from dppserve.spectra.spectrum import CERTAIN, Spectrum

_NOISE = 1e-13
# Larger samples are better drawn from eigenvectors.
_LARGEST_MEAN_SIZE = 50
# Rounding moves the law by about 1e-16 tr (I + L).
_LARGEST_TRACE = 1e7


def marginal_triangle(matrix: Floats) -> Floats | None:
    """In its lower half, the Cholesky factor of I + L = (I - K)⁻¹ on the items from last to first.

    It takes a quarter of a spectrum's time. None unless K needs no repair and has small samples.
    """
    require_square(matrix, "marginal_kernel")
    if not len(matrix) or matrix.trace() > _LARGEST_MEAN_SIZE:
        return None
    announce("Checking marginal_kernel", repair_cost(n := len(matrix)))
    symmetric, notes = symmetrise(matrix, np.ones(n), "marginal_kernel")
    rest = -symmetric
    rest.flat[:: n + 1] += 1.0
    symmetric.flat[:: n + 1] += _NOISE
    if notes or not (factorise(rest) and factorise(symmetric)):
        return None
    call_fortran("lapack", "dtrtri", b"U", b"N", n, rest, n, 0)
    triangle = frozen(rest.T[::-1, ::-1])  # Its other half holds entries of K, which add little to the sum.
    return triangle if np.vdot(triangle, triangle) < _LARGEST_TRACE else None


def marginal_spectrum(matrix: Floats) -> Spectrum:
    """For K (n, n) with eigenvalues p in [0, 1], in O(n³). What rounding has moved outside is put back, with a note."""
    require_square(matrix, "marginal_kernel")
    require_affordable(len(matrix), len(matrix))
    ones = np.ones(len(matrix))
    symmetric, notes = symmetrise(matrix, ones, "marginal_kernel")
    chances, vectors = np.linalg.eigh(symmetric)
    outside = max(-chances.min(initial=0.0), chances.max(initial=0.0) - 1)
    if outside > _NOISE:
        if outside > 4 * math.sqrt(len(matrix)) * precision(matrix, ones):
            raise InvalidKernelError(
                f"marginal_kernel must have its eigenvalues in [0, 1], but they run from {chances[0]:.3g} to "
                f"{chances[-1]:.3g}. Send at least three decimals, or a likelihood kernel L as kernel_matrix."
            )
        notes += (
            f"marginal_kernel has eigenvalues up to {outside:.2g} outside [0, 1], which rounding explains; "
            "those about as close to 0 or 1 were set to it.",
        )
    margin = max(2 * outside, _NOISE * chances.max(initial=0.0))
    chances = np.where(chances <= margin, 0.0, np.where(chances >= 1 - margin, 1.0, chances))
    with np.errstate(divide="ignore"):
        return replace(Spectrum.of_eigenvectors(vectors, np.log(chances) - np.log1p(-chances)), notes=notes)


def similarity_of_spectrum(spectrum: Spectrum) -> Similarity:
    """The matrix L that has this spectrum, with exp(CERTAIN) for its infinite eigenvalues."""
    features = np.where(np.abs(spectrum.vectors) > _NOISE, spectrum.vectors, 0.0) * np.exp(spectrum.log_values / 2)
    return replace(Similarity.of_features(features, Kernel("linear")), kernel=None, notes=spectrum.notes)


def reweighted(spectrum: Spectrum, rows: Indices, log_quality: Floats | None) -> Spectrum:
    """The spectrum of a marginal kernel's L among `rows` (-1 if missing), with qualities."""
    certain = spectrum.n_certain
    allowed = (rows >= 0) & (True if log_quality is None else log_quality > -np.inf)
    left = spectrum.vectors[rows[allowed], :certain]
    if certain and (len(left) < certain or np.linalg.svd(left, full_matrices=False).S[-1] <= 1e-9):
        raise ImpossibleConditionError(
            "marginal_kernel has eigenvalues of 1, and none of its samples lies among the items left; exclude fewer."
        )
    if certain and log_quality is not None and np.ptp(log_quality[log_quality > -np.inf]) > CERTAIN / 5:
        raise InvalidKernelError(
            "marginal_kernel has eigenvalues of 1, which cannot be weighed against qualities or scores more than 40 "
            "orders of magnitude apart; raise diversity, or use include and exclude."
        )
    return replace(decompose(similarity_of_spectrum(spectrum).take(rows), log_quality), n_certain=certain)
