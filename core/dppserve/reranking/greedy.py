"""One pass over the shown items and the places of the answer.

Shown and pinned items go through the very steps that chosen ones do, so a later page continues an earlier one.
"""

import math

import numpy as np
from numpy.typing import NDArray

from dppserve.kernels.entries import LARGEST, LINEAR
from dppserve.reranking.coverage import N_READ
from dppserve.reranking.gains import (
    COPY_SIMILARITY,
    best_item,
    draw,
    log_scale,
    meet_first_place,
    new_gains,
    raise_bounds,
    wins_tie,
)
from dppserve.reranking.hits import Hits, best_hits, tally_hits
from dppserve.reranking.ledger import NO_QUOTAS, allows, enter, erase, erase_plan, excess, lack, over_cap, prepare
from dppserve.reranking.novelty import THRESHOLD, admit, forget, forget_all, new_basis, residual_of
from dppserve.reranking.pairs import card_of, tally
from dppserve.reranking.state import (
    CARD,
    COVERAGE,
    DPP,
    ENTRY,
    EXCLUDED,
    FREE,
    MMR,
    PINNED,
    RESERVED,
    RUN,
    STEP,
    TAKEN,
    Basis,
    Gains,
    Ledger,
    Pairs,
    Records,
)
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import compiled, inlined_strictly, lean
from dppserve.runtime.streams import new_stream, uniform

_NO_ROW, _ANY_ROW = -1, 2**62


@compiled
def fill_places(
    diversity: float,
    window: int,
    temperature: float,
    most_tries: int,
    key: int,
    strategy: int,
    max_similarity: float,
    kind: int,
    single: Floats,
    double: Floats,
    rows: Indices,
    parameter: float,
    rank: int,
    scores: Floats,
    bands: Indices,
    relevance: Floats,
    boosts: Floats,
    given: Indices,
    n_shown: int,
    pins: Indices,
    exclude: Indices,
    rules: Records,
    offsets: Indices,
    codes: Indices,
    n_blends: int,
    n_caps: int,
    n_codes: int,
    n_entries: int,
    chosen: Indices,
    figures: Floats,
) -> tuple[int, int, int, int]:
    """Fill `chosen`, and the two rows of `figures` with each result's novelty and probability.

    `given` has the items of the first places, shown ones first, and `FREE` where there is a choice. Draws come from the
    stream of `key`. Arguments come one by one, since Numba takes microseconds to read a tuple.

    Returns the places filled, or -1 if the quotas took more than `most_tries`; then the new rounds before and within
    the answer, and the pins that broke a rule.
    """
    runs = np.zeros(1, RUN)
    run, n_items, n_places = runs[0], len(rows), n_shown + len(chosen)
    run.strategy, run.diversity, run.temperature = strategy, diversity, temperature
    run.max_similarity, run.n_shown, run.n_planned, run.tries_left = max_similarity, n_shown, NO_QUOTAS, most_tries

    unset = np.empty(2 * n_codes + n_places + n_items, np.int64)
    for k in range(len(unset)):
        unset[k] = -1
    holders, latest, rest = unset[:n_codes], unset[n_codes : 2 * n_codes], unset[2 * n_codes :]
    placed, card_numbers = rest[:n_places], rest[n_places:]
    blends, cards, run.kernel_weight = rules[:n_blends], np.empty(n_items, CARD), 1.0
    for blend in blends:
        run.kernel_weight -= blend.weight
    run.bits_are_labels = n_blends == 1 and (rules[1].first_code if len(rules) > 1 else n_codes) <= 64
    pairs = Pairs(
        run, kind, single, double, rows, parameter, blends, offsets, codes, holders, card_numbers, cards, placed
    )

    sequence, wanted, states = (
        np.empty(n_places, np.int64),
        np.empty(n_places, np.int64),
        np.zeros(len(scores), np.int8),
    )
    for place in range(n_places):
        sequence[place], wanted[place] = FREE, given[place] if place < len(given) else FREE
    for k in range(len(exclude) + len(pins)):
        item = exclude[k] if k < len(exclude) else pins[k - len(exclude)]
        if item < len(states):
            states[item] = EXCLUDED if k < len(exclude) else RESERVED
    entries, steps = np.empty(n_entries, ENTRY), np.empty((2, len(chosen) + 1), STEP)
    ledger = Ledger(
        sequence, states, bands, rules[n_blends:], n_caps, offsets[n_blends:], codes, latest, entries, steps
    )

    dimension = single.shape[1] + double.shape[1] if kind <= LINEAR else 0
    is_orthonormal = strategy == DPP and window >= n_places and not n_blends
    basis = new_basis(n_items, rank, min(rank, window, n_places, n_items), dimension, is_orthonormal)
    hits = best_hits(pairs, ledger, relevance, N_READ if strategy == COVERAGE and diversity > 0 else 0)
    gains = new_gains(pairs, ledger, hits, scores, relevance, boosts)
    stream = new_stream(key, 0)
    for place in range(len(chosen) if temperature else 0):
        figures[1, place] = uniform(stream)
    counts = _fill(pairs, basis, ledger, gains, hits, wanted, window, np.zeros(n_places, np.bool_), figures)
    for place in range(n_shown, run.place):
        chosen[place - n_shown] = sequence[place]
    n_filled = run.place - n_shown if runs[0].tries_left >= 0 else -1  # `runs` must live as long as `run` is in use.
    return n_filled, counts[0], counts[1], counts[2]


