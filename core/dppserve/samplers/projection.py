"""Exact projection DPP sampling by accept-reject (Barthelmé, Tremblay and Amblard, AISTATS 2023, algorithm 2).

An item is proposed by its leverage ‖U_iJ‖² and accepted with the share of it that lies outside the span of the items
taken so far. A draw takes about m log m proposals and O(m³) arithmetic, whatever the number of items.

`draw_batched` handles the proposals in batches, by matrix products. It serves large samples, and conditioned spectra,
which have no tables of their own: those propose by the leverage of the spectrum they came from, which bounds theirs.
"""

import math

import numpy as np

from dppserve.kernels.entries import dot
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import compiled, vectorised
from dppserve.runtime.streams import Stream, first_above, new_stream, uniform
from dppserve.spectra.eigenvector_choice import select
from dppserve.spectra.spectrum import ROWS_PER_ENTRY, Spectrum

# A smaller share of an item's leverage is rounding error: the item is in the span already.
_LEAST_SHARE = 1e-13
_MOST_PER_ROUND = 256
_ALL_IN_ONE_ROUND = 24


@compiled
def _propose(vectors: Floats, cumulative: Floats, column: int, stream: Stream) -> int:
    """An item i, with probability vectors[i, column]²."""
    table = cumulative[column]
    share = uniform(stream)
    target = share * table[-1]
    # Most tables are nearly straight lines, so the search widens from a guess and touches little memory.
    low = high = int(share * len(table))
    reach = 8
    while low > 0 and table[low - 1] > target:
        high, low, reach = low - 1, max(low - reach, 0), 2 * reach
    while high < len(table) - 1 and table[high] <= target:
        low, high, reach = high + 1, min(high + reach, len(table) - 1), 2 * reach
    low = first_above(table, low, high, target)
    total = table[low - 1] if low else 0.0
    item = first = low * ROWS_PER_ENTRY
    for i in range(first, min(first + ROWS_PER_ENTRY, len(vectors)) - 1):
        total += vectors[i, column] ** 2
        item += total <= target
    return item


@vectorised
def _project(basis: Floats, count: int, row: Floats, coordinates: Floats) -> float:
    """Write the row's coordinates in basis[:count], and return their squared length."""
    squared = 0.0
    for k in range(count):
        total = 0.0
        for j in range(len(row)):
            total += basis[k, j] * row[j]
        coordinates[k] = total
        squared += total * total
    return squared


@vectorised
def _drop_direction(basis: Floats, count: int, coordinates: Floats, squared: float, work: Floats) -> None:
    """Reflect basis[:count] so that its last row points along `coordinates`, and the others span the rest."""
    norm = math.copysign(math.sqrt(squared), coordinates[count - 1])
    coordinates[count - 1] += norm
    for j in range(len(work)):
        work[j] = 0.0
    for k in range(count):
        weight = coordinates[k]
        for j in range(len(work)):
            work[j] += weight * basis[k, j]
    for k in range(count - 1):
        weight = coordinates[k] / (norm * coordinates[count - 1])
        for j in range(len(work)):
            basis[k, j] -= weight * work[j]


@compiled
def draw_projection(
    vectors: Floats, cumulative: Floats, columns: Indices, given: Indices, stream: Stream, sample: Indices
) -> None:
    """Write into `sample`, sorted, a draw of the projection DPP on vectors[:, columns], less the items `given`."""
    size = len(columns)
    basis, row, coordinates = np.zeros((size, size)), np.empty(size), np.empty(size)
    for k in range(size):
        basis[k, k] = 1.0
    taken = -len(given)
    while len(given) + taken < size:
        left = size - len(given) - taken
        item = (
            given[taken] if taken < 0 else _propose(vectors, cumulative, columns[int(uniform(stream) * size)], stream)
        )
        leverage = 0.0
        for k in range(size):
            row[k] = vectors[item, columns[k]]
            leverage += row[k] * row[k]
        residual = _project(basis, left, row, coordinates)
        if taken < 0 or residual > max(uniform(stream), _LEAST_SHARE) * leverage:
            _drop_direction(basis, left, coordinates, residual, row)
            place = taken
            while place > 0 and sample[place - 1] > item:
                sample[place] = sample[place - 1]
                place -= 1
            if taken >= 0:
                sample[place] = item
            taken += 1


@compiled
def draw_many(
    vectors: Floats, cumulative: Floats, chances: Floats, size: int, key: int, start: int, stop: int
) -> tuple[Indices, Indices]:
    """Samples number `start` to `stop`, each from its own stream: their items end to end, and where each one ends."""
    chosen, ends = np.empty(len(chances) + 1, np.int64), np.empty(stop - start, np.int64)
    items, end = np.empty((stop - start) * (size if size >= 0 else len(chances)), np.int64), 0
    for index in range(start, stop):
        stream = new_stream(key, index)
        count = select(chances, size, stream, chosen)
        draw_projection(vectors, cumulative, chosen[:count], chosen[:0], stream, items[end:])
        end += count
        ends[index - start] = end
    return items, ends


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
        items[b] = _propose(vectors, cumulative, columns[int(uniform(stream) * len(columns))], stream)
    for b in range(count):
        source, row = vectors[items[b]], rows[b]
        for k in range(len(columns)):
            row[k] = source[columns[k]]
        thresholds[b] = max(uniform(stream), _LEAST_SHARE) * dot(row, row)
    return items, rows, thresholds


@compiled
def _accept_in_turn(gram: Floats, thresholds: Floats, most: int) -> Indices:
    """Go through the batch in order, growing the Cholesky factor of the accepted items' Gram matrix."""
    most = min(most, len(gram))
    triangle, accepted, count = np.empty((most, most)), np.empty(most, np.int64), 0
    for b in range(len(gram)):
        row, residual = triangle[count], gram[b, b]
        for k in range(count):
            row[k] = (gram[b, accepted[k]] - dot(row[:k], triangle[k])) / triangle[k, k]
            residual -= row[k] * row[k]
        if residual > thresholds[b]:
            row[count], accepted[count] = math.sqrt(residual), b
            count += 1
            if count == most:
                break
    return accepted[:count]
