"""How alike two items are, on the unit-diagonal kernel with labels blended in."""

import math
from typing import Any

import numpy as np

from dppserve.kernels.entries import LINEAR, Form, correlation, length
from dppserve.linalg.dots import native_dot, prefetch, two_dots
from dppserve.reranking.state import DPP, MMR, Pairs, Record
from dppserve.runtime.compiling import inlined_strictly, intrinsic, lean

# Between these lengths, sums in float32 neither overflow nor lose digits to underflow.
SHORTEST, LONGEST = 1e-12, 1e12


@inlined_strictly
def card_of(pairs: Pairs, item: int) -> Record:
    """The card of an item that has a vector. It is made on first use."""
    if pairs.card_numbers[np.uint64(item)] < 0:
        add_blank(pairs, item)
        fill_blanks(pairs, pairs.run.n_cards - 1)
    return pairs.cards[np.uint64(pairs.card_numbers[np.uint64(item)])]


@inlined_strictly
def add_blank(pairs: Pairs, item: int) -> None:
    """Give an item that has no card a blank one."""
    number = pairs.card_numbers[np.uint64(item)] = pairs.run.n_cards
    card = pairs.cards[np.uint64(number)]
    card.item, card.row, pairs.run.n_cards = item, pairs.rows[np.uint64(item)], number + 1


@lean
def fill_blanks(pairs: Pairs, first: int) -> None:
    """Fill in the cards from the `first` on. The rows are read in a loop of their own, so that no read waits."""
    run, single, blanks = pairs.run, pairs.single, pairs.cards[first : pairs.run.n_cards]
    can_be_rough = pairs.kind <= LINEAR and len(single) > 0
    is_rough = can_be_rough and run.strategy != DPP  # The others seldom need the exact length.
    # Under `mmr` every item is compared with the first place, which costs nothing more while its row is read.
    has_rival = run.strategy == MMR and run.place > run.window_start and not len(pairs.blends)
    rival = pairs.placed[run.window_start] if has_rival else -1
    rival_scale = pairs.cards[rival].rough_scale if rival >= 0 else 0.0
    for number, card in enumerate(blanks):
        following = blanks[number + 1].item if number + 1 < len(blanks) else card.item + 1  # Hits come best first.
        if can_be_rough and following < len(pairs.rows):
            prefetch(single, pairs.rows[following])
        if is_rough:
            other = pairs.cards[np.uint64(rival)].row if rival_scale else card.row
            card.total, card.nearest = two_dots(single[card.row], single[other])
    for card in blanks:
        size = math.sqrt(card.total) if is_rough else 0.0
        card.length, card.rank, card.tally_start, card.n_cleared, card.cleared_key = -1.0, -1, -1, 0, 0
        if not SHORTEST < size < LONGEST:
            size = length_of(pairs, card)
        elif rival_scale:
            card.tally_start, card.tally_stop = run.window_start, run.window_start + 1
        card.rough_scale = 1 / size if can_be_rough and SHORTEST < size < LONGEST else 0.0
        card.nearest, card.total = card.nearest * (rival_scale * card.rough_scale), 0.0
        card.depth, card.residual, card.label_bits = 0, 1.0 if size else 0.0, 0
        for blend in range(len(pairs.blends)):
            for k in labels_of(pairs, blend, card.item):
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
    shared = a.label_bits & b.label_bits
    if pairs.run.bits_are_labels:
        sizes = _count_bits(a.label_bits) * _count_bits(b.label_bits)
        by_labels = _weighted_cosine(pairs.blends[0], _count_bits(shared), sizes)
    else:
        by_labels = _by_labels(pairs, a, b) if shared else 0.0
    return pairs.run.kernel_weight * value + by_labels


@intrinsic
def _count_bits(_: Any, bits: Any) -> Any:
    return bits(bits), lambda _context, builder, _signature, arguments: builder.ctpop(*arguments)


@inlined_strictly
def _weighted_cosine(blend: Record, n_shared: int, product_of_sizes: int) -> float:
    return blend.weight * n_shared / math.sqrt(max(product_of_sizes, 1))


@lean
def _by_labels(pairs: Pairs, a: Record, b: Record) -> float:
    result = 0.0
    for blend in range(len(pairs.blends)):
        own, others, n_shared = labels_of(pairs, blend, a.item), labels_of(pairs, blend, b.item), 0
        for k in own:
            pairs.holders[pairs.codes[k]] = a.item
        for k in others:
            n_shared += pairs.holders[pairs.codes[k]] == a.item
        result += _weighted_cosine(pairs.blends[blend], n_shared, len(own) * len(others))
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
