"""The order of the items on the line, which decides the variance.

Many items are first sorted into cells of neighbours. Each cell is ordered as a task of its own, knowing only the mass
before it, so a draw is the merged coresets of the cells.
"""

import math
from itertools import pairwise

import numpy as np

from dppserve.coresets.bisection import bisect, project, select
from dppserve.coresets.centres import group_means
from dppserve.coresets.embedding import Embedding
from dppserve.coresets.frame import Sensitivities, pilot
from dppserve.coresets.problem import CoresetProblem, Shape
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import BLOCK_BYTES, allocate, for_blocks
from dppserve.runtime.compiled import compiled, inlined_strictly
from dppserve.runtime.cost import Cost

CELL_ITEMS = 1 << 16
_MOST_CELLS = 255
_PILOT_PER_CELL = 256
_MOST_SWEEPS = 8
_SWEPT_ITEMS = 300_000
_NEIGHBOURS = 6
_RUN = 512


def line_order(problem: CoresetProblem, found: Sensitivities, masses: Floats) -> Indices:
    """The items whose `masses` (n,) are above 0, ordered so that each run of unit mass is alike. Deterministic.

    Costs O(n (d + log m) r) for total mass m and r <= 64 axes.
    """
    embedding = Embedding.fit(problem, found, masses)
    n_placed = int(np.count_nonzero(masses))
    if n_placed <= CELL_ITEMS:
        grouped, counts = np.flatnonzero(masses), np.array([n_placed])
        centres: Floats = np.zeros((1, len(embedding.origin)))
    else:
        grouped, counts, centres = _sort_into_cells(problem, found, masses, embedding)
    # Repeated points can crowd one cell. It is then worked on in pieces, to bound a task's memory.
    edges = np.cumsum(counts)
    bounds = np.concatenate([*(np.arange(low, high, CELL_ITEMS) for low, high in pairwise([0, *edges])), [n_placed]])
    offsets = np.cumsum([0.0] + [masses[grouped[low:high]].sum() for low, high in pairwise(bounds)])
    landmarks = np.pad(centres[np.searchsorted(edges, bounds[:-1], "right")], ((1, 1), (0, 0)), "edge")
    order = allocate((n_placed,), np.int64)
    sweeps = min(_MOST_SWEEPS, _SWEPT_ITEMS // n_placed)
    arguments = problem, found, masses, embedding, grouped, bounds, offsets, landmarks, sweeps, order
    for_blocks("ordering", _order_cells, len(bounds) - 1, BLOCK_BYTES, *arguments)
    return order


def ordering_cost(shape: Shape, size: float) -> Cost:
    """Of `line_order`, for masses that sum to `size`."""
    n, d = shape.n_items, shape.dimension
    seconds = 0.01 + min(0.5, n * (5e-6 + 3e-8 * shape.clusters * d)) + n * (4e-8 * math.log2(size + 1) + 2e-8 * d)
    return Cost(seconds, 2500 * min(n, CELL_ITEMS // 2) + 32 * min(n, 2048) * d)


def _sort_into_cells(
    problem: CoresetProblem, found: Sensitivities, masses: Floats, embedding: Embedding
) -> tuple[Indices, Indices, Floats]:
    """The items with mass, cell after cell; how many each cell holds; and the cells' centres."""
    n_cells = min(_MOST_CELLS, -(-3 * int(np.count_nonzero(masses)) // CELL_ITEMS))
    rows, shares = pilot(np.sign(masses), _PILOT_PER_CELL * n_cells, np.random.default_rng(2))
    points, shares = embedding.points(problem, found, rows), shares * n_cells
    centres = group_means(points, shares, _segments(bisect(points, shares), shares, 0.0)).astype(np.float64)
    cells = allocate((problem.n_items,), np.uint8)
    row_bytes = 16 * len(embedding.origin)
    for_blocks("sorting", _route_block, problem.n_items, row_bytes, problem, found, masses, embedding, centres, cells)
    grouped = allocate((problem.n_items,), np.int64)
    grouped[:] = np.argsort(cells, kind="stable")
    return grouped, np.bincount(cells, minlength=len(centres))[: len(centres)], centres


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


def _order_cells(
    start: int,
    stop: int,
    problem: CoresetProblem,
    found: Sensitivities,
    masses: Floats,
    embedding: Embedding,
    grouped: Indices,
    bounds: Indices,
    offsets: Floats,
    landmarks: Floats,
    sweeps: int,
    order: Indices,
) -> None:
    for cell in range(start, stop):
        rows = grouped[bounds[cell] : bounds[cell + 1]]
        if int(offsets[cell]) < int(offsets[cell + 1]):
            points = embedding.points(problem, found, rows)
            neighbours = landmarks[[cell, cell + 2]].astype(np.float32)
            rows = rows[_order_points(points, masses[rows], offsets[cell], neighbours, sweeps)]
        order[bounds[cell] : bounds[cell + 1]] = rows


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
            _trade(points, masses, segments, means, _neighbours(means))
    return group_means(points, masses, segments)[segments]


def _neighbours(means: Floats) -> Indices:
    """The nearest few segments to each, looked for in its own run of the line."""
    count = min(_NEIGHBOURS, len(means) - 1)
    neighbours = np.empty((len(means), count), np.int64)
    for run in np.array_split(np.arange(len(means)), -(-len(means) // _RUN)):
        local = means[run].astype(np.float64)
        # Rounded, so that the last bits of a matrix product cannot break ties.
        distances = (0.5 * np.square(local).sum(axis=1) - local @ local.T).astype(np.float32)
        np.fill_diagonal(distances, np.inf)
        for rank in range(count):
            closest = distances.argmin(axis=1)
            neighbours[run, rank] = run[closest]
            distances[np.arange(len(run)), closest] = np.inf
    return neighbours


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
