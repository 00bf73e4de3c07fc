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
from dppserve.runtime.compiling import compiled, inlined_strictly
from dppserve.runtime.cost import Cost
from dppserve.runtime.threads import one_blas_thread

CELL_ITEMS = 1 << 16
_MOST_CELLS = 255
_PILOT_PER_CELL = 256
_PILOT_OF_STRATA = 4096
# Few items are clustered whole so quickly that their coreset can afford few sweeps.
_ITEMS_A_SWEEP, _MOST_SWEEPS = 6000, 8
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

    @classmethod
    def of(cls, masses: Floats, cells: np.ndarray, opens_stratum: np.ndarray, centres: Floats) -> "_Pieces":
        """The pieces whose inner order matters, for items that are sorted by stratum and then by cell."""
        # A piece is what one cell holds of one stratum. Repeated points can crowd a cell, so long pieces are cut again.
        edges = np.concatenate([[0], np.flatnonzero(opens_stratum[1:] | (cells[1:] != cells[:-1])) + 1, [len(masses)]])
        cuts = [np.arange(edges[k], edges[k + 1], CELL_ITEMS) for k in np.flatnonzero(np.diff(edges) > CELL_ITEMS)]
        bounds = np.unique(np.concatenate([edges, *cuts]))
        totals = np.add.reduceat(masses, bounds[:-1])
        lengths, firsts = totals.copy(), np.flatnonzero(opens_stratum[bounds[:-1]])
        lengths[firsts] += padding(np.add.reduceat(totals, firsts))
        ends = np.cumsum(lengths)
        # Only the order within a piece that holds a cut matters.
        cut = np.flatnonzero(np.floor(ends - totals + _SLACK) + 1 < ends - _SLACK)
        around = cells[bounds[np.clip(cut[:, None] + [-1, 1], 0, len(ends) - 1)]]
        return cls(bounds[cut], bounds[cut + 1], (ends - totals)[cut], centres.astype(np.float32)[around])


