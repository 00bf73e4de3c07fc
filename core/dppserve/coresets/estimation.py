"""A mean and its interval, from values measured on a coreset.

Some pairs of items are never drawn together, so no unbiased estimate of the variance exists, and the formula for
independent draws is several times too wide. A draw takes one item from each small group of like items, so its error
comes from how much like items differ. That is read from each sampled item and its two nearest in the sample.
"""

import math
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike

from dppserve.coresets.bisection import bisect
from dppserve.coresets.centres import neighbours_in_runs
from dppserve.coresets.embedding import position_axes
from dppserve.coresets.problem import as_labels, numbered
from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats, Indices, as_indices, as_vector
from dppserve.runtime.cost import Cost
from dppserve.tables import as_features

_RUN = 2048
_FEWEST_DRAWN = 3
_ROUNDING = 1e-9
# Cochran's rule: a mean is close to normal while its own skewness, that of the values over √m, is below this.
_MILD_SKEWNESS = 0.2
# Past that, the interval's long side grows at this rate, by up to so many times its length. Both were set by
# simulation, on log-normal, Pareto and exponential values and on city populations.
_GROWTH_RATE, _MOST_GROWTH = 8.0, 3.0
_SKEWED = (
    "The values are very skewed for this size, so the interval was stretched towards rare extreme ones, which the "
    "sample may lack. To narrow it, draw more items, or draw with sensitivities that follow the values."
)
_NO_WIDTH = "Like items gave equal values, so the interval has no width; rare others could be missed."


@dataclass(frozen=True)
class Estimate:
    """`total` is Σ weight × value, which is unbiased, and `mean` is that over Σ weight. The rest is about the mean."""

    total: float
    mean: float
    standard_error: float
    low: float
    high: float
    notes: tuple[str, ...]


def estimate(
    features: ArrayLike,
    sample: ArrayLike,
    weights: ArrayLike,
    values: ArrayLike,
    *,
    strata: ArrayLike | None = None,
    confidence: float = 0.95,
) -> Estimate:
    """The mean of a quantity over all that a coreset stands for, from its `values` (m,) on that coreset.

    `sample` and `weights` (m,) are the `indices` and `weights` of a `projection` coreset of `features` (n, d), and
    `strata` (n,) those that it was drawn with. The interval is approximate. Costs O(m (d + min(m, 2048))).

    >>> points = np.arange(1000.0)[:, None]
    >>> found = estimate(points, range(25, 1000, 50), [50] * 20, points[25::50, 0])
    >>> round(found.mean), round(found.standard_error, 1)
    (500, 4.3)
    """
    matrix = as_features(features)
    rows = as_indices(sample, "sample", len(matrix))
    weights = as_vector(weights, "weights", len(rows), non_negative=True)
    values = as_vector(values, "values", len(rows))
    _check(rows, weights, confidence)
    labels = None if strata is None else as_labels(strata)
    if labels is not None and len(labels) != len(matrix):
        raise InvalidInputError(f"strata has {len(labels)} labels, but there are {len(matrix)} items; send one each.")

    # Values are taken in a unit in which their squares neither overflow nor vanish.
    unit, shares = float(np.abs(values).max()) or 1.0, weights / weights.max()
    shares /= shares.sum()
    scaled = values / unit
    mean = float(shares @ scaled)
    # A weight is 1 / chance, unless the coreset had weights of its own, which any below 1 gives away.
    chances = 1 / weights if weights.min() > 1 - _ROUNDING else np.zeros(len(rows))
    [drawn] = (chances < 1 - _ROUNDING).nonzero()
    if 0 < len(drawn) < _FEWEST_DRAWN:
        raise InvalidInputError(
            f"An interval needs {_FEWEST_DRAWN} or more items that were left to chance, with weights above 1, but "
            f"sample has {len(drawn)}. Draw a larger coreset."
        )
    error, low, high, notes = 0.0, mean, mean, tuple[str, ...]()
    if len(drawn):
        deviations, rows = (shares * (scaled - mean))[drawn], rows[drawn]
        groups = None if labels is None else numbered(labels[rows])
        squares = _local_squares(matrix[rows], deviations, groups) * (1 - chances[drawn])
        error = math.sqrt(squares.sum())
        if unit == 1 and np.isin(values, (0, 1)).all():
            independent = float(shares**2 @ (1 - np.minimum(chances, 1)))
            low, high = _share_interval(min(mean, 1.0), error, independent, len(drawn), confidence)
        elif error:
            below, above, notes = _reaches(squares, deviations, confidence)
            low, high = mean - below * error, mean + above * error
        else:
            notes = (_NO_WIDTH,)
    numbers = float(np.einsum("i,i", weights, values)), mean * unit, error * unit, low * unit, high * unit
    if not all(map(math.isfinite, numbers)):
        raise InvalidInputError("The total of weights times values overflows; scale the values down.")
    return Estimate(*numbers, notes)


