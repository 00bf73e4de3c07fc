"""The bandwidth and the number of digits with which a law can tell the items of its samples apart.

Raising each novelty by ε moves probabilities by about ε (tr C_P⁻¹ + Σ_i w_i (1 + ‖v_i‖²) / λ). P is a likely sample,
the included items among it, and λ the weighted novelty on offer for its last place. The sum is over the other items
that can be drawn, with weights w_i and coefficients v_i on P. It counts those whose novelty rounds to 0, but no copies.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dppserve.kernels import Kernel, Similarity
from dppserve.kernels.conditions import Conditions
from dppserve.kernels.kernel import WITH_BANDWIDTH
from dppserve.kernels.stepwise import LONG_ZERO, StepwiseFactor, log_sum
from dppserve.laws.items import QUICKLY_READ, Items
from dppserve.laws.weights import NarrowedGaps
from dppserve.linalg.cholesky import NUMERICAL_ZERO, factorise, pivoted_triangle, solve_rows
from dppserve.runtime.arrays import Floats, Indices, fixed_sample
from dppserve.runtime.cost import Cost, announce
from dppserve.runtime.memo import forgetful
from dppserve.spectra.decomposition import long_cost

# The later places of a larger sample are left to the estimate that each decomposition carries.
MOST_PIVOTS = 1000
# What truncating at a threshold takes from a typical item's novelty, as a share of that threshold.
_TRUNCATED = 0.1
_MOST_HALVINGS = 10
_EVERY_HALVING = 2047  # from the largest float to the least
_LARGEST_POOL = 6000
# A sample's last item must keep this much novelty for its probabilities to have six digits.
_RESOLVED = 1e-8
# Errors in a probability: one that needs no closer look, and the largest that is left as it is.
_STURDY, _TOLERATED = 1e-8, 2e-7
# A small probe clears most laws at once. It may miss rare outliers, so a large one judges the others.
_SMALL_PROBE, _LARGE_PROBE = 50, 2000
# Up to this size, a small probe is quicker than keeping its result for one query's conditions.
_QUICKLY_PROBED = 40
# Up to this many items, checking the least eigenvalue against this bound is quicker than a probe.
_FEW_ITEMS, _FAR_FROM_SINGULAR = 250, 1e-5
# Up to this many items, comparing them all with the included ones is quicker than a probe.
_QUICKLY_COMPARED, _PLENTY = 1000, 1e-4
# 32 digits are used if they take no more than this; beyond it a default bandwidth is narrowed instead.
_LONG_SECONDS, _MOST_LONG_PIVOTS = 10.0, 600


@dataclass(frozen=True)
class Ranking:
    """Items by falling priority log(w_i / u_i), where u_i in (0, 1] depends only on the item's row in its dataset."""

    positions: Indices
    log_weights: Floats
    priorities: Floats


