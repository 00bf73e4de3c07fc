"""The two exact routes that form no matrix: independent proposals alone, and the cheaper of those and the `split`.

Independent proposals suit small samples and narrow kernels. Items are drawn in proportion to w_i = L_ii: m of them for
an m-DPP, a Poisson number of mean Σ w for a DPP. The set X is accepted with probability det C_X, which is at most 1 by
Hadamard's inequality and 0 if an item repeats. So it is returned in proportion to Π w_i det C_X = det L_X. That
determinant is a product of novelties, none above 1, so most sets are rejected after their first few items. Given
included items, the same holds for the Schur complement of L.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dppserve.kernels import Similarity
from dppserve.kernels.entries import Form
from dppserve.kernels.stepwise import append_row
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import vectorised
from dppserve.runtime.cost import Budget, Cost, workspace_budget
from dppserve.runtime.streams import Stream, new_stream, uniform
from dppserve.runtime.threads import one_blas_thread
from dppserve.samplers.chains import Walk, rescaling_cost
from dppserve.samplers.pivots import Pivots, PivotSearch, novelty_seconds, projection_seconds
from dppserve.samplers.route import ADVICE, Drawable, Drawn, Pool, Preparation, cumulative_weights, draw_index
from dppserve.samplers.split import Split, Survey, build_cost, build_split
from dppserve.spectra.decomposition import ALWAYS_DENSE, decomposition_cost
from dppserve.spectra.eigenvector_choice import ANY_SIZE

# The most items in a sample by independent proposals, and in a set of its pilot.
_LARGEST_SIZE, _LARGEST_PILOT = 20_000, 500
# The pilot follows a set until its determinant falls to this.
_PILOT_FLOOR = 1e-10
_PILOT_TRIALS, _PILOT_SECONDS = 256, 0.01
# Trials run for about this long between chances to cancel.
_STRIDE_SECONDS = 0.1
# The most free items in a sample, pivots, and pivots times items that the split takes on.
_LARGEST_SPLIT, _LARGEST_HEAD, _MOST_COORDINATES = 500, 1600, 4e8
# With fewer items, a Cholesky factor of the whole kernel is cheap.
_FEWEST_ITEMS = 2500
_LONGEST_SECONDS = 4 * 3600.0
# A sampler is chosen for its cost of preparing and of this many samples.
_SAMPLES_EXPECTED = 5
_HEAD_GROWTH = 1.6
_LEAST_SEARCH_SECONDS = 0.05


@dataclass(frozen=True)
class Independent:
    """`cumulative` (n,) sums of w, and `count` free items or, if that is ANY_SIZE, a Poisson number of mean `rate`.

    The `included` items start every set. The two times are forecasts.
    """

    cumulative: Floats
    count: int
    rate: float
    included: Indices
    trial_seconds: float = 0.0
    seconds_per_sample: float = 0.0

    def room(self) -> Indices:
        """For one set, with the included items in place. A Poisson number exceeds it with a chance below 1e-30."""
        most = math.ceil(self.rate + 12 * math.sqrt(self.rate) + 60) if self.count == ANY_SIZE else self.count
        return np.append(self.included, np.zeros(most, np.int64))

    def draw(self, similarity: Similarity, stream: Stream, budget: Budget) -> Indices:
        """One exact sample."""
        members, trials = self.room(), math.ceil(_STRIDE_SECONDS / self.trial_seconds)
        budget.require("Sampling exactly", 0.0, 8 * len(members) ** 2)
        law = similarity.form, self.cumulative, self.count, self.rate, len(self.included)
        while (size := _try_sets(*law, members, trials, 0.0, stream)[0]) < 0:
            budget.spend("Sampling exactly", trials * self.trial_seconds)
            report("rejection", 0, 1)
        return np.sort(members[:size])


def plan_independent(pool: Pool, included: Pivots, count: int, budget: Budget) -> Independent | None:
    """The sampler, with its cost forecast by a seeded pilot; None if it is hopeless. Costs O(n)."""
    log_weights, fixed = included.log_weights_left(pool, budget), len(pool.included)
    top = log_weights.max(initial=-np.inf)
    cumulative = cumulative_weights(log_weights, top if top > -np.inf else 0.0)
    rate = math.exp(min(top, 100.0)) * float(cumulative[-1:].sum()) if count == ANY_SIZE else 0.0
    size = fixed + (rate if count == ANY_SIZE else count)
    if size > _LARGEST_SIZE or (top == -np.inf and count > 0):
        return None
    # A large set is judged by a part of it: -log det C grows with the number of pairs, and at least as fast as that.
    share = _LARGEST_PILOT / max(size - fixed, _LARGEST_PILOT)
    pilot = Independent(
        cumulative, count if count == ANY_SIZE else math.ceil(share * count), share * rate, pool.included
    )
    trials = min(math.ceil(_PILOT_SECONDS / _set_seconds(share * size, pool.dimension)), _PILOT_TRIALS)
    law = pool.similarity.form, cumulative, pilot.count, pilot.rate, fixed
    _, accepted, depth = _try_sets(*law, pilot.room(), trials, _PILOT_FLOOR, new_stream(0, 0))
    chance, depth = (accepted / trials) ** share**-2, depth / trials / share
    if chance < 1e-100:
        return None
    trial = 1e-7 + depth * (3e-8 + novelty_seconds(fixed + depth / 2, pool.dimension))
    seconds = 2e-5 + _set_seconds(size, pool.dimension) + trial / chance
    return Independent(cumulative, count, rate, pool.included, trial, seconds)


def _set_seconds(size: float, dimension: int) -> float:
    return 1e-6 + size * novelty_seconds(size / 2, dimension)


@vectorised
def _try_sets(
    form: Form,
    cumulative: Floats,
    count: int,
    rate: float,
    fixed: int,
    members: Indices,
    trials: int,
    pilot_floor: float,
    stream: Stream,
) -> tuple[int, float, float]:
    """Propose up to `trials` sets, and return the size of the first one accepted, left in `members`, or -1.

    Given a `pilot_floor` it accepts none, and returns also the expected number of acceptances and of items looked at.
    """
    lengths, lower = np.empty(len(members)), np.empty((len(members), len(members)))
    accepted, depth, ready = 0.0, 0.0, 0
    for _ in range(trials):
        floor = pilot_floor if pilot_floor else uniform(stream)
        size, volume, time = ready, 1.0, 0.0  # The first trial fills the included items' rows, for all.
        while volume > floor and size < len(members):
            if size >= fixed:
                time -= math.log(1.0 - uniform(stream)) if count == ANY_SIZE else 0.0
                if count == ANY_SIZE and time >= rate:
                    break
                members[size] = draw_index(cumulative, uniform(stream))
                depth += volume
            volume *= append_row(form, members, lengths, lower, size, fixed, floor / volume)
            size += 1
        if volume > floor and not pilot_floor:
            return size, 0.0, 0.0
        accepted, ready = accepted + volume, fixed
    return -1, accepted, depth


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
    pilot = min(_PILOT_TRIALS * _set_seconds(n_included + n_free, dimension), _PILOT_SECONDS)
    return Cost(3e-4 + weighing + pilot, 48 * n)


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