def estimate_cost(size: int, dimension: int) -> Cost:
    """Of `estimate`, on features that hold only the sample."""
    pairs = float(size) * min(size, _RUN)
    seconds = 5e-4 + 1e-7 * size * dimension + 2e-9 * pairs
    return Cost(seconds, 1e6 + size * (200 + 32 * dimension))


def _check(rows: Indices, weights: Floats, confidence: float) -> None:
    if not 0 < confidence < 1:
        raise InvalidInputError(f"confidence is {confidence:g}; it must lie between 0 and 1, such as 0.95.")
    if not len(rows) or not weights.all():
        raise InvalidInputError("Send a coreset's items as sample, each with its weight, which is above 0.")
    if len(set(rows.tolist())) < len(rows):
        raise InvalidInputError(
            "sample repeats an item, as only independent draws do. The interval holds for a coreset of method "
            "projection; send one."
        )


def _local_squares(features: Floats, deviations: Floats, strata: Indices | None) -> Floats:
    """Each item's part of the variance: its squared gap from the mean of itself and its two nearest, times 3 / 2."""
    points = np.multiply(features, 0.5, dtype=np.float64)  # Halves can be subtracted at any scale.
    points -= points[0].copy()
    points /= np.abs(points).max(initial=1e-300)
    points -= points.sum(axis=0) / len(points)
    # Nearness is judged as the coreset judged it, or the error would be too small along narrow directions.
    points = (points @ position_axes(points)).astype(np.float32)
    order = bisect(points, np.full(len(points), 16 / _RUN)) if len(points) > _RUN else np.arange(len(points))
    if strata is not None:
        order = order[np.argsort(strata[order], kind="stable")]
    near = np.empty((len(points), 2), np.int64)
    near[order] = order[neighbours_in_runs(points[order], 2, _RUN, None if strata is None else strata[order])]
    first, second = deviations - deviations[near.T]
    if strata is None:
        return (first + second) ** 2 / 6
    # Strata differ by design, not by chance, so a stratum of two items is compared only with itself.
    is_pair = (strata[near[:, 0]] == strata) & (strata[near[:, 1]] != strata)
    return np.where(is_pair, first**2 / 2, (first + second) ** 2 / 6)


def _reaches(squares: Floats, deviations: Floats, confidence: float) -> tuple[float, float, tuple[str, ...]]:
    """How many standard errors the interval reaches below and above the mean, and notes.

    It is Student's, with fewer degrees of freedom when a few items have most of the `squares`. A sample of
    skewed values that misses their rare extremes understates both the mean and its error, so that side is stretched.
    """
    parts = squares / (variance := squares.sum())
    freedom = min(len(parts) - 1, 1.5 / float(parts @ parts))  # Neighbours' gaps share values: each counts for half.
    reach = float(scipy.special.stdtrit(freedom, (1 + confidence) / 2))
    centred = deviations - deviations.sum() / len(deviations)
    centred /= (length := math.sqrt(centred @ centred) + 1e-150)
    # Skewness that the features account for does no harm, so it counts for less where they explain over half.
    skewness = float(centred**2 @ centred) * min(1.0, 2 * variance / length**2)
    if abs(skewness) <= _MILD_SKEWNESS:
        return reach, reach, ()
    growth = min(_GROWTH_RATE * (abs(skewness) - _MILD_SKEWNESS), _MOST_GROWTH)
    stretched = reach + growth * float(scipy.special.ndtri((1 + confidence) / 2))
    return (reach, stretched, (_SKEWED,)) if skewness > 0 else (stretched, reach, (_SKEWED,))


def _share_interval(
    share: float, error: float, independent: float, size: int, confidence: float
) -> tuple[float, float]:
    """Wilson's interval, for as many independent draws as would have this `error`. It stays within 0 and 1.

    `independent` is 1 over the number that the weights alone suggest, for a sample that shows no variation.
    """
    per_draw = error**2 / (share * (1 - share)) if error > 0 and 0 < share < 1 else independent
    spread = float(scipy.special.stdtrit(size - 1, (1 + confidence) / 2)) ** 2 * per_draw
    reach = (spread * share * (1 - share) + spread**2 / 4) ** 0.5
    return max(0.0, (share + spread / 2 - reach) / (1 + spread)), min(1.0, (share + spread / 2 + reach) / (1 + spread))
