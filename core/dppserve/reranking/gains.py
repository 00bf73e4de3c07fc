"""Each strategy's gain, and finding the item with the largest while measuring as few items as possible.

An item is measured only if its bound beats the best gain so far, and only until it falls behind.
"""

import math

import numpy as np

from dppserve.kernels.entries import COSINE, LARGEST, Form, log_diagonal
from dppserve.kernels.scores import BAND_STEP
from dppserve.linalg.dots import first_highest, highest
from dppserve.reranking import coverage
from dppserve.reranking.hits import Hits
from dppserve.reranking.ledger import allows
from dppserve.reranking.novelty import THRESHOLD, residual
from dppserve.reranking.pairs import add_blank, card_of, fill_blanks, start_tally, tally
from dppserve.reranking.state import COVERAGE, DPP, MMR, OPEN, Basis, Gains, Ledger, Pairs, Record
from dppserve.runtime.arrays import Floats
from dppserve.runtime.compiling import compiled, inlined_strictly, lean

COPY_SIMILARITY = math.sqrt(1 - THRESHOLD)

_BLOCK = 32
# Logarithms are rounded to this grid, so that gains which differ by rounding alone count as a tie.
_GRID = 2.0**-36
# So many temperatures below the best gain, an item's chance is under 2e-22, and is taken to be 0.
_NEGLIGIBLE = 50.0
# A boost moves an item within its band. At most it goes this far, and so does a quality of 0.
_REACH = 0.2 * BAND_STEP


