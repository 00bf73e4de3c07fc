"""Turning upserts and removals into the one new part that a version needs.

Layers merge like the digits of a counter: each is more than 8 times the size of the next, and they are folded into a
new base once they reach an eighth of it. A version so has O(log n) layers, and an item is rewritten O(log n) times.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from heapq import merge
from itertools import groupby
from pathlib import Path

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.kernels import cosine_ceilings, rounded_blocks
from dppserve.runtime import Indices, frozen
from dppserve_service.base.waiting import slices
from dppserve_service.datasets.changed import PLACES, REMOVED, ChangedDataset
from dppserve_service.datasets.content import Content
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.texts import Texts
from dppserve_service.disk.sealed import hash_of

_GROWTH = 8
# Rewriting a layer this small costs less than the syncs around it, and every layer adds to the time of a read.
_SMALL_LAYER_BYTES = 1 << 20


@dataclass(frozen=True)
class Change:
    """Items to add or replace, and the ids to remove. Upserts without features replace only the columns they have."""

    upserts: Dataset | None
    removals: list[str]


@dataclass(frozen=True)
class Version:
    """A new version: its parent's first parts, `kept`, and one more that holds `blocks`.

    If the change makes no difference, as when it is sent a second time, this is the parent and `blocks` is None.
    """

    id: str
    kept: tuple[Dataset, ...]
    blocks: Iterator[Content] | None
    n_added: int
    n_replaced: int
    n_removed: int
    absent: list[str]


def version_after(parent: Dataset, change: Change, spill: Path) -> Version:
    """What `change` makes of `parent`. Its blocks cost O(size of the change x log n), averaged over many changes."""
    if parent.kind != "features":
        raise InvalidInputError(f"Only features can be changed, and this is a {parent.kind}. Upload it again instead.")
    before = parent if isinstance(parent, ChangedDataset) else ChangedDataset(parent.parts, parent.id, spill)
    upserts = change.upserts or Dataset(before.take(np.empty(0, np.int64)))
    upserted = before.rows_of(upserts.ids_of(np.arange(upserts.n_items)))
    if "values" not in upserts.content.numbers:
        upserts = _completed(upserts, before, upserted)
    # This is `sorted(set(...))`, in steps between which other threads can run.
    removals = [id_ for id_, _ in groupby(merge(*map(sorted, slices(change.removals))))]
    _require_fit(parent, upserts, removals)

    rows = before.rows_of(removals)
    removed = np.sort(before.places_of(rows[rows >= 0]))
    n_added = int((upserted < 0).sum())
    effect = n_added, upserts.n_items - n_added, len(removed), [removals[at] for at in np.flatnonzero(rows < 0)]
    if not n_added and not len(removed) and _are_alike(upserts, before, upserted):
        return Version(parent.id, (), None, *effect)
    version_id = hash_of(["change", parent.id, change.upserts and change.upserts.id, removals])
    if not parent.n_items:
        return Version(
            version_id, (), iter([replace(upserts.content, encoding=parent.encoding or upserts.encoding)]), *effect
        )

    places = np.array(before.places_of(upserted))
    places[places < 0] = np.arange(before.n_places, before.n_places + n_added)
    layer = Dataset(_layer(upserts.take(np.argsort(places)), np.sort(places), removed))
    after = ChangedDataset([*before.parts, layer], version_id, spill)
    n_kept = _parts_to_keep(after.parts)
    return Version(version_id, after.parts[:n_kept], _merged(after, n_kept), *effect)


def _completed(upserts: Dataset, parent: Dataset, rows: Indices) -> Dataset:
    """The items at `rows` of `parent`, with the columns of `upserts` in place of their own."""
    if len(unknown := np.flatnonzero(rows < 0)):
        raise InvalidInputError(
            f"The dataset has no item {upserts.ids_of(unknown[:1])[0][:200]!r}. An upsert without features can only "
            "change items that are there; send features to add one."
        )
    whole, sent = parent.take(rows), upserts.content
    return Dataset(replace(whole, numbers=whole.numbers | sent.numbers, texts=whole.texts | sent.texts))


def _are_alike(upserts: Dataset, parent: Dataset, rows: Indices) -> bool:
    """Whether `upserts` are the items at `rows` of `parent` already. It stops at the first block that differs."""
    for block in upserts.row_blocks(upserts.n_items):
        new, old = upserts.take(block).arrays(), parent.take(rows[block]).arrays()
        if not all(np.array_equal(new[name], old[name]) for name in old):
            return False
    return True


def _require_fit(parent: Dataset, upserts: Dataset, removals: list[str]) -> None:
    """An empty catalogue takes further columns from its first upserts, and their dimension if it has none."""
    if parent.dimension and upserts.dimension != parent.dimension:
        raise InvalidInputError(
            f"The upserted rows have {upserts.dimension} numbers, but the dataset's have {parent.dimension}."
        )
    theirs, ours = ({*data.content.numbers, *data.content.texts} - {"ids"} for data in (upserts, parent))
    if ours - theirs:
        lacking = ", ".join(sorted(ours - theirs)).replace(":", " ")
        raise InvalidInputError(
            f"An upsert with features replaces whole items, so it also needs the dataset's {lacking}."
        )
    if theirs - ours and parent.n_items:
        extra = ", ".join(sorted(theirs - ours)).replace(":", " ")
        raise InvalidInputError(f"The dataset has no {extra}. To add a column, upload the whole dataset again.")
    if len(both := np.flatnonzero(upserts.rows_of(removals) >= 0)):
        raise InvalidInputError(f"The id {removals[both[0]][:200]!r} is both upserted and removed; choose one.")


def _layer(items: Content, places: Indices, removed: Indices) -> Content:
    return replace(items, encoding=None, numbers=items.numbers | {PLACES: frozen(places), REMOVED: frozen(removed)})


def _parts_to_keep(parts: tuple[Dataset, ...]) -> int:
    sizes = [parts[0].n_items, *(layer.n_items + len(layer.whole(REMOVED)) for layer in parts[1:])]
    if _GROWTH * sum(sizes[1:]) >= sizes[0]:
        return 0
    n_kept, small = len(parts) - 1, _SMALL_LAYER_BYTES // (4 * parts[0].dimension + 128)
    while n_kept > 1 and sizes[n_kept - 1] <= max(_GROWTH * sum(sizes[n_kept:]), small):
        n_kept -= 1
    return n_kept


def _merged(after: ChangedDataset, n_kept: int) -> Iterator[Content]:
    """The parts from `n_kept` on, as one."""
    if n_kept == 0:
        yield from map(after.take, after.row_blocks(after.n_items))
        return
    layers = after.parts[n_kept:]
    places = np.unique(np.concatenate([layer.whole(PLACES) for layer in layers]))
    places = places[after.rows_at(places) >= 0]
    removed = np.sort(np.concatenate([layer.whole(REMOVED) for layer in layers]))
    for block in after.row_blocks(len(places)):
        yield _layer(after.take(after.rows_at(places[block])), places[block], removed)
        removed = removed[:0]


def compile_datasets() -> None:
    """Run the loops behind files, ids, labels, versions and rounded copies."""
    words, numbers = Texts.of(["a", "b"], "ids"), {"values": frozen(np.ones((2, 1)))}
    Texts.of_unterminated(words.text, np.arange(2), "ids").coded()
    listed = Content("features", 2, numbers, {"ids": words})
    layer = Dataset(_layer(listed, np.arange(2, 4), np.arange(1)))
    changed = ChangedDataset([Dataset(Content("features", 2, numbers)), layer], "", Path())
    changed.take(changed.rows_at(changed.places_of(changed.rows_of(["a"]))))
    layer.rows_of(["a"])
    for dtype in (np.float32, np.float64):
        cosine_ceilings(next(rounded_blocks(np.ones((2, 2), dtype))), 2, [1, 1])
