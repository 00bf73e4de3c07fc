"""The bandwidth and the number of digits with which a law can tell the items of its samples apart."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from hashlib import blake2b

import numpy as np

from dppserve.kernels import Kernel, Similarity, fixed_sample
from dppserve.laws.items import GroundSet
from dppserve.laws.sensitivity import Probe
from dppserve.linalg.cholesky import NUMERICAL_ZERO, pivoted_triangle
from dppserve.runtime.arrays import Indices
from dppserve.runtime.memo import Memo, within
from dppserve.spectra.long import long_cost

_MOST_HALVINGS = 10
_EVERY_HALVING = 2047  # from the largest float to the least
_LARGEST_POOL = 6000
# A sample's last item must keep this much novelty for its probabilities to have six digits.
_RESOLVED = 1e-8
# Errors in a probability: one that needs no closer look, and the largest that is left as it is.
_STURDY, _TOLERATED = 1e-8, 2e-7
# A small probe clears most laws at once. It may miss rare outliers, so a large one judges the others.
_SMALL_PROBE, _LARGE_PROBE = 100, 2000
_QUICKLY_PROBED = 40
# 32 digits are used if they take no more than this; beyond it a default bandwidth is narrowed instead.
_LONG_SECONDS, _MOST_LONG_PIVOTS = 10.0, 600


@dataclass(frozen=True)
class Resolution:
    """A law's `kernel`, and the `error` that rounding leaves in its probabilities.

    A `delicate` law needs a decomposition of its own. If `long_rank` is not 0, it takes so many 32-digit pivots.
    """

    kernel: Kernel | None
    error: float = 0.0
    delicate: bool = False
    long_rank: int = 0


def resolve(items: GroundSet, include: Indices, exclude: Indices, size: float | None, *, fixed: bool) -> Resolution:
    """For samples of exactly `size` items if that is `fixed`, else of about so many. None stands for a plain DPP.

    It depends only on the items that can be drawn, so `exclude`, quality 0 and candidates all give the same.
    """
    kernel = _with_rank(items, exclude, math.ceil(size)) if size and items.default_bandwidth else items.kernel
    if size == 0 or not _needs_probe(items, include, exclude):
        return Resolution(kernel)
    # A DPP's scale is set by the first eigenvalue that it tends to leave out.
    places = None if size is None else math.floor(size) + (not fixed)

    def compute() -> Resolution:
        if places and Probe.of(items, include, exclude, places, _SMALL_PROBE).error(kernel) < _STURDY:
            return Resolution(kernel)
        return memo(
            f"{kernel}/delicate/{places}", Resolution, lambda: _resolved(items, include, exclude, places, kernel)
        )

    memo = _given(items.memo, include, exclude)
    one_query = len(include) + len(exclude) > 0 and (places or 0) <= _QUICKLY_PROBED
    return compute() if one_query or not places else memo(f"{kernel}/resolution/{places}", Resolution, compute)


def _given(memo: Memo, include: Indices, exclude: Indices) -> Memo:
    """`memo`, for results that depend on these conditions."""
    if not len(include) + len(exclude):
        return memo
    return within(memo, blake2b(np.concatenate([include, [-1], exclude]).tobytes(), digest_size=16).hexdigest())


def _needs_probe(items: GroundSet, include: Indices, exclude: Indices) -> bool:
    """Other kernels' decompositions judge their own rounding, but not what conditions or shortcuts add to it."""
    if items.marginal is not None or not items.n_items:
        return False
    if items.kernel is not None and items.kernel.has_long_form:
        return True
    if (rank := items.rank_bound(items.kernel)) == math.inf:
        return len(include) + len(exclude) > 0
    return len(include) > 0 and (items.one_off or items.narrowed or rank > items.n_items)


def _resolved(
    items: GroundSet, include: Indices, exclude: Indices, size: int | None, kernel: Kernel | None
) -> Resolution:
    """The first of these that resolves the law: 16 digits, one halving, 32 digits, and more halvings."""
    probe = Probe.of(items, include, exclude, size, _LARGE_PROBE)
    error = probe.error(kernel)
    if kernel is None or not kernel.has_long_form:  # Explicit features hold the digits that their products lose.
        return Resolution(kernel, error if items.rank_bound(kernel) == math.inf else 0.0, error > _STURDY)
    if error <= _TOLERATED:
        return Resolution(kernel, error)
    if items.default_bandwidth and (error := probe.error(_halved(kernel, 1))) <= _TOLERATED:
        return Resolution(_halved(kernel, 1), error)

    def affordable(rank: int) -> bool:
        return long_cost(items.n_items - len(exclude), rank, items.dimension)[0] < _LONG_SECONDS

    most = bisect_left(range(_MOST_LONG_PIVOTS), True, key=lambda rank: not affordable(rank))
    if (size or len(include)) < most:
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


def _with_rank(items: GroundSet, exclude: Indices, size: int) -> Kernel:
    """The default bandwidth halved, at most 10 times, until the numerical rank is twice `size` or all distinct items.

    The rank is that of the items that can be drawn, or of their whole dataset if they are at least half of it.
    """
    whole, live = items.whole or items, items.live
    if 2 * items.count_drawable(exclude) >= whole.n_items:
        return whole.memo(f"{items.kernel}/halved/{size}", Kernel, lambda: _halved_to_rank(whole, None, size))

    def compute() -> Kernel:
        drawable = np.setdiff1d(np.arange(items.n_items) if live is None else live, exclude)
        return _halved_to_rank(whole, np.sort(drawable if items.rows is None else items.rows[drawable]), size)

    return _given(items.memo, exclude[:0], exclude)(f"{items.kernel}/halved/{size}", Kernel, compute)


def _halved_to_rank(whole: GroundSet, rows: Indices | None, size: int) -> Kernel:
    assert whole.kernel is not None and whole.kernel.bandwidth is not None
    rows = np.arange(whole.n_items) if rows is None else rows[rows >= 0]
    most = min(max(1000, 4 * size), _LARGEST_POOL)
    for count in (most, len(rows)):  # The distinct items of a sample, unless those are too few.
        pool = rows[fixed_sample(len(rows), count)]
        pool = pool[whole.distinct(pool)]
        if len(pool) >= min(2 * size, most) or count >= len(rows):
            break
    pool = pool[fixed_sample(len(pool), most)]
    wanted, bandwidth = min(2 * size, len(pool)), whole.kernel.bandwidth
    trials = [fixed_sample(len(pool), count) for count in sorted({min(2 * wanted, len(pool)), len(pool)})]
    for _ in range(_MOST_HALVINGS):
        similarity = whole.similarity(Kernel(whole.kernel.type, bandwidth), pool)
        if bandwidth < 1e-299 or any(_has_rank(similarity, trial, wanted, min(size, wanted)) for trial in trials):
            break
        bandwidth /= 2
    return replace(whole.kernel, bandwidth=bandwidth)


def _has_rank(similarity: Similarity, items: Indices, rank: int, size: int) -> bool:
    pivots = pivoted_triangle(similarity.correlations(items, items), NUMERICAL_ZERO)[0].diagonal() ** 2
    return len(pivots) >= rank and pivots[:size].min(initial=1.0) >= _RESOLVED
