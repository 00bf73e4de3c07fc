"""Finding the item with the largest gain, while measuring as few items as possible.

Only an item whose bound beats the best gain so far is measured, and only until it falls behind.
"""

from dppserve.kernels.entries import LARGEST
from dppserve.reranking.caps import Quotas, has_room
from dppserve.reranking.field import (
    OPEN,
    Field,
    base_of,
    gain_at,
    highest_bound,
    next_block,
    refresh_ceiling,
    residual_to_beat,
    set_bound,
    wins_tie,
)
from dppserve.reranking.memory import SIZE, THRESHOLD, TOUCHED, Memory, residual
from dppserve.reranking.screen import Screen, front_runner
from dppserve.reranking.simd import BLOCK, at_least, lowest_bit
from dppserve.runtime.compiled import inlined_strictly, lean


@lean
def choose(field: Field, memory: Memory, screen: Screen, quotas: Quotas) -> int:
    """The allowed item with the largest gain among those that do not wait, or -1."""
    size = memory.counts[SIZE]
    if field.diversity > 0 and size >= memory.rank:
        return -1
    if len(screen.directions) and size:
        start = front_runner(field, screen, memory.form, size, quotas)
    else:
        start = highest_bound(field)
    best, top = -1, -LARGEST
    block, rivals, scanned = start // BLOCK, 1 << (start & (BLOCK - 1)), -1
    while block >= 0:
        while rivals:
            item = BLOCK * block + lowest_bit(rivals)
            rivals &= rivals - 1
            gain = field.bounds[item]
            if not (_beats(field, item, gain, best, top) and has_room(quotas, item)):
                continue
            if field.diversity > 0:
                gain = field.bounds[item] = _measure(field, memory, item, best, top)
            if _beats(field, item, gain, best, top):
                best, top = item, gain
        refresh_ceiling(field, block)
        block = scanned = next_block(field, scanned, top)
        rivals = at_least(field.bounds, max(block, 0), top)
    return best


@inlined_strictly
def _beats(field: Field, item: int, gain: float, best: int, top: float) -> bool:
    return gain > top or (gain == top and best >= 0 and wins_tie(field, item, best))


@inlined_strictly
def _measure(field: Field, memory: Memory, item: int, best: int, top: float) -> float:
    """The item's gain, or a bound on it that does not beat `best`."""
    floor = max(residual_to_beat(field, item, top), THRESHOLD)
    while True:
        left = residual(memory, item, floor)
        gain = gain_at(field, item, left)
        if left >= floor or not _beats(field, item, gain, best, top):
            return min(gain, field.bounds[item]) if left < floor else gain
        floor = THRESHOLD


@lean
def raise_bounds(field: Field, memory: Memory) -> None:
    """Make the bounds hold again after Y has lost a member."""
    for slot in range(memory.counts[TOUCHED] if field.diversity > 0 else 0):
        other = memory.items[slot]
        if other < len(field.states) and field.states[other] == OPEN:
            set_bound(field, other, gain_at(field, other, memory.residuals[slot]))


@lean
def reset_bounds(field: Field, memory: Memory, screen: Screen) -> None:
    """Make the bounds hold again after Y has been emptied."""
    for item in range(len(screen.depths)):
        screen.depths[item] = 0
    for item in range(len(field.states)):
        if field.states[item] == OPEN and memory.form.rows[item] >= 0:
            field.bounds[item] = base_of(field, item)
    for block in range(len(field.bounds) // BLOCK):
        refresh_ceiling(field, block)
