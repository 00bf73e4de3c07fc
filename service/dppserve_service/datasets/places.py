"""Compiled searches between the rows of a version and the places that its items keep for life. -1 stays -1."""

from typing import NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from dppserve.runtime import Indices, compiled, frozen, inlined_strictly, lean
from dppserve_service.datasets.hashing import Bytes, Slots, Work, home, probe

Firsts = NDArray[np.int32]
# A `Sorted` and an `IdIndex` as plain tuples, which Numba takes more quickly.
Keys = tuple[Indices, Firsts, int]
Table = tuple[Bytes, Indices, Slots, int]

_BUCKETS_A_KEY, _MOST_BUCKETS = 16, 1 << 16


class Sorted(NamedTuple):
    """Sorted keys >= 0. Those with `key >> shift == b` start at `firsts[b]`, so most searches end in one step."""

    keys: Indices
    firsts: Firsts
    shift: int

    @classmethod
    def of(cls, keys: Indices) -> "Sorted":
        """O(len(keys))."""
        largest = int(keys[-1]) if len(keys) else 0
        shift = (largest // min(_BUCKETS_A_KEY * len(keys) + 1, _MOST_BUCKETS)).bit_length()
        firsts = np.zeros((largest >> shift) + 2, np.int32)
        _fill_firsts(frozen(keys), firsts, shift)
        return cls(frozen(keys), firsts, shift)


@compiled
def places_of_rows(rows_after_removed: Indices, firsts: Firsts, shift: int, rows: Indices) -> Indices:
    """`rows_after_removed[k]` is the first row that follows the k-th removed place."""
    places = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        places[i] = rows[i] + _count_up_to(rows_after_removed, firsts, shift, rows[i])
    return places


@lean
def to_rows(removed: Indices, firsts: Firsts, shift: int, places: Indices) -> int:
    """Turn `places` into rows, with -1 for a removed one. Returns how many are then -1."""
    n_lacking = 0
    for i in range(len(places)):
        places[i] = _row_at(removed, firsts, shift, places[i])
        n_lacking += places[i] < 0
    return n_lacking


@lean
def find_lacking(table: Table, filled: Indices, removed: Keys, wanted: Bytes, work: Work, rows: Indices) -> int:
    """Look up each id whose row is -1 in the `table` of a layer with the places `filled`. Returns how many stay -1."""
    (text, starts, slots, salt), n_lacking = table, 0
    for i in range(len(rows)):
        if rows[i] < 0:
            start, stop = work[0, i], work[0, i + 1]
            found = slots[probe(text, starts, slots, home(wanted, start, stop, salt, len(slots)), wanted, start, stop)]
            rows[i] = _row_at(removed[0], removed[1], removed[2], filled[found - 1]) if found else -1
            n_lacking += rows[i] < 0
    return n_lacking


@compiled
def matches(filled: Indices, firsts: Firsts, shift: int, places: Indices) -> tuple[Indices, Indices]:
    """(positions, rows) with `places[positions] == filled[rows]`."""
    positions, rows, n_found = np.empty(len(places), np.int64), np.empty(len(places), np.int64), 0
    for i in range(len(places)):
        row = _count_up_to(filled, firsts, shift, places[i]) - 1
        positions[n_found], rows[n_found] = i, row
        n_found += row >= 0 and filled[row] == places[i]
    return positions[:n_found], rows[:n_found]


@lean
def _fill_firsts(keys: Indices, firsts: Firsts, shift: int) -> None:
    for i in range(len(keys)):
        firsts[(keys[i] >> shift) + 1] = i + 1
    for bucket in range(1, len(firsts)):
        firsts[bucket] = max(firsts[bucket], firsts[bucket - 1])


@inlined_strictly
def _row_at(removed: Indices, firsts: Firsts, shift: int, place: int) -> int:
    count = _count_up_to(removed, firsts, shift, place)
    return -1 if count and removed[count - 1] == place else place - count


@inlined_strictly
def _count_up_to(keys: Indices, firsts: Firsts, shift: int, key: int) -> int:
    """`np.searchsorted(keys, key, "right")`."""
    bucket = min(max(key, 0) >> shift, len(firsts) - 2)
    count = np.int64(firsts[uint64(bucket)])
    span = firsts[uint64(bucket + 1)] - count
    while span:
        half = span >> 1
        count += (span - half) * (keys[uint64(count + half)] <= key)
        span = half
    return count  # type: ignore[return-value]
