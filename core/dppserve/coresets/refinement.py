"""Balanced k-means on strata: near strata trade items across the plane between their means, keeping equal masses.

Bisection fixes its first cuts before it has seen the detail. Trading mends them.
"""

import numpy as np

from dppserve.coresets.bisection import project, select
from dppserve.coresets.centres import group_means
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiled import compiled, inlined_strictly

_NEIGHBOURS = 6
_RUN = 512


def refined_means(points: Floats, masses: Floats, strata: Indices, sweeps: int) -> Floats:
    """Improve `strata` (n,), labels in the order of the line, and return the mean (n, r) of each point's stratum.

    A sweep costs O(n r).
    """
    strata = np.unique(strata, return_inverse=True)[1]
    for _ in range(sweeps):
        means = group_means(points, masses, strata)
        if len(means) > 1:
            _trade(points, masses, strata, means, _neighbours(means))
    return group_means(points, masses, strata)[strata]


def _neighbours(means: Floats) -> Indices:
    """The nearest few strata to each, looked for in its own run of the line."""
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
def _trade(points: Floats, masses: Floats, strata: Indices, means: Floats, neighbours: Indices) -> None:
    """Pool each stratum with each of its neighbours in turn, and halve the pool. Strata are held as linked lists."""
    heads, links = np.empty(len(means), np.int64), np.empty(len(points), np.int64)
    pool, keys = np.empty(len(points), np.int64), np.empty(len(points))
    direction = np.empty(points.shape[1], np.float32)
    for stratum in range(len(means)):
        heads[stratum] = -1
    for item in range(len(points)):
        links[item], heads[strata[item]] = heads[strata[item]], item
    for rank in range(neighbours.shape[1]):
        for one in range(len(means)):
            other = neighbours[one, rank]
            if _has_met(neighbours, other, one, rank + (other < one)):
                continue
            count, total = 0, 0.0
            for stratum in (one, other):
                item, heads[stratum] = heads[stratum], -1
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
                item, stratum = pool[place], one if place < split else other
                strata[item], links[item], heads[stratum] = stratum, heads[stratum], item


@inlined_strictly
def _has_met(neighbours: Indices, stratum: int, other: int, count: int) -> bool:
    """Whether `other` is among the first `count` neighbours of `stratum`."""
    met = False
    for rank in range(count):
        met |= neighbours[stratum, rank] == other
    return met
