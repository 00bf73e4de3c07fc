"""The two exact routes that form no matrix: independent proposals alone, and the cheaper of those and the split."""

import math
from dataclasses import dataclass, replace

from dppserve.runtime.blocks import report
from dppserve.runtime.cost import Budget, Cost, workspace_budget
from dppserve.runtime.streams import new_stream
from dppserve.runtime.threads import one_blas_thread
from dppserve.samplers.chains import Walk, rescaling_cost
from dppserve.samplers.forecast import Survey, build_cost
from dppserve.samplers.independent import Independent, pilot_seconds, plan_independent
from dppserve.samplers.pivots import Pivots, PivotSearch, projection_seconds
from dppserve.samplers.route import ADVICE, Drawable, Drawn, Pool, Preparation
from dppserve.samplers.split import Split, build_split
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
    """All that sampling needs besides the similarity. There is no `sampler` if both kinds are out of reach.

    Samples follow the law of exp(log_scale) L exactly. `log_scale` is None unless it was estimated.
    """

    sampler: Independent | Split | None
    notes: tuple[str, ...] = ()
    log_scale: float | None = None


def independent_cost(law: Drawable, n_samples: int) -> Cost | None:
    """O(n d) to weigh the items, and a pilot that shows how quick the samples of an m-DPP are."""
    n, _, dimension, _, n_free, _, n_included, *_ = law.outline
    if n_free == ANY_SIZE or n < 100:
        return None
    weighing = 5e-8 * n + projection_seconds(n, n_included, dimension) / 4
    return Cost(3e-4 + weighing + pilot_seconds(n_included + n_free, dimension), 48 * n)


def draw_independent(law: Drawable, n_samples: int, key: int, most_seconds: float) -> Drawn | None:
    """None unless the pilot shows that the samples are quick."""
    prepared = law.prepared("independent", Prepared, lambda: prepare(law.pool, law.outline.n_free, to_beat=0.0))
    # Lasting items will be drawn from again, so a slow draw would be paid for many times.
    each = min(0.02, most_seconds / (100 if law.outline.lasting else 1))
    return sample(law, prepared, n_samples, key, min(n_samples * each, most_seconds / 2, 3.0))


def cost(law: Drawable, n_samples: int) -> Cost | None:
    """The least that preparing can cost: O(n m (d + m)), and a Markov chain if α has to be estimated."""
    n, rank_bound, dimension, _, n_free, expected_size, n_included, *_ = law.outline
    if rank_bound <= n or n <= (_FEWEST_ITEMS if expected_size is None else ALWAYS_DENSE):
        return None
    least = Cost(0.01 + projection_seconds(n, n_included + max(n_free, 0), dimension), 64 * n)
    return least if expected_size is None else least + rescaling_cost(n, dimension, expected_size)


def draw(law: Drawable, n_samples: int, key: int, most_seconds: float) -> Drawn | None:
    """None if the samples are too large for how alike the items are, or would take more than `most_seconds`."""
    n, outline = law.outline.n_items, law.outline
    # What is kept must not depend on `n_samples`, so it is measured against the size of the kernel.
    to_beat = min(decomposition_cost(n, n).seconds / 8, _LONGEST_SECONDS)
    prepared = law.prepared(
        "intermediate", Prepared, lambda: prepare(law.pool, outline.n_free, outline.expected_size, to_beat)
    )
    return sample(law, prepared, n_samples, key, most_seconds)


@one_blas_thread()
def prepare(pool: Pool, count: int, expected_size: float | None = None, to_beat: float = _LONGEST_SECONDS) -> Prepared:
    """Get ready for samples of `count` free items, or of ANY_SIZE; L is rescaled to an `expected_size` if one is given.

    Costs O(n d) where independent proposals do, and otherwise O(n r (d + r)) for r pivots. The workspace's limits may
    refuse a step, but never change the result.
    """
    budget = workspace_budget(ADVICE)
    if expected_size is None or expected_size == len(pool.included):
        return _cheaper(pool, count if expected_size is None else 0, to_beat, budget)
    cost = rescaling_cost(pool.similarity.n_items, pool.dimension, expected_size)
    budget.require(f"Rescaling the kernel to an expected size of {expected_size:g}", cost.seconds, cost.bytes)
    search = PivotSearch(pool, budget)
    search.reach("expected_size", expected_size)
    log_scale, note = Walk(pool, search, "add_delete_swap").log_scale_for(expected_size, budget)
    prepared = _cheaper(replace(pool, log_weights=pool.log_weights + log_scale), ANY_SIZE, to_beat, budget)
    notes = (*prepared.notes, note, "The samples follow the DPP of that rescaled L exactly.")
    return Prepared(prepared.sampler, notes, log_scale)