@dataclass(frozen=True)
class Probe:
    """Distinct items that stand for all that a law can draw: the included first, then a sample with raised weights.

    `size` is the number of places to fill, included items too, or None for a DPP that is not rescaled.
    """

    items: Items
    positions: Indices
    log_weights: Floats
    n_included: int
    size: int | None

    @classmethod
    def of(cls, items: Items, conditions: Conditions, size: int | None, spare: int) -> "Probe":
        """With `spare` items more than twice the size, by priority sampling (Duffield, Lund and Thorup, 2007)."""
        include = conditions.include
        barred, places = np.concatenate([include, conditions.exclude]), min(size or 0, MOST_PIVOTS)
        count = 2 * places + spare
        while True:
            ranking = _ranking(items, count + 1 + len(barred))
            free = np.flatnonzero(~np.isin(ranking.positions, barred))
            least = ranking.priorities[free[count]] if len(free) > count else -np.inf
            positions = np.concatenate([include, ranking.positions[free[:count]]])
            log_weights = np.append(
                np.full(len(include), -np.inf), np.maximum(ranking.log_weights[free[:count]], least)
            )
            kept = items.distinct(positions)
            if len(kept) > places or len(free) <= count:
                size = None if size is None else min(size, len(kept))
                return cls(items, positions[kept], log_weights[kept], int(np.sum(kept < len(include))), size)
            count *= 4

    def error(self, kernel: Kernel | None, *, long: bool = False) -> float:
        """The estimate under `kernel`, with 16 digits or with 32.

        Under a matrix or the Jaccard kernel there are no more digits to be had, so a novelty that rounds to 0 is 0.
        """
        factor, log_weights, log_level = self._likely_sample(kernel, long)
        pivots, zero_is_zero = factor.pivots, kernel is None or kernel.type == "jaccard"
        if log_level == -math.inf:  # The pivots ran out.
            return 0.0 if zero_is_zero else math.inf
        log_weights = np.where(factor.novelty > 0, log_weights, -np.inf) if zero_is_zero else log_weights
        log_weights[pivots] = -np.inf
        inverse = solve_rows(np.triu(factor.columns[:, pivots]).T, np.eye(len(pivots)))
        growth = np.log1p(np.square(inverse @ factor.columns).sum(axis=0))
        others = log_sum(log_weights + growth)
        amplification = np.square(inverse).sum() + (math.exp(min(others - log_level, 700)) if others > -np.inf else 0)
        return float(_TRUNCATED * (LONG_ZERO if long else NUMERICAL_ZERO) * amplification)

    def long_rank(self, kernel: Kernel, most: int) -> int:
        """How many pivots a decomposition in 32 digits takes, or `most` if it takes more."""
        factor, log_weights, log_level = self._likely_sample(kernel, True)
        factor.exhaust(log_weights, log_level, most)
        return len(factor.pivots)

    def _likely_sample(self, kernel: Kernel | None, long: bool) -> tuple[StepwiseFactor, Floats, float]:
        similarity = self.items.similarity(self.positions, kernel)
        factor, log_weights = StepwiseFactor(similarity, long=long), self.log_weights + similarity.log_diagonal()
        if all(factor.append(item) for item in range(self.n_included)):
            return factor, log_weights, factor.fill(log_weights, self.size, MOST_PIVOTS)
        return factor, log_weights, -math.inf


def _ranking(items: Items, count: int) -> Ranking:
    """The first `count` or more. With a dataset's many items it is kept, so that later laws need no pass over them."""
    count = max(1 << count.bit_length(), 256)

    def rank() -> Ranking:
        log_quality = items.log_quality()
        log_weights = np.zeros(items.n_items) if log_quality is None else 2 * NarrowedGaps.of(log_quality).log_quality
        priorities = log_weights - np.log(_scrambled(np.arange(items.n_items) if items.rows is None else items.rows))
        first = np.flatnonzero(priorities > -np.inf)
        if len(first) > count:
            first = np.argpartition(-priorities, count)[:count]
        first = first[np.argsort(-priorities[first], kind="stable")]
        return Ranking(first, log_weights[first], priorities[first])

    return (items.memo if items.n_items > QUICKLY_READ else forgetful)(f"ranking/{count}", Ranking, rank)


def _scrambled(rows: Indices) -> Floats:
    """A number in (0, 1] for each row, as if random (SplitMix64)."""
    bits = (rows + 2).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return ((bits >> np.uint64(11)) + 1.0) / 2.0**53


@dataclass(frozen=True)
class Resolution:
    """A law's `kernel`, and the `error` that rounding leaves in its probabilities.

    A `delicate` law needs a decomposition of its own. If `long_rank` is not 0, it takes so many 32-digit pivots.
    """

    kernel: Kernel | None
    error: float = 0.0
    delicate: bool = False
    long_rank: int = 0