@inlined_strictly
def _fill(
    pairs: Pairs,
    basis: Basis,
    ledger: Ledger,
    gains: Gains,
    hits: Hits,
    wanted: Indices,
    window: int,
    is_member: NDArray[np.bool_],
    figures: Floats,
) -> tuple[int, int, int]:
    """`is_member` says for each place whether its item joined the basis."""
    run, early_rounds, rounds, n_broken = pairs.run, 0, 0, 0
    has_missing, has_met, last_wanted = False, False, -1
    for item in range(len(ledger.states)):
        has_missing |= pairs.rows[item] < 0
    for place in range(len(wanted)):
        last_wanted = place if wanted[place] != FREE else last_wanted
    for rule in ledger.rules:
        rule.n_missed, rule.target = 0, rule.limit

    while run.place < len(wanted):
        place, item, chance, round_before = run.place, wanted[run.place], 1.0, run.round_start
        in_answer, is_free = place >= run.n_shown, item == FREE
        if is_free and len(hits.items):  # A gain under `coverage` can rise as the list grows.
            tally_hits(pairs, hits)
            raise_bounds(pairs, ledger, gains)
        if is_free and run.strategy == MMR and run.n_recent and run.diversity > 0 and not has_met:
            meet_first_place(pairs, ledger, gains)
            has_met = True
        if is_free:
            mark = figures[1, place - run.n_shown]
            item, chance = _choose(pairs, basis, ledger, gains, wanted[: last_wanted + 1], has_missing, mark)
        if item < 0 and is_free:
            item, is_free = _take_next_slot(wanted, place), False
            if item < 0:
                break
        if not is_free and item >= 0 and _ends_round(pairs, basis, ledger, gains, item):
            _start_round(pairs, ledger, gains)
        early_rounds += run.round_start > round_before and not in_answer
        rounds += run.round_start > round_before and in_answer
        if in_answer:
            figures[0, place - run.n_shown], figures[1, place - run.n_shown] = _novelty(pairs, basis, item), chance
            n_broken += not is_free and excess(pairs, ledger, item, place) > 0
        _place(pairs, ledger, gains, item)
        if window and run.place < len(wanted):
            _remember(pairs, basis, ledger, gains, window, is_member)
        run.window_start = max(run.place - window, 0)

    for quota in range(ledger.n_caps, len(ledger.rules)):
        ledger.rules[quota].target = ledger.rules[quota].limit
        ledger.rules[quota].n_missed = lack(ledger, quota)
    return early_rounds, rounds, n_broken


