"""Two adjustments to the qualities, made before a law is computed.

**Vast gaps**, as boosts and masks of 1e9 give. Beside such a log quality, a float has no digits left for the
differences that decide the rest. So each vast gap is narrowed to one that still makes every probability across it
exactly 0 or 1 in floats. Only log-probabilities can tell, and they get the difference back.

**Missing items**, such as ids that a retriever knows before the catalogue does. One is unlike every other, so it would
be drawn far too often. Weighed down by the novelty that an item typically has beside the rest of a sample, it is drawn
about as often as a known item with its score.
"""

from typing import NamedTuple

import numpy as np

from dppserve.kernels import Kernel, Similarity
from dppserve.kernels.conditions import Conditions
from dppserve.kernels.stepwise import StepwiseFactor, log_sum
from dppserve.laws.items import Items
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.memo import forgetful

# Wider than the whole range of a float, with room for any S_ii.
_GAP = 2000.0
_MOST_COMPARED, _MOST_PLACED = 300, 100
_LEAST_NOVELTY = 1e-12


class NarrowedGaps(NamedTuple):
    """`log_quality` with narrowed gaps. Group g starts at `starts[g]` there, and truly lies `shifts[g]` higher."""

    log_quality: Floats
    starts: Floats = np.zeros(1)
    shifts: Floats = np.zeros(1)

    @classmethod
    def of(cls, log_quality: Floats) -> "NarrowedGaps":
        """Narrow the gaps, leaving the group that holds log q = 0 where it is."""
        extreme = np.count_nonzero(np.abs(log_quality) > _GAP)
        if not extreme or extreme == np.count_nonzero(log_quality == -np.inf):
            return cls(log_quality)
        levels = np.unique(np.append(log_quality[log_quality > -np.inf], 0.0))
        cuts = np.flatnonzero(np.diff(levels) > _GAP)
        lows, highs = levels[np.append(0, cuts + 1)], levels[np.append(cuts, -1)]
        starts = np.append(0.0, np.cumsum(highs - lows + _GAP)[:-1])
        home = np.searchsorted(lows, 0.0, side="right") - 1
        starts += lows[home] - starts[home]
        group = np.maximum(np.searchsorted(lows, log_quality, side="right") - 1, 0)
        return cls(log_quality - lows[group] + starts[group], starts, np.where(lows == lows[home], 0.0, lows - starts))

    def log_probability_shift(self, items: Indices, log_values: Floats, size: int | None) -> float:
        """What log P(items) lacks, for a law with these eigenvalues whose typical sample has `size` items.

        A `size` of None stands for a DPP that is not rescaled.
        """
        if size == 0:
            return 0.0
        edge = self._group(np.zeros(1) if size is None else log_values[size - 1 : size] / 2)[0]
        held = np.bincount(self._group(self.log_quality[items]), minlength=len(self.starts))
        typical = np.bincount(self._group(log_values / 2), minlength=len(self.starts))
        typical[: edge + 1] = 0
        return float(2 * (held - typical) @ (self.shifts - self.shifts[edge]))

    def _group(self, levels: Floats) -> Indices:
        return np.maximum(np.searchsorted(self.starts - _GAP / 2, levels) - 1, 0)


def with_missing_weighed(items: Items, conditions: Conditions, kernel: Kernel | None) -> Items:
    """`items`, with each missing one that is free to be drawn given the median quality and the typical novelty."""
    assert items.rows is not None
    known, free = items.rows >= 0, items.rows < 0
    free[conditions.include] = free[conditions.exclude] = False
    if not free.any() or not known.any():
        return items
    log_factors = np.zeros(items.n_items) if items.log_factors is None else items.log_factors.copy()
    if (log_quality := items.log_quality()) is None:
        log_quality = log_factors
    priority = np.where(known, log_quality, -np.inf)
    median_quality = np.median((log_quality - log_factors)[known])
    priority[conditions.exclude], priority[conditions.include] = -np.inf, np.inf
    compared = np.argsort(-priority, kind="stable")[: min(np.count_nonzero(priority > -np.inf), _MOST_COMPARED)]
    novelty = _typical_log_novelty(items.similarity(compared, kernel), 2 * priority[compared], conditions.target_size)
    log_factors[free] += (median_quality if median_quality > -np.inf else 0.0) + novelty / 2
    return items.of_query(items.rows, log_factors, forgetful)


def _typical_log_novelty(similarity: Similarity, log_weights: Floats, size: float | None) -> float:
    """The log of the weighted mean of S_ii novelty_i, beside the rest of a sample; 0 if no item can tell.

    The rest is the included items, whose weight is infinite, and then greedy choices: `size` - 1 in all, or with no
    `size` as many as are more likely in a sample than not.
    """
    factor, log_diagonal = StepwiseFactor(similarity), similarity.log_diagonal()
    for item in np.flatnonzero(log_weights == np.inf).tolist():
        factor.append(item)
    log_weights = np.where(np.isfinite(log_weights) & (log_diagonal > -np.inf), log_weights, -np.inf)
    most = min(_MOST_PLACED, similarity.n_items - 1)
    factor.fill(log_weights + log_diagonal, None if size is None else int(size) - 1, most)
    log_weights[factor.pivots] = -np.inf
    if (top := log_weights.max(initial=-np.inf)) == -np.inf:
        return 0.0
    log_novelties = log_diagonal + np.log(np.maximum(factor.novelty, _LEAST_NOVELTY))
    return log_sum(log_weights - top + log_novelties) - log_sum(log_weights - top)
