"""Exact projection DPP sampling by accept-reject (Barthelmé, Tremblay and Amblard, AISTATS 2023, algorithm 2).

An item is proposed by its leverage ‖U_iJ‖² and accepted with the share of it that lies outside the span of the items
taken so far. A draw takes about m log m proposals and O(m³) arithmetic, whatever the number of items.
"""

import math

import numpy as np

from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiled import compiled, vectorised
from dppserve.runtime.streams import Stream, new_stream, uniform
from dppserve.spectra.eigenvector_choice import select
from dppserve.spectra.spectrum import ROWS_PER_ENTRY

# A smaller share of an item's leverage is rounding error: the item is in the span already.
LEAST_SHARE = 1e-13


@compiled
def propose(vectors: Floats, cumulative: Floats, column: int, stream: Stream) -> int:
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
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if table[middle] <= target else (low, middle)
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
def draw_projection(vectors: Floats, cumulative: Floats, columns: Indices, stream: Stream, sample: Indices) -> None:
    """Write one draw of the projection DPP on vectors[:, columns] into `sample`, in increasing order."""
    complete_projection(vectors, cumulative, columns, columns[:0], stream, sample)


@compiled
def complete_projection(
    vectors: Floats, cumulative: Floats, columns: Indices, given: Indices, stream: Stream, sample: Indices
) -> None:
    """`draw_projection` for the other items of a sample that holds those `given`."""
    size = len(columns)
    basis, row, coordinates = np.zeros((size, size)), np.empty(size), np.empty(size)
    for k in range(size):
        basis[k, k] = 1.0
    taken = -len(given)
    while len(given) + taken < size:
        left = size - len(given) - taken
        item = given[taken] if taken < 0 else propose(vectors, cumulative, columns[int(uniform(stream) * size)], stream)
        leverage = 0.0
        for k in range(size):
            row[k] = vectors[item, columns[k]]
            leverage += row[k] * row[k]
        residual = _project(basis, left, row, coordinates)
        if taken < 0:
            _drop_direction(basis, left, coordinates, residual, row)
            taken += 1
        elif residual > max(uniform(stream), LEAST_SHARE) * leverage:
            _drop_direction(basis, left, coordinates, residual, row)
            place = taken
            while place and sample[place - 1] > item:
                sample[place] = sample[place - 1]
                place -= 1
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
        draw_projection(vectors, cumulative, chosen[:count], stream, items[end:])
        end += count
        ends[index - start] = end
    return items, ends
