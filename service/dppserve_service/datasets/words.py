"""Zero-terminated words in a flat array, read eight bytes at a time. `home` is part of the stored format."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import uint64
from numpy.typing import NDArray

from dppserve.runtime.compiled import inlined_strictly

Bytes = NDArray[np.uint8]

_ONE, _EIGHT, _HALF = uint64(1), uint64(8), uint64(32)
_MIXER = uint64(0x9E3779B97F4A7C15)
_LOW_BITS, _HIGH_BITS = uint64(0x0101010101010101), uint64(0x8080808080808080)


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


@inlined_strictly
def end_of_word(text: Bytes, at: uint64) -> uint64:
    """The position after the first zero byte from `at` on."""
    while True:
        eight = _eight_bytes(text, at)
        zeros = (eight - _LOW_BITS) & ~eight & _HIGH_BITS
        if zeros:
            return at + uint64(trailing_zeros(zeros)) // _EIGHT + _ONE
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
def same(text: Bytes, start: uint64, stop: uint64, other: Bytes, other_start: uint64) -> bool:
    """Whether `other` has the word `text[start:stop]`, with its terminator, at `other_start`."""
    difference = uint64(0)
    while start + _EIGHT < stop:
        difference |= _eight_bytes(text, start) ^ _eight_bytes(other, other_start)
        start += _EIGHT
        other_start += _EIGHT
    last = _eight_bytes(text, start) ^ _eight_bytes(other, other_start)
    return not difference | (last << (uint64(64) - _EIGHT * (stop - start)))
