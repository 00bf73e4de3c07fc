"""A version of a catalogue: a base, and a few layers of changes that are read through rather than applied.

Every item keeps one *place* for life: its row in the base, or the next unused number if it was added later.
A layer lists the places it fills and those it removes. An item's row is its place less the removed places before it,
so a replaced item stays where it was, a new one goes last, and a removal closes the gap.
"""

import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppserve.runtime import BLOCK_BYTES, Floats, Indices, frozen
from dppserve_service.base.waiting import leave_event_loop
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.ids import IdIndex, find
from dppserve_service.datasets.places import Sorted, find_lacking, matches, places_of_rows, to_rows
from dppserve_service.datasets.texts import Texts

#: A layer's two extra columns, each sorted: one place an item, and the places removed.
PLACES, REMOVED = "places", "removed"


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
        self._removed = Sorted.of(np.sort(removed, kind="stable"))
        self._rows_after_removed = Sorted.of(self._removed.keys - np.arange(len(removed)))
        self._filled = [(layer, Sorted.of(layer.whole(PLACES))) for layer in self._layers]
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
        return places_of_rows(*self._rows_after_removed, frozen(rows))

    def rows_at(self, places: Indices) -> Indices:
        """The row at each place; -1 for a removed place, and for -1."""
        to_rows(*self._removed, rows := np.array(places))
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
        n_lacking = to_rows(*self._removed, rows)
        for table, filled in self._tables:
            if n_lacking:
                n_lacking = find_lacking(table, filled, self._removed[:], wanted, work, rows)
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
        with tempfile.TemporaryFile(dir=self._spill) as file:
            for rows in self.row_blocks(self.n_items):
                file.write(self.numbers(key, rows).data)
            file.flush()
            return np.memmap(file, one_row.dtype, "r", shape=(self.n_items, *one_row.shape[1:]))

    def _locate(self, rows: Indices) -> tuple[Indices, list[_Patch]]:
        """The places of `rows`, and what each layer has for them, oldest first."""
        places, patches = self.places_of(rows), []
        for layer, filled in self._filled:
            positions, own_rows = matches(*filled, places)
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
