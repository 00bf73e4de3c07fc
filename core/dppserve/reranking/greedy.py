"""One pass over the shown items, the pins and the places left to fill.

Shown and pinned items go through the very steps that chosen ones do, so a later page continues an earlier one.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppserve.kernels.entries import LARGEST, LINEAR, Form, correlation, length, log_diagonal
from dppserve.reranking.caps import Quotas, count_place, has_room
from dppserve.reranking.choice import choose, raise_bounds, reset_bounds
from dppserve.reranking.field import OPEN, PINNED, TAKEN, Field, base_of, new_field, set_bound, wins_tie
from dppserve.reranking.memory import SIZE, THRESHOLD, Memory, admit, empty, forget, new_memory, residual
from dppserve.reranking.screen import Screen, new_screen
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiled import compiled, inlined_strictly, lean

_COPY = math.sqrt(1 - THRESHOLD)


class Past(NamedTuple):
    """The `items` of the places so far, how many of the last ones count, and the place where this round began."""

    items: Indices
    window: int
    round_start: int


@compiled
def fill_places(
    diversity: float,
    window: int,
    kind: int,
    data: Floats,
    rows: Indices,
    parameter: float,
    rank: int,
    scores: Floats,
    bands: Indices,
    relevance: Floats,
    given: Indices,
    n_shown: int,
    pins: Indices,
    exclude: Indices,
    offsets: Indices,
    codes: Indices,
    cap_windows: Indices,
    room: Indices,
    chosen: Indices,
    novelty: Floats,
) -> tuple[int, int, int, int]:
    """Fill `chosen` and `novelty`, after the first `n_shown` of `given`; its others are pins. No `window` is -1.

    A `Form` and `Quotas` come in field by field, which saves microseconds at the call.
    Returns the places filled, the new rounds before and within the answer, and the pins that broke a cap.
    """
    n, n_places = len(scores), n_shown + len(chosen)
    window = n_places if window < 0 else window
    form, most = Form(kind, data, rows, parameter), min(rank, window, n_places, len(rows))
    n_directions = most if kind <= LINEAR and window >= n_places else 0
    memory = new_memory(form, rank, most, n_directions)
    screen = new_screen(form, n, n_directions if diversity > 0 else 0)
    field = new_field(form, scores, bands, relevance, diversity, exclude)
    quotas = Quotas(offsets, codes, cap_windows, room.copy())
    sequence, is_member = np.empty(n_places, np.int64), np.zeros(n_places, np.bool_)
    return _fill(field, memory, screen, quotas, window, given, n_shown, pins, sequence, is_member, chosen, novelty)


@lean
def _fill(
    field: Field,
    memory: Memory,
    screen: Screen,
    quotas: Quotas,
    window: int,
    given: Indices,
    n_shown: int,
    pins: Indices,
    sequence: Indices,
    is_member: NDArray[np.bool_],
    chosen: Indices,
    novelty: Floats,
) -> tuple[int, int, int, int]:
    """`sequence` and `is_member` are room for each place's item, and for whether it joined Y."""
    n, n_places = len(field.states), len(sequence)
    round_start = early_rounds = rounds = broken = place = 0
    has_missing = False
    for item in range(n):
        has_missing |= memory.form.rows[item] < 0
    while place < n_places:
        past = Past(sequence[:place], window, round_start)
        if place < len(given):
            item = given[place]
            renew = item >= 0 and _ends_round(field, memory, screen, quotas, past, item)
        else:
            item = _missing_due(field, memory, quotas, past) if has_missing else -1
            if item < 0:
                item = _best(field, memory, screen, quotas, past)
            renew = item < 0
            if renew:
                item = _best_by_score(field, quotas)
                if item < 0:
                    break
        if renew and memory.counts[SIZE]:
            empty(memory)
            round_start = place
            early_rounds += place < n_shown
            rounds += place >= n_shown
            reset_bounds(field, memory, screen)
            if place >= len(given):
                continue
        sequence[place] = item
        if place >= n_shown:
            chosen[place - n_shown], novelty[place - n_shown] = item, _novelty(memory, item)
            broken += not has_room(quotas, item)
        if 0 <= item < n:
            field.states[item] = TAKEN
            for pin in pins:
                if pin == item:
                    field.states[item] = PINNED
            set_bound(field, item, -np.inf)
        count_place(quotas, sequence, place, place >= n_shown)
        if window and place >= window:
            _release_copies(field, place)
        if window and place - window >= round_start and is_member[place - window]:
            forget(memory, sequence[place - window])
            raise_bounds(field, memory)
            for earlier in range(place - window + 1, place):
                if not is_member[earlier] and sequence[earlier] >= 0:
                    is_member[earlier] = admit(memory, sequence[earlier], screen.directions)
        if window and item >= 0 and place + 1 < n_places:
            is_member[place] = admit(memory, item, screen.directions)
        place += 1
    return place - n_shown, early_rounds, rounds, broken


