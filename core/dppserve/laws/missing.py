"""Weights for items that have no vector, such as ids that a retriever knows before the catalogue does.

A missing item is unlike every other, so it would be drawn far too often. Weighed down by the novelty that an item
typically has beside the rest of a sample, it is drawn about as often as a known item with its score.
"""

import numpy as np

from dppserve.kernels import Kernel, Similarity
from dppserve.kernels.conditions import Conditions
from dppserve.kernels.stepwise import StepwiseFactor, log_sum
from dppserve.laws.items import Items
from dppserve.runtime.arrays import Floats
from dppserve.runtime.memo import forgetful

_MOST_COMPARED, _MOST_PLACED = 300, 100
_LEAST_NOVELTY = 1e-12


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