@inlined_strictly
def _choose(
    pairs: Pairs, basis: Basis, ledger: Ledger, gains: Gains, wanted: Indices, has_missing: bool, mark: float
) -> tuple[int, float]:
    """The item for a free place and the chance that it had, or -1 if the rules allow none."""
    run, chance = pairs.run, 1.0
    for place in range(run.place + 1, len(wanted)):
        if wanted[place] != FREE:
            enter(pairs, ledger, wanted[place], place)
    if len(ledger.rules):
        prepare(pairs, ledger)
        if run.n_planned != NO_QUOTAS and _best_by_score(pairs, ledger, gains, _ANY_ROW) < 0:
            erase_plan(pairs, ledger)

    item = _missing_due(pairs, ledger, gains) if has_missing else -1
    while item < 0:
        item = _best_of_round(pairs, basis, ledger, gains)
        if item >= 0:
            item, chance = draw(run, gains, item, mark) if run.temperature else (item, 1.0)
            break
        last_resort = _best_by_score(pairs, ledger, gains, _ANY_ROW)
        if last_resort < 0 or run.strategy != DPP or not run.n_members:
            item = last_resort
            break
        _start_round(pairs, ledger, gains)

    erase_plan(pairs, ledger)
    for cap in range(ledger.n_caps if run.slack and item >= 0 else 0):
        ledger.rules[cap].n_missed += over_cap(pairs, ledger, cap, item, run.place, run.n_entries) > 0
    run.slack = 0
    for place in range(len(wanted) - 1, run.place, -1):
        if wanted[place] != FREE:
            erase(pairs, ledger, place)
    return item, chance


@inlined_strictly
def _take_next_slot(wanted: Indices, place: int) -> int:
    """Free the next slot after this place and return its item, or -1: a list has no gaps."""
    for later in range(place + 1, len(wanted)):
        if wanted[later] != FREE:
            item, wanted[later] = wanted[later], FREE
            return item
    return -1


@inlined_strictly
def _place(pairs: Pairs, ledger: Ledger, gains: Gains, item: int) -> None:
    """Give the item the present place for good, and go on to the next."""
    enter(pairs, ledger, item, pairs.run.place)
    if item >= 0 and pairs.rows[item] >= 0:
        card_of(pairs, item)
        pairs.placed[pairs.run.place] = pairs.card_numbers[item]
    pairs.run.place, pairs.run.n_ahead, pairs.run.ahead_key = pairs.run.place + 1, 0, 0
    if 0 <= item < len(ledger.states):
        ledger.states[item] = PINNED if ledger.states[item] in (RESERVED, PINNED) else TAKEN
        gains.bounds[item] = -np.inf


@inlined_strictly
def _remember(
    pairs: Pairs, basis: Basis, ledger: Ledger, gains: Gains, window: int, is_member: NDArray[np.bool_]
) -> None:
    """Take the newest item into the window and the basis, and the one that has become too old out of them."""
    run, sequence = pairs.run, ledger.sequence
    newest, oldest, first = run.place - 1, run.place - 1 - window, run.place - 1
    run.n_recent += pairs.placed[newest] >= 0
    if oldest >= 0:
        run.n_recent -= pairs.placed[oldest] >= 0
        run.window_start = oldest + 1
    if oldest >= run.round_start and is_member[oldest]:
        forget(pairs, basis, sequence[oldest])
        first = oldest + 1  # An item that added nothing beside the oldest may do so now.
    for place in range(first, run.place):
        is_member[place] = is_member[place] or admit(pairs, basis, sequence[place])
    if oldest >= 0:
        raise_bounds(pairs, ledger, gains)


@inlined_strictly
def _start_round(pairs: Pairs, ledger: Ledger, gains: Gains) -> None:
    if pairs.run.n_members:
        pairs.run.round_start = pairs.run.place
        forget_all(pairs)
        raise_bounds(pairs, ledger, gains)


