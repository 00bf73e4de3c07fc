"""How alike two items are, on the unit-diagonal kernel with labels blended in."""

import math

import numpy as np

from dppserve.kernels.entries import LINEAR, Form, correlation, length
from dppserve.reranking.state import DPP, Pairs, Record
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import inlined, inlined_strictly, lean

# Between these lengths, sums in float32 neither overflow nor lose digits to underflow.
SHORTEST, LONGEST = 1e-12, 1e12


@inlined_strictly
def card_of(pairs: Pairs, item: int) -> Record:
    """The card of an item that has a vector. It is made on first use."""
    number = pairs.card_numbers[np.uint64(item)]
    if number < 0:
        number = pairs.card_numbers[item] = pairs.run.n_cards
        pairs.run.n_cards += 1
        _fill_in(
            pairs.cards[number],
            item,
            pairs.kind,
            pairs.single,
            pairs.double,
            pairs.rows,
            pairs.parameter,
            pairs.run.strategy != DPP,
        )
    return pairs.cards[np.uint64(number)]


@lean
def _fill_in(
    card: Record, item: int, kind: int, single: Floats, double: Floats, rows: Indices, parameter: float, is_rough: bool
) -> None:
    """`is_rough` says that the exact length will probably never be needed."""
    card.item, card.row, card.length, card.rough_scale = item, rows[item], -1.0, 0.0
    can_be_rough = kind <= LINEAR and len(single) > 0
    size = math.sqrt(native_dot(single[card.row], single[card.row])) if can_be_rough and is_rough else 0.0
    if not SHORTEST < size < LONGEST:
        size = card.length = _length(item, kind, single, double, rows, parameter)
    if can_be_rough and SHORTEST < size < LONGEST:
        card.rough_scale = 1 / size
    card.depth, card.residual = 0, 1.0 if size else 0.0
    card.tally_start, card.n_cleared, card.cleared_key = -1, 0, 0


@inlined_strictly
def _length(item: int, kind: int, single: Floats, double: Floats, rows: Indices, parameter: float) -> float:
    if len(single):
        return length(Form(kind, single, rows, parameter), item)
    return length(Form(kind, double, rows, parameter), item)


@inlined_strictly
def length_of(pairs: Pairs, card: Record) -> float:
    """The exact length of the card's item."""
    if card.length < 0:
        card.length = _length(card.item, pairs.kind, pairs.single, pairs.double, pairs.rows, pairs.parameter)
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
    return _blended(pairs, a, b, value) if len(pairs.blends) else value


@inlined_strictly
def roughly_alike(pairs: Pairs, a: Record, b: Record) -> float:
    """`alike`, but a dot product of float32 is summed in float32, at twice the speed."""
    scale = a.rough_scale * b.rough_scale
    value = native_dot(pairs.single[a.row], pairs.single[b.row]) * scale if scale else by_kernel(pairs, a, b)
    return _blended(pairs, a, b, value) if len(pairs.blends) else value


@inlined
def native_dot(x: Floats, y: Floats) -> float:
    """x · y, summed in their own precision."""
    total = x.dtype.type(0)
    for k in range(len(x)):
        total += x[k] * y[k]
    return float(total)


@lean
def _blended(pairs: Pairs, a: Record, b: Record, value: float) -> float:
    """(1 - Σ weight) value + Σ weight · (the cosine of the items' sets of labels)."""
    if a.length == 0 or b.length == 0 or a.item == b.item:
        return value
    result = value
    for blend in range(len(pairs.blends)):
        offsets, n_shared = pairs.offsets[blend], 0
        own = pairs.codes[offsets[a.item] : offsets[a.item + 1]]
        others = pairs.codes[offsets[b.item] : offsets[b.item + 1]]
        for code in own:
            pairs.holders[code] = a.item
        for code in others:
            n_shared += pairs.holders[code] == a.item
        result += pairs.blends[blend].weight * (n_shared / math.sqrt(max(len(own) * len(others), 1)) - value)
    return result


@inlined_strictly
def rescaled(similarity: float, distance_scale: float) -> float:
    """The similarity with its distance from 1 stretched, but never below 0."""
    return max(1 - (1 - similarity) * distance_scale, 0.0)


@inlined_strictly
def start_tally(pairs: Pairs, card: Record) -> None:
    """Clear the card's tally if the window has moved on since it was begun."""
    if card.tally_start != pairs.run.window_start:
        card.tally_start = card.tally_stop = pairs.run.window_start
        card.nearest, card.total, card.fourth_powers = -1.0, 0.0, 0.0


@inlined_strictly
def tally(pairs: Pairs, card: Record, enough: float) -> None:
    """Bring the card's similarities to the items in the window up to date, or stop at one above `enough`."""
    start_tally(pairs, card)
    place, nearest, total, fourth_powers = card.tally_stop, card.nearest, card.total, card.fourth_powers
    while place < pairs.run.place and nearest <= enough:
        number = pairs.placed[np.uint64(place)]
        place += 1
        if number >= 0:
            similarity = roughly_alike(pairs, card, pairs.cards[np.uint64(number)])
            share = rescaled(similarity, pairs.run.distance_scale)
            nearest, total, fourth_powers = (
                max(nearest, similarity),
                total + share,
                fourth_powers + (share * share) ** 2,
            )
    card.tally_stop, card.nearest, card.total, card.fourth_powers = place, nearest, total, fourth_powers