def sample(law: Drawable, prepared: Prepared, n_samples: int, key: int, most_seconds: float) -> Drawn | None:
    """Samples, each at a cost that does not depend on n; None if they are forecast to take more than `most_seconds`.

    They are refused if they take twice the workspace's limit. Giving up depends on rejected trials alone, so it does
    not bias the samples that are returned.
    """
    if (sampler := prepared.sampler) is None or n_samples * sampler.seconds_per_sample > most_seconds:
        return None
    budget, similarity, samples = workspace_budget(ADVICE), law.similarity, []
    budget.require(f"Drawing {n_samples:,} exact samples", n_samples * sampler.seconds_per_sample)
    budget.seconds *= 2
    with one_blas_thread():
        for index in range(n_samples):
            report("samples", index, n_samples)
            samples.append(sampler.draw(similarity, new_stream(key, index), budget))
    law.note(*similarity.notes, *prepared.notes)
    return Drawn(samples, "intermediate", prepared.log_scale is None)


def _cheaper(pool: Pool, count: int, to_beat: float, budget: Budget) -> Prepared:
    """The split on the head that costs least, if that beats both `to_beat` and independent proposals."""
    included, fixed = Pivots.included(pool, budget), len(pool.included)
    simple = plan_independent(pool, included, count, budget)
    otherwise, guess = Prepared(simple, included.notes()), max(count, 0)
    if simple is not None:
        to_beat = min(to_beat, _SAMPLES_EXPECTED * simple.seconds_per_sample)
        guess += math.ceil(min(simple.rate, _LARGEST_SPLIT))
    if count > _LARGEST_SPLIT or to_beat <= build_cost(pool, 3 * guess // 2).seconds + _SAMPLES_EXPECTED * 2e-3:
        return otherwise

    budget.require("Choosing how to sample this kernel", _LEAST_SEARCH_SECONDS)
    search = PivotSearch(pool, budget)
    if count == ANY_SIZE:
        search.extend(_LARGEST_SPLIT + 1, floor=0.0)
    else:
        search.reach("size", fixed + count)
    if not 0 < (size := len(search.log_keys)) <= _LARGEST_SPLIT:
        return otherwise
    notes, survey, best = search.pivots.notes(), Survey(pool, search, count, budget), None
    most = min(_LARGEST_HEAD, int(_MOST_COORDINATES / pool.similarity.n_items))
    rank = min(max(size // 2, 1), most)
    while rank and (building := build_cost(pool, rank)).seconds < to_beat:
        forecast = survey.forecast(pivots := search.extend(rank).first(fixed + rank))
        if (seconds := building.seconds + _SAMPLES_EXPECTED * forecast.seconds_per_sample) < to_beat:
            to_beat, best = seconds, (pivots, forecast)
        # No head will do if the largest would not, even with a gap that falls as the square of the rank.
        hopeless = rank >= 2 * size and forecast.trial_seconds * math.exp(forecast.gap * (rank / most) ** 2) > to_beat
        if hopeless or rank == most or len(search.log_keys) < rank:
            break
        rank = min(math.ceil(_HEAD_GROWTH * rank), most)
    if best is None:
        return otherwise

    pivots, forecast = best
    building = build_cost(pool, len(pivots.positions) - fixed)
    what = f"Sampling this kernel exactly on {pool.similarity.n_items:,} items"
    budget.require(what, building.seconds + forecast.seconds_per_sample, building.bytes)
    return Prepared(build_split(pool, pivots, count, forecast), notes)
