"""`deduplicate`: going down the items, drop each that is too like one that was kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dppserve import tables
from dppserve.coresets.centres import least_columns
from dppserve.errors import InvalidInputError
from dppserve.kernels import Filter, Kernel, Similarity
from dppserve.runtime.arrays import Floats, Indices, fixed_sample
from dppserve.runtime.blocks import BLOCK_BYTES, map_blocks, report
from dppserve.runtime.cost import Cost, workspace_budget
from dppserve.runtime.threads import one_blas_thread
from dppserve.selection.candidates import Candidates
from dppserve.selection.screen import Screen, radius
from dppserve.selection.space import Space, distance_seconds, halved

MAX_SIMILARITY = 0.95
_MOST_EXACT_PAIRS = 5e10
# A block of items meets those kept before it, one chunk a task.
_BLOCK_ITEMS, _CHUNK_ITEMS = 8192, 1024
# An inexact search looks for an item's copies in so many of the cells, and measures its recall on so many items.
_N_CELLS, _N_PROBES, _CHECKED_ITEMS = 256, 8, 2000
_USUAL_WIDTH = 48
_ADVICE = "Raise max_similarity, set exact to false, or send fewer items."
# A default bandwidth is narrowed until few of some probed items have a neighbour that is nearly a copy.
_PROBED_ITEMS, _PROBED_AMONG, _MOST_CROWDED, _MOST_HALVINGS = 256, 1 << 15, 25, 20
# Different things agree by chance in so few of a table's numbers.
_FEW_NUMBERS = 4
# Rounding can leave an exact copy this far below a similarity of 1.
_COPY = 1 - 1e-13

Group = tuple[Indices, Indices]


@dataclass(frozen=True)
class Deduplication:
    """`indices` are the rows kept. Row `duplicates[i]` was dropped for its `similarities[i]` to `duplicate_of[i]`.

    `recall` is None if every pair was considered. Otherwise it is the share of duplicates found, measured on a sample.
    """

    indices: Indices
    duplicates: Indices
    duplicate_of: Indices
    similarities: Floats
    recall: float | None
    kernel: Kernel | None
    notes: tuple[str, ...]


@one_blas_thread()
def deduplicate(
    features: ArrayLike | Similarity,
    max_similarity: float = MAX_SIMILARITY,
    *,
    have: ArrayLike = (),
    candidates: ArrayLike | None = None,
    filter: Sequence[Filter] = (),
    exact: bool | None = None,
    kernel: Kernel | None = None,
) -> Deduplication:
    """The rows of `features` (n, d) that are no more alike than `max_similarity` to `have` or an earlier kept row.

    Similarity is the unit-diagonal kernel, and 1 drops exact copies only. Rows of `have` are never returned. The exact
    answer costs O(n² r) for a sketch of r <= d numbers, and is the default up to about 300,000 rows. Otherwise a row
    meets only those in nearby cells: a duplicate may then be missed, but no row is dropped without a kept copy.

    >>> deduplicate([[1, 0], [0, 1], [2, 0.1]], kernel=Kernel("cosine")).indices
    array([0, 1])
    """
    if not 0 < max_similarity <= 1:
        raise InvalidInputError(f"max_similarity must be above 0 and at most 1; got {max_similarity}.")
    among = Candidates.of(features, kernel, have, candidates, filter)
    similarity, rows, n_have = among.similarity, among.rows, among.n_have
    partners, similarities, recall, notes = np.full(len(rows), -1), np.zeros(len(rows)), None, similarity.notes
    if len(rows) > n_have:
        if among.default_bandwidth:
            similarity, note = _narrowed(similarity)
            notes += (note,)
        screen = Screen.of(similarity, min(max_similarity, _COPY))
        exact = screen.sketches is None or _is_exact(len(rows) - n_have, n_have, exact)
        if screen.sketches is not None:
            cost = _comparing_cost(len(rows) - n_have, n_have, exact, screen.sketches.shape[1])
            workspace_budget(_ADVICE).require("Comparing the items", cost.seconds, cost.bytes)
        _sweep(screen, n_have, None if exact else _nearest_cells(screen), partners, similarities)
        if not exact:
            recall, note = _measured_recall(screen, n_have, partners)
            notes += (note,)
    kept, dropped = np.flatnonzero(partners < 0)[n_have:], np.flatnonzero(partners >= 0)
    if kernel is None:
        require_telling_columns(among.reading, len(dropped))
    found = rows[dropped], rows[partners[dropped]], np.minimum(similarities[dropped], 1.0)
    return Deduplication(rows[kept], *found, recall, similarity.kernel, notes)


def require_telling_columns(reading: Sequence[Mapping[str, Any]], n_duplicates: int) -> None:
    """Refuse to call a table's rows copies for a few numbers and labels, if names or dates were passed over unasked."""
    used = [column for column in reading if column["role"] in ("number", "boolean", "date", "category")]
    unused = [column["name"] for column in reading if column.get("reason") in ("as text", "as dates")]
    is_weak = sum(column["role"] == "number" for column in used) <= _FEW_NUMBERS
    if n_duplicates and unused and is_weak and not any(column["role"] in ("vector", "text") for column in reading):
        raise InvalidInputError(
            f"{n_duplicates:,} row(s) are like others in {tables.listed([column['name'] for column in used])}, but "
            f"may differ in {tables.listed(unused)}, which the features leave out. To compare the rows by a text, name "
            "it in text_column. To go by the features all the same, choose a kernel, such as gaussian."
        )


