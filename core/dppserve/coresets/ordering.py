"""The order of the items on the line, which decides the variance.

Many items are first sorted into cells of neighbours. Each cell is ordered as a task of its own, knowing only the mass
before it, so a draw is the merged coresets of the cells.
"""

import math
from dataclasses import dataclass

import numpy as np

from dppserve.coresets.bisection import bisect, project, select
from dppserve.coresets.centres import group_means, neighbours_in_runs
from dppserve.coresets.embedding import Embedding
from dppserve.coresets.frame import Sensitivities, pilot
from dppserve.coresets.problem import CoresetProblem, Shape
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import allocate, for_blocks
from dppserve.runtime.compiled import compiled, inlined_strictly
from dppserve.runtime.cost import Cost

CELL_ITEMS = 1 << 16
_MOST_CELLS = 255
_PILOT_PER_CELL = 256
_PILOT_OF_STRATA = 4096
_MOST_SWEEPS = 8
_SWEPT_ITEMS = 300_000
_NEIGHBOURS = 6
_RUN = 512
_SLACK = 1e-9


@dataclass(frozen=True)
class _Pieces:
    """Runs of items, each with the mass before it on the line and the two points (2, r) that it lies between."""

    starts: Indices
    stops: Indices
    offsets: Floats
    neighbours: Floats


