"""An item's residual: det C_{Y+i} / det C_Y, for the unit-diagonal similarity C and the members Y of a `Basis`.

Each card keeps its row of the Cholesky factor against the first `depth` members only, and catches up when asked.
Residuals only fall as Y grows, so one that is behind is an upper bound.
"""

import math

import numpy as np

from dppserve.kernels.entries import HUGE, TINY, dot
from dppserve.linalg.dots import add_rows, four_dots
from dppserve.reranking.pairs import blended, by_kernel, card_of, length_of
from dppserve.reranking.state import Basis, Pairs, Record
from dppserve.runtime.arrays import Floats
from dppserve.runtime.compiling import compiled, inlined_strictly, lean

# An item whose residual is below this adds nothing to Y.
THRESHOLD = 1e-5
ROW_BYTES = 256 << 20


@compiled
def new_basis(n_items: int, rank: int, most: int, dimension: int, is_orthonormal: bool) -> Basis:
    """An empty Y with room for `most` members, and for their directions unless `dimension` is 0."""
    count, width = most if dimension else 0, (dimension + 7) & -8
    room = np.empty(count * width + 8)
    first = (-room.ctypes.data & 63) // 8  # Each direction starts a cache line.
    directions = room[first : first + count * width].reshape(count, width)
    rows = np.empty((min(n_items + 1, ROW_BYTES // (8 * max(most, 1)) + 2), most))
    members, factor, turns = np.empty(most, np.int64), np.empty((most, most)), np.empty((most, 2))
    return Basis(rank, members, factor, directions, is_orthonormal, turns, rows)


@inlined_strictly
def residual(pairs: Pairs, basis: Basis, card: Record, floor: float) -> float:
    """The residual of an item with a vector; or, once it is known to be below `floor`, an upper bound that is too."""
    size, number = pairs.run.n_members, pairs.card_numbers[card.item]
    if size >= basis.rank:
        return 0.0
    depth, left, row = card.depth, card.residual, basis.rows[min(number, len(basis.rows) - 1)]
    by_directions = len(basis.directions) > 0 and TINY < card.length < HUGE
    while depth < size and left >= floor:
        count, scale = min(4, size - depth) if by_directions else 1, 1 / card.length if by_directions else 1.0
        if not by_directions:
            products = by_kernel(pairs, card, pairs.cards[basis.members[depth]]), 0.0, 0.0, 0.0
        elif len(pairs.double):
            products = four_dots(pairs.double[card.row], basis.directions, depth, size)
        elif count > 1:
            products = four_dots(pairs.single[card.row], basis.directions, depth, size)
        else:
            products = dot(pairs.single[card.row], basis.directions[depth]), 0.0, 0.0, 0.0
        for k in range(count):
            entry = products[k] * scale
            if len(pairs.blends):
                entry = blended(pairs, card, pairs.cards[basis.members[depth]], entry)
            if not (by_directions and basis.is_orthonormal):
                entry = (entry - dot(row[:depth], basis.factor[depth])) * basis.factor[depth, depth]
            row[depth], left, depth = entry, left - entry * entry, depth + 1
    if number < len(basis.rows) - 1:
        card.depth, card.residual = depth, left
    return left


@lean
def residual_of(pairs: Pairs, basis: Basis, item: int) -> float:
    """The residual of any item; 1 if it has no vector."""
    if pairs.rows[item] < 0:
        return 1.0
    card = card_of(pairs, item)
    return max(residual(pairs, basis, card, 0.0), 0.0) if length_of(pairs, card) else 0.0


@lean
def admit(pairs: Pairs, basis: Basis, item: int) -> bool:
    """Add the item to Y, unless it would add nothing."""
    size = pairs.run.n_members
    if item < 0 or pairs.rows[item] < 0 or size == len(basis.members):
        return False
    left, number = residual_of(pairs, basis, item), pairs.card_numbers[item]
    if left < THRESHOLD:
        return False
    row, own = basis.rows[min(number, len(basis.rows) - 1)], basis.factor[size, : size + 1]
    for k in range(size):
        own[k] = row[k]
    own[size], basis.members[size] = 1 / math.sqrt(left), number
    if len(basis.directions):
        source, length, new = pairs.rows[item], pairs.cards[number].length, basis.directions[size]
        scale = 1.0 if TINY < length < HUGE else 2.0**600 if length < 1 else 2.0**-600
        for k in range(pairs.single.shape[1]):
            new[k] = pairs.single[source, k] * scale
        for k in range(pairs.double.shape[1]):
            new[k] = pairs.double[source, k] * scale
        new = new[: pairs.single.shape[1] + pairs.double.shape[1]]
        length = length if scale == 1 else math.sqrt(dot(new, new))  # So far out, `length` had lost digits.
        if basis.is_orthonormal:
            add_rows(new, basis.directions, own[:size], -length)
        scale = (own[size] if basis.is_orthonormal else 1.0) / length
        for k in range(len(new)):
            new[k] *= scale
    pairs.run.n_members += 1
    return True


@lean
def forget(pairs: Pairs, basis: Basis, item: int) -> None:
    """Take a member out of Y by Givens rotations, in O(|Y|) for each member and each card."""
    first = 0
    while basis.members[first] != pairs.card_numbers[item]:
        first += 1
    pairs.run.n_members -= 1
    for j in range(first, pairs.run.n_members):
        row = basis.factor[j + 1]
        freed, diagonal = _rotate(row, basis.turns, first, j + 1), 1 / row[j + 1]
        row[j] = 1 / math.sqrt(freed * freed + diagonal * diagonal)
        basis.turns[j, 0], basis.turns[j, 1] = freed * row[j], diagonal * row[j]
        for k in range(j + 1):
            basis.factor[j, k] = row[k]
        basis.members[j] = basis.members[j + 1]
        for k in range(basis.directions.shape[1]):
            basis.directions[j, k] = basis.directions[j + 1, k]
    for number in range(pairs.run.n_cards):
        card = pairs.cards[number]
        if card.depth > first:
            freed = _rotate(basis.rows[number], basis.turns, first, card.depth)
            card.residual += freed * freed
            card.depth -= 1


@inlined_strictly
def _rotate(row: Floats, turns: Floats, first: int, depth: int) -> float:
    """Turn row[first:depth] into one entry fewer, and return the entry that is left over."""
    carry = row[first]
    for j in range(first, depth - 1):
        following = row[j + 1]
        row[j] = turns[j, 0] * carry + turns[j, 1] * following
        carry = turns[j, 0] * following - turns[j, 1] * carry
    return carry


@inlined_strictly
def forget_all(pairs: Pairs) -> None:
    """Take every member out of Y."""
    pairs.run.n_members = 0
    for card in pairs.cards[: pairs.run.n_cards]:
        card.depth, card.residual = 0, 1.0 if card.length else 0.0
