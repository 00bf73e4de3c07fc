"""Choosing the cheaper of the two exact routes, and drawing from it."""

import math
from dataclasses import dataclass, replace

from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels import Similarity
from dppserve.kernels.novelty.pivot_search import PivotSearch
from dppserve.kernels.novelty.pivots import Pivots, included_pivots
from dppserve.kernels.novelty.pool import Pool
from dppserve.runtime.arrays import Floats, Indices, Seed, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import Budget, workspace_budget
from dppserve.runtime.streams import key_of, new_stream
from dppserve.runtime.threads import one_blas_thread
from dppserve.samplers.chains import chain_seconds
from dppserve.samplers.chains.rescaling import estimate_log_scale
from dppserve.samplers.chains.walk import Walk
from dppserve.samplers.intermediate.forecast import Forecast, Survey, build_seconds
from dppserve.samplers.intermediate.independent import Independent, plan_independent
from dppserve.samplers.intermediate.split import Split, build_split
from dppserve.spectra.eigenvector_choice import ANY_SIZE

# The most free items in a sample, and the most pivots, that the split route takes on.
LARGEST_SPLIT, LARGEST_HEAD = 500, 1600

# A route is chosen for its cost of preparing and of this many samples.
_SAMPLES_EXPECTED = 5
_HEAD_GROWTH = 1.6
_HEAD_BYTES = 17
_ADVICE = (
    "Ask for fewer samples or a smaller size or expected_size, sample with method mcmc, or set kernel.approximation to "
    "fourier or nystrom."
)


@dataclass(frozen=True)
class Prepared:
    """All that sampling needs besides the similarity; at most one route is set. Immutable, and may be cached.

    Samples follow the law of exp(log_scale) L exactly. `exact` is False if that scale had to be estimated.
    """

    independent: Independent | None = None
    split: Split | None = None
    log_scale: float = 0.0
    exact: bool = True
    notes: tuple[str, ...] = ()

    @property
    def route(self) -> Independent | Split:
        route = self.independent or self.split
        assert route is not None
        return route

    @property
    def seconds_per_sample(self) -> float:
        """A forecast, on one core; infinite without a route."""
        return self.route.seconds_per_sample if self.independent or self.split else math.inf


@one_blas_thread()
def prepare(
    similarity: Similarity,
    log_quality: Floats | None = None,
    size: int | None = None,
    *,
    expected_size: float | None = None,
    include: ArrayLike = (),
    exclude: ArrayLike = (),
) -> Prepared:
    """Get ready to sample the m-DPP (given `size`) or the DPP of L_ij = q_i S_ij q_j. The same every time.

    Included items count towards both sizes. Costs O(n d) where independent proposals do, and otherwise O(n r (d + r))
    for r pivots. Raises BeyondLimitsError, before that work, if the first sample would exceed the workspace's limits.
    """
    if size is not None and expected_size is not None:
        raise InvalidInputError("Give size or expected_size, not both.")
    budget, pool = workspace_budget(_ADVICE), Pool.of(similarity, log_quality, include, exclude)
    if size is not None:
        return _cheaper_route(pool, int(pool.free_places(size, "size")), budget)
    if expected_size is None:
        return _cheaper_route(pool, ANY_SIZE, budget)
    if not (places := pool.free_places(expected_size, "expected_size")):
        return _cheaper_route(pool, 0, budget)

    what = f"Rescaling the kernel to an expected size of {expected_size:g}"
    budget.spend(what, chain_seconds(similarity.n_items, pool.dimension, expected_size=expected_size))
    search = PivotSearch(pool, budget)
    search.reach("expected_size", expected_size)
    walk = Walk(pool, search.pivots, "add_delete_swap")
    log_scale, note = estimate_log_scale(pool, search, walk, places, budget)
    prepared = _cheaper_route(replace(pool, log_weights=frozen(pool.log_weights + log_scale)), ANY_SIZE, budget)
    notes = (*prepared.notes, note, "The samples follow the DPP of that rescaled L exactly.")
    return replace(prepared, log_scale=log_scale, exact=False, notes=notes)


@one_blas_thread()
def prepare_independent(
    similarity: Similarity, log_quality: Floats | None, size: int, *, include: ArrayLike = ()
) -> Prepared:
    """`prepare` for independent proposals alone, in O(n d): `seconds_per_sample` tells whether they are worth using."""
    pool = Pool.of(similarity, log_quality, include, ())
    return _independent_route(pool, int(pool.free_places(size, "size")), workspace_budget(_ADVICE))


