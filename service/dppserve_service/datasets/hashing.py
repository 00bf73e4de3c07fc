"""Hash tables over zero-terminated words, with linear probing. A slot holds a row + 1, or 0 if it is free.

Tables are saved with their datasets, so `home` is part of the stored format.
Words are read eight bytes at a time. Positions are unsigned, which spares a test for negative indices at each read.
"""

import secrets
from typing import Any

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from dppserve.runtime import Indices, compiled, inlined_strictly, intrinsic, lean

Bytes = NDArray[np.uint8]
Slots = NDArray[np.int32]
#: Five rows, each one longer than the words that are sought.
Work = NDArray[np.uint64]

_ONE, _EIGHT, _HALF = uint64(1), uint64(8), uint64(32)
_MIXER = uint64(0x9E3779B97F4A7C15)
_LOW_BITS, _HIGH_BITS = uint64(0x0101010101010101), uint64(0x8080808080808080)
_INSERTED_AT_ONCE = 256


def slot_count(n_words: int) -> int:
    """The size of a table for `n_words`: at most half full."""
    return 2 * n_words + 1


def new_salt() -> int:
    """A table's own hash seed, so that nobody can prepare words that all collide."""
    return secrets.randbits(62)


@compiled
def insert_words(text: Bytes, starts: Indices, slots: Slots, salt: int) -> tuple[int, int]:
    """Fill zeroed `slots` with one word a row. Returns the rows of the first word that occurs twice, or (-1, -1)."""
    homes, seen = np.empty(_INSERTED_AT_ONCE, np.int64), np.empty(_INSERTED_AT_ONCE, np.int64)
    for first in range(0, len(starts) - 1, _INSERTED_AT_ONCE):
        count = min(_INSERTED_AT_ONCE, len(starts) - 1 - first)
        for k in range(count):
            homes[k] = home(text, uint64(starts[first + k]), uint64(starts[first + k + 1]), salt, len(slots))
        # These three loops only bring into the cache, many reads at a time, what the last one will need.
        for k in range(count):
            seen[k] = slots[homes[k]]
        for k in range(count):
            seen[k] = starts[max(seen[k] - 1, 0)]
        for k in range(count):
            seen[k] = text[seen[k]]
        for row in range(first, first + count):
            slot = probe(text, starts, slots, homes[row - first], text, uint64(starts[row]), uint64(starts[row + 1]))
            if slots[slot]:
                return slots[slot] - 1, row
            slots[slot] = row + 1
    return -1, -1


@lean
def find_words(text: Bytes, starts: Indices, slots: Slots, salt: int, wanted: Bytes, rows: Indices, work: Work) -> None:
    """Set `rows[i]` to the row of the i-th word of `wanted`, or -1, and `work[0]` to where the words start and end.

    Each round takes one step for every word still sought, in short loops without branches, so that the processor
    waits for many reads from a large table at once. On a million ids that is two to three times quicker than `probe`.
    """
    n_sought, start = len(rows), uint64(0)
    bounds, sought, places, found_at, heads = work[0], work[1], work[2], work[3], work[4]
    bounds[0] = start
    for i in range(n_sought):
        stop = _end_of_word(wanted, start)
        sought[i], places[i], bounds[i + 1] = i, home(wanted, start, stop, salt, len(slots)), stop
        start = stop
    while n_sought:
        for k in range(n_sought):
            rows[sought[k]] = slots[places[k]] - 1
        for k in range(n_sought):
            found_at[k] = starts[uint64(max(rows[sought[k]], 0))]
        for k in range(n_sought):
            heads[k] = text[found_at[k]]
        n_left = uint64(0)
        for k in range(n_sought):
            word, following = sought[k], places[k] + _ONE
            equal = _same(wanted, bounds[word], bounds[word + _ONE], text, found_at[k])
            sought[n_left], places[n_left] = word, following if following < uint64(len(slots)) else uint64(0)
            n_left += uint64((rows[word] >= 0) & (not equal))
        n_sought = int(np.int64(n_left))


@lean
def find_numbers(n_items: int, wanted: Bytes, rows: Indices, work: Work) -> None:
    """`find_words` among "0", "1", ... below `n_items`; "007" is not among them."""
    at = work[0, 0] = uint64(0)
    for i in range(len(rows)):
        start, number, highest = at, uint64(0), uint64(0)
        while wanted[at]:
            digit = uint64(wanted[at]) - uint64(48)
            number, highest = number * uint64(10) + digit, max(highest, digit)
            at += _ONE
        plain = at - start == _ONE or (_ONE < at - start < uint64(19) and wanted[start] != 48)
        rows[i] = np.int64(number) if plain and highest < uint64(10) and number < uint64(n_items) else -1
        at = work[0, i + 1] = at + _ONE