@lean
def _best(field: Field, memory: Memory, screen: Screen, quotas: Quotas, past: Past) -> int:
    """The allowed item with the largest gain; or -1 if all those of the best `_standing` wait, which ends a round."""
    while True:
        item = choose(field, memory, screen, quotas)
        if item < 0 or field.diversity == 0:
            return item
        # Within the first round a copy waits anyway.
        if not (past.round_start and _is_new_copy(field, memory, past, item)):
            break
    standing = _standing(field, item)
    return -1 if standing < 0 and standing < _best_standing(field, memory, quotas, past) else item


@inlined_strictly
def _standing(field: Field, item: int) -> int:
    """0 for an ordinary or boosted item, -1 for a copy, and less for masked items."""
    return 2 * min(field.bands[item], 0) - (field.copy_until[item] >= 0)


@lean
def _best_standing(field: Field, memory: Memory, quotas: Quotas, past: Past) -> int:
    """Among the allowed items that have a vector, and not a zero one."""
    best = -(2**62)
    for item in range(len(field.states)):
        if best >= _standing(field, item) or field.states[item] != OPEN or memory.form.rows[item] < 0:
            continue
        if has_room(quotas, item) and (field.diversity == 0 or length(memory.form, item) > 0):
            if field.diversity > 0:
                _is_new_copy(field, memory, past, item)
            best = max(best, _standing(field, item))
    return best


@lean
def _is_new_copy(field: Field, memory: Memory, past: Past, item: int) -> bool:
    """Search the window for the item's original. If that finds it to be a copy, mark it and lower its bound."""
    if field.copy_until[item] >= 0:
        return False
    form, n_places = memory.form, len(past.items)
    own, first = length(form, item), max(field.compared[item], n_places - past.window)
    field.compared[item] = n_places
    for place in range(n_places - 1, first - 1, -1):
        earlier = past.items[place]
        if earlier >= 0 and correlation(form, item, earlier, own, length(form, earlier)) > _COPY:
            field.copy_until[item] = place + past.window
            set_bound(field, item, base_of(field, item))
            return True
    return False


@lean
def _release_copies(field: Field, place: int) -> None:
    """Clear the mark of each copy whose original leaves the window after this place."""
    for item in range(len(field.states)):
        if field.copy_until[item] == place:
            field.copy_until[item] = -1
            if field.states[item] == OPEN:
                set_bound(field, item, base_of(field, item))


@lean
def _missing_due(field: Field, memory: Memory, quotas: Quotas, past: Past) -> int:
    """The best candidate without a vector, if the list has reached the place that its score gives it; or -1."""
    best = -1
    for item in range(len(field.states)):
        is_missing = memory.form.rows[item] < 0 and field.states[item] == OPEN
        if is_missing and wins_tie(field, item, best) and has_room(quotas, item):
            best = item
    if best < 0 or _standing(field, best) > _best_standing(field, memory, quotas, past):
        return best
    n_ahead = 0  # Better candidates that are still to come, less worse ones that have gone before.
    for item in range(len(field.states)):
        if wins_tie(field, item, best):
            n_ahead += field.states[item] == OPEN and has_room(quotas, item)
        elif field.diversity > 0:
            n_ahead -= field.states[item] == TAKEN and field.bands[item] >= field.bands[best]
    return best if n_ahead <= 0 else -1


@lean
def _ends_round(field: Field, memory: Memory, screen: Screen, quotas: Quotas, past: Past, item: int) -> bool:
    """Whether a shown or pinned item starts a new round.

    It does if it waits, and so do all its rivals: for a candidate the other allowed candidates, just as if it were
    being chosen; otherwise all items, which is to say that Y has reached the kernel's rank.
    """
    if field.diversity == 0 or residual(memory, item, THRESHOLD) >= THRESHOLD:
        return False
    if item < len(field.states) and field.states[item] < TAKEN:
        return _best(field, memory, screen, quotas, past) < 0
    for rival in range(0 if memory.counts[SIZE] >= memory.rank else len(memory.slots)):
        if memory.form.rows[rival] >= 0 and residual(memory, rival, THRESHOLD) >= THRESHOLD:
            return False
    return True


@lean
def _best_by_score(field: Field, quotas: Quotas) -> int:
    best = -1
    for item in range(len(field.states)):
        if field.states[item] == OPEN and wins_tie(field, item, best) and has_room(quotas, item):
            best = item
    return best


@inlined_strictly
def _novelty(memory: Memory, item: int) -> float:
    left = residual(memory, item, 0.0)
    if left <= 0 or memory.form.rows[item] < 0:
        return max(left, 0.0)
    scale = log_diagonal(memory.form, memory.lengths[memory.slots[item]])
    return min(left, 1.0) if scale == 0 else min(math.exp(math.log(left) + scale), LARGEST)
