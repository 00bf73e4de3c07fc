"""An item's residual: det C_{Y+i} / det C_Y, for the unit-diagonal similarity C and the members Y of a `Basis`.

Each card keeps its row of the Cholesky factor against the first `depth` members only, and catches up when asked.
Residuals only fall as Y grows, so one that is behind is an upper bound.
"""

import math

import numpy as np

from dppserve.kernels.entries import HUGE, TINY, dot
from dppserve.reranking.pairs import alike, card_of, length_of
from dppserve.reranking.state import Basis, Pairs, Record
from dppserve.runtime.arrays import Floats
from dppserve.runtime.compiling import compiled, inlined, inlined_strictly, lean, lean_vectorised

# An item whose residual is below this adds nothing to Y.
THRESHOLD = 1e-5
ROW_BYTES = 256 << 20


@compiled
def new_basis(n_items: int, rank: int, most: int, dimension: int) -> Basis:
    """An empty Y with room for `most` members, and for their directions unless `dimension` is 0."""
    count, width = most if dimension else 0, (dimension + 7) & -8
    room = np.empty(count * width + 8)
    first = (-room.ctypes.data & 63) // 8  # Each direction starts a cache line.
    directions = room[first : first + count * width].reshape(count, width)
    rows = np.empty((min(n_items + 1, ROW_BYTES // (8 * max(most, 1)) + 2), most))
    return Basis(rank, np.empty(most, np.int64), np.empty((most, most)), directions, np.empty((most, 2)), rows)


@inlined_strictly
def residual(pairs: Pairs, basis: Basis, card: Record, floor: float) -> float:
    """The residual of an item with a vector; or, once it is known to be below `floor`, an upper bound that is too."""
    size, number = pairs.run.n_members, pairs.card_numbers[card.item]
    if size >= basis.rank:
        return 0.0
    depth, left, row = card.depth, card.residual, basis.rows[min(number, len(basis.rows) - 1)]
    if len(basis.directions) and TINY < card.length < HUGE:
        source, scale = card.row, 1 / card.length
        while depth < size and left >= floor:
            if len(pairs.single):
                products = _four_dots(pairs.single[source], basis.directions, depth, size)
            else:
                products = _four_dots(pairs.double[source], basis.directions, depth, size)
            for k in range(min(4, size - depth)):
                row[depth] = products[k] * scale
                left -= row[depth] * row[depth]
                depth += 1
    while depth < size and left >= floor:
        entry = alike(pairs, card, pairs.cards[basis.members[depth]])
        row[depth] = (entry - dot(row[:depth], basis.factor[depth])) * basis.factor[depth, depth]
        left -= row[depth] * row[depth]
        depth += 1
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
        _subtract_projections(new, basis.directions, own[:size], length)
        scale = own[size] / length
        for k in range(len(new)):
            new[k] *= scale
    pairs.run.n_members += 1
    return True


@inlined
def _four_rows(directions: Floats, first: int, size: int) -> tuple[Floats, Floats, Floats, Floats]:
    """The last direction stands in for those past `size`. Unsigned indices need no test for being negative."""
    second, third, fourth = min(first + 1, size - 1), min(first + 2, size - 1), min(first + 3, size - 1)
    return (
        directions[np.uint64(first)],
        directions[np.uint64(second)],
        directions[np.uint64(third)],
        directions[np.uint64(fourth)],
    )


@inlined
def _four_dots(x: Floats, directions: Floats, first: int, size: int) -> tuple[float, float, float, float]:
    """x times four directions from `first` on, for one reading of x."""
    a = b = c = d = 0.0
    p, q, r, s = _four_rows(directions, first, size)
    for k in range(len(x)):
        a += x[k] * p[k]
        b += x[k] * q[k]
        c += x[k] * r[k]
        d += x[k] * s[k]
    return a, b, c, d


@lean_vectorised
def _subtract_projections(x: Floats, directions: Floats, row: Floats, length: float) -> None:
    """x -= length · Σ row[j] directions[j], four directions at a time."""
    size = len(row)
    for j in range(0, size, 4):
        p, q, r, s = _four_rows(directions, j, size)
        a, b = row[j] * length, row[j + 1] * length if j + 1 < size else 0.0
        c, d = row[j + 2] * length if j + 2 < size else 0.0, row[j + 3] * length if j + 3 < size else 0.0
        for k in range(len(x)):
            x[k] -= a * p[k] + b * q[k] + c * r[k] + d * s[k]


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