def line_order(problem: CoresetProblem, found: Sensitivities, strata: Indices | None, masses: Floats) -> Indices:
    """The items whose `masses` (n,) are above 0, ordered so that each run of unit mass is alike. Deterministic.

    Each of the `strata` (n,) is one run, which starts after its `padding`. Costs O(n (d + log m) r) for total mass m
    and r <= 64 axes.
    """
    embedding = Embedding.fit(problem, found, masses)
    n_placed = int(np.count_nonzero(masses))
    if n_placed <= CELL_ITEMS:
        grouped, cells = np.flatnonzero(masses), np.zeros(n_placed, np.uint8)
        centres: Floats = np.zeros((1, len(embedding.origin)))
    else:
        grouped, cells, centres = _sort_into_cells(problem, found, masses, embedding)
    opens_stratum = np.zeros(n_placed, np.bool_)
    if strata is not None:
        places = _places_of_strata(problem, found, masses, embedding, strata)[strata[grouped]]
        by_stratum = np.argsort(places, kind="stable")
        grouped, cells = grouped[by_stratum], cells[by_stratum]
        opens_stratum = np.diff(places[by_stratum], prepend=-1) > 0

    # A piece is what one cell holds of one stratum. Repeated points can crowd a cell, so long pieces are cut again.
    edges = np.array([0, *(np.flatnonzero(opens_stratum[1:] | (cells[1:] != cells[:-1])) + 1), n_placed])
    cuts = [np.arange(edges[k], edges[k + 1], CELL_ITEMS) for k in np.flatnonzero(np.diff(edges) > CELL_ITEMS)]
    bounds = np.unique(np.concatenate([edges, *cuts]))
    totals = np.add.reduceat(masses[grouped], bounds[:-1])
    lengths, firsts = totals.copy(), np.flatnonzero(opens_stratum[bounds[:-1]])
    lengths[firsts] += padding(np.add.reduceat(totals, firsts))
    ends = np.cumsum(lengths)
    # Only the order within a piece that holds a cut matters.
    cut = np.flatnonzero(np.floor(ends - totals + _SLACK) + 1 < ends - _SLACK)
    around = cells[bounds[np.clip(cut[:, None] + [-1, 1], 0, len(ends) - 1)]]
    pieces = _Pieces(bounds[cut], bounds[cut + 1], (ends - totals)[cut], centres.astype(np.float32)[around])

    order = allocate((n_placed,), np.int64)
    order[:] = grouped
    sweeps = min(_MOST_SWEEPS, _SWEPT_ITEMS // n_placed)
    arguments = problem, found, masses, embedding, grouped, pieces, sweeps, order
    for_blocks("ordering", _order_pieces, len(cut), 256 * n_placed // len(ends), *arguments)
    return order


def padding(totals: Floats) -> Floats:
    """What each of `totals` lacks of a whole number, 1 or more."""
    lacking = np.maximum(np.ceil(totals - _SLACK), 1) - totals
    return np.where(lacking > _SLACK, lacking, 0.0)


def ordering_cost(shape: Shape, size: float) -> Cost:
    """Of `line_order`, for masses that sum to `size`."""
    n, d = shape.n_items, shape.dimension
    seconds = 0.01 + min(0.5, n * (5e-6 + 3e-8 * shape.clusters * d)) + n * (4e-8 * math.log2(size + 1) + 2e-8 * d)
    return Cost(seconds, 2500 * min(n, CELL_ITEMS // 2) + 32 * min(n, 2048) * d)


def _sort_into_cells(
    problem: CoresetProblem, found: Sensitivities, masses: Floats, embedding: Embedding
) -> tuple[Indices, np.ndarray, Floats]:
    """The items with mass, cell after cell; the cell of each of those; and the cells' centres."""
    n_cells = min(_MOST_CELLS, -(-3 * int(np.count_nonzero(masses)) // CELL_ITEMS))
    rows, shares = pilot(np.sign(masses), _PILOT_PER_CELL * n_cells, np.random.default_rng(2))
    points, shares = embedding.points(problem, found, rows), shares * n_cells
    centres = group_means(points, shares, _segments(bisect(points, shares), shares, 0.0)).astype(np.float64)
    cells = allocate((problem.n_items,), np.uint8)
    row_bytes = 16 * len(embedding.origin)
    for_blocks("sorting", _route_block, problem.n_items, row_bytes, problem, found, masses, embedding, centres, cells)
    grouped = allocate((problem.n_items,), np.int64)
    grouped[:] = np.argsort(cells, kind="stable")
    grouped = grouped[: np.count_nonzero(masses)]
    return grouped, cells[grouped], centres


def _places_of_strata(
    problem: CoresetProblem, found: Sensitivities, masses: Floats, embedding: Embedding, strata: Indices
) -> Indices:
    """Each stratum's place on the line, beside strata like it: when one is rounded up, a neighbour is rounded down."""
    items = np.flatnonzero(masses)
    spaced = items[:: -(-len(items) // _PILOT_OF_STRATA)]
    items = np.union1d(spaced, items[np.unique(strata[items], return_index=True)[1]])
    means = group_means(embedding.points(problem, found, items), masses[items], strata[items])
    totals = np.bincount(strata, masses).astype(np.float64)[: len(means)]
    return np.argsort(bisect(means, padding(totals) + _SLACK))


def _route_block(
    start: int,
    stop: int,
    problem: CoresetProblem,
    found: Sensitivities,
    masses: Floats,
    embedding: Embedding,
    centres: Floats,
    cells: np.ndarray,
) -> None:
    placed = np.flatnonzero(masses[start:stop])
    block = np.full(stop - start, _MOST_CELLS, np.uint8)
    block[placed] = embedding.nearest(problem, found, start + placed, centres)
    cells[start:stop] = block


def _order_pieces(
    start: int,
    stop: int,
    problem: CoresetProblem,
    found: Sensitivities,
    masses: Floats,
    embedding: Embedding,
    grouped: Indices,
    pieces: _Pieces,
    sweeps: int,
    order: Indices,
) -> None:
    for piece in range(start, stop):
        places = slice(pieces.starts[piece], pieces.stops[piece])
        items, offset = grouped[places], float(pieces.offsets[piece])
        points = embedding.points(problem, found, items)
        order[places] = items[_order_points(points, masses[items], offset, pieces.neighbours[piece].copy(), sweeps)]


def _order_points(points: Floats, masses: Floats, offset: float, neighbours: Floats, sweeps: int) -> Indices:
    order = bisect(points, masses, offset, neighbours)
    if sweeps == 0:
        return order
    # Traded segments have masses close to 1, not equal to it. Shrunk almost to points, they are cut again exactly.
    means = _traded_means(points, masses, _segments(order, masses, offset), sweeps)
    return bisect(means + np.float32(0.01) * (points - means), masses, offset, neighbours)


def _segments(order: Indices, masses: Floats, offset: float) -> Indices:
    """For each point, the segment that holds its middle."""
    segments = np.empty(len(order), np.int64)
    segments[order] = offset + np.cumsum(masses[order]) - masses[order] / 2
    return segments


def _traded_means(points: Floats, masses: Floats, segments: Indices, sweeps: int) -> Floats:
    """Improve `segments` (n,), labels in the order of the line, and return the mean (n, r) of each point's segment.

    Bisection fixes its first cuts before it has seen the detail. To mend them, near segments trade items across the
    plane between their means, keeping equal masses. A sweep costs O(n r).
    """
    segments = np.unique(segments, return_inverse=True)[1]
    for _ in range(sweeps):
        means = group_means(points, masses, segments)
        if len(means) > 1:
            _trade(points, masses, segments, means, neighbours_in_runs(means, _NEIGHBOURS, _RUN))
    return group_means(points, masses, segments)[segments]


@compiled
def _trade(points: Floats, masses: Floats, segments: Indices, means: Floats, neighbours: Indices) -> None:
    """Pool each segment with each of its neighbours in turn, and halve the pool. Strata are held as linked lists."""
    heads, links = np.empty(len(means), np.int64), np.empty(len(points), np.int64)
    pool, keys = np.empty(len(points), np.int64), np.empty(len(points))
    direction = np.empty(points.shape[1], np.float32)
    for segment in range(len(means)):
        heads[segment] = -1
    for item in range(len(points)):
        links[item], heads[segments[item]] = heads[segments[item]], item
    for rank in range(neighbours.shape[1]):
        for one in range(len(means)):
            other = neighbours[one, rank]
            if _has_met(neighbours, other, one, rank + (other < one)):
                continue
            count, total = 0, 0.0
            for segment in (one, other):
                item, heads[segment] = heads[segment], -1
                while item >= 0:
                    pool[count] = item
                    count, total, item = count + 1, total + masses[item], links[item]
            if count == 0:
                continue
            for axis in range(len(direction)):
                direction[axis] = means[other, axis] - means[one, axis]
            project(points, pool[:count], direction, keys[:count])
            split, below = select(keys[:count], pool[:count], masses, total / 2, total)
            split += below + masses[pool[split]] / 2 < total / 2
            for place in range(count):
                item, segment = pool[place], one if place < split else other
                segments[item], links[item], heads[segment] = segment, heads[segment], item


@inlined_strictly
def _has_met(neighbours: Indices, segment: int, other: int, count: int) -> bool:
    """Whether `other` is among the first `count` neighbours of `segment`."""
    met = False
    for rank in range(count):
        met |= neighbours[segment, rank] == other
    return met
