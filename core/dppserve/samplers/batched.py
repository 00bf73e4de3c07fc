"""The accept-reject sampler of `projection`, with proposals handled in batches by matrix products.

It serves large samples, and conditioned spectra, which have no tables of their own: those propose by the leverage of
the spectrum they came from, which bounds theirs. The law is the same, and exact.
"""

import math

import numpy as np

from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiled import compiled, vectorised
from dppserve.runtime.streams import Stream, uniform
from dppserve.samplers.projection import LEAST_SHARE, propose
from dppserve.spectra.spectrum import Spectrum

_MOST_PER_ROUND = 256
_ALL_IN_ONE_ROUND = 24


def draw_batched(spectrum: Spectrum, columns: Indices, stream: Stream) -> Indices:
    """One sorted draw of the projection DPP on the eigenvectors `columns`."""
    rotation = None if spectrum.rotation is None else spectrum.rotation[:, columns]
    proposing = columns if rotation is None else np.arange(len(rotation))
    stretch = 1.0 if rotation is None or not len(columns) else _stretch(rotation)
    basis = rotation  # of what the items taken so far do not span; None stands for the identity
    sample, left = [np.empty(0, np.int64)], len(columns)
    while left:
        wanted = left if left <= _ALL_IN_ONE_ROUND else min(left // 2, _MOST_PER_ROUND)
        count = math.ceil(1.1 * stretch * len(proposing) * math.log((left + 0.5) / (left - wanted + 0.5)))
        items, rows, thresholds = _propose_batch(spectrum.vectors, spectrum.cumulative, proposing, count, stream)
        thresholds *= stretch
        if len(spectrum.removed):
            thresholds[np.isin(items, spectrum.removed)] = np.inf
        rows = rows if basis is None else rows @ basis
        hopeful = np.flatnonzero(np.einsum("ij,ij->i", rows, rows) > thresholds)
        rows = rows[hopeful]
        accepted = _accept_in_turn(rows @ rows.T, thresholds[hopeful], left)
        sample.append(items[hopeful[accepted]])
        left -= len(accepted)
        if left and len(accepted):
            basis = _complement(basis, rows[accepted])
    return np.sort(np.concatenate(sample))


def _stretch(rotation: Floats) -> float:
    """A bound on ‖u R‖² / ‖u‖². That is ‖RᵀR‖₂, which is at most 1 + ‖RᵀR - I‖ in the Frobenius norm."""
    excess = rotation.T @ rotation - np.eye(rotation.shape[1])
    return 1.0 + float(np.linalg.norm(excess))


def _complement(basis: Floats | None, taken: Floats) -> Floats:
    """The (r, k - a) part of `basis` (r, k) orthogonal to `taken` (a, k), by Householder steps applied as one."""
    count = len(taken)
    packed, factors = np.linalg.qr(taken.T, mode="raw")
    mirrors = np.triu(packed, 1)
    np.fill_diagonal(mirrors, 1.0)
    coupling = np.triu(mirrors @ mirrors.T, 1) * factors[:, None] + np.eye(count)
    change = np.linalg.solve(coupling, mirrors[:, count:] * factors[:, None])
    if basis is None:
        return np.eye(taken.shape[1])[:, count:] - mirrors.T @ change
    return basis[:, count:] - (basis @ mirrors.T) @ change


@compiled
def _propose_batch(
    vectors: Floats, cumulative: Floats, columns: Indices, count: int, stream: Stream
) -> tuple[Indices, Floats, Floats]:
    """Proposed items, their rows, and the squared residual that each must exceed to be accepted."""
    items, rows, thresholds = np.empty(count, np.int64), np.empty((count, len(columns))), np.empty(count)
    for b in range(count):
        items[b] = propose(vectors, cumulative, columns[int(uniform(stream) * len(columns))], stream)
    for b in range(count):
        source, row = vectors[items[b]], rows[b]
        for k in range(len(columns)):
            row[k] = source[columns[k]]
        thresholds[b] = max(uniform(stream), LEAST_SHARE) * _prefix_dot(row, row, len(row))
    return items, rows, thresholds


@vectorised
def _prefix_dot(a: Floats, b: Floats, count: int) -> float:
    total = 0.0
    for k in range(count):
        total += a[k] * b[k]
    return total


@compiled
def _accept_in_turn(gram: Floats, thresholds: Floats, most: int) -> Indices:
    """Go through the batch in order, growing the Cholesky factor of the accepted items' Gram matrix."""
    most = min(most, len(gram))
    triangle, accepted, count = np.empty((most, most)), np.empty(most, np.int64), 0
    for b in range(len(gram)):
        row, residual = triangle[count], gram[b, b]
        for k in range(count):
            row[k] = (gram[b, accepted[k]] - _prefix_dot(row, triangle[k], k)) / triangle[k, k]
            residual -= row[k] * row[k]
        if residual > thresholds[b]:
            row[count], accepted[count] = math.sqrt(residual), b
            count += 1
            if count == most:
                break
    return accepted[:count]
