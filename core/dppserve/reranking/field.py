"""The candidates, each with an upper bound on its gain, and each block of them with a ceiling over those bounds."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppserve.kernels.entries import Form, length, log_diagonal
from dppserve.kernels.scores import BAND_STEP
from dppserve.reranking.memory import THRESHOLD
from dppserve.reranking.simd import BLOCK, at_least, highest, lowest_bit
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiled import compiled, inlined_strictly

OPEN, EXCLUDED, TAKEN, PINNED = range(4)
# Logarithms are rounded to this grid, so that gains which differ by rounding alone count as a tie.
_GRID = 2.0**-36
_NO_QUALITY = -0.4 * BAND_STEP  # Below every real gain, yet above copies and masked items.


class Field(NamedTuple):
    """An item's gain is its `base` plus `diversity` times the log of its residual."""

    diversity: float
    scores: Floats
    bands: Indices
    copy_until: Indices  # The last place at which the item counts as a copy of an earlier one, or -1.
    compared: Indices  # How many places have been searched for its original.
    states: NDArray[np.int8]
    bases: Floats
    bounds: Floats  # -inf for an item that waits, or is not OPEN.
    ceilings: Floats  # Like `bounds`, padded with -inf to whole blocks.


@compiled
def new_field(
    form: Form, scores: Floats, bands: Indices, relevance: Floats, diversity: float, exclude: Indices
) -> Field:
    """The field while Y is empty."""
    n = len(scores)
    n_blocks = n // BLOCK + 1
    room = np.full(BLOCK * (n_blocks + n_blocks // BLOCK + 1), -np.inf)
    states, bases = np.zeros(n, np.int8), np.empty(n)
    bounds, ceilings = room[: BLOCK * n_blocks], room[BLOCK * n_blocks :]
    for i in range(n):
        bases[i] = max((1 - diversity) * relevance[i], _NO_QUALITY) if diversity < 1 else 0.0
    if diversity > 0 and log_diagonal(form, 2.0) != 0:
        for i in range(n):
            bases[i] += diversity * _on_grid(max(log_diagonal(form, length(form, i)), _NO_QUALITY))
    for i in range(n):
        bases[i] += BAND_STEP * (bands[i] if bands[i] > 0 else 2 * bands[i])  # Copies stand between the lower bands.
        bounds[i] = bases[i] if form.rows[i] >= 0 else -np.inf
    for item in exclude:
        if item < n:
            states[item], bounds[item] = EXCLUDED, -np.inf
    field = Field(diversity, scores, bands, np.full(n, -1), np.zeros(n, np.int64), states, bases, bounds, ceilings)
    for block in range(n_blocks):
        refresh_ceiling(field, block)
    return field


@inlined_strictly
def _on_grid(logarithm: float) -> float:
    return np.rint(logarithm / _GRID) * _GRID


@inlined_strictly
def base_of(field: Field, item: int) -> float:
    """The item's gain at a residual of 1. A copy goes below the main band, or below its own if that is lower."""
    return field.bases[item] - (BAND_STEP * (1 + max(field.bands[item], 0)) if field.copy_until[item] >= 0 else 0.0)


@inlined_strictly
def gain_at(field: Field, item: int, residual: float) -> float:
    """The item's gain if this is its residual; -inf if it then waits."""
    if residual < THRESHOLD:
        return -np.inf
    return base_of(field, item) + (field.diversity * _on_grid(math.log(residual)) if residual < 1 else 0.0)


@inlined_strictly
def residual_to_beat(field: Field, item: int, top: float) -> float:
    """With a residual below this the item's gain is below `top`, since (1 + x / 4)⁴ <= exp(x)."""
    root = min(max(1 + (top - base_of(field, item)) / (4 * field.diversity), 0.0), 1.0)
    return (root * root) * (root * root)


@inlined_strictly
def wins_tie(field: Field, item: int, rival: int) -> bool:
    """The higher score wins, then the earlier position; and any item wins over -1."""
    if rival < 0 or field.scores[item] > field.scores[rival]:
        return True
    return field.scores[item] == field.scores[rival] and item < rival


@inlined_strictly
def highest_bound(field: Field) -> int:
    """The first item with the highest bound."""
    group, top = 0, highest(field.ceilings, 0)
    for other in range(1, len(field.ceilings) // BLOCK):
        ceiling = highest(field.ceilings, other)
        if ceiling > top:
            group, top = other, ceiling
    block = BLOCK * group + lowest_bit(at_least(field.ceilings, group, top))
    return BLOCK * block + lowest_bit(at_least(field.bounds, block, top))


@inlined_strictly
def next_block(field: Field, block: int, floor: float) -> int:
    """The first block after this one whose ceiling is at least `floor`, or -1."""
    skipped = (block + 1) & (BLOCK - 1)
    for group in range((block + 1) // BLOCK, len(field.ceilings) // BLOCK):
        blocks = at_least(field.ceilings, group, floor) >> skipped
        if blocks:
            return BLOCK * group + skipped + lowest_bit(blocks)
        skipped = 0
    return -1


@inlined_strictly
def set_bound(field: Field, item: int, bound: float) -> None:
    """Change one bound, and its block's ceiling with it."""
    field.bounds[item] = bound
    refresh_ceiling(field, item // BLOCK)


@inlined_strictly
def refresh_ceiling(field: Field, block: int) -> None:
    """Call after changing bounds in this block."""
    field.ceilings[block] = highest(field.bounds, block)
