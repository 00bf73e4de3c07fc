"""Rows rounded to a byte a number. They bound every cosine with a query, for a quarter of the reading.

A rounded row is two float32, `step` and `error`, and then one int8 a column. The row's direction lies within `error`
of `step` times those bytes, so its cosine with a unit vector is at most `error` above their product.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dppserve.kernels.search import BLOCKS_AT_ONCE, query_direction, scoring_cost
from dppserve.runtime.arrays import Floats, frozen
from dppserve.runtime.blocks import map_blocks
from dppserve.runtime.compiling import lean_vectorised
from dppserve.runtime.cost import Cost, announce

# Rounded rows are read so many times as fast.
ROUNDED_GAIN = 4

_HEAD_BYTES = 8
_EPSILON = float(np.finfo(np.float32).eps)


def rounded_blocks(features: Floats) -> Iterator[NDArray[np.int8]]:
    """The rounded rows of finite `features` (n, d), block by block."""
    announce("Rounding the items", Cost(2e-9 * features.size))
    return map_blocks("rounding", _rounded_block, len(features), features.shape[1], features)


def ceilings_cost(n_items: int, dimension: int) -> Cost:
    """What `cosine_ceilings` and `best` cost."""
    return scoring_cost(n_items, dimension // ROUNDED_GAIN)


def cosine_ceilings(rounded: NDArray[np.int8], dimension: int, query: ArrayLike) -> Floats:
    """For each rounded row, a number that its cosine with `query` does not exceed; as a rule, by about 0.01."""
    direction, row_bytes = query_direction(query, dimension).astype(np.float32), rounded.shape[1] // BLOCKS_AT_ONCE
    announce("Bounding the cosines", ceilings_cost(len(rounded), dimension), "Send candidates, or a filter.")
    return np.concatenate(list(map_blocks("query", _ceiling_block, len(rounded), row_bytes, rounded, direction)))


def _rounded_block(start: int, stop: int, features: Floats) -> NDArray[np.int8]:
    rows = frozen(features[start:stop])
    rounded = np.zeros((len(rows), _HEAD_BYTES + 4 * math.ceil(rows.shape[1] / 4)), np.int8)
    tops = np.maximum(rows.max(axis=1), -rows.min(axis=1), dtype=np.float64)
    _round(rows, tops, rounded, rounded.view(np.float32))
    return rounded


def _ceiling_block(start: int, stop: int, rounded: NDArray[np.int8], direction: Floats) -> Floats:
    own, ceilings = frozen(rounded[start:stop]), np.empty(stop - start)
    _fill_ceilings(own, own.view(np.float32), frozen(direction), ceilings)
    return ceilings


@lean_vectorised
def _round(rows: Floats, tops: Floats, rounded: NDArray[np.int8], heads: Floats) -> None:
    """`tops` are the rows' largest sizes. A row of zeros stays as it is."""
    for i in range(len(rows)):
        row, codes, square, miss = rows[i], rounded[i, _HEAD_BYTES:], 0.0, 0.0
        if not 1e-100 < tops[i] < 1e100:  # Its square could overflow, so it gets a ceiling above any cosine.
            heads[i, 1] = 2.0 * (tops[i] > 0)
            continue
        scale = 127 / tops[i]
        for k in range(len(row)):
            value = row[k] * scale
            codes[k] = code = np.rint(value)
            square, miss = square + value * value, miss + (value - code) ** 2
        error = math.sqrt(miss / square)
        # The second term is more than a product in float32 can be off by.
        heads[i, 0], heads[i, 1] = 1 / math.sqrt(square), error + (1 + error) * (len(row) + 8) * _EPSILON


@lean_vectorised
def _fill_ceilings(rounded: NDArray[np.int8], heads: Floats, direction: Floats, ceilings: Floats) -> None:
    for i in range(len(rounded)):
        codes, total = rounded[i, _HEAD_BYTES:], np.float32(0)
        for k in range(len(direction)):
            total += np.float32(codes[k]) * direction[k]
        ceilings[i] = total * heads[i, 0] + heads[i, 1]