@compiled
def new_gains(pairs: Pairs, ledger: Ledger, hits: Hits, scores: Floats, relevance: Floats, boosts: Floats) -> Gains:
    """The gains before any place is filled."""
    run, n = pairs.run, len(scores)
    bases, bounds, diversity = np.empty(n), np.empty(n), run.diversity
    if run.strategy == COVERAGE and diversity > 0:
        coverage.weigh(pairs, ledger, hits, relevance, boosts, bases)
    else:
        for item in range(n):
            bases[item] = (1 - diversity) * relevance[item]
        for item in range(len(boosts)):
            bases[item] += (1 - diversity) * boosts[item]
    if run.strategy != MMR:
        for item in range(n):
            band = ledger.bands[item]  # The lower bands stand twice as far apart, to leave room for their copies.
            bases[item] = min(max(bases[item], -_REACH), _REACH) + BAND_STEP * np.int32(band + min(band, 0))
    if run.strategy == DPP and diversity > 0 and log_scale(pairs, 2.0):
        for item in range(n):
            if pairs.rows[item] >= 0:
                bases[item] += diversity * _on_grid(max(log_scale(pairs, card_of(pairs, item).length), -_REACH))
    for item in range(n):
        can_be_chosen = (ledger.states[item] == OPEN) & (pairs.rows[item] >= 0)
        bounds[item] = bases[item] if can_be_chosen else -np.inf
    ceilings = np.empty((n + _BLOCK - 1) // _BLOCK)
    _set_ceilings(ceilings, bounds)
    return Gains(scores, bases, bounds, ceilings, np.empty(_BLOCK, np.int64), np.empty(n if run.temperature else 0))


@inlined_strictly
def log_scale(pairs: Pairs, length: float) -> float:
    """log S_ii of an item with this length."""
    return 0.0 if pairs.kind == COSINE else log_diagonal(Form(pairs.kind, pairs.double, pairs.rows, 0.0), length)


@inlined_strictly
def _on_grid(logarithm: float) -> float:
    return np.rint(logarithm / _GRID) * _GRID


@inlined_strictly
def wins_tie(gains: Gains, item: int, rival: int) -> bool:
    """The higher score wins, then the earlier position; and any item wins over -1."""
    if rival < 0 or gains.scores[item] > gains.scores[rival]:
        return True
    return gains.scores[item] == gains.scores[rival] and item < rival


@inlined_strictly
def _gain_so_far(run: Record, base: float, card: Record, left: float) -> float:
    """The gain by the card's tally, or for `dpp` by the residual `left`. It is an upper bound if those are behind."""
    if run.strategy == MMR:
        return base - run.diversity * card.nearest
    if run.strategy == COVERAGE:
        return base - run.diversity * coverage.overlap(run, card) if card.length else -np.inf
    return base + run.diversity * _on_grid(math.log(min(left, 1.0))) if left >= THRESHOLD else -np.inf


@inlined_strictly
def _measure(pairs: Pairs, basis: Basis, ledger: Ledger, gains: Gains, item: int, top: float) -> float:
    """The item's gain, or a bound on it that is below `top`. Either becomes its new bound."""
    run, base = pairs.run, gains.bases[item]
    if run.diversity == 0 or (run.strategy == MMR and not run.n_recent):
        return base
    card, left = card_of(pairs, item), 1.0
    spare = (base - top + 1e-9 * (1 + abs(base))) / run.diversity  # How much it may lose and still win.
    needs_tally = run.strategy != DPP
    if run.strategy == DPP:
        root = min(max(1 - spare / 4, 0.0), 1.0)  # (1 - x / 4)⁴ <= exp(-x)
        floor = max((root * root) * (root * root), THRESHOLD)
        left = residual(pairs, basis, card, floor)
        needs_tally = run.round_start > 0 and left >= floor  # In the first round a copy has no residual anyway.
    if needs_tally:
        tally(pairs, card, spare if run.strategy == MMR else np.inf)
    gain = _gain_so_far(run, base, card, left)
    if needs_tally and run.strategy != MMR and card.nearest > COPY_SIMILARITY:
        gain -= BAND_STEP * (1 + max(ledger.bands[item], 0))  # Below the main band, or below its own if that is lower.
    gains.bounds[item] = gain
    return gain


@lean
def best_item(pairs: Pairs, basis: Basis, ledger: Ledger, gains: Gains) -> int:
    """The allowed item with the largest gain, or -1 if none has a gain. At a temperature, all gains go in `weights`."""
    run, bounds, ceilings = pairs.run, gains.bounds, gains.ceilings
    if not len(bounds) or (run.strategy == DPP and run.diversity > 0 and run.n_members >= basis.rank):
        return -1
    for item in range(len(gains.weights)):
        gains.weights[item] = -np.inf
    favourite = _favourite(gains)  # It goes first, since a high gain early on spares the most work.
    best, top, bar = -1, -np.inf, -LARGEST
    for block in range(-1, len(ceilings)):
        if block >= 0 and ceilings[block] < bar:
            continue
        start = favourite if block < 0 else block * _BLOCK
        stop = start + 1 if block < 0 else min(start + _BLOCK, len(bounds))
        count = 0
        for item in range(start, stop):  # Apart from the measuring, this needs no branch.
            gains.rivals[np.uint64(count)] = item
            count += _may_win(run, gains, item, best, bar)
        for item in gains.rivals[:count]:
            if not _may_win(run, gains, item, best, bar):
                continue
            if not allows(pairs, ledger, item):
                bounds[item] = bounds[item] if ledger.states[item] == OPEN else -np.inf
                continue
            gain = _measure(pairs, basis, ledger, gains, item, bar)
            if gain > top or (gain == top and best >= 0 and wins_tie(gains, item, best)):
                best, top = item, gain
            if run.temperature:
                gains.weights[item] = gain
            bar = max(top - _NEGLIGIBLE * run.temperature, -LARGEST)
        if block >= 0:
            ceilings[block] = highest(bounds[start:stop])
    return best


@inlined_strictly
def _may_win(run: Record, gains: Gains, item: int, best: int, bar: float) -> bool:
    bound = gains.bounds[np.uint64(item)]
    return bound > bar if bound != bar else run.temperature > 0 or wins_tie(gains, item, best)


@inlined_strictly
def _favourite(gains: Gains) -> int:
    """The item with the highest bound in the block with the highest ceiling."""
    start = first_highest(gains.ceilings) * _BLOCK
    return start + first_highest(gains.bounds[start : start + _BLOCK])


@inlined_strictly
def draw(run: Record, gains: Gains, best: int, uniform: float) -> tuple[int, float]:
    """After `best_item`, an item of the best one's band drawn by exp(gain / temperature), and its chance."""
    weights, top, total = gains.weights, gains.weights[best], 0.0
    lowest = max(top - _NEGLIGIBLE * run.temperature, -LARGEST if run.strategy == MMR else top - BAND_STEP / 2)
    for item in range(len(weights)):
        weights[item] = math.exp((weights[item] - top) / run.temperature) if weights[item] >= lowest else 0.0
        total += weights[item]
    left = uniform * total
    for item in range(len(weights)):
        left -= weights[item]
        if left < 0:
            return item, weights[item] / total
    return best, 1 / total


@lean
def meet_first_place(pairs: Pairs, ledger: Ledger, gains: Gains) -> None:
    """Under `mmr`, raise the bounds once the list has an item, and make at once the cards that the next place needs."""
    run, least = pairs.run, highest(gains.ceilings) - pairs.run.diversity
    first = run.n_cards
    for item in range(len(gains.bounds)):
        gains.bounds[item] += run.diversity  # What a similarity of -1 would gain.
        if gains.bounds[item] >= least and gains.bounds[item] > -np.inf and pairs.card_numbers[item] < 0:
            add_blank(pairs, item)
    fill_blanks(pairs, first)
    raise_bounds(pairs, ledger, gains)
    _set_ceilings(gains.ceilings, gains.bounds)


@lean
def _set_ceilings(ceilings: Floats, bounds: Floats) -> None:
    for block in range(len(ceilings)):
        ceilings[block] = highest(bounds[block * _BLOCK : (block + 1) * _BLOCK])


@lean
def raise_bounds(pairs: Pairs, ledger: Ledger, gains: Gains) -> None:
    """Make the bounds hold again after gains may have risen, as when the window moves or a round ends."""
    for card in pairs.cards[: pairs.run.n_cards if pairs.run.diversity > 0 else 0]:
        item = np.uint64(card.item)
        if card.item < len(gains.bounds) and ledger.states[item] == OPEN and pairs.rows[item] >= 0:
            start_tally(pairs, card)
            left = 1.0 if pairs.run.temperature else card.residual  # A draw will measure it anyway.
            gains.bounds[item] = _gain_so_far(pairs.run, gains.bases[item], card, left)
            if gains.bounds[item] > gains.ceilings[card.item // _BLOCK]:
                gains.ceilings[card.item // _BLOCK] = gains.bounds[item]