def resolve(items: Items, conditions: Conditions) -> Resolution:
    """It depends only on the items that can be drawn, so `exclude`, quality 0 and candidates all give the same."""
    if not conditions.name_items and (items.kernel is None or items.kernel.type not in WITH_BANDWIDTH):
        return Resolution(items.kernel)
    if (plain := _plainly_resolved(items)) is not None:
        return plain
    kernel, places = kernel_with_rank(items, conditions), conditions.places
    if conditions.target_size == 0 or not _needs_probe(items, conditions, kernel):
        return Resolution(kernel)
    key = f"{kernel}/{conditions.items_key()}/{places}"
    # Explicit features can lose digits only beside the included items, which the first free place shows.
    first_look = len(conditions.include) + 1 if items.rank_bound < math.inf else places

    def compute() -> Resolution:
        if first_look and Probe.of(items, conditions, first_look, _SMALL_PROBE).error(kernel) < _STURDY:
            return Resolution(kernel)
        return items.memo(f"{key}/delicate", Resolution, lambda: _resolved(items, conditions, kernel))

    quick = not first_look or (conditions.name_items and first_look <= _QUICKLY_PROBED)
    return (forgetful if quick else items.memo)(f"{key}/resolution", Resolution, compute)


def _plainly_resolved(items: Items) -> Resolution | None:
    """The default, for a few items whose kernel is so far from singular that every law on them is resolved."""
    kernel, n = items.resolved_kernel, items.n_items
    if kernel is None or not kernel.has_long_form or items.rows is not None or not 0 < n <= _FEW_ITEMS:
        return None

    def compute() -> Resolution:
        everything = np.arange(n)
        shifted = items.similarity().correlations(everything, everything)
        shifted.flat[:: n + 1] -= _FAR_FROM_SINGULAR
        return Resolution(kernel, 0.0 if factorise(shifted) else math.inf)

    resolution = items.data_memo(f"{kernel}/plain", Resolution, compute)
    return None if resolution.error else resolution


def _needs_probe(items: Items, conditions: Conditions, kernel: Kernel | None) -> bool:
    """Other kernels' decompositions judge their own rounding, but not what conditions or shortcuts add to it."""
    if items.is_marginal or not items.n_items:
        return False
    if kernel is not None and kernel.has_long_form:
        return True
    if not conditions.name_items or items.rank_bound == math.inf:
        return conditions.name_items
    if not len(conditions.include) or not (items.one_off or items.rows is not None or items.rank_bound > items.n_items):
        return False
    return items.n_items > _QUICKLY_COMPARED or not _stand_apart(items.similarity(None, kernel), conditions.include)


def _stand_apart(similarity: Similarity, include: Indices) -> bool:
    """Whether every item keeps plenty of novelty beside the included ones, so that no weight can magnify rounding."""
    factor = StepwiseFactor(similarity)
    apart = all(factor.novelty[item] > _PLENTY and factor.append(item) for item in include.tolist())
    return apart and np.count_nonzero(factor.novelty <= _PLENTY) == len(include)


def _resolved(items: Items, conditions: Conditions, kernel: Kernel | None) -> Resolution:
    """The first of these that resolves the law: 16 digits, one halving, 32 digits, and more halvings."""
    probe = Probe.of(items, conditions, conditions.places, _LARGE_PROBE)
    error = probe.error(kernel)
    if kernel is None or not kernel.has_long_form:  # Explicit features hold the digits that their products lose.
        return Resolution(kernel, error if items.rank_bound == math.inf else 0.0, error > _STURDY)
    if error <= _TOLERATED:
        return Resolution(kernel, error)
    if items.default_bandwidth and (error := probe.error(_halved(kernel, 1))) <= _TOLERATED:
        return Resolution(_halved(kernel, 1), error)

    def affordable(rank: int) -> bool:
        return long_cost(items.n_items - len(conditions.exclude), rank, items.dimension).seconds < _LONG_SECONDS

    most = bisect_left(range(_MOST_LONG_PIVOTS), True, key=lambda rank: not affordable(rank))
    if (conditions.places or len(conditions.include)) < most:
        wide = _halved_until(kernel, lambda k: probe.error(k, long=True)) if items.default_bandwidth else kernel
        if (rank := probe.long_rank(wide, most)) < most:
            return Resolution(wide, probe.error(wide, long=True), True, max(rank, 1))
    if items.default_bandwidth:
        kernel = _halved_until(kernel, probe.error)
    return Resolution(kernel, probe.error(kernel))


