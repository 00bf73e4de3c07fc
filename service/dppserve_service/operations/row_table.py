"""A hash table over a request's row numbers, for finding repeats and positions without a dict of its ids."""

import numpy as np

from dppserve.runtime import Indices, compiled, inlined_strictly

_NO_ROWS = np.empty(0, np.int64)
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


def are_known_and_distinct(rows: Indices) -> bool:
    """Whether `rows` holds no repeat and no -1."""
    return _find(rows, _NO_ROWS, _NO_ROWS)


def first_places(wanted: Indices, rows: Indices) -> Indices:
    """Where each of `wanted` first stands in `rows`, or -1, as for row -1. In time linear in both."""
    _find(wanted, rows, places := np.empty(len(wanted), np.int64))
    return places


@compiled
def _find(wanted: Indices, rows: Indices, places: Indices) -> bool:
    """Fill `places`, unless it is empty, and say whether `wanted` are known and distinct."""
    bits = 8
    while 1 << bits < 4 * len(wanted):
        bits += 1
    keys, are_distinct = np.zeros(1 << bits, np.int64), True
    for row in wanted:
        slot = _slot_of(keys, bits, row)
        are_distinct &= row >= 0 and not keys[slot]
        keys[slot] = row + 1
    firsts = np.zeros(len(keys) if len(places) else 0, np.int64)
    for place in range(len(rows) - 1 if len(places) else -1, -1, -1):
        firsts[_slot_of(keys, bits, rows[place])] = place + 1
    for k in range(len(places)):
        places[k] = firsts[_slot_of(keys, bits, wanted[k])] - 1 if wanted[k] >= 0 else -1
    return are_distinct


@inlined_strictly
def _slot_of(keys: Indices, bits: int, row: int) -> int:
    """The slot that holds `row` + 1, or else the free one where it would go."""
    slot = np.int64(np.uint64(row) * _GOLDEN_RATIO >> np.uint64(64 - bits))
    while keys[slot] and keys[slot] != row + 1:
        slot = (slot + 1) & (len(keys) - 1)
    return int(slot)
