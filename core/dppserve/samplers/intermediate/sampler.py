"""The two routes that form no matrix: independent proposals alone, and the cheaper of those and the split."""

import math
from dataclasses import dataclass, replace

from dppserve.kernels.novelty.pivot_search import PivotSearch
from dppserve.kernels.novelty.pivots import Pivots, included_pivots, projection_seconds
from dppserve.kernels.novelty.pool import Pool
from dppserve.runtime.arrays import frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import Budget, Cost, workspace_budget
from dppserve.runtime.streams import new_stream
from dppserve.runtime.threads import one_blas_thread
from dppserve.samplers.chains import chain_cost
from dppserve.samplers.chains.walk import Walk, estimate_log_scale
from dppserve.samplers.intermediate.forecast import Forecast, Survey, build_cost
from dppserve.samplers.intermediate.independent import Independent, pilot_seconds, plan_independent
from dppserve.samplers.intermediate.split import Split, build_split
from dppserve.samplers.route import ADVICE, Drawable, Drawn, Preparation
from dppserve.spectra.decomposition import ALWAYS_DENSE, decomposition_cost
from dppserve.spectra.eigenvector_choice import ANY_SIZE

# The most free items in a sample, pivots, and pivots times items that the split takes on.
_LARGEST_SPLIT, _LARGEST_HEAD, _MOST_COORDINATES = 500, 1600, 4e8
_FEWEST_ITEMS = 2500
_LONGEST_SECONDS = 4 * 3600.0
# A sampler is chosen for its cost of preparing and of this many samples.
_SAMPLES_EXPECTED = 5
_HEAD_GROWTH = 1.6
_LEAST_SEARCH_SECONDS = 0.05


@dataclass(frozen=True)
class Prepared(Preparation):
    """All that sampling needs besides the similarity. At most one sampler is set; none if both are out of reach.

    Samples follow the law of exp(log_scale) L exactly. `log_scale` is None unless it was estimated.
    """

    independent: Independent | None = None
    split: Split | None = None
    log_scale: float | None = None
    notes: tuple[str, ...] = ()

    @property
    def seconds_per_sample(self) -> float:
        """A forecast, on one core."""
        sampler = self.independent or self.split
        return math.inf if sampler is None else sampler.seconds_per_sample


def independent_cost(law: Drawable, n_samples: int) -> Cost | None:
    """O(n d) to weigh the items, and a pilot that shows how quick the samples of an m-DPP are."""
    outline = law.outline
    if outline.n_free == ANY_SIZE or outline.n_items < 100:
        return None
    weighing = 5e-8 * outline.n_items + projection_seconds(outline.n_items, outline.n_included, outline.dimension) / 4
    return Cost(
        3e-4 + weighing + pilot_seconds(outline.n_included + outline.n_free, outline.dimension), 48 * outline.n_items
    )


def draw_independent(law: Drawable, n_samples: int, key: int, most_seconds: float) -> Drawn | None:
    """None unless the pilot shows that the samples are quick."""
    prepared = law.prepared("independent", Prepared, lambda: _independent(_pool(law), law.outline.n_free))
    # Lasting items will be drawn from again, so a slow draw would be paid for many times.
    if prepared.seconds_per_sample > min(0.02, most_seconds / (100 if law.outline.lasting else 1)):
        return None
    return sample(law, prepared, n_samples, key, min(most_seconds / 2, 3.0))


def cost(law: Drawable, n_samples: int) -> Cost | None:
    """The least that preparing can cost: O(n m (d + m)), and a Markov chain if α has to be estimated."""
    n, rank_bound, dimension, _, n_free, expected_size, n_included, *_ = law.outline
    if rank_bound <= n or n <= (_FEWEST_ITEMS if expected_size is None else ALWAYS_DENSE):
        return None
    least = Cost(0.01 + projection_seconds(n, n_included + max(n_free, 0), dimension), 64 * n)
    return least if expected_size is None else least + chain_cost(n, dimension, expected_size=expected_size)


def draw(law: Drawable, n_samples: int, key: int, most_seconds: float) -> Drawn | None:
    """None if the samples are too large for how alike the items are, or would take more than `most_seconds`."""
    n, outline = law.outline.n_items, law.outline
    # What is kept must not depend on `n_samples`, so it is measured against the size of the kernel.
    to_beat = min(decomposition_cost(n, n).seconds / 8, _LONGEST_SECONDS)
    prepared = law.prepared(
        "intermediate", Prepared, lambda: prepare(_pool(law), outline.n_free, outline.expected_size, to_beat)
    )
    return sample(law, prepared, n_samples, key, most_seconds)


