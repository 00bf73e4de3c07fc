"""Weights for items that have no vector, such as ids that a retriever knows before the catalogue does."""

import numpy as np

from dppserve.kernels.similarity import Similarity
from dppserve.runtime.arrays import Floats, Indices

_MOST_COMPARED, _MOST_PLACED = 300, 100
_LEAST_NOVELTY = 1e-12


def typical_log_novelty(similarity: Similarity, log_quality: Floats, include: Indices, size: float | None) -> float:
    """The log of the novelty that an item typically has beside the rest of a sample; 0 if no item can tell.

    A missing item is unlike every other, so it would be drawn far too often. With S_ii set to this novelty it is drawn
    about as often as a known item of its quality. The rest of the sample is taken to be `include` and then greedy
    choices, `size` - 1 in all (at most 100); with no `size`, as many as are more likely in a sample than not. The mean
    is over the 300 items of highest quality that are left, weighted by their quality squared.
    """
    log_diagonal, is_included = similarity.log_diagonal(), np.isin(np.arange(len(log_quality)), include)
    priority = np.where(is_included, np.inf, log_quality)
    known = np.flatnonzero((similarity.form.rows >= 0) & (priority > -np.inf) & (log_diagonal > -np.inf))
    items = known[np.argsort(-priority[known], kind="stable")[:_MOST_COMPARED]]
    if not len(items):
        return 0.0
    n_placed = min(_MOST_PLACED if size is None else int(size) - 1, _MOST_PLACED, len(items) - 1)
    left, factor = np.ones(len(items)), np.zeros((max(n_placed, 0), len(items)))
    log_weights = 2 * priority[items]
    for place in range(n_placed):
        gains = log_weights + log_diagonal[items] + np.log(left)
        best = int(gains.argmax())
        if size is None and gains[best] < 0:
            break
        column = similarity.correlations(items[best : best + 1], items)[0] - factor[:place, best] @ factor[:place]
        factor[place] = column / np.sqrt(left[best]) if left[best] > _LEAST_NOVELTY else 0.0
        left = np.maximum(left - factor[place] ** 2, _LEAST_NOVELTY)
        log_weights[best] = -np.inf
    rest = np.isfinite(log_weights)
    if not rest.any():
        return 0.0
    log_weights = log_weights[rest] - log_weights[rest].max()
    log_novelties = log_diagonal[items[rest]] + np.log(left[rest])
    return float(np.logaddexp.reduce(log_weights + log_novelties) - np.logaddexp.reduce(log_weights))
