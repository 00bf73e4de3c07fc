"""The order of the items on the line, which decides the variance.

Bisection puts like items together, and near segments then trade items. Many items are first sorted into cells of
neighbours. Each cell is ordered as a task of its own, knowing only the mass before it.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dppserve.coresets.bisection import SLACK, bisect, project, select
from dppserve.coresets.centres import group_means, nearest, neighbours_in_runs
from dppserve.coresets.embedding import Embedding
from dppserve.coresets.loss import Loss, Shape
from dppserve.coresets.problem import CoresetProblem
from dppserve.runtime.arrays import Floats, Indices, fixed_sample
from dppserve.runtime.blocks import allocate, for_blocks, map_blocks
from dppserve.runtime.compiling import compiled
from dppserve.runtime.cost import Cost
from dppserve.runtime.threads import one_blas_thread

CELL_ITEMS = 1 << 16
_MOST_CELLS, _PILOT_PER_CELL = 256, 256
_PILOT_OF_STRATA = 4096
# A sweep of trades visits every item. There are at most so many sweeps, and so many visits in all.
_MOST_SWEEPS, _MOST_VISITS = 8, 300_000
# A segment trades with so many others, the nearest within a run of so many on the line.
_NEIGHBOURS, _RUN = 7, 512


class _Piece(NamedTuple):
    """What one cell holds of one stratum: its places, the mass before it, and the centres (2, r) on either side."""

    places: slice
    offset: float
    neighbours: Floats


@one_blas_thread()  # Products in single precision round differently on several threads.
def line_order(loss: Loss, sensitivities: Floats, strata: Indices | None, masses: Floats) -> Indices:
    """The items whose `masses` (n,) are above 0, ordered so that each run of unit mass is alike. Deterministic.

    Each of the `strata` (n,) is one run, which starts after its `padding`. Costs O(n (d + log m) r) for total mass m
    and r <= 64 axes.
    """
    embedding, items = Embedding.fit(loss, sensitivities, masses), np.flatnonzero(masses > 0)
    centres, cells = _cells(embedding, items)
    places = np.zeros(len(items), np.uint8) if strata is None else _places_of_strata(embedding, items, masses, strata)
    by_piece = np.lexsort((cells, places))
    items = np.take(items, by_piece, out=allocate(items.shape, np.int64), mode="clip")
    pieces = _pieces(masses[items], places[by_piece], cells[by_piece], centres)
    order = allocate(items.shape, np.int64)
    order[:] = items
    piece_bytes, sweeps = 256 * len(items) // max(len(pieces), 1), _n_sweeps(loss.problem, len(items))
    for_blocks("ordering", _order_pieces, len(pieces), piece_bytes, embedding, masses, items, pieces, sweeps, order)
    return order


def padding(totals: Floats) -> Floats:
    """What each of `totals` lacks of a whole number, 1 or more."""
    lacking = np.maximum(np.ceil(totals - SLACK), 1) - totals
    return np.where(lacking > SLACK, lacking, 0.0)


def ordering_cost(shape: Shape, size: float) -> Cost:
    """Of `line_order`, for masses that sum to `size`."""
    n, d = shape.n_items, shape.dimension
    n_tried = 2 * n if shape.is_regression else min(n, CELL_ITEMS)  # A regression has more trials, at any size.
    seconds = 2e-3 + n_tried * (1.1e-6 + 1.5e-8 * d) + n * (4e-8 * math.log2(size + 1) + 1e-8 * d)
    return Cost(seconds, 1000 * min(n, CELL_ITEMS) + 32 * min(n, 2048) * d)


def _n_sweeps(problem: CoresetProblem, n_items: int) -> int:
    """A clustering has fewer, and none on small data, so that its coreset takes no longer than a fit would."""
    is_clustering = problem.objective in ("kmeans", "kmedians")
    wanted = min(n_items * (problem.features.shape[1] + 8) // 48_000, 4) if is_clustering else _MOST_SWEEPS
    return min(wanted, _MOST_VISITS // n_items)


def _cells(embedding: Embedding, items: Indices) -> tuple[Floats, np.ndarray]:
    """The centres of cells of about equal numbers of `items`, in the order of the line; and each item's cell."""
    if len(items) <= CELL_ITEMS:
        return np.zeros((1, len(embedding.origin)), np.float32), np.zeros(len(items), np.uint8)
    n_cells = min(_MOST_CELLS, -(-3 * len(items) // CELL_ITEMS))
    points = embedding.points(items[fixed_sample(len(items), _PILOT_PER_CELL * n_cells)])
    masses = np.full(len(points), n_cells / len(points))
    centres = group_means(
        points[bisect(points, masses)], masses, np.arange(len(points)) // _PILOT_PER_CELL, 0 * points[:n_cells]
    )
    blocks = map_blocks("sorting", _cells_of_block, len(items), 16 * centres.shape[1], embedding, items, centres)
    return centres, np.concatenate(list(blocks))


def _cells_of_block(start: int, stop: int, embedding: Embedding, items: Indices, centres: Floats) -> np.ndarray:
    return nearest(embedding.points(items[start:stop]), centres)[0].astype(np.uint8)


def _places_of_strata(embedding: Embedding, items: Indices, masses: Floats, strata: Indices) -> Indices:
    """The place on the line of each item's stratum. Like strata adjoin, so one rounds up when the other rounds down."""
    spaced = items[:: -(-len(items) // _PILOT_OF_STRATA)]
    some = np.union1d(spaced, items[np.unique(strata[items], return_index=True)[1]])
    totals = np.bincount(strata, masses).astype(np.float64)
    means = np.zeros((len(totals), len(embedding.origin)), np.float32)
    means = group_means(embedding.points(some), masses[some], strata[some], means)
    return np.argsort(bisect(means, padding(totals) + SLACK))[strata[items]]


def _pieces(masses: Floats, strata: np.ndarray, cells: np.ndarray, centres: Floats) -> list[_Piece]:
    """For items sorted by stratum and then by cell, the pieces that hold a whole mass: only their order matters."""
    opens_stratum = np.append(True, strata[1:] != strata[:-1])
    edges = [*np.flatnonzero(opens_stratum | np.append(True, cells[1:] != cells[:-1])).tolist(), len(masses)]
    # Repeated points can crowd a cell, so a long piece is cut again.
    starts = np.array([start for low, high in pairwise(edges) for start in range(low, high, CELL_ITEMS)])
    bounds, totals = np.append(starts, len(masses)), np.add.reduceat(masses, starts)
    lengths, firsts = totals.copy(), np.flatnonzero(opens_stratum[starts])
    lengths[firsts] += padding(np.add.reduceat(totals, firsts))
    ends, around = np.cumsum(lengths), cells[np.concatenate([starts[:1], starts, starts[-1:]])]
    return [
        _Piece(slice(bounds[k], bounds[k + 1]), float(ends[k] - totals[k]), centres[around[[k, k + 2]]])
        for k in np.flatnonzero(np.floor(ends - totals + SLACK) + 1 < ends - SLACK)
    ]


def _order_pieces(
    start: int,
    stop: int,
    embedding: Embedding,
    masses: Floats,
    items: Indices,
    pieces: list[_Piece],
    sweeps: int,
    order: Indices,
) -> None:
    for piece in pieces[start:stop]:
        own = items[piece.places]
        points = embedding.points(own)
        bisected = bisect(points, masses[own], piece.offset, piece.neighbours)
        own = own[bisected]
        order[piece.places] = own[_traded(points[bisected], masses[own], piece, sweeps)] if sweeps else own


def _traded(points: Floats, masses: Floats, piece: _Piece, sweeps: int) -> Indices:
    """A better order for `points` that are in the order of bisection. A sweep costs O(n r).

    Bisection fixes its first cuts before it has seen the detail. To mend them, near segments trade items across the
    plane between their means. An item belongs to the segment that holds its middle.
    """
    segments = np.floor(piece.offset + np.cumsum(masses) - masses / 2).astype(np.int64)
    segments -= segments[0]
    drift = piece.offset + np.cumsum(np.bincount(segments, masses))
    drift -= np.rint(drift)
    means = group_means(points, masses, segments, np.zeros((len(drift), points.shape[1]), np.float32))
    for sweep in range(sweeps):
        if sweep % 2 == 0:
            pairs = _near_pairs(means)
        _trade(points, masses, segments, means, *pairs, drift)
        means = group_means(points, masses, segments, means)
    # Each segment runs from the one before it to the one after, which take the items that drift carries over its ends.
    around = np.vstack([piece.neighbours[:1], means, piece.neighbours[1:]])
    keys = np.einsum("ij,ij->i", points, (around[2:] - around[:-2])[segments])
    shares = keys / (4 * np.abs(keys).max() + 1e-30) + np.arange(len(keys)) * 2.0**-34  # No two are equal.
    return np.argsort(segments + shares)


def _near_pairs(means: Floats) -> tuple[Indices, Indices]:
    """The earlier and the later of each two segments of which one is a neighbour of the other."""
    own, near = np.arange(len(means))[:, None], neighbours_in_runs(means, _NEIGHBOURS, _RUN)
    codes = np.sort(np.minimum(own, near) * len(means) + np.maximum(own, near), axis=None)
    return np.divmod(codes[np.diff(codes, prepend=-1) > 0], len(means))


@compiled
def _trade(
    points: Floats, masses: Floats, segments: Indices, means: Floats, ones: Indices, others: Indices, drift: Floats
) -> None:
    """Pool each of the segments `ones` with the later one in `others`, and divide the pool anew.

    `drift` is how far past a whole mass each segment ends. A trade shifts all the ends between its two segments, and is
    rounded so as to bring those back towards 0. Each segment's items are a linked list.
    """
    heads, links = np.empty(len(means), np.int64), np.empty(len(points), np.int64)
    pool, keys = np.empty(len(points), np.int64), np.empty(len(points))
    direction = np.empty(points.shape[1], np.float32)
    for segment in range(len(means)):
        heads[segment] = -1
    for item in range(len(points)):
        links[item], heads[segments[item]] = heads[segments[item]], item
    for pair in range(len(ones)):
        one, other = ones[pair], others[pair]
        count = n_first = 0
        for segment in (one, other):
            item, n_first = heads[segment], count
            while item >= 0:
                pool[count] = item
                count, item = count + 1, links[item]
        for axis in range(len(direction)):
            direction[axis] = means[other, axis] - means[one, axis]
        project(points, pool[:count], direction, keys[:count])
        highest, lowest = -np.inf, np.inf
        for place in range(n_first):
            highest = max(highest, keys[place])
        for place in range(n_first, count):
            lowest = min(lowest, keys[place])
        if highest <= lowest:
            continue
        # Only the items where the two overlap can change sides.
        heads[one] = heads[other] = -1
        n_open, open_mass, had = 0, 0.0, 0.0
        for place in range(count):
            item, key = pool[place], keys[place]
            if lowest <= key <= highest:
                pool[n_open], keys[n_open] = item, key
                n_open, open_mass, had = n_open + 1, open_mass + masses[item], had + masses[item] * (place < n_first)
            else:
                links[item], heads[segments[item]] = heads[segments[item]], item
        wanted = had
        for segment in range(one, other):
            wanted -= drift[segment] / (other - one)
        split, has = select(keys[:n_open], pool[:n_open], masses, wanted, open_mass)
        if has + masses[pool[split]] / 2 < wanted:
            split, has = split + 1, has + masses[pool[split]]
        for segment in range(one, other):
            drift[segment] += has - had
        for place in range(n_open):
            item, segment = pool[place], one if place < split else other
            segments[item], links[item], heads[segment] = segment, heads[segment], item
