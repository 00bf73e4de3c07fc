"""The subset S with the largest det(L_S + εI), by greedy choice and Fedorov's swaps.

Up to the kernel's rank, the tiny ε changes nothing, and S is the most probable subset of a DPP. Beyond the rank, the
determinant is a constant times det(XᵀX + εI) for the kernel's features X, so S is a D-optimal design.
"""

import math

import numpy as np

from dppserve.kernels import Kernel, Similarity, entries
from dppserve.linalg.cholesky import pivoted_triangle
from dppserve.runtime.arrays import Floats, Indices, fixed_sample
from dppserve.runtime.blocks import BLOCK_BYTES, map_blocks, report
from dppserve.runtime.cost import DENSE_SECONDS, Cost
from dppserve.selection.representative import shares
from dppserve.selection.space import Space, distance_seconds, halved
from dppserve.selection.subset import Subset

# One determinant takes at most so many new items, so many with those chosen before, and so many coordinates.
_MOST_NEW, _MOST_JOINT, _MOST_COORDINATES = 2048, 4096, 1 << 24
_SHORTLIST, _CELL_ITEMS = 4096, 1024
# A swap helps if it raises the determinant by this share. None may multiply it by less than this ratio.
_LEAST_GAIN, _LEAST_RATIO = 1e-4, 0.01
# Swaps stop after this many multiply-adds. Python's own work on one swap counts as `_SWAP_OVERHEAD` of them.
_SWAP_WORK, _SWAP_OVERHEAD = 4e8, 7e4
_SHAKEN_SLOTS = 10
# Shaking makes a design up to 2% more efficient, which saves runs. Other subsets gain too little for ten times the
# work, unless they are small: they stop once the shakes in a row that gained nothing, times the items, reach this.
_PATIENCE = 400
# Their swaps are among so many of the most promising items.
_SWAPPED_ITEMS = 1024
_MOST_HALVINGS, _CLEAR_NOVELTY = 20, 0.1


