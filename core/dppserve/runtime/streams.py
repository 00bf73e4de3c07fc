"""Random numbers for compiled loops: one SplitMix64 stream per sample, so that samples can be drawn in any order.

A stream costs nanoseconds to start, and does not change with the NumPy version.
"""

import secrets

import numpy as np
from numpy.typing import NDArray

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats, Seed
from dppserve.runtime.compiling import compiled, inlined_strictly

Stream = NDArray[np.uint64]

_STEP = np.uint64(0x9E3779B97F4A7C15)


def key_of(rng: Seed) -> int:
    """The 63-bit number that all streams of one call derive from."""
    if rng is None:
        return secrets.randbits(63)
    if isinstance(rng, np.random.Generator):
        return int(rng.integers(2**63))
    if not 0 <= rng < 2**63:
        raise InvalidInputError(f"A seed must be from 0 to 2^63 - 1; got {rng}.")
    return int(rng)


def other_key(key: int, number: int) -> int:
    """A key independent of `key`, and of the others derived from it with another `number` (1, 2, ...)."""
    return int(new_stream(key, -number)[0]) >> 1


@compiled
def _mix(bits: np.uint64) -> np.uint64:
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@compiled
def new_stream(key: int, index: int) -> Stream:
    """Stream number `index` of `key`."""
    stream = np.empty(1, np.uint64)
    stream[0] = _mix(_mix(np.uint64(key) + _STEP) + np.uint64(index) * _STEP)
    return stream


@compiled
def uniform(stream: Stream) -> float:
    """The stream's next number in [0, 1)."""
    stream[0] += _STEP
    return np.int64(_mix(stream[0]) >> np.uint64(11)) * 2.0**-53


@inlined_strictly
def first_above(sums: Floats, low: int, high: int, mark: float) -> int:
    """The first place from `low` at which the running `sums` pass `mark`, and at most `high`: a draw by weight."""
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if sums[middle] > mark else (middle + 1, high)
    return low