@inlined_strictly
def _ends_round(pairs: Pairs, basis: Basis, ledger: Ledger, gains: Gains, item: int) -> bool:
    """Whether a shown or pinned item starts a new round.

    It does if it adds nothing, and nor do its rivals: for a candidate the other allowed candidates, just as if it were
    being chosen; otherwise all items, which is to say that the basis has reached the kernel's rank.
    """
    run = pairs.run
    if run.strategy != DPP or run.diversity == 0 or residual_of(pairs, basis, item) >= THRESHOLD:
        return False
    if item < len(ledger.states) and ledger.states[item] < TAKEN:
        return _best_of_round(pairs, basis, ledger, gains) < 0
    for rival in range(0 if run.n_members >= basis.rank else len(pairs.rows)):
        if pairs.rows[rival] >= 0 and residual_of(pairs, basis, rival) >= THRESHOLD:
            return False
    return True


@inlined_strictly
def _best_of_round(pairs: Pairs, basis: Basis, ledger: Ledger, gains: Gains) -> int:
    """`best_item`, but -1 if that is a copy or masked while a better sort of item only waits for a new round."""
    item = best_item(pairs, basis, ledger, gains)
    if item < 0 or pairs.run.strategy != DPP or not (pairs.run.round_start or ledger.bands[item] < 0):
        return item
    standing = _standing(pairs, ledger, item)
    return -1 if standing < 0 and standing < _best_standing(pairs, ledger) else item


@lean
def _standing(pairs: Pairs, ledger: Ledger, item: int) -> int:
    """0 for an ordinary or boosted item, -1 for a copy, less for masked items, and least for a zero vector."""
    standing = 2 * min(ledger.bands[item], 0)
    if pairs.run.diversity == 0 or pairs.run.strategy == MMR or pairs.rows[item] < 0:
        return standing
    card = card_of(pairs, item)
    tally(pairs, card, COPY_SIMILARITY)
    return standing - (card.nearest > COPY_SIMILARITY) if card.length else -(2**62)


@lean
def _best_standing(pairs: Pairs, ledger: Ledger) -> int:
    """Among the allowed items that have a vector."""
    best = -(2**62)
    for item in range(len(ledger.states)):
        if best < 2 * min(ledger.bands[item], 0) and pairs.rows[item] >= 0 and allows(pairs, ledger, item):
            best = max(best, _standing(pairs, ledger, item))
    return best


@lean
def _best_by_score(pairs: Pairs, ledger: Ledger, gains: Gains, last_row: int) -> int:
    """The best allowed candidate among those whose row of the data is at most `last_row`."""
    best = -1
    for item in range(len(ledger.states)):
        if pairs.rows[item] <= last_row and wins_tie(gains, item, best) and allows(pairs, ledger, item):
            best = item
    return best


@inlined_strictly
def _missing_due(pairs: Pairs, ledger: Ledger, gains: Gains) -> int:
    """The best candidate without a vector, if the list has reached the place that its score gives it; or -1."""
    best = _best_by_score(pairs, ledger, gains, _NO_ROW)
    if best < 0 or _standing(pairs, ledger, best) > _best_standing(pairs, ledger):
        return best
    n_ahead = 0  # Better candidates that are still to come, less worse ones that have gone before.
    for item in range(len(ledger.states)):
        if wins_tie(gains, item, best):
            n_ahead += allows(pairs, ledger, item)
        elif pairs.run.diversity > 0:
            n_ahead -= ledger.states[item] == TAKEN and ledger.bands[item] >= ledger.bands[best]
    return best if n_ahead <= 0 else -1


@inlined_strictly
def _novelty(pairs: Pairs, basis: Basis, item: int) -> float:
    left = residual_of(pairs, basis, item)
    if left == 0 or pairs.rows[item] < 0:
        return left
    scale = log_scale(pairs, card_of(pairs, item).length)
    return min(left, 1.0) if scale == 0 else min(math.exp(math.log(left) + scale), LARGEST)
