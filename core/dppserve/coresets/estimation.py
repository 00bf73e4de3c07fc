"""A mean and its interval, from values measured on a coreset.

Some pairs of items are never drawn together, so no unbiased estimate of the variance exists, and the formula for
independent draws is several times too wide. A draw takes one item from each small group of like items, so its error
comes from how much like items differ. That is read from each sampled item and its two nearest in the sample.
"""

from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike

from dppserve.coresets.bisection import bisect
from dppserve.coresets.centres import neighbours_in_runs
from dppserve.coresets.embedding import position_axes
from dppserve.coresets.frame import Frame
from dppserve.coresets.problem import as_labels, numbered
from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats, Indices, as_indices, as_vector
from dppserve.runtime.cost import DENSE_SECONDS, Cost
from dppserve.tables import as_features

_RUN = 2048
_AXES = 32
_FEWEST_DRAWN = 3
_ROUNDING = 1e-9
# Neighbours' gaps share values, so each is worth about this many degrees of freedom.
_FREEDOM_EACH = 0.5
# Cochran's rule: a mean is close to normal from this many draws times the squared skewness.
_DRAWS_FOR_SKEWNESS = 25
_SKEWED = (
    "The values are too skewed for this size, so the interval misses more often than it should. Draw more items, or "
    "draw with sensitivities that follow the values."
)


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
    labels = np.zeros(len(matrix), np.int8) if strata is None else as_labels(strata)
    if len(labels) != len(matrix):
        raise InvalidInputError(f"strata has {len(labels)} labels, but there are {len(matrix)} items; send one each.")

    unit, shares = float(np.abs(values).max()) or 1.0, weights / weights.max()
    shares /= shares.sum()
    mean = float(shares @ (values / unit))
    # A weight is 1 / chance, unless the coreset had weights of its own, which any below 1 gives away.
    chances = 1 / weights if weights.min() > 1 - _ROUNDING else np.zeros(len(rows))
    drawn = np.flatnonzero(chances < 1 - _ROUNDING)
    if 0 < len(drawn) < _FEWEST_DRAWN:
        raise InvalidInputError(
            f"An interval needs {_FEWEST_DRAWN} or more items that were left to chance, with weights above 1, but "
            f"sample has {len(drawn)}. Draw a larger coreset."
        )
    error, low, high, notes = 0.0, mean, mean, tuple[str, ...]()
    if len(drawn):
        deviations = (shares * (values / unit - mean))[drawn]
        squares = _local_squares(matrix[rows[drawn]], deviations, numbered(labels[rows[drawn]])) * (1 - chances[drawn])
        error = float(np.sqrt(squares.sum()))
        if ((values == 0) | (values == 1)).all():
            independent = float(shares**2 @ (1 - np.minimum(chances, 1)))
            low, high = _share_interval(min(mean, 1.0), error, independent, len(drawn), confidence)
        else:
            low, high, notes = _interval(mean, squares, deviations, confidence)
    with np.errstate(over="ignore", invalid="ignore"):
        numbers = float(weights @ values), mean * unit, error * unit, low * unit, high * unit
    if not np.isfinite(numbers).all():
        raise InvalidInputError("The total of weights times values overflows; scale the values down.")
    return Estimate(*numbers, notes)


def estimate_cost(size: int, dimension: int) -> Cost:
    """Of `estimate`, on features that hold only the sample."""
    pairs = float(size) * min(size, _RUN)
    seconds = 2e-3 + 1e-7 * size * dimension + pairs * (2e-9 + DENSE_SECONDS * _AXES)
    return Cost(seconds, 1e6 + size * (200 + 32 * dimension))


def _check(rows: Indices, weights: Floats, confidence: float) -> None:
    if not 0 < confidence < 1:
        raise InvalidInputError(f"confidence is {confidence:g}; it must lie between 0 and 1, such as 0.95.")
    if not len(rows) or not weights.all():
        raise InvalidInputError("Send a coreset's items as sample, each with its weight, which is above 0.")
    if len(np.unique(rows)) < len(rows):
        raise InvalidInputError(
            "sample repeats an item, as only independent draws do. The interval holds for a coreset of method "
            "projection; send one."
        )


def _local_squares(features: Floats, deviations: Floats, strata: Indices) -> Floats:
    """Each item's part of the variance: its squared gap from the mean of itself and its two nearest, times 3 / 2."""
    n_items = len(features)
    points = Frame.of(features, centred=True, by_column=False).rows(features, np.arange(n_items))
    # Nearness is judged as the coreset judged it, or the error would be too small along narrow directions.
    points -= points.mean(axis=0)
    points = points @ position_axes(points, _AXES, np.random.default_rng(0))
    order = np.arange(n_items)
    if n_items > _RUN:
        order = bisect(points.astype(np.float32), np.full(n_items, 16 / _RUN))
    order = order[np.argsort(strata[order], kind="stable")]
    near = np.empty((n_items, 2), np.int64)
    near[order] = order[neighbours_in_runs(points[order], 2, _RUN, strata[order])]
    gaps = deviations[:, None] - deviations[near]
    # Strata differ by design, not by chance, so a stratum of two items is compared only with itself.
    is_pair = (strata[near[:, 0]] == strata) & (strata[near[:, 1]] != strata)
    return np.where(is_pair, gaps[:, 0] ** 2 / 2, gaps.sum(axis=1) ** 2 / 6)


def _interval(
    mean: float, squares: Floats, deviations: Floats, confidence: float
) -> tuple[float, float, tuple[str, ...]]:
    """Student's interval, with fewer degrees of freedom when a few items make most of the variance."""
    variance = float(squares.sum())
    if not variance:
        return mean, mean, ("Like items gave equal values, so the interval has no width; rare others could be missed.",)
    freedom = min(len(squares) - 1, 3 * _FREEDOM_EACH / float(np.square(squares / variance).sum()))
    reach = float(scipy.special.stdtrit(freedom, (1 + confidence) / 2)) * variance**0.5
    scaled = (deviations - deviations.mean()) / np.ptp(deviations)
    skewness = float(np.mean(scaled**3) / np.mean(scaled**2) ** 1.5)
    too_few = len(deviations) < _DRAWS_FOR_SKEWNESS * skewness**2
    return mean - reach, mean + reach, (_SKEWED,) if too_few else ()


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