def most_spread(
    similarity: Similarity, items: Indices, log_weights: Floats, have: Indices, size: int, rng: np.random.Generator
) -> tuple[Indices, tuple[str, ...]]:
    """`size` of the distinct `items` that enlarge the determinant of `have` most, and notes.

    `log_weights` has one number for each item of `similarity`, and is added to log L_ii.
    """
    similarity = _in_coded_units(similarity, size + len(have))
    log_diagonal = similarity.log_diagonal() + log_weights
    log_diagonal = np.clip(log_diagonal - np.partition(log_diagonal[items], -size)[-size], -200, 200)
    if (shortlist := _shortlist_size(len(items), len(have), size)) < len(items):
        items = np.concatenate([best for _, best in _best_by_cell(similarity, log_diagonal, items, have, shortlist)])
    if size <= _MOST_NEW and size + len(have) <= _MOST_JOINT:
        subset = Subset(similarity, log_diagonal, items, have, size)
        if _is_design(similarity.kernel, similarity.form.data.shape[1], size + len(have)):
            return _improved(subset, len(items), math.inf, rng), similarity.notes
        return _improved(subset, max(_SWAPPED_ITEMS, 4 * size), _PATIENCE // len(items), rng), similarity.notes
    space, taken = Space.of(similarity), have
    for cell, best in _best_by_cell(similarity, log_diagonal, items, have, size):
        if len(best):
            nearby = taken[np.argsort(space.nearest(taken, cell)[1])[:_CELL_ITEMS]]
            taken = np.append(taken, cell[Subset(similarity, log_diagonal, cell, nearby, len(best)).chosen])
    note = (
        f"One determinant takes {_MOST_NEW:,} new items, and {_MOST_JOINT:,} with those in have, so items were chosen "
        f"greedily in cells of {_CELL_ITEMS:,} neighbours, given as many chosen items nearby."
    )
    return taken[len(have) :], (*similarity.notes, note)


def spread_cost(n_items: int, n_have: int, size: int, kernel: Kernel | None, dimension: int) -> Cost:
    """What `narrowed` and `most_spread` cost."""
    entry = max(distance_seconds(kernel, dimension), 2e-8 + 4e-10 * dimension)  # Columns may come entry by entry.
    shortlist = _shortlist_size(n_items, n_have, size)

    def greedy(count: float, known: float, steps: float) -> Cost:
        each = steps * (entry + 2e-10 * (steps + 2 * known)) + known * (entry / 4 + DENSE_SECONDS * known)
        return Cost((count + known) * each, 24 * (min(count, shortlist) + known) * (steps + known))

    def by_cell(count: int, wanted: int) -> Cost:
        steps, known = _CELL_ITEMS * min(1, 4 * wanted / count), _CELL_ITEMS * n_have / (count + n_have)
        return Cost(greedy(count, known, steps).seconds + 2e-6 * count, 64 * _CELL_ITEMS**2 + 200 * count)

    probed = min(n_items + n_have, max(4 * (size + n_have), 500), 2 * _CELL_ITEMS)
    cost = Cost(4 * probed**2 * entry, 32 * probed**2) if kernel and kernel.lacks_bandwidth else Cost()
    if shortlist < n_items:
        cost += by_cell(n_items, shortlist)
    if size > _MOST_NEW or size + n_have > _MOST_JOINT:
        return cost + by_cell(shortlist, size) + Cost(shortlist * (3e-4 + (size + n_have) * entry / 8))
    n_swaps, among = _most_swaps(size, shortlist), shortlist
    if not _is_design(kernel, dimension, size + n_have):
        n_swaps, among = min(n_swaps, 3 * size + 10 * _PATIENCE // n_items), min(among, _SWAPPED_ITEMS + 5 * size)
    swaps = n_swaps * (5e-5 + among * (entry / 4 + 2e-9 * size))
    return cost + greedy(shortlist, n_have, size) + Cost(swaps + DENSE_SECONDS * shortlist * size**2)


def _is_design(kernel: Kernel | None, dimension: int, size: int) -> bool:
    """Whether `size` items span all the kernel's features."""
    return kernel is not None and size >= kernel.feature_count(dimension)


def _shortlist_size(n_items: int, n_have: int, size: int) -> int:
    shortlist = max(_SHORTLIST, 4 * size)
    return shortlist if n_items > max(shortlist, _MOST_COORDINATES // (size + n_have)) else n_items


def _most_swaps(size: int, n_items: int) -> float:
    return min(_SWAP_WORK / (size * n_items + _SWAP_OVERHEAD), size * (n_items - size))


def narrowed(similarity: Similarity, items: Indices, size: int) -> Similarity:
    """`similarity` with its bandwidth halved until `size` of `items` can be clearly unlike each other.

    Under a wider one, the largest determinant crowds the edge of the data and leaves its inside empty.
    """
    sample = items[fixed_sample(len(items), max(4 * size, 500))]
    cells = Space.of(similarity).cells(sample, 2 * _CELL_ITEMS)
    cell = sample[cells[len(cells) // 2]]
    wanted = len(cell) * min(size / len(sample), 0.5)
    for _ in range(_MOST_HALVINGS):
        if pivoted_triangle(similarity.correlations(cell, cell), _CLEAR_NOVELTY)[0].shape[1] >= wanted:
            break
        similarity = halved(similarity)
    return similarity


def _in_coded_units(similarity: Similarity, size: int) -> Similarity:
    """For a polynomial design, the factors scaled to [-1, 1]. The best design is the same, and rounding spares it."""
    form, kernel = similarity.form, similarity.kernel
    if form.kind != entries.POLYNOMIAL or not _is_design(kernel, form.data.shape[1], size):
        return similarity
    factors = form.data[form.rows].astype(np.float64)
    low, high = factors.min(axis=0), factors.max(axis=0)
    return Similarity.of_features((2 * factors - low - high) / np.where(high > low, high - low, 1.0), kernel)


def _improved(subset: Subset, among: int, patience: float, rng: np.random.Generator) -> Indices:
    """The best items that swaps reach, each the best on offer.

    When none helps, the least harmful is made once, as it often opens the way to another. After that a few random ones
    shake the subset, while `patience` lasts.
    """
    subset.prepare_swaps(among)
    size, n_items = subset.coordinates.shape
    best, rise, best_rise, n_vain = subset.chosen.copy(), 0.0, 0.0, 0
    swaps_left, may_lose = _most_swaps(size, n_items), True
    while swaps_left > 0:
        report("swapping", 0, 1)
        swaps_left -= 1
        ratio = subset.promise.item(item := int(subset.promise.argmax()))
        if ratio > (_LEAST_RATIO if may_lose else 1 + _LEAST_GAIN):
            leaving = subset.chosen[slot := int(subset.ratios(slice(None), item).argmax())]
            rise += subset.swap(slot, item)
            if rise > best_rise + _LEAST_GAIN:
                best, best_rise, n_vain, may_lose = subset.chosen.copy(), rise, 0, True
            elif ratio <= 1 + _LEAST_GAIN:
                subset.promise[leaving], may_lose = 0, False  # Or the next swap would undo this one.
            continue
        if (n_vain := n_vain + 1) > patience:
            break
        subset.prepare_swaps(among)  # Rounding errors would add up over thousands of swaps.
        swaps_left -= _SHAKEN_SLOTS + size / 16
        for slot in rng.permutation(size)[:_SHAKEN_SLOTS].tolist():
            ratios = subset.ratios(slot, slice(None))
            if ratios[item := int((ratios * (1 - rng.random(n_items))).argmax())] > _LEAST_RATIO:
                rise += subset.swap(slot, item)
    return subset.items[best]


def _best_by_cell(
    similarity: Similarity, log_diagonal: Floats, items: Indices, have: Indices, size: int
) -> list[tuple[Indices, Indices]]:
    """Each cell of neighbours, and its part of the `size` items with the largest greedy gains within their cells."""
    everything = np.concatenate([items, have])
    cells = Space.of(similarity).cells(everything, _CELL_ITEMS)
    parts = [(everything[cell[cell < len(items)]], everything[cell[cell >= len(items)]]) for cell in cells]
    arguments = similarity, log_diagonal, parts, 4 * size / len(items)
    found = list(map_blocks("shortlisting", _greedy_in_cell, len(parts), BLOCK_BYTES, *arguments))
    counts = shares([gains for _, gains in found], size)
    return [(cell, chosen[:count]) for (cell, _), (chosen, _), count in zip(parts, found, counts, strict=True)]


def _greedy_in_cell(
    number: int,
    _: int,
    similarity: Similarity,
    log_diagonal: Floats,
    parts: list[tuple[Indices, Indices]],
    share: float,
) -> tuple[Indices, Floats]:
    items, have = parts[number]
    subset = Subset(similarity, log_diagonal, items, have, min(len(items), math.ceil(share * len(items))))
    return items[subset.chosen], subset.gains
