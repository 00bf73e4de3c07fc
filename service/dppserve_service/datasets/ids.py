"""From ids and from labels to rows, in one compiled pass over all that a request names."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dppserve.errors import InvalidInputError
from dppserve.runtime import Cost, Indices, announce, frozen
from dppserve_service.datasets import hashing
from dppserve_service.datasets.hashing import Bytes, Slots, Work, find_numbers, find_words
from dppserve_service.datasets.texts import Texts, terminated


class DuplicateIdError(InvalidInputError):
    """Two items have the same id."""


@dataclass(frozen=True)
class IdIndex:
    """A hash table over listed ids: 8 bytes an item, beside the ids themselves."""

    ids: Texts
    slots: Slots
    salt: int

    @classmethod
    def of(cls, ids: Texts, slots: Slots | None = None) -> "IdIndex":
        """Index `ids` in zeroed `slots` (by default, new ones), refusing an id that occurs twice."""
        slots = np.zeros(hashing.slot_count(len(ids.starts) - 1), np.int32) if slots is None else slots
        first, second = hashing.insert_words(ids.text, ids.starts, slots, salt := hashing.new_salt())
        if first >= 0:
            (repeated,) = ids.take(np.array([first])).words()
            raise DuplicateIdError(
                f"The id {repeated[:200]!r} names both item {first} and item {second} (from 0); ids must be unique."
            )
        return cls(ids, frozen(slots), salt)


def find(index: IdIndex | None, n_items: int, ids: Sequence[str]) -> tuple[Indices, Bytes, Work]:
    """The row of each id, or -1; the ids as zero-terminated words; and in `work[0]`, where those start and end.

    Without an `index` the ids are "0", "1", ..., which need no table.
    """
    found = _find(index, n_items, np.frombuffer(terminated(ids), np.uint8), len(ids))
    if found[2].item(0, -1) == len(found[1]):
        return found
    # An id holds a zero byte. No stored id does, and none holds 0xFF, which is not UTF-8: both leave it unknown.
    words = b"".join(id.encode().replace(b"\0", b"\xff") + b"\0" for id in ids)
    return _find(index, n_items, np.frombuffer(words, np.uint8), len(ids))


def are_default(ids: Texts, first_row: int = 0) -> bool:
    """Whether `ids` are the row numbers from `first_row` on."""
    count = len(ids.starts) - 1
    return np.array_equal(_find(None, first_row + count, ids.text, count)[0], np.arange(first_row, first_row + count))


def _find(index: IdIndex | None, n_items: int, wanted: Bytes, count: int) -> tuple[Indices, Bytes, Work]:
    rows, work = np.empty(count, np.int64), np.empty((5, count + 1), np.uint64)
    if index is None:
        find_numbers(n_items, wanted, rows, work)
    else:
        find_words(*index.ids, index.slots, index.salt, wanted, rows, work)
    return rows, wanted, work


@dataclass(frozen=True)
class LabelIndex:
    """The k-th word of the `vocabulary` is a value of the `rows[starts[k] : starts[k + 1]]`, among `n_rows`."""

    vocabulary: IdIndex
    starts: Indices
    rows: Indices
    n_rows: int

    @classmethod
    def of(cls, column: Texts) -> "LabelIndex":
        """In O(w log w) for w words."""
        announce("Indexing labels", Cost(2e-8 * len(column.text), 24 * len(column.text)))
        words = Texts(column.text, frozen(np.append(0, np.flatnonzero(column.text == 0) + 1)))  # One word a row.
        rows, codes = np.searchsorted(column.starts, words.starts[:-1], side="right") - 1, words.coded()[1]
        order, starts = np.argsort(codes), np.append(0, np.cumsum(np.bincount(codes)))
        return cls(IdIndex.of(words.take(order[starts[:-1]])), starts, rows[order], len(column.starts) - 1)

    def having(self, values: Sequence[str]) -> NDArray[np.bool_]:
        """Whether each row has any of `values`, in time linear in those that do."""
        found = np.zeros(self.n_rows, bool)
        for code in set(find(self.vocabulary, 0, values)[0].tolist()) - {-1}:
            found[self.rows[self.starts[code] : self.starts[code + 1]]] = True
        return found
