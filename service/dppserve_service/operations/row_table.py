"""A hash table over a request's row numbers, for finding repeats and positions without a dict of its ids."""

import numpy as np

from dppserve.runtime import Indices, compiled, inlined_strictly

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


@compiled
def first_places(wanted: Indices, rows: Indices) -> tuple[Indices, bool]:
    """Where each of `wanted` first stands in `rows`, or -1; and whether `wanted` holds no repeat and no -1.

    Row -1 is never found. The time is linear in both lengths, and the memory in that of `wanted`.
    """
    bits = 8
    while 1 << bits < 4 * len(wanted):
        bits += 1
    keys, slots, are_distinct = np.zeros(1 << bits, np.int64), np.empty(len(wanted), np.int64), True
    for k, row in enumerate(wanted):
        slot = slots[k] = _slot_of(keys, bits, row)
        are_distinct &= row >= 0 and not keys[slot]
        keys[slot] = row + 1
    places = np.zeros(len(keys) if len(rows) else 0, np.int64)
    for place in range(len(rows) - 1, -1, -1):
        places[_slot_of(keys, bits, rows[place])] = place + 1
    for k, row in enumerate(wanted):
        slots[k] = places[slots[k]] - 1 if len(rows) and row >= 0 else -1
    return slots, are_distinct


@inlined_strictly
def _slot_of(keys: Indices, bits: int, row: int) -> int:
    """The slot that holds `row` + 1, or else the free one where it would go."""
    slot = np.int64(np.uint64(row) * _GOLDEN_RATIO >> np.uint64(64 - bits))
    while keys[slot] and keys[slot] != row + 1:
        slot = (slot + 1) & (len(keys) - 1)
    return int(slot)
