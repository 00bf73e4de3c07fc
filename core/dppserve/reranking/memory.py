"""The items Y that novelty is measured against, as a Cholesky factor that can gain and lose members.

An item's residual is det C_{Y+i} / det C_Y, on the unit-diagonal similarity C. Each item keeps its row of the factor
against the first `depth` members only, and catches up when asked. Residuals only fall as Y grows, so one that is behind
is an upper bound. Where the kernel is a dot product and members never leave one by one, Y's orthonormal directions are
kept too: an entry of a row is then a single projection.
"""

import math
from typing import NamedTuple

import numpy as np

from dppserve.kernels.entries import HUGE, TINY, Form, correlation, dot, length
from dppserve.reranking.directions import add_direction, four_dots, new_directions
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiled import compiled, inlined_strictly, lean

THRESHOLD = 1e-5
ROW_BYTES = 256 << 20
SIZE, TOUCHED = range(2)


class Memory(NamedTuple):
    """Y, and the items that have been measured against it, in the order of their slots."""

    form: Form
    rank: int  # Y explains every item once it has this many members.
    counts: Indices  # At SIZE the members of Y, at TOUCHED the slots in use.
    members: Indices
    member_lengths: Floats
    factor: Floats  # Lower triangular, with reciprocals on the diagonal.
    directions: Floats  # No rows if they are not kept.
    turns: Floats  # Cosines and sines of the rotations that take a member out.
    slots: Indices  # Each item's slot, or -1.
    items: Indices
    depths: Indices
    lengths: Floats
    residuals: Floats
    rows: Floats  # Slots from the last row on share that row, and start afresh each time.


@compiled
def new_memory(form: Form, rank: int, most: int, n_directions: int) -> Memory:
    """An empty Y with room for `most` members."""
    n = len(form.rows)
    numbers, reals = np.empty(3 * n + most + 2, np.int64), np.empty(2 * n + most)
    for i in range(n + 2):
        numbers[i] = 0 if i < 2 else -1
    kept = min(n + 1, ROW_BYTES // (8 * max(most, 1)) + 2)
    return Memory(
        form,
        rank,
        numbers[:2],
        numbers[3 * n + 2 :],
        reals[2 * n :],
        np.empty((most, most)),
        new_directions(n_directions, form.data.shape[1], np.float64),
        np.empty((most, 2)),
        numbers[2 : n + 2],
        numbers[n + 2 : 2 * n + 2],
        numbers[2 * n + 2 : 3 * n + 2],
        reals[:n],
        reals[n : 2 * n],
        np.empty((kept, most)),
    )


@inlined_strictly
def residual(memory: Memory, item: int, floor: float) -> float:
    """The item's residual; or, as soon as it is known to be below `floor`, an upper bound that is below it too."""
    if memory.form.rows[item] < 0:
        return 1.0
    size = memory.counts[SIZE]
    if size >= memory.rank:
        return 0.0
    slot = memory.slots[item]
    if slot < 0:
        slot = memory.slots[item] = memory.counts[TOUCHED]
        memory.counts[TOUCHED] += 1
        memory.items[slot], memory.depths[slot] = item, 0
        memory.lengths[slot] = length(memory.form, item)
        memory.residuals[slot] = 1.0 if memory.lengths[slot] > 0 else 0.0
    depth, left, own = memory.depths[slot], memory.residuals[slot], memory.lengths[slot]
    row = memory.rows[min(slot, len(memory.rows) - 1)]
    if len(memory.directions) and TINY < own < HUGE:
        features, scale = memory.form.data[memory.form.rows[item]], 1 / own
        while depth < size and left >= floor:
            for entry in four_dots(features, memory.directions, depth, size):
                if depth < size:
                    row[depth] = entry * scale
                    left -= row[depth] * row[depth]
                    depth += 1
    while depth < size and left >= floor:
        entry = correlation(memory.form, item, memory.members[depth], own, memory.member_lengths[depth])
        row[depth] = (entry - dot(row[:depth], memory.factor[depth])) * memory.factor[depth, depth]
        left -= row[depth] * row[depth]
        depth += 1
    if slot < len(memory.rows) - 1:
        memory.depths[slot], memory.residuals[slot] = depth, left
    return left


@inlined_strictly
def admit(memory: Memory, item: int, rough_directions: Floats) -> bool:
    """Add the item to Y, unless it is below the threshold, or missing and so unlike everything anyway.

    Its direction is also copied to `rough_directions`, if that has rows.
    """
    left = residual(memory, item, THRESHOLD)
    if left < THRESHOLD or memory.form.rows[item] < 0 or memory.counts[SIZE] == len(memory.members):
        return False
    size, slot = memory.counts[SIZE], memory.slots[item]
    row = memory.rows[min(slot, len(memory.rows) - 1)]
    for k in range(size):
        memory.factor[size, k] = row[k]
    memory.factor[size, size] = 1 / math.sqrt(left)
    memory.members[size], memory.member_lengths[size] = item, memory.lengths[slot]
    if len(memory.directions):
        features = memory.form.data[memory.form.rows[item]]
        add_direction(
            memory.directions, rough_directions, features, memory.lengths[slot], memory.factor[size, : size + 1]
        )
    memory.counts[SIZE] += 1
    return True


@lean
def forget(memory: Memory, item: int) -> None:
    """Take a member out of Y by Givens rotations, in O(|Y|) for each member and each slot."""
    first = 0
    while memory.members[first] != item:
        first += 1
    memory.counts[SIZE] -= 1
    for j in range(first, memory.counts[SIZE]):
        row = memory.factor[j + 1]
        freed, diagonal = _rotate(row, memory.turns, first, j + 1), 1 / row[j + 1]
        row[j] = 1 / math.sqrt(freed * freed + diagonal * diagonal)
        memory.turns[j, 0], memory.turns[j, 1] = freed * row[j], diagonal * row[j]
        for k in range(j + 1):
            memory.factor[j, k] = row[k]
        memory.members[j], memory.member_lengths[j] = memory.members[j + 1], memory.member_lengths[j + 1]
    for slot in range(memory.counts[TOUCHED]):
        if memory.depths[slot] > first:
            freed = _rotate(memory.rows[slot], memory.turns, first, memory.depths[slot])
            memory.residuals[slot] += freed * freed
            memory.depths[slot] -= 1


@lean
def _rotate(row: Floats, turns: Floats, first: int, depth: int) -> float:
    """Turn row[first:depth] into one entry fewer, and return the entry that is left over."""
    carry = row[first]
    for j in range(first, depth - 1):
        following = row[j + 1]
        row[j] = turns[j, 0] * carry + turns[j, 1] * following
        carry = turns[j, 0] * following - turns[j, 1] * carry
    return carry


@lean
def empty(memory: Memory) -> None:
    """Take every member out of Y."""
    for slot in range(memory.counts[TOUCHED]):
        memory.slots[memory.items[slot]] = -1
    memory.counts[SIZE] = memory.counts[TOUCHED] = 0
