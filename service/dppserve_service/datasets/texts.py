"""Columns of strings as flat arrays that can be mapped from a file and read by compiled loops."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppserve.errors import InvalidInputError
from dppserve.runtime import Indices, compiled, frozen
from dppserve_service.base.waiting import AT_ONCE, slices
from dppserve_service.datasets.hashing import Bytes, code_words, new_salt, slot_count


class Texts(NamedTuple):
    """Row i is `text[starts[i] : starts[i + 1]]`: any number of UTF-8 words, each ended by a zero byte."""

    text: Bytes
    starts: Indices

    @classmethod
    def of(cls, words: Sequence[str], name: str) -> "Texts":
        """One word a row. `name` is what an error calls the column."""
        text = np.frombuffer(terminated(words), np.uint8)
        _require_zeros(text, len(words), name)
        starts = np.zeros(len(words) + 1, np.int64)
        np.add((text == 0).nonzero()[0], 1, out=starts[1:])
        return cls(frozen(text), frozen(starts))

    @classmethod
    def of_unterminated(cls, letters: Bytes, offsets: Indices, name: str) -> "Texts":
        """Row i is the word `letters[offsets[i] : offsets[i + 1]]`."""
        text, starts = _terminate(frozen(letters), frozen(offsets))
        _require_zeros(text, len(offsets) - 1, name)
        return cls(frozen(text), frozen(starts))

    @classmethod
    def joined(cls, parts: Sequence["Texts"]) -> "Texts":
        """The rows of all `parts`, one after another."""
        firsts = accumulate((len(part.text) for part in parts), initial=0)
        starts = np.concatenate([[0], *(part.starts[1:] + first for part, first in zip(parts, firsts, strict=False))])
        return cls(frozen(np.concatenate([part.text for part in parts])), frozen(starts))

    def grouped(self, counts: NDArray[np.integer]) -> "Texts":
        """Row i of the result holds the next `counts[i]` rows."""
        return Texts(self.text, frozen(self.starts[np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])]))

    def take(self, rows: Indices) -> "Texts":
        """A copy of `rows`; row -1 has no words."""
        text, starts = _take(self.text, self.starts, frozen(rows))
        return Texts(frozen(text), frozen(starts))

    def words(self) -> list[str]:
        """Every word, in order."""
        return self.text.tobytes().decode().split("\0")[:-1]

    def coded(self, named: Sequence[str] = ()) -> tuple[Indices, Indices, dict[Hashable, int]]:
        """(offsets, codes, code_of): row i has the distinct `codes[offsets[i] : offsets[i + 1]]`.

        Equal words have equal codes, and `code_of` holds those of the `named` words that some row has.
        """
        slots = np.zeros(slot_count(len(self.text) - int(np.count_nonzero(self.text))), np.int32)
        offsets, codes, first_starts = code_words(self.text, self.starts, slots, new_salt())
        text = b"\0" + self.text.tobytes() if named else b""
        found = {word: text.find(f"\0{word}\0".encode()) for word in named if "\0" not in word}
        return offsets, codes, {word: int(first_starts.searchsorted(at)) for word, at in found.items() if at >= 0}


def terminated(words: Sequence[str]) -> bytes:
    """In UTF-8, with a zero byte after each."""
    if len(words) > AT_ONCE:
        return b"".join(map(terminated, slices(words)))
    return "\0".join(words).encode() + b"\0" if words else b""


def _require_zeros(text: Bytes, n_words: int, name: str) -> None:
    if len(text) - np.count_nonzero(text) != n_words:
        raise InvalidInputError(f"{name} holds the character U+0000, which ids and labels may not; remove it.")


@compiled
def _terminate(letters: Bytes, offsets: Indices) -> tuple[Bytes, Indices]:
    starts = np.zeros(len(offsets), np.int64)
    text = np.zeros(offsets[-1] - offsets[0] + len(offsets) - 1, np.uint8)
    for row in range(len(offsets) - 1):
        source, target, length = offsets[row], starts[row], offsets[row + 1] - offsets[row]
        for step in range(length):
            text[np.uint64(target + step)] = letters[np.uint64(source + step)]
        starts[row + 1] = target + length + 1
    return text, starts


@compiled
def _take(text: Bytes, starts: Indices, rows: Indices) -> tuple[Bytes, Indices]:
    taken_starts = np.zeros(len(rows) + 1, np.int64)
    for i, row in enumerate(rows):
        taken_starts[i + 1] = taken_starts[i] + (starts[row + 1] - starts[row] if row >= 0 else 0)
    taken = np.empty(taken_starts[-1], np.uint8)
    for i, row in enumerate(rows):
        source, target = starts[row], taken_starts[i]
        for step in range(taken_starts[i + 1] - target):
            taken[np.uint64(target + step)] = text[np.uint64(source + step)]
    return taken, taken_starts
