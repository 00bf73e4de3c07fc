"""Order points so that each run of unit mass is compact, by cutting them in two at whole masses, again and again."""

import math

import numpy as np

from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import lean, lean_vectorised

_BINS = 64
_STEPS = 3
_FEWEST_PROBES = 48
_CANDIDATES = 16
# A mass this close to a whole number counts as that number.
SLACK = 1e-9


def bisect(points: Floats, masses: Floats, offset: float = 0.0, neighbours: Floats | None = None) -> Indices:
    """An order (n,) of float32 `points` (n, r), for a line on which they start at `offset`.

    `neighbours` (2, r) are points that come just before and after them. Costs O(n r log Σ masses).
    """
    if neighbours is None:
        neighbours = np.zeros((2, points.shape[1]), np.float32)
    order = np.arange(len(points))
    parts = np.empty((len(points) + 1, 4))
    parts[0] = 0, len(points), offset, offset + masses.sum()
    work = np.empty(len(points)), np.empty((_BINS, 2)), np.empty((3, points.shape[1]), np.float32)
    _bisect(points, masses, neighbours, order, parts, work)
    return order


@lean
def _bisect(
    points: Floats, masses: Floats, neighbours: Floats, order: Indices, parts: Floats, work: tuple[Floats, ...]
) -> None:
    """Cut each part, a row (low, high, mass before, mass after) of the stack `parts`, until it holds no whole mass."""
    keys, bins, vectors = work
    direction, n_parts = vectors[0], 1
    while n_parts:
        n_parts -= 1
        low, high = int(parts[n_parts, 0]), int(parts[n_parts, 1])
        start, end = parts[n_parts, 2], parts[n_parts, 3]
        first, last = np.floor(start + SLACK) + 1, np.ceil(end - SLACK) - 1
        if first > last or high - low < 2:
            continue
        _parting_direction(points, masses, order[low:high], vectors)
        # Run from the item before this part towards the one after it: each shares a segment with its end of the part.
        before = points[order[low - 1]] if low > 0 else neighbours[0]
        after = points[order[high]] if high < len(order) else neighbours[1]
        rise = 0.0
        for axis in range(len(direction)):
            rise += direction[axis] * (after[axis] - before[axis])
        if rise < 0:
            for axis in range(len(direction)):
                direction[axis] = -direction[axis]
        project(points, order[low:high], direction, keys[low:high])
        cut = first
        if first < last:
            cut = min(max(np.rint(start + _widest_gap(keys[low:high], order[low:high], masses, bins)), first), last)
        place, below = select(keys[low:high], order[low:high], masses, cut - start, end - start)
        place += low
        parts[n_parts, 1], parts[n_parts, 3] = place, start + below
        n_parts += 1
        parts[n_parts, 0], parts[n_parts, 1] = place + 1, high
        parts[n_parts, 2], parts[n_parts, 3] = start + below + masses[order[place]], end
        n_parts += 1


@lean_vectorised
def project(points: Floats, items: Indices, direction: Floats, keys: Floats) -> None:
    """keys[i] = points[items[i]] · direction."""
    for place in range(len(items)):
        item = items[place]
        key = np.float32(0)
        for axis in range(len(direction)):
            key += points[item, axis] * direction[axis]
        keys[place] = key