@one_blas_thread()
def prepare(pool: Pool, count: int, expected_size: float | None = None, to_beat: float = _LONGEST_SECONDS) -> Prepared:
    """Get ready for samples of `count` free items, or of ANY_SIZE; L is rescaled to an `expected_size` if one is given.

    Costs O(n d) where independent proposals do, and otherwise O(n r (d + r)) for r pivots. The workspace's limits may
    refuse a step, but never change the result.
    """
    budget = workspace_budget(ADVICE)
    if expected_size is None:
        return _cheaper(pool, count, to_beat, budget)
    if not (places := pool.free_places(expected_size, "expected_size")):
        return _independent(pool, 0)
    chain = chain_cost(pool.similarity.n_items, pool.dimension, expected_size=expected_size)
    budget.spend(f"Rescaling the kernel to an expected size of {expected_size:g}", chain.seconds, chain.bytes)
    search = PivotSearch(pool, budget)
    search.reach("expected_size", expected_size)
    log_scale, note = estimate_log_scale(pool, search, Walk(pool, search.pivots, "add_delete_swap"), places, budget)
    prepared = _cheaper(replace(pool, log_weights=frozen(pool.log_weights + log_scale)), ANY_SIZE, to_beat, budget)
    notes = (*prepared.notes, note, "The samples follow the DPP of that rescaled L exactly.")
    return replace(prepared, log_scale=log_scale, notes=notes)


def sample(law: Drawable, prepared: Prepared, n_samples: int, key: int, most_seconds: float) -> Drawn | None:
    """Samples, each at a cost that does not depend on n; None if they are forecast to take more than `most_seconds`.

    They are refused if they take twice the workspace's limit. Giving up depends on rejected trials alone, so it does
    not bias the samples that are returned.
    """
    sampler = prepared.independent or prepared.split
    if sampler is None or n_samples * sampler.seconds_per_sample > most_seconds:
        return None
    budget, similarity, samples = workspace_budget(ADVICE), law.similarity(), []
    budget.require(f"Drawing {n_samples:,} exact samples", n_samples * sampler.seconds_per_sample)
    budget.seconds *= 2
    with one_blas_thread():
        for index in range(n_samples):
            report("samples", index, n_samples)
            samples.append(sampler.draw(similarity, new_stream(key, index), budget))
    law.note(*similarity.notes, *prepared.notes)
    return Drawn(samples, "intermediate", prepared.log_scale is None)


def _pool(law: Drawable) -> Pool:
    return Pool.of(law.similarity(), law.conditioned_log_quality, law.include, ())


@one_blas_thread()
def _independent(pool: Pool, count: int) -> Prepared:
    budget = workspace_budget(ADVICE)
    included = included_pivots(pool, budget)
    return Prepared(independent=plan_independent(pool, included, count, budget), notes=included.notes())


def _cheaper(pool: Pool, count: int, to_beat: float, budget: Budget) -> Prepared:
    simple = _independent(pool, count)
    to_beat = min(to_beat, _SAMPLES_EXPECTED * simple.seconds_per_sample)
    size = count if count != ANY_SIZE else min(simple.independent.rate if simple.independent else 0, _LARGEST_SPLIT)
    least = build_cost(pool, math.ceil(1.5 * size)).seconds + _SAMPLES_EXPECTED * 2e-3
    if count > _LARGEST_SPLIT or to_beat <= least or not (best := _best_head(pool, count, to_beat, budget)):
        return simple
    pivots, forecast, notes = best
    building = build_cost(pool, len(pivots.positions) - len(pool.included))
    what = f"Sampling this kernel exactly on {pool.similarity.n_items:,} items"
    budget.require(what, building.seconds + forecast.seconds_per_sample, building.bytes)
    return Prepared(split=build_split(pool, pivots, count, forecast), notes=notes)


def _best_head(
    pool: Pool, count: int, to_beat: float, budget: Budget
) -> tuple[Pivots, Forecast, tuple[str, ...]] | None:
    """The pivots that cost least, if that is less than `to_beat`, with their forecast and notes."""
    budget.require("Choosing how to sample this kernel", _LEAST_SEARCH_SECONDS)
    search = PivotSearch(pool, budget)
    if count == ANY_SIZE:
        search.extend(_LARGEST_SPLIT + 1, floor=0.0)
    else:
        search.reach("size", len(pool.included) + count)
    size = len(search.log_keys)
    if not 0 < size <= _LARGEST_SPLIT:
        return None
    notes, survey, best = search.pivots.notes(), Survey(pool, search, count, budget), None
    most = min(_LARGEST_HEAD, int(_MOST_COORDINATES / pool.similarity.n_items))
    rank = min(max(size // 2, 1), most)
    while rank and (building := build_cost(pool, rank).seconds) < to_beat:
        pivots = search.extend(rank).first(len(pool.included) + rank)
        forecast = survey.forecast(pivots)
        if (seconds := building + _SAMPLES_EXPECTED * forecast.seconds_per_sample) < to_beat:
            to_beat, best = seconds, (pivots, forecast, notes)
        # No head will do if the largest would not, even with a gap that falls as the square of the rank.
        hopeless = rank >= 2 * size and forecast.trial_seconds * math.exp(forecast.gap * (rank / most) ** 2) > to_beat
        if hopeless or rank == most or len(search.log_keys) < rank:
            break
        rank = min(math.ceil(_HEAD_GROWTH * rank), most)
    return best
