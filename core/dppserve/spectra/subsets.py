"""Lists of subsets as stacks of equal size, so that each step is one array operation for all of them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dppserve.runtime.arrays import Indices, as_indices
from dppserve.runtime.blocks import BLOCK_BYTES, report

Subsets = Sequence[ArrayLike] | Indices


class Stack(NamedTuple):
    """The subsets at the places `numbers` (k,) of a list: their sorted `items` (k, m), and how many were `dropped`."""

    numbers: Indices
    items: Indices
    dropped: Indices


def stacks_of(subsets: Subsets, n_items: int, without: ArrayLike = ()) -> list[Stack]:
    """Check the subsets, count each item once, and drop the items `without`."""
    stacks = []
    for numbers, sets in _alike(subsets, n_items):
        items = np.sort(as_indices(sets.ravel(), "subsets", n_items).reshape(sets.shape))
        distinct = np.diff(items, prepend=-1) > 0
        if distinct.all() and not np.size(without):
            stacks.append(Stack(numbers, items, np.zeros_like(numbers)))
            continue
        kept = distinct & ~np.isin(items, without)
        sizes = kept.sum(axis=1)
        for size in np.unique(sizes):
            rows = np.flatnonzero(sizes == size)
            own = items[rows][kept[rows]].reshape(len(rows), size)
            stacks.append(Stack(numbers[rows], own, distinct[rows].sum(axis=1) - size))
    return stacks


def _alike(subsets: Subsets, n_items: int) -> Iterator[tuple[Indices, Indices]]:
    """The places of the subsets that have one size and type, and those subsets as rows."""
    if isinstance(subsets, np.ndarray) and subsets.ndim == 2 and len(subsets):
        yield np.arange(len(subsets)), subsets
        return
    arrays, alike = list(map(np.asarray, subsets)), defaultdict[Any, list[int]](list)
    for number, array in enumerate(arrays):
        alike[array.shape, array.dtype].append(number)
    for numbers in alike.values():
        as_indices(arrays[numbers[0]], "subsets", n_items)
        yield np.array(numbers), np.array([arrays[number] for number in numbers])


def in_pieces(sets: Indices, numbers_each: int) -> Iterator[Indices]:
    """The rows of `sets` a few at a time, for work that holds `numbers_each` floats a row. Reports progress."""
    step = max(1, BLOCK_BYTES // (8 * max(numbers_each, 1)))
    for start in range(0, len(sets), step):
        report("probabilities", start, len(sets))
        yield sets[start : start + step]