def deduplication_cost(n_items: int, n_have: int, exact: bool | None, kernel: Kernel | None, dimension: int) -> Cost:
    """What `deduplicate` costs on a `Similarity`, if a sketch of the usual width serves. `kernel` is as asked."""
    n_rows, width = n_items + n_have, min(dimension, _USUAL_WIDTH)
    if kernel is None or (kernel.type in ("jaccard", "polynomial") and kernel.rank is None):
        return Cost(_n_pairs(n_items, n_have, True) * distance_seconds(kernel, dimension), 100 * n_rows + 2e7)
    probing = Cost(min(n_rows, _PROBED_AMONG) * 3e-6, min(n_rows, _PROBED_AMONG) * (4000 + 24 * dimension))
    sketching = Cost(1e-3 + n_rows * (1e-6 + 1e-8 * dimension), min(n_rows * (64 * dimension + 4000), 4e7))
    cost = sketching + _comparing_cost(n_items, n_have, _is_exact(n_items, n_have, exact), width)
    return cost + probing if kernel.lacks_bandwidth else cost


def _comparing_cost(n_items: int, n_have: int, exact: bool, width: int) -> Cost:
    return Cost(_n_pairs(n_items, n_have, exact) * (3e-10 + 3e-11 * width), (n_items + n_have) * (100 + 8 * width))


def _n_pairs(n_items: int, n_have: int, exact: bool) -> float:
    every = n_items * (n_items / 2 + n_have)
    return every if exact else min(every, 2 * every * _N_PROBES / _N_CELLS + _BLOCK_ITEMS * (n_items + n_have))


def _is_exact(n_items: int, n_have: int, asked: bool | None) -> bool:
    return _n_pairs(n_items, n_have, True) <= _MOST_EXACT_PAIRS if asked is None else asked


def _narrowed(similarity: Similarity) -> tuple[Similarity, str]:
    """`similarity` with its bandwidth halved until mere neighbours do not count as copies; and a note.

    Near copies lie well inside the distance that the default threshold stands for. Neighbours fill its outer half too.
    """
    space, n_items = Space.centred(similarity, is_euclidean=True).in_least_precision(), similarity.n_items
    distances = space.table(fixed_sample(n_items, _PROBED_ITEMS), fixed_sample(n_items, _PROBED_AMONG))
    for _ in range(_MOST_HALVINGS):
        reach = radius(similarity.form.kind, MAX_SIMILARITY) / similarity.form.parameter
        limit = np.float32(min(reach / space.unit, 1e30))
        if ((distances > limit / 2) & (distances <= limit)).any(axis=1).sum() <= _MOST_CROWDED:
            break
        similarity = halved(similarity)
    return similarity, (
        f"Under the default bandwidth, a similarity of {MAX_SIMILARITY} is a distance of {reach:.3g}. "
        "Set kernel.bandwidth to say what counts as a copy in your units."
    )


