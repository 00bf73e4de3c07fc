"""How alike two items are, on the unit-diagonal kernel with labels blended in."""

import math

import numpy as np

from dppserve.kernels.entries import LINEAR, Form, correlation, length
from dppserve.linalg.dots import native_dot, prefetch, two_dots
from dppserve.reranking.state import DPP, MMR, Pairs, Record
from dppserve.runtime.compiling import inlined_strictly, lean

# Between these lengths, sums in float32 neither overflow nor lose digits to underflow.
SHORTEST, LONGEST = 1e-12, 1e12


@inlined_strictly
def card_of(pairs: Pairs, item: int) -> Record:
    """The card of an item that has a vector. It is made on first use."""
    number = pairs.card_numbers[np.uint64(item)]
    if number < 0:
        number = pairs.card_numbers[item] = pairs.run.n_cards
        pairs.run.n_cards += 1
        _fill_in(pairs, pairs.cards[number], item)
    return pairs.cards[np.uint64(number)]


@lean
def _fill_in(pairs: Pairs, card: Record, item: int) -> None:
    card.item, card.row, card.length, card.rough_scale = item, pairs.rows[item], -1.0, 0.0
    card.rank, card.tally_start, card.n_cleared, card.cleared_key = -1, -1, 0, 0
    run, single, size = pairs.run, pairs.single, 0.0
    can_be_rough = pairs.kind <= LINEAR and len(single) > 0
    if can_be_rough and item + 1 < len(pairs.rows):  # Hits come best first, so the next one is likely to be next.
        prefetch(single, pairs.rows[item + 1])
    if can_be_rough and run.strategy != DPP:  # The others seldom need the exact length.
        # Under `mmr` every item is compared with the first place, which costs nothing more while its row is read.
        first = pairs.placed[run.window_start] if run.strategy == MMR and run.place > run.window_start else -1
        other = card if first < 0 or len(pairs.blends) else pairs.cards[first]
        square, product = two_dots(single[card.row], single[other.row])
        size = math.sqrt(square)
        if other.rough_scale and SHORTEST < size < LONGEST:
            card.tally_start, card.tally_stop = run.window_start, run.window_start + 1
            card.nearest, card.total = product * (other.rough_scale / size), 0.0
    if not SHORTEST < size < LONGEST:
        size = length_of(pairs, card)
    if can_be_rough and SHORTEST < size < LONGEST:
        card.rough_scale = 1 / size
    card.depth, card.residual, card.label_bits = 0, 1.0 if size else 0.0, 0
    for blend in range(len(pairs.blends)):
        for k in labels_of(pairs, blend, item):
            card.label_bits |= 1 << (pairs.codes[k] & 63)


@inlined_strictly
def length_of(pairs: Pairs, card: Record) -> float:
    """The exact length of the card's item."""
    if card.length < 0 and len(pairs.single):
        card.length = length(Form(pairs.kind, pairs.single, pairs.rows, pairs.parameter), card.item)
    elif card.length < 0:
        card.length = length(Form(pairs.kind, pairs.double, pairs.rows, pairs.parameter), card.item)
    return float(card.length)


@lean
def by_kernel(pairs: Pairs, a: Record, b: Record) -> float:
    """The unit-diagonal kernel between the items of two cards, in float64."""
    own, other = length_of(pairs, a), length_of(pairs, b)
    if len(pairs.single):
        return correlation(Form(pairs.kind, pairs.single, pairs.rows, pairs.parameter), a.item, b.item, own, other)
    return correlation(Form(pairs.kind, pairs.double, pairs.rows, pairs.parameter), a.item, b.item, own, other)


@inlined_strictly
def alike(pairs: Pairs, a: Record, b: Record) -> float:
    """The similarity of the items of two cards, in float64."""
    value = by_kernel(pairs, a, b)
    return blended(pairs, a, b, value) if len(pairs.blends) else value


@inlined_strictly
def roughly_alike(pairs: Pairs, a: Record, b: Record) -> float:
    """`alike`, but a dot product of float32 is summed in float32, at twice the speed."""
    scale = a.rough_scale * b.rough_scale
    value = native_dot(pairs.single[a.row], pairs.single[b.row]) * scale if scale else by_kernel(pairs, a, b)
    return blended(pairs, a, b, value) if len(pairs.blends) else value


@inlined_strictly
def blended(pairs: Pairs, a: Record, b: Record, value: float) -> float:
    """(1 - Σ weight) value + Σ weight · (the cosine of the items' sets of labels)."""
    if a.length == 0 or b.length == 0 or a.item == b.item:
        return value
    return pairs.run.kernel_weight * value + (_by_labels(pairs, a, b) if a.label_bits & b.label_bits else 0.0)


@lean
def _by_labels(pairs: Pairs, a: Record, b: Record) -> float:
    result = 0.0
    for blend in range(len(pairs.blends)):
        own, others, n_shared = labels_of(pairs, blend, a.item), labels_of(pairs, blend, b.item), 0
        for k in own:
            pairs.holders[pairs.codes[k]] = a.item
        for k in others:
            n_shared += pairs.holders[pairs.codes[k]] == a.item
        result += pairs.blends[blend].weight * n_shared / math.sqrt(max(len(own) * len(others), 1))
    return result


@inlined_strictly
def labels_of(pairs: Pairs, blend: int, item: int) -> range:
    """Where `pairs.codes` has the item's values under a blend."""
    return range(pairs.offsets[blend, item], pairs.offsets[blend, item + 1])


@inlined_strictly
def start_tally(pairs: Pairs, card: Record) -> None:
    """Clear the card's tally if the window has moved on since it was begun."""
    if card.tally_start != pairs.run.window_start:
        card.tally_start = card.tally_stop = pairs.run.window_start
        card.nearest, card.total = -1.0, 0.0


@inlined_strictly
def tally(pairs: Pairs, card: Record, enough: float) -> None:
    """Bring the card's similarities to the items in the window up to date, or stop at one above `enough`."""
    start_tally(pairs, card)
    run, place, nearest, total = pairs.run, card.tally_stop, card.nearest, card.total
    while place < run.place and nearest <= enough:
        number = pairs.placed[np.uint64(place)]
        place += 1
        if number >= 0:
            similarity = roughly_alike(pairs, card, pairs.cards[np.uint64(number)])
            nearest = max(nearest, similarity)
            if run.distance_scale:
                total += overlap_of(run.distance_scale, run.mean_weight, similarity)
    card.tally_stop, card.nearest, card.total = place, nearest, total


@inlined_strictly
def overlap_of(distance_scale: float, mean_weight: float, similarity: float) -> float:
    """What one item of the list adds to the `total` that `coverage.overlap` reads. Never below 0."""
    share = max(1 - (1 - similarity) * distance_scale / 2, 0.0)
    return share if mean_weight else (share * share) * (share * share)
