"""The order of the items on the line, which decides the variance.

Many items are first sorted into cells of neighbours. Each cell is ordered as a task of its own, knowing only the mass
before it, so a draw is the merged coresets of the cells.
"""

from itertools import pairwise

import numpy as np

from dppserve.coresets.bisection import bisect
from dppserve.coresets.centres import group_means
from dppserve.coresets.embedding import Embedding
from dppserve.coresets.frame import pilot
from dppserve.coresets.loss import Sensitivities
from dppserve.coresets.problem import CoresetProblem
from dppserve.coresets.refinement import refined_means
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import BLOCK_BYTES, allocate, for_blocks

CELL_ITEMS = 1 << 16
_MOST_CELLS = 255
_PILOT_PER_CELL = 256
_MOST_SWEEPS = 8
_SWEPT_ITEMS = 300_000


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


def _sort_into_cells(
    problem: CoresetProblem, found: Sensitivities, masses: Floats, embedding: Embedding
) -> tuple[Indices, Indices, Floats]:
    """The items with mass, cell after cell; how many each cell holds; and the cells' centres."""
    n_cells = min(_MOST_CELLS, -(-3 * int(np.count_nonzero(masses)) // CELL_ITEMS))
    rows, shares = pilot(np.sign(masses), _PILOT_PER_CELL * n_cells, np.random.default_rng(2))
    points, shares = embedding.points(problem, found, rows), shares * n_cells
    centres = group_means(points, shares, _strata(bisect(points, shares), shares, 0.0)).astype(np.float64)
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
    # Refined strata have masses close to 1, not equal to it. Shrunk almost to points, they are cut again exactly.
    means = refined_means(points, masses, _strata(order, masses, offset), sweeps)
    return bisect(means + np.float32(0.01) * (points - means), masses, offset, neighbours)


def _strata(order: Indices, masses: Floats, offset: float) -> Indices:
    """For each point, the stratum that holds its middle."""
    strata = np.empty(len(order), np.int64)
    strata[order] = offset + np.cumsum(masses[order]) - masses[order] / 2
    return strata
