"""A quick first look at the candidates, for kernels that are dot products.

It projects features on Y's orthonormal directions in the features' own precision, four directions at a time, and adds
the worst case of the rounding error. So it only ever tightens upper bounds: every choice is still made in float64.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppserve.kernels.entries import LARGEST, Form
from dppserve.reranking.caps import Quotas, has_room
from dppserve.reranking.directions import four_dots, new_directions
from dppserve.reranking.field import Field, base_of, highest_bound, next_block, refresh_ceiling
from dppserve.reranking.simd import BLOCK, at_least, lowest_bit
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiled import compiled, inlined, inlined_strictly

_BATCH = 16
_ROUNDING = 2.0**-24
_LOG_2 = math.log(2)
# Between these squared lengths, float32 sums neither overflow nor lose digits to underflow.
_TINY, _HUGE = 1e-25, 1e30


class Screen(NamedTuple):
    """Y's directions, and for each item how many it has met, its rough residual, and 1 / its squared length."""

    directions: Floats  # No rows if there is no screen.
    depths: Indices
    residuals: Floats
    scales: Floats
    batch: NDArray[np.uint64]  # Room for the items being advanced,
    blocks: NDArray[np.uint64]  # and for the blocks that they came from.


@compiled
def new_screen(form: Form, n_candidates: int, most: int) -> Screen:
    """A screen for up to `most` directions."""
    n = n_candidates if most else 0
    directions = new_directions(most, form.data.shape[1], form.data.dtype)
    reals, room = np.ones(2 * n), np.empty(_BATCH + n // BLOCK + 2, np.uint64)
    return Screen(directions, np.zeros(n, np.int32), reals[:n], reals[n:], room[:_BATCH], room[_BATCH:])


@inlined_strictly
def front_runner(field: Field, screen: Screen, form: Form, size: int, quotas: Quotas) -> int:
    """Tighten bounds against the first `size` directions until the highest allowed one is current; return its item."""
    bounds, batch, blocks = field.bounds, screen.batch, screen.blocks
    best, top = highest_bound(field), -LARGEST
    batch[0], blocks[0] = best, best // BLOCK
    waiting, n_blocks, block, rivals = int(bounds[best] >= top and has_room(quotas, best)), 1, -1, 0
    while True:
        _tighten(field, screen, form, size, waiting)
        for item in batch[:waiting]:
            if (bounds[item] > top) & (screen.depths[item] == size):
                best, top = np.int64(item), bounds[item]  # type: ignore[assignment]
        turns, waiting = waiting, 0
        for item in batch[:turns]:
            if (screen.depths[item] < size) & (bounds[item] >= top):
                batch[waiting] = item
                waiting += 1
        if top == -LARGEST and waiting:
            continue  # Until one item is current, every other would be its rival.
        if rivals:
            rivals &= at_least(bounds, block, top)
        while waiting < _BATCH and block < len(bounds):
            if rivals:
                rival = BLOCK * block + lowest_bit(rivals)
                rivals &= rivals - 1
                if has_room(quotas, rival):
                    batch[waiting] = rival
                    waiting += 1
                continue
            block = next_block(field, block, top)
            if block < 0:
                block = len(bounds)
            else:
                rivals, blocks[n_blocks] = at_least(bounds, block, top), block
                n_blocks += 1
        if not waiting:
            break
    for changed in blocks[:n_blocks]:
        refresh_ceiling(field, changed)
    return best


@inlined_strictly
def _tighten(field: Field, screen: Screen, form: Form, size: int, count: int) -> None:
    """Advance `count` items of the batch. No step of a loop waits for another, so the processor overlaps them."""
    margin = (form.data.shape[1] + 8) * _ROUNDING * (2 * math.sqrt(size) + 2)
    for item in screen.batch[:count]:
        if form.rows[item] >= 0 and screen.depths[item] < size:
            _advance(screen, form.data[np.uint64(form.rows[item])], item, size)
        else:
            screen.depths[item] = size
    for item in screen.batch[:count]:
        left = max(screen.residuals[item], 0.0) + margin
        field.bounds[item] = min(field.bounds[item], base_of(field, item) + field.diversity * _log_or_more(left))


@inlined
def _advance(screen: Screen, x: Floats, item: int, size: int) -> None:
    """Project x on its next four directions."""
    depth = screen.depths[item]
    if depth == 0:
        square = x.dtype.type(0)
        for k in range(len(x)):
            square += x[k] * x[k]
        screen.residuals[item], screen.scales[item] = 1.0, 1 / square if _TINY < square < _HUGE else 0.0
    a, b, c, d = four_dots(x, screen.directions, depth, size)
    if screen.scales[item] > 0:
        screen.residuals[item] -= screen.scales[item] * (a * a + b * b + c * c + d * d)
    screen.depths[item] = min(depth + 4, size)


@inlined
def _log_or_more(x: float) -> float:
    """An upper bound on log x, within 2e-4 of it: the exponent, and the start of a series in the fraction."""
    bits = np.float64(x).view(np.int64)
    exponent = (bits >> 52) - 1022
    fraction = np.int64(bits - (exponent << 52)).view(np.float64)
    t = (fraction - 1) / (fraction + 1)
    return exponent * _LOG_2 + t * (2 + t * t * (2 / 3 + t * t * 0.4))