@lean
def select(keys: Floats, items: Indices, masses: Floats, mass: float, total: float) -> tuple[int, float]:
    """Partition `keys` and `items` round the item that covers `mass` in key order: its place and the mass before it.

    `total` is the mass of all `items`. Quickselect without branches on the keys, O(n). Equal keys go by item number.
    """
    low, high, below = 0, len(items) - 1, 0.0
    while low < high:
        # Of a few evenly spaced keys, the one whose rank among them is closest to that of the item wanted.
        step = max(1, (high - low) // _CANDIDATES if high - low > _CANDIDATES**2 else (high - low) // 2)
        wanted = (mass - below) / (total - below) * (high - low) / step
        probe, miss = low, np.inf
        for candidate in range(low, high + 1, step):
            rank = 0
            for other in range(low, high + 1, step):
                rank += (keys[other] < keys[candidate]) | (
                    (keys[other] == keys[candidate]) & (items[other] < items[candidate])
                )
            if abs(rank - wanted) < miss:
                probe, miss = candidate, abs(rank - wanted)
        pivot_key, pivot = keys[probe], items[probe]
        keys[probe], items[probe] = keys[high], items[high]
        place, smaller = low, 0.0
        for scan in range(low, high):
            key, item = keys[scan], items[scan]
            less = (key < pivot_key) | ((key == pivot_key) & (item < pivot))
            keys[scan], items[scan] = keys[place], items[place]
            keys[place], items[place] = key, item
            place += less
            smaller += masses[item] * less
        keys[high], items[high] = keys[place], items[place]
        keys[place], items[place] = pivot_key, pivot
        if below + smaller > mass and place > low:
            high, total = place - 1, below + smaller
        elif below + smaller + masses[pivot] <= mass and place < high:
            low, below = place + 1, below + smaller + masses[pivot]
        else:
            return place, below + smaller
    return low, below


@lean_vectorised
def _parting_direction(points: Floats, masses: Floats, items: Indices, work: Floats) -> None:
    """Leave in work[0] a direction that parts evenly spaced `items` well: a power step, then steps of 2-means."""
    direction, mean, image = work[0], work[1], work[2]
    width, step, total = len(direction), max(1, len(items) // max(_FEWEST_PROBES, len(items) // 32)), 0.0
    for place in range(0, len(items), step):
        total += masses[items[place]]
    for axis in range(width):
        mean[axis] = 0
    for place in range(0, len(items), step):
        item, share = items[place], np.float32(masses[items[place]] / total)
        for axis in range(width):
            mean[axis] += share * points[item, axis]
    for axis in range(width):
        image[axis] = points[items[0], axis] - mean[axis]
    for turn in range(_STEPS + 1):
        largest = np.float32(1e-35)
        for axis in range(width):
            largest = max(largest, abs(image[axis]))
        for axis in range(width):
            direction[axis], image[axis] = image[axis] / largest, 0
        for place in range(0, len(items) if turn < _STEPS else 0, step):
            item, along = items[place], np.float32(0)
            for axis in range(width):
                along += (points[item, axis] - mean[axis]) * direction[axis]
            pull = np.float32(masses[item] / total) * (np.float32(math.copysign(1, along)) if turn else along)
            for axis in range(width):
                image[axis] += pull * (points[item, axis] - mean[axis])


@lean
def _widest_gap(keys: Floats, items: Indices, masses: Floats, bins: Floats) -> float:
    """The mass below the threshold that explains most of the keys' variance, with a tenth at least on each side."""
    step = max(1, len(keys) // 1024)
    least = most = keys[0]
    for place in range(0, len(keys), step):
        least, most = min(least, keys[place]), max(most, keys[place])
    for slot in range(_BINS):
        bins[slot, 0] = bins[slot, 1] = 0.0
    total = moment = 0.0
    for place in range(0, len(keys), step):
        share = (keys[place] - least) / (most - least) if most > least else 0.0
        slot, mass = min(int(share * _BINS), _BINS - 1), masses[items[place]]
        bins[slot, 0] += mass
        bins[slot, 1] += mass * share
        total += mass
        moment += mass * share
    best, best_mass, below, below_moment = 0.0, total / 2, 0.0, 0.0
    for slot in range(_BINS):
        below += bins[slot, 0]
        below_moment += bins[slot, 1]
        if 0.1 * total < below < 0.9 * total:
            explained = (below_moment - moment * below / total) ** 2 / (below * (total - below))
            if explained > best:
                best, best_mass = explained, below
    return best_mass * step
