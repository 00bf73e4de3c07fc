"""The best hits of a query, and their similarity matrix S, by whole columns. Sums are in float32."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppserve.kernels.entries import LINEAR
from dppserve.linalg.dots import add_rows, eight_dots
from dppserve.reranking.pairs import (
    LONGEST,
    SHORTEST,
    add_blank,
    alike,
    fill_blanks,
    labels_of,
    overlap_of,
    roughly_alike,
    start_tally,
)
from dppserve.reranking.state import EXCLUDED, Ledger, Pairs, Record
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import compiled, inlined, inlined_strictly, lean, lean_vectorised


class Hits(NamedTuple):
    """The `items`, best first. Each matrix has one row a hit, and two last ones as room to work in."""

    items: Indices
    units: Floats  # Their vectors at length 1. No columns unless the kernel is a dot product.
    table: Floats  # S, where `is_known`.
    is_known: NDArray[np.bool_]
    tallies: Floats  # The two rows are each hit's `nearest` and `total`, as on a card.
    label_sums: Floats  # A zero for each code of a label, and for each hit: one without labels is like itself alone.


@compiled
def best_hits(pairs: Pairs, ledger: Ledger, relevance: Floats, most: int) -> Hits:
    """The `most` relevant candidates, that are not excluded, boosted, masked or missing, less any zero vectors."""
    items = np.empty(most + 1, np.int64)
    n, are_vectors = _drop_zero_vectors(pairs, items[: _rank(pairs, ledger, relevance, items)])
    width = pairs.single.shape[1] + pairs.double.shape[1] if are_vectors and n else 0
    room, numbers = np.empty((n + 2) * (width + n) + 16, np.float32), np.zeros(3 * n + len(pairs.holders))
    first = (-room.ctypes.data & 63) // 4  # Rows are read a third faster if they start a cache line.
    units = room[first : first + (n + 2) * width].reshape(n + 2, width)
    table, tallies = room[len(room) - (n + 2) * n :].reshape(n + 2, n), numbers[: 2 * n].reshape(2, n)
    hits = Hits(items[:n], units, table, np.zeros(n, np.bool_), tallies, numbers[2 * n :])
    _read(pairs, hits)
    return hits


@inlined_strictly
def _rank(pairs: Pairs, ledger: Ledger, relevance: Floats, items: Indices) -> int:
    """Sort the best into all but the last of `items`, and count them."""
    n, most = 0, len(items) - 1
    for item in range(len(relevance) if most else 0):
        if n == most and relevance[item] <= relevance[items[n - 1]]:
            continue
        if ledger.states[item] == EXCLUDED or ledger.bands[item] or pairs.rows[item] < 0 or relevance[item] < -1e3:
            continue
        rank = n
        while rank and relevance[items[rank - 1]] < relevance[item]:
            items[rank] = items[rank - 1]
            rank -= 1
        items[rank], n = item, min(n + 1, most)
    return n


@inlined_strictly
def _drop_zero_vectors(pairs: Pairs, items: Indices) -> tuple[int, bool]:
    """Make the first cards, for these items. Returns how many items are left, and whether they can be unit vectors."""
    for item in items:
        add_blank(pairs, item)
    fill_blanks(pairs, 0)
    n, are_vectors = 0, pairs.kind <= LINEAR
    for card in pairs.cards[: len(items)]:
        if card.length:
            items[n], n = card.item, n + 1
            are_vectors &= card.rough_scale > 0 or SHORTEST < card.length < LONGEST
    return n, are_vectors


@inlined_strictly
def _read(pairs: Pairs, hits: Hits) -> None:
    """Fill in the units, or if there are none, the whole table."""
    has_units = hits.units.shape[1] > 0
    for rank in range(len(hits.items)):
        card = _card_at(pairs, hits, rank)
        card.rank, hits.is_known[rank] = rank, not has_units
        if has_units and len(pairs.single):
            _scale(pairs.single[card.row], card.rough_scale, hits.units[rank])
        elif has_units:
            _scale(pairs.double[card.row], 1 / card.length, hits.units[rank])
        for better in range(0 if has_units else rank + 1):
            hits.table[rank, better] = hits.table[better, rank] = alike(pairs, card, _card_at(pairs, hits, better))


@inlined_strictly
def _card_at(pairs: Pairs, hits: Hits, rank: int) -> Record:
    """Unsigned indices need no test for being negative."""
    return pairs.cards[np.uint64(pairs.card_numbers[np.uint64(hits.items[rank])])]


@inlined
def _scale(source: Floats, factor: float, target: Floats) -> None:
    own_factor = source.dtype.type(factor)
    for k in range(len(source)):
        target[k] = source[k] * own_factor


@lean
def find_column(pairs: Pairs, hits: Hits, rank: int, guess: int) -> None:
    """Fill in this row of the table. A second row costs little more, so it comes with that of a `guess` at the next."""
    if hits.is_known[rank]:
        return
    guess = rank if hits.is_known[guess] else guess
    _products(hits, rank, guess)
    for row in (rank, guess):
        if len(pairs.blends) and not hits.is_known[row]:
            _add_labels(pairs, hits, row, 1.0)
            _blend(pairs, hits, row)
        hits.is_known[row] = True


@lean_vectorised
def times(pairs: Pairs, hits: Hits, weights: Floats) -> None:
    """Replace both rows of `weights`, which have one number a hit, by S times them."""
    n, has_units = len(hits.items), hits.units.shape[1] > 0
    rows = hits.units if has_units else hits.table
    for side in range(2):
        total = rows[n + side]
        for k in range(len(total)):
            total[k] = 0.0
        add_rows(total, rows, weights[side], 1.0)
    if has_units:
        _products(hits, n, n + 1)
    for side in range(2):
        if has_units and len(pairs.blends):
            for rank in range(n):
                _add_labels(pairs, hits, rank, weights[side, rank])
            _blend(pairs, hits, n + side)
        for rank in range(n):
            weights[side, rank] = hits.table[n + side, rank]


@lean
def _add_labels(pairs: Pairs, hits: Hits, rank: int, weight: float) -> None:
    hits.label_sums[len(pairs.holders) + rank] = weight
    for blend in range(len(pairs.blends)):
        labels = labels_of(pairs, blend, hits.items[rank])
        for k in labels:
            hits.label_sums[pairs.codes[k]] += weight / math.sqrt(len(labels))


@lean_vectorised
def _products(hits: Hits, row: int, other: int) -> None:
    """Set two rows of the table to the units times those rows of them."""
    n, results, others = len(hits.items), hits.table[row], hits.table[other]
    for first in range(0, n, 4):
        products, more = eight_dots(hits.units[row], hits.units[other], hits.units, first, n)
        for k in range(4):
            if first + k < n:
                results[np.uint64(first + k)], others[np.uint64(first + k)] = products[k], more[k]


@lean_vectorised
def _blend(pairs: Pairs, hits: Hits, row: int) -> None:
    """Mix the labels into a row of `_products`. This takes the `label_sums`, and clears them."""
    results = hits.table[row]
    for rank in range(len(hits.items)):
        by_vectors = results[rank]
        for blend in range(len(pairs.blends)):
            labels, total = labels_of(pairs, blend, hits.items[rank]), 0.0
            for k in labels:
                total += hits.label_sums[pairs.codes[k]]
            by_labels = total / math.sqrt(len(labels)) if len(labels) else hits.label_sums[len(pairs.holders) + rank]
            results[rank] += pairs.blends[blend].weight * (by_labels - by_vectors)
    for code in range(len(hits.label_sums)):
        hits.label_sums[code] = 0.0


@lean_vectorised
def tally_hits(pairs: Pairs, hits: Hits) -> None:
    """`tally` for all the hits at once."""
    run, n, nearest, totals = pairs.run, len(hits.items), hits.tallies[0], hits.tallies[1]
    first = _card_at(pairs, hits, 0)
    start_tally(pairs, first)
    for rank in range(n if first.tally_stop == run.window_start else 0):
        nearest[rank], totals[rank] = -1.0, 0.0
    for number in pairs.placed[first.tally_stop : run.place]:
        if number < 0:
            continue
        placed = pairs.cards[number]
        if placed.rank >= 0:
            find_column(pairs, hits, placed.rank, placed.rank)
        for rank in range(0 if placed.rank >= 0 else n):
            hits.table[n, rank] = roughly_alike(pairs, placed, _card_at(pairs, hits, rank))
        similarities = hits.table[placed.rank if placed.rank >= 0 else n]
        for rank in range(n):
            nearest[rank] = max(nearest[rank], similarities[rank])
            totals[rank] += overlap_of(run.distance_scale, run.mean_weight, similarities[rank])
    start, stop = run.window_start, run.place
    for rank in range(n):
        card = _card_at(pairs, hits, rank)
        card.tally_start, card.tally_stop = start, stop
        card.nearest, card.total = nearest[rank], totals[rank]