@one_blas_thread()  # Products in single precision round differently on several threads.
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
        grouped, cells, centres = _sort_into_cells(masses, embedding)
    opens_stratum = np.zeros(n_placed, np.bool_)
    if strata is not None:
        places = _places_of_strata(masses, embedding, strata)[strata[grouped]]
        by_stratum = np.argsort(places, kind="stable")
        grouped, cells = grouped[by_stratum], cells[by_stratum]
        opens_stratum = np.diff(places[by_stratum], prepend=-1) > 0

    pieces = _Pieces.of(masses[grouped], cells, opens_stratum, centres)
    order = allocate((n_placed,), np.int64)
    order[:] = grouped
    sweeps = (
        min(2 + n_placed // _ITEMS_A_SWEEP, _MOST_SWEEPS)
        if problem.objective in ("kmeans", "kmedians")
        else _MOST_SWEEPS
    )
    sweeps, n_pieces = min(sweeps, _SWEPT_ITEMS // n_placed), len(pieces.starts)
    arguments = masses, embedding, grouped, pieces, sweeps, order
    for_blocks("ordering", _order_pieces, n_pieces, 256 * n_placed // max(n_pieces, 1), *arguments)
    return order


def padding(totals: Floats) -> Floats:
    """What each of `totals` lacks of a whole number, 1 or more."""
    lacking = np.maximum(np.ceil(totals - _SLACK), 1) - totals
    return np.where(lacking > _SLACK, lacking, 0.0)


def ordering_cost(shape: Shape, size: float) -> Cost:
    """Of `line_order`, for masses that sum to `size`."""
    n, d = shape.n_items, shape.dimension
    trying = min(n, CELL_ITEMS) * (3e-6 + 2e-8 * d)
    seconds = 3e-3 + trying + n * (4e-8 * math.log2(size + 1) + 1e-8 * d)
    return Cost(seconds, 1000 * min(n, CELL_ITEMS) + 32 * min(n, 2048) * d)


def _sort_into_cells(masses: Floats, embedding: Embedding) -> tuple[Indices, np.ndarray, Floats]:
    """The items with mass, cell after cell; the cell of each of those; and the cells' centres."""
    n_cells = min(_MOST_CELLS, -(-3 * int(np.count_nonzero(masses)) // CELL_ITEMS))
    rows, shares = pilot(np.sign(masses), _PILOT_PER_CELL * n_cells, np.random.default_rng(2))
    points, shares = embedding.points(rows), shares * n_cells
    centres = group_means(points, shares, _segments(bisect(points, shares), shares, 0.0)).astype(np.float64)
    cells = allocate(masses.shape, np.uint8)
    row_bytes = 16 * len(embedding.origin)
    for_blocks("sorting", _route_block, len(masses), row_bytes, masses, embedding, centres, cells)
    grouped = allocate(masses.shape, np.int64)
    grouped[:] = np.argsort(cells, kind="stable")
    grouped = grouped[: np.count_nonzero(masses)]
    return grouped, cells[grouped], centres


def _places_of_strata(masses: Floats, embedding: Embedding, strata: Indices) -> Indices:
    """Each stratum's place on the line, beside strata like it: when one is rounded up, a neighbour is rounded down."""
    items = np.flatnonzero(masses)
    spaced = items[:: -(-len(items) // _PILOT_OF_STRATA)]
    items = np.union1d(spaced, items[np.unique(strata[items], return_index=True)[1]])
    means = group_means(embedding.points(items), masses[items], strata[items])
    totals = np.bincount(strata, masses).astype(np.float64)[: len(means)]
    return np.argsort(bisect(means, padding(totals) + _SLACK))


def _route_block(
    start: int, stop: int, masses: Floats, embedding: Embedding, centres: Floats, cells: np.ndarray
) -> None:
    placed = np.flatnonzero(masses[start:stop])
    block = np.full(stop - start, _MOST_CELLS, np.uint8)
    block[placed] = embedding.nearest(start + placed, centres)
    cells[start:stop] = block


def _order_pieces(
    start: int,
    stop: int,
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
        points = embedding.points(items)
        order[places] = items[_order_points(points, masses[items], offset, pieces.neighbours[piece].copy(), sweeps)]


def _order_points(points: Floats, masses: Floats, offset: float, neighbours: Floats, sweeps: int) -> Indices:
    order = bisect(points, masses, offset, neighbours)
    if sweeps == 0:
        return order
    # Traded segments have masses close to 1, not equal to it. Shrunk almost to points, they are cut again exactly.
    segments = _segments(order, masses, offset)
    means = _traded_means(points, masses, segments, sweeps)
    points *= np.float32(0.01)
    points += means[segments]
    return bisect(points, masses, offset, neighbours)


def _segments(order: Indices, masses: Floats, offset: float) -> Indices:
    """For each point, the segment that holds its middle. Those that hold one are numbered from 0."""
    segments, middles = np.zeros(len(order), np.int64), offset + np.cumsum(masses[order]) - masses[order] / 2
    segments[order[1:]] = np.cumsum(np.diff(np.floor(middles)) > 0)
    return segments


def _traded_means(points: Floats, masses: Floats, segments: Indices, sweeps: int) -> Floats:
    """Improve `segments` (n,), labels in the order of the line, in place, and return each segment's mean.

    Bisection fixes its first cuts before it has seen the detail. To mend them, near segments trade items across the
    plane between their means, keeping equal masses. A sweep costs O(n r).
    """
    means = group_means(points, masses, segments)
    for sweep in range(sweeps if len(means) > 1 else 0):
        if sweep % 2 == 0:
            neighbours = neighbours_in_runs(means, _NEIGHBOURS, _RUN)
        _trade(points, masses, segments, means, neighbours)
        means = group_means(points, masses, segments)
    return means


@compiled
def _trade(points: Floats, masses: Floats, segments: Indices, means: Floats, neighbours: Indices) -> None:
    """Pool each segment with each of its neighbours in turn, and halve the pool. Segments are held as linked lists."""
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
            n_open, open_mass, surplus = 0, 0.0, 0.0
            for place in range(count):
                item, key = pool[place], keys[place]
                if lowest <= key <= highest:
                    pool[n_open], keys[n_open] = item, key
                    n_open, open_mass = n_open + 1, open_mass + masses[item]
                else:
                    surplus += masses[item] if place < n_first else -masses[item]
                    links[item], heads[segments[item]] = heads[segments[item]], item
            wanted = (open_mass - surplus) / 2
            split, below = select(keys[:n_open], pool[:n_open], masses, wanted, open_mass)
            split += below + masses[pool[split]] / 2 < wanted
            for place in range(n_open):
                item, segment = pool[place], one if place < split else other
                segments[item], links[item], heads[segment] = segment, heads[segment], item


@inlined_strictly
def _has_met(neighbours: Indices, segment: int, other: int, count: int) -> bool:
    """Whether `other` is among the first `count` neighbours of `segment`."""
    met = False
    for rank in range(count):
        met |= neighbours[segment, rank] == other
    return met