def _sweep(screen: Screen, first: int, cells: Indices | None, partners: Indices, similarities: Floats) -> None:
    """Give each item from `first` on its most similar earlier kept item, if that is above the threshold."""
    for start in range(first, len(partners), _BLOCK_ITEMS):
        report("comparing", start, len(partners))
        block = np.arange(start, min(start + _BLOCK_ITEMS, len(partners)))
        kept = np.flatnonzero(partners[:start] < 0)
        groups = _with_all(block, kept) if cells is None else _by_cell(block, kept, cells)
        for items, found, values in map_blocks("matching", _match_groups, len(groups), BLOCK_BYTES, screen, groups):
            better = values > similarities[items]
            partners[items[better]], similarities[items[better]] = found[better], values[better]
        # Within the block, an item's fate depends on those just before it.
        for low in range(0, len(block), _CHUNK_ITEMS):
            part = block[low : low + _CHUNK_ITEMS]
            earlier = start + np.flatnonzero(partners[start : part[-1]] < 0)
            screen.match(part, earlier, partners[part[0] :], similarities[part[0] :], partners)


def _with_all(items: Indices, kept: Indices) -> list[Group]:
    return [(items, kept[start : start + _CHUNK_ITEMS]) for start in range(0, len(kept), _CHUNK_ITEMS)]


def _by_cell(block: Indices, kept: Indices, cells: Indices) -> list[Group]:
    """For each cell, the items of `block` that are near it, and the kept items that are nearest to it."""
    homes, probes = cells[kept, 0], cells[block].ravel()
    residents = np.split(kept[np.argsort(homes, kind="stable")], np.cumsum(np.bincount(homes, minlength=_N_CELLS)))
    visitors = np.split(block[np.argsort(probes, kind="stable") // cells.shape[1]], np.cumsum(np.bincount(probes)))
    return [group for group in zip(visitors, residents, strict=False) if len(group[0]) and len(group[1])]


def _match_groups(number: int, _: int, screen: Screen, groups: list[Group]) -> tuple[Indices, Indices, Floats]:
    """The items of one group that have a match in it, their matches and their similarities."""
    items, kept = groups[number]
    partners, similarities = np.full(len(items), -1), np.zeros(len(items))
    screen.match(items, kept, partners, similarities, partners[:0])
    return items[partners >= 0], partners[partners >= 0], similarities[partners >= 0]


def _nearest_cells(screen: Screen) -> Indices:
    """For each item, its nearest few of some fixed items, the nearest first."""
    n_items = screen.similarity.n_items
    centres = screen.side(fixed_sample(n_items, _N_CELLS), 0)
    return np.concatenate(list(map_blocks("sorting", _probe_block, n_items, 12 * _N_CELLS, screen, centres)))


def _probe_block(start: int, stop: int, screen: Screen, centres: Floats) -> np.ndarray:
    gaps = screen.gaps(screen.side(np.arange(start, stop), 1), centres)
    return least_columns(gaps, min(_N_PROBES, len(centres))).astype(np.uint8)


def _measured_recall(screen: Screen, first: int, partners: Indices) -> tuple[float, str]:
    """The share of duplicates that were found, from a sample of kept items that meet every earlier one; and a note."""
    kept = np.flatnonzero(partners < 0)
    new, n_dropped = kept[first:], len(partners) - len(kept)
    checked = new[fixed_sample(len(new), _CHECKED_ITEMS)]
    groups = _with_all(checked, kept)
    matches = map_blocks("checking", _match_groups, len(groups), BLOCK_BYTES, screen, groups)
    n_missed = len({item for items, _, _ in matches for item in items.tolist()})
    recall = n_dropped / (n_dropped + n_missed * len(new) / len(checked)) if n_missed else 1.0
    return recall, (
        f"Items were compared within nearby cells only. Of {len(checked):,} kept items checked in full, {n_missed:,} "
        f"had an earlier copy: a recall of about {recall:.3f}. Set exact to compare every pair."
    )