@compiled
def code_words(text: Bytes, starts: Indices, slots: Slots, salt: int) -> tuple[Indices, Indices, Indices]:
    """Number the distinct words in order of appearance.

    Returns each row's distinct numbers, as offsets and codes; and for each number, where its word first starts.
    """
    offsets, codes = np.zeros(len(starts), np.int64), np.zeros(len(slots) // 2, np.int64)
    first_start, last_row = np.zeros(len(codes), np.int64), np.zeros(len(codes), np.int64)
    n_codes, n_found, start = 0, 0, uint64(0)
    for row in range(1, len(starts)):
        while start < uint64(starts[row]):
            stop = _end_of_word(text, start)
            slot = probe(text, first_start, slots, home(text, start, stop, salt, len(slots)), text, start, stop)
            if not slots[slot]:
                first_start[n_codes] = start
                slots[slot] = n_codes = n_codes + 1
            code = slots[slot] - 1
            if last_row[code] != row:
                last_row[code], codes[n_found] = row, code
                n_found += 1
            start = stop
        offsets[row] = n_found
    return offsets, codes[:n_found], first_start[:n_codes]


@inlined_strictly
def probe(text: Bytes, starts: Indices, slots: Slots, slot: int, wanted: Bytes, start: uint64, stop: uint64) -> int:
    """The first slot from `slot` on that holds the word `wanted[start:stop]`, or is free."""
    while slots[slot] and not _same(wanted, start, stop, text, uint64(starts[slots[slot] - 1])):
        slot = slot + 1 if slot + 1 < len(slots) else 0
    return slot


@inlined_strictly
def _eight_bytes(text: Bytes, at: uint64) -> uint64:
    """A single load, little-endian. Bytes past the end read as zero."""
    value = uint64(0)
    if at + _EIGHT <= uint64(len(text)):
        for step in range(8):
            value |= uint64(text[at + uint64(step)]) << uint64(8 * step)
    else:
        for step in range(len(text) - np.int64(at)):
            value |= uint64(text[at + uint64(step)]) << uint64(8 * step)
    return value


@intrinsic
def _trailing_zeros(_: Any, bits: Any) -> Any:
    from numba.core.cgutils import false_bit

    return bits(bits), lambda _context, builder, _signature, arguments: builder.cttz(*arguments, false_bit)


@inlined_strictly
def _end_of_word(text: Bytes, at: uint64) -> uint64:
    """The position after the first zero byte from `at` on."""
    while True:
        eight = _eight_bytes(text, at)
        zeros = (eight - _LOW_BITS) & ~eight & _HIGH_BITS
        if zeros:
            return at + uint64(_trailing_zeros(zeros)) // _EIGHT + _ONE
        at += _EIGHT


@inlined_strictly
def home(text: Bytes, start: uint64, stop: uint64, salt: int, n_slots: int) -> int:
    """The first slot to try for the word `text[start:stop]`."""
    state = uint64(salt)
    while start + _EIGHT <= stop:
        state = (state ^ _eight_bytes(text, start)) * _MIXER
        state = (state ^ (state >> _HALF)) * uint64(salt | 1)
        start += _EIGHT
    # The 0 to 7 bytes that are left, as a big-endian number.
    eight, swapped = _eight_bytes(text, start), uint64(0)
    for step in range(8):
        swapped |= ((eight >> uint64(8 * step)) & uint64(255)) << uint64(56 - 8 * step)
    rest = (swapped >> _EIGHT) >> (uint64(56) - _EIGHT * (stop - start))
    state = (state ^ rest) * _MIXER
    state = (state ^ (state >> _HALF)) * _MIXER
    return int(np.int64(((state >> _HALF) * uint64(n_slots)) >> _HALF))


@inlined_strictly
def _same(text: Bytes, start: uint64, stop: uint64, other: Bytes, other_start: uint64) -> bool:
    """Whether `other` has the word `text[start:stop]`, with its terminator, at `other_start`."""
    difference = uint64(0)
    while start + _EIGHT < stop:
        difference |= _eight_bytes(text, start) ^ _eight_bytes(other, other_start)
        start += _EIGHT
        other_start += _EIGHT
    last = _eight_bytes(text, start) ^ _eight_bytes(other, other_start)
    return not difference | (last << (uint64(64) - _EIGHT * (stop - start)))
