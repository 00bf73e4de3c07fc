"""How varied a list is, and how much relevance it gave up for that."""

import math
from dataclasses import dataclass

import numpy as np

from dppserve.kernels import Similarity
from dppserve.kernels.scores import Standardised
from dppserve.runtime.arrays import Floats, Indices

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class ListMetrics:
    """The distance of two items is 1 - S_ij / sqrt(S_ii S_jj); both figures are None for fewer than two items."""

    mean_distance: float | None
    least_distance: float | None
    relevance_kept: float


@dataclass(frozen=True)
class Metrics:
    """The list, beside the one that diversity 0 gives under the same controls."""

    reranked: ListMetrics
    score_order: ListMetrics


def worth_of(scores: Floats, standardised: Standardised, n_items: int) -> Floats:
    """Each item's score less the lowest of the main band, in two rows: with boosted items, and without them.

    Masked items, and those without a score, are worth 0.
    """
    worth, (z, bands) = np.zeros((2, n_items)), standardised
    if len(scores):
        is_main, counts = bands == 0, bands >= 0
        worth[:, : len(z)] = np.where(is_main, z - z[is_main].min(), 0.0)
        if bands.max() > 0:
            scaled = scores[counts] / np.abs(scores[counts]).max()
            worth[0, np.flatnonzero(counts)] = scaled - scaled.min()
    return worth


def relevance_kept(worth: Floats, chosen: Indices, plain: Indices) -> float:
    """The list's total worth as a share of that of plain score order; 1 if that has none.

    It is the smaller of the shares with and without boosted items, so that neither group hides a loss in the other.
    """
    shares = [math.fsum(row[chosen].tolist()) / best for row in worth if (best := math.fsum(row[plain].tolist()))]
    return min(shares, default=1.0)


def measure(similarity: Similarity, worth: Floats, chosen: Indices, plain: Indices) -> ListMetrics:
    """The metrics of k chosen items, in O(k²) entries of the kernel."""
    return ListMetrics(*pair_distances(similarity, chosen), relevance_kept(worth, chosen, plain))


def pair_distances(similarity: Similarity, chosen: Indices) -> tuple[float | None, float | None]:
    """The mean and the least distance between two of the `chosen`; None for fewer than two."""
    if (k := len(chosen)) < 2:
        return None, None
    total, closest = 0.0, -1.0
    for start in range(0, k, _ROWS_AT_ONCE):
        rows = chosen if k <= _ROWS_AT_ONCE else chosen[start : start + _ROWS_AT_ONCE]
        block = similarity.correlations(rows, chosen)
        own = block.reshape(-1)[start :: k + 1]  # Each item's entry with itself.
        own[:] = 0
        total += float(block.sum())
        own[:] = -1
        closest = max(closest, block.item(block.argmax()))
    return max(1 - total / (k * (k - 1)), 0.0), max(1 - closest, 0.0)
