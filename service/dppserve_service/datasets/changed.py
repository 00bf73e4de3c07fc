"""A version of a catalogue: a base, and a few layers of changes that are read through rather than applied.

Every item keeps one *place* for life: its row in the base, or the next unused number if it was added later.
A layer lists the places it fills and those it removes. An item's row is its place less the removed places before it,
so a replaced item stays where it was, a new one goes last, and a removal closes the gap.
"""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from dppserve.runtime import BLOCK_BYTES, Floats, Indices, compiled, frozen, inlined_strictly, lean
from dppserve_service.base.waiting import leave_event_loop
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.hashing import Bytes, Slots, Work, home, probe
from dppserve_service.datasets.ids import IdIndex, find
from dppserve_service.datasets.texts import Texts
from dppserve_service.disk.scratch import spilled

#: A layer's two extra columns, each sorted: one place an item, and the places removed.
PLACES, REMOVED = "places", "removed"

Firsts = NDArray[np.int32]
# A `_Sorted` and an `IdIndex` as plain tuples, which Numba takes more quickly.
Keys = tuple[Indices, Firsts, int]
Table = tuple[Bytes, Indices, Slots, int]
_BUCKETS_A_KEY, _MOST_BUCKETS = 16, 1 << 16


class _Sorted(NamedTuple):
    """Sorted keys >= 0. Those with `key >> shift == b` start at `firsts[b]`, so most searches end in one step."""

    keys: Indices
    firsts: Firsts
    shift: int

    @classmethod
    def of(cls, keys: Indices) -> "_Sorted":
        """O(len(keys))."""
        largest = int(keys[-1]) if len(keys) else 0
        shift = (largest // min(_BUCKETS_A_KEY * len(keys) + 1, _MOST_BUCKETS)).bit_length()
        firsts = np.zeros((largest >> shift) + 2, np.int32)
        _fill_firsts(frozen(keys), firsts, shift)
        return cls(frozen(keys), firsts, shift)


class _Patch(NamedTuple):
    """The rows asked for at `positions` are `rows` of `layer`."""

    layer: Dataset
    positions: Indices
    rows: Indices


def _table_of(layer: Dataset) -> tuple[Any, ...]:
    """A layer's hash table. One whose ids happen to be its row numbers was stored without one."""
    index = layer.index or IdIndex.of(layer.texts("ids", np.arange(layer.n_items)))
    return *index.ids, index.slots, index.salt


class ChangedDataset(Dataset):
    """`parts` are the base, then the layers, oldest first. `spill` is a folder for whole columns, once asked for."""

    def __init__(self, parts: Sequence[Dataset], stored_id: str, spill: Path) -> None:
        self._base, self._layers = parts[0], [layer for layer in parts[1:] if layer.n_items]
        super().__init__(self._base.content, self._base.index, stored_id, parts)
        removed = np.concatenate([np.empty(0, np.int64), *(layer.whole(REMOVED) for layer in parts[1:])])
        self._removed = _Sorted.of(np.sort(removed, kind="stable"))
        self._rows_after_removed = _Sorted.of(self._removed.keys - np.arange(len(removed)))
        self._filled = [(layer, _Sorted.of(layer.whole(PLACES))) for layer in self._layers]
        self._tables = [(_table_of(layer), filled.keys) for layer, filled in self._filled]
        ends = [self._removed.keys, *(filled.keys for _, filled in self._filled)]
        self.n_places = max([self._base.n_items, *(int(places[-1]) + 1 for places in ends if len(places))])
        self.n_items = self.n_places - len(removed)
        self._dtype = np.result_type(*(part.dtype for part in (self._base, *self._layers)))
        self._spill, self._whole_lock = spill, threading.Lock()
        self._whole: dict[str, NDArray[Any]] = {}

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def values(self) -> Floats:
        return self.whole("values")

    def places_of(self, rows: Indices) -> Indices:
        """The place of each row; -1 stays -1."""
        return _places_of_rows(*self._rows_after_removed, frozen(rows))

    def rows_at(self, places: Indices) -> Indices:
        """The row at each place; -1 for a removed place, and for -1."""
        _to_rows(*self._removed, rows := np.array(places))
        return rows

    def gather(self, rows: Indices) -> tuple[Floats, Indices]:
        places, patches = self._locate(rows)
        if not patches and self._base.dtype == self._dtype:
            return self._base.values, places
        return frozen(self._patched("values", places, patches)), np.where(places < 0, -1, np.arange(len(places)))

    def ids_of(self, rows: Indices | list[int]) -> list[str]:
        places, patches = self._locate(np.asarray(rows, np.int64))
        ids = self._base.ids_of(np.minimum(places, self._base.n_items - 1))
        for patch in patches:
            for position, id in zip(patch.positions.tolist(), patch.layer.ids_of(patch.rows), strict=True):
                ids[position] = id
        return ids

    def rows_of(self, ids: Sequence[str]) -> Indices:
        # A replaced item keeps its place, so the layers are asked only for the ids that the base lacks or has lost.
        rows, wanted, work = find(self.index, self._base.n_items, ids)
        n_lacking = _to_rows(*self._removed, rows)
        for table, filled in self._tables:
            if n_lacking:
                n_lacking = _find_lacking(table, filled, self._removed[:], wanted, work, rows)
        return rows

    def numbers(self, key: str, rows: Indices) -> NDArray[Any]:
        return self._patched(key, *self._locate(rows))

    def texts(self, key: str, rows: Indices) -> Texts:
        places, patches = self._locate(rows)
        if not patches:
            return self._base.texts(key, places)
        pieces = [self._base.texts(key, np.minimum(places, self._base.n_items - 1))]
        order, n_taken = np.arange(len(rows)), len(rows)
        for patch in patches:
            pieces.append(patch.layer.texts(key, patch.rows))
            order[patch.positions] = np.arange(n_taken, n_taken + len(patch.rows))
            n_taken += len(patch.rows)
        return Texts.joined(pieces).take(order)

    def for_each_item(self, compute: Callable[[Dataset], NDArray[Any]]) -> NDArray[Any]:
        by_place = np.pad(compute(self._base), (0, self.n_places - self._base.n_items))
        for layer, places in self._filled:
            by_place[places.keys] = compute(layer)
        return np.delete(by_place, self._removed.keys)

    def whole(self, key: str) -> NDArray[Any]:
        if key not in self._whole:
            leave_event_loop()
            with self._whole_lock:
                if key not in self._whole:
                    self._whole[key] = frozen(self._assemble(key))
        return self._whole[key]

    def _assemble(self, key: str) -> NDArray[Any]:
        one_row = self._patched(key, np.zeros(1, np.int64), [])
        if self.n_items * one_row.nbytes <= BLOCK_BYTES:
            return self.numbers(key, np.arange(self.n_items))
        return spilled((self.numbers(key, rows) for rows in self.row_blocks(self.n_items)), self._spill)

    def _locate(self, rows: Indices) -> tuple[Indices, list[_Patch]]:
        """The places of `rows`, and what each layer has for them, oldest first."""
        places, patches = self.places_of(rows), []
        for layer, filled in self._filled:
            positions, own_rows = _matches(*filled, places)
            if len(positions):
                patches.append(_Patch(layer, positions, own_rows))
        return places, patches

    def _patched(self, key: str, places: Indices, patches: list[_Patch]) -> NDArray[Any]:
        base = self._base.whole(key)
        taken = (base if len(base) else np.zeros((1, *base.shape[1:]), base.dtype)).take(places, axis=0, mode="clip")
        taken = taken.astype(self._dtype, copy=False) if key == "values" else taken
        for patch in patches:
            taken[patch.positions] = patch.layer.numbers(key, patch.rows)
        return taken


@compiled
def _places_of_rows(rows_after_removed: Indices, firsts: Firsts, shift: int, rows: Indices) -> Indices:
    """`rows_after_removed[k]` is the first row that follows the k-th removed place."""
    places = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        places[i] = rows[i] + _count_up_to(rows_after_removed, firsts, shift, rows[i])
    return places


@lean
def _to_rows(removed: Indices, firsts: Firsts, shift: int, places: Indices) -> int:
    """Turn `places` into rows, with -1 for a removed one. Returns how many are then -1."""
    n_lacking = 0
    for i in range(len(places)):
        places[i] = _row_at(removed, firsts, shift, places[i])
        n_lacking += places[i] < 0
    return n_lacking


@lean
def _find_lacking(table: Table, filled: Indices, removed: Keys, wanted: Bytes, work: Work, rows: Indices) -> int:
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
def _matches(filled: Indices, firsts: Firsts, shift: int, places: Indices) -> tuple[Indices, Indices]:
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
