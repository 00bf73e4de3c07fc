"""From ids to rows, in one compiled pass over all the ids of a request."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import orjson

from dppserve.errors import InvalidInputError
from dppserve.runtime import Indices, frozen
from dppserve_service.datasets.hashing import (
    Bounds,
    Bytes,
    Slots,
    find_numbers,
    find_words,
    insert_words,
    new_salt,
    slot_count,
)
from dppserve_service.datasets.texts import Texts

Ids = Sequence[str | int]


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
        slots = np.zeros(slot_count(len(ids.starts) - 1), np.int32) if slots is None else slots
        salt = new_salt()
        first, second = insert_words(ids.text, ids.starts, slots, salt)
        if first >= 0:
            (repeated,) = ids.take(np.array([first])).words()
            raise DuplicateIdError(
                f"The id {repeated[:200]!r} names both item {first} and item {second} (from 0); ids must be unique."
            )
        return cls(ids, frozen(slots), salt)


def find(index: IdIndex | None, n_items: int, wanted: Bytes, count: int) -> tuple[Indices, Bounds]:
    """The row of each of the `count` ids in `wanted` (see `pack`), or -1; and where each id lies in `wanted`.

    Without an `index` the ids are "0", "1", ..., which need no table.
    """
    rows = np.empty(count, np.int64)
    if index is None:
        return rows, find_numbers(n_items, wanted, rows)
    return rows, find_words(*index.ids, index.slots, index.salt, wanted, rows)


def are_default(ids: Texts, first_row: int = 0) -> bool:
    """Whether `ids` are the row numbers from `first_row` on."""
    count = len(ids.starts) - 1
    rows, _ = find(None, first_row + count, ids.text, count)
    return np.array_equal(rows, np.arange(first_row, first_row + count))


def pack(ids: Ids) -> Bytes:
    """`ids` as zero-terminated words, with no Python loop over them unless they mix strings and integers."""
    try:
        text = "\0".join(ids).encode()  # type: ignore[arg-type]
    except TypeError:
        return _pack_integers(ids)
    packed = np.frombuffer(text + b"\0", np.uint8)
    if len(packed) - np.count_nonzero(packed) > max(len(ids), 1):
        # No stored id holds a zero byte, and none holds 0xFF, which is not UTF-8: both leave the id unknown.
        return np.frombuffer(b"".join(str(id).encode().replace(b"\0", b"\xff") + b"\0" for id in ids), np.uint8)
    return packed


def _pack_integers(ids: Ids) -> Bytes:
    try:
        text = orjson.dumps(ids)
    except TypeError:  # An integer beyond 64 bits.
        text = b'"'
    if b'"' in text:
        return pack([str(id) for id in ids])
    return np.frombuffer(text[1:].translate(_SEPARATORS_TO_ZERO), np.uint8)


_SEPARATORS_TO_ZERO = bytes.maketrans(b",]", b"\0\0")