@one_blas_thread()
def sample(prepared: Prepared, similarity: Similarity, n_samples: int = 1, *, rng: Seed = None) -> list[Indices]:
    """Independent, exact samples as sorted positions, each at a cost that does not depend on n.

    Raises BeyondLimitsError at once if they are forecast to exceed the workspace's seconds, and later if they take
    twice that. Giving up depends on rejected trials alone, so it does not bias the samples that are returned.
    """
    budget, key, samples = workspace_budget(_ADVICE), key_of(rng), []
    budget.require(f"Drawing {n_samples:,} exact samples", n_samples * prepared.seconds_per_sample)
    budget.seconds *= 2
    for index in range(n_samples):
        report("samples", index, n_samples)
        samples.append(prepared.route.draw(similarity, new_stream(key, index), budget))
    return samples


def _independent_route(pool: Pool, count: int, budget: Budget) -> Prepared:
    included = included_pivots(pool, budget)
    return Prepared(independent=plan_independent(pool, included, count, budget), notes=included.notes())


def _cheaper_route(pool: Pool, count: int, budget: Budget) -> Prepared:
    """The limit on seconds decides whether to refuse, never which route is taken, so a seed gives the same items."""
    what = f"Sampling this kernel exactly on {pool.similarity.n_items:,} items"
    simple = _independent_route(pool, count, budget)
    to_beat = _SAMPLES_EXPECTED * simple.seconds_per_sample
    size = count if count != ANY_SIZE else min(simple.independent.rate if simple.independent else 0, LARGEST_SPLIT)
    cheapest_split = build_seconds(pool, math.ceil(1.5 * size)) + _SAMPLES_EXPECTED * 2e-3
    if to_beat > cheapest_split and count <= LARGEST_SPLIT and (best := _best_head(pool, count, to_beat, budget)):
        pivots, forecast, notes = best
        budget.require(what, forecast.build_seconds + forecast.seconds_per_sample)
        return Prepared(split=build_split(pool, pivots, count, forecast), notes=notes)
    if math.isinf(to_beat):
        raise budget.refusal(f"{what} is out of reach: its samples are too large for how alike the items are")
    budget.require(what, simple.seconds_per_sample)
    return simple


def _best_head(
    pool: Pool, count: int, to_beat: float, budget: Budget
) -> tuple[Pivots, Forecast, tuple[str, ...]] | None:
    """The pivots that cost least, if that is less than `to_beat`, with their forecast and notes."""
    search = PivotSearch(pool, budget)
    if count == ANY_SIZE:
        search.extend(LARGEST_SPLIT + 1, floor=0.0)
    else:
        search.reach("size", len(pool.included) + count)
    size = len(search.log_keys)
    if not 0 < size <= LARGEST_SPLIT:
        return None
    notes, survey, best = search.pivots.notes(), Survey(pool, search, count), None
    most = min(LARGEST_HEAD, int(budget.bytes / (_HEAD_BYTES * pool.similarity.n_items)))
    rank = min(max(size // 2, 1), most)
    while rank and build_seconds(pool, rank) < to_beat:
        pivots = search.extend(rank).first(len(pool.included) + rank)
        forecast = survey.forecast(pivots)
        cost = forecast.build_seconds + _SAMPLES_EXPECTED * forecast.seconds_per_sample
        if cost < to_beat:
            to_beat, best = cost, (pivots, forecast, notes)
        if (
            len(search.log_keys) < rank
            or rank == most
            or (rank >= 2 * size and _is_hopeless(pool, rank, forecast, most, budget))
        ):
            break
        rank = min(math.ceil(_HEAD_GROWTH * rank), most)
    return best


def _is_hopeless(pool: Pool, rank: int, forecast: Forecast, most: int, budget: Budget) -> bool:
    """Whether no head in time would do, even if the gap fell as the square of its rank."""
    largest = rank
    while largest < most and build_seconds(pool, largest) < budget.seconds:
        largest = min(math.ceil(1.1 * largest), most)
    return forecast.trial_seconds * math.exp(forecast.gap * (rank / largest) ** 2) > budget.seconds