def _halved_until(kernel: Kernel, error: Callable[[Kernel], float]) -> Kernel:
    """Halve the bandwidth as few times as make the `error` tolerable, or as often as a float allows."""

    def suffices(times: int) -> bool:
        return error(_halved(kernel, times)) <= _TOLERATED

    low = high = 0
    while high < _EVERY_HALVING and not suffices(high):
        low, high = high + 1, min(2 * high + 1, _EVERY_HALVING)
    return _halved(kernel, bisect_left(range(high), True, low, key=suffices))


def _halved(kernel: Kernel, times: int) -> Kernel:
    return replace(kernel, bandwidth=max(math.ldexp(kernel.bandwidth or 1.0, -times), 1e-300))


def kernel_with_rank(items: Items, conditions: Conditions) -> Kernel | None:
    """A default bandwidth halved, at most 10 times, until the numerical rank is twice the size or all distinct items.

    The rank is that of the items that can be drawn, or of the whole data if they are at least half of it.
    """
    kernel, size, exclude = items.resolved_kernel, math.ceil(conditions.target_size or 0), conditions.exclude
    if kernel is None or not items.default_bandwidth or not size:
        return kernel
    whole, key = items.of_query(None, None, items.data_memo), f"{kernel}/halved/{size}"
    if 2 * items.count_drawable(exclude) >= whole.n_items:
        return whole.memo(key, Kernel, lambda: _halved_to_rank(whole, kernel, np.arange(whole.n_items), size))

    def compute() -> Kernel:
        rows = np.sort(items.drawable(exclude) if items.rows is None else items.rows[items.drawable(exclude)])
        return _halved_to_rank(whole, kernel, rows[rows >= 0], size)

    return items.memo(f"{key}/{Conditions(exclude=exclude).items_key()}", Kernel, compute)


def _halved_to_rank(whole: Items, kernel: Kernel, rows: Indices, size: int) -> Kernel:
    most = min(max(1000, 4 * size), _LARGEST_POOL)
    read = min(most, len(rows))
    announce(
        "Fitting the bandwidth", Cost(1e-3 + read * (3e-6 + 2e-7 * size + 3e-8 * whole.dimension), 80 * read * size)
    )
    for count in (most, len(rows)):  # The distinct items of a sample, unless those are too few.
        pool = rows[fixed_sample(len(rows), count)]
        pool = pool[whole.distinct(pool)]
        if len(pool) >= min(2 * size, most) or count >= len(rows):
            break
    pool = pool[fixed_sample(len(pool), most)]
    wanted = min(2 * size, len(pool))
    trials = [fixed_sample(len(pool), count) for count in sorted({min(2 * wanted, len(pool)), len(pool)})]
    for times in range(_MOST_HALVINGS):
        similarity = whole.similarity(pool, _halved(Kernel(kernel.type, kernel.bandwidth), times))
        if any(_has_rank(similarity, trial, wanted, min(size, wanted)) for trial in trials):
            return _halved(kernel, times)
    return _halved(kernel, _MOST_HALVINGS)


def _has_rank(similarity: Similarity, items: Indices, rank: int, size: int) -> bool:
    pivots = pivoted_triangle(similarity.correlations(items, items), NUMERICAL_ZERO)[0].diagonal() ** 2
    return len(pivots) >= rank and pivots[:size].min(initial=1.0) >= _RESOLVED
