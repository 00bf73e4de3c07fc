"""Exact sampling by independent proposals, for small samples or narrow kernels.

Draw items independently, each in proportion to w_i = L_ii: m of them for an m-DPP, a Poisson number of mean Σ w for a
DPP. Accept the set X with probability det C_X, which is at most 1 by Hadamard's inequality and 0 if an item repeats.
X is proposed with probability proportional to Π w_i, so it is returned in proportion to Π w_i det C_X = det L_X. The
determinant is a product of novelties, none above 1, so most sets are rejected after their first few items.

Given included items, the same holds for the Schur complement of L: w_i and each novelty are taken relative to them.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from dppserve.kernels import Similarity
from dppserve.kernels.entries import Form, correlation, length
from dppserve.kernels.novelty.pivots import Pivots, novelty_seconds
from dppserve.kernels.novelty.pool import Pool, cumulative_weights, draw_index
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import lean_vectorised
from dppserve.runtime.cost import Budget
from dppserve.runtime.streams import Stream, new_stream, uniform
from dppserve.spectra.eigenvector_choice import ANY_SIZE

_LARGEST_SIZE, _LARGEST_PILOT = 20_000, 500
# The pilot follows a set until its determinant falls to this.
_PILOT_FLOOR = 1e-10
_PILOT_TRIALS, _PILOT_SECONDS = 256, 0.01
_STRIDE_SECONDS = 0.1


@dataclass(frozen=True)
class Independent:
    """`cumulative` (n,) sums of w, and `count` free items or, if that is ANY_SIZE, a Poisson number of mean `rate`.

    `included` items start every set, with the Cholesky factor `lower`. The two times are forecasts.
    """

    cumulative: Floats
    count: int
    rate: float
    included: Indices
    lower: Floats
    trial_seconds: float = 0.0
    seconds_per_sample: float = 0.0

    def workspace(self) -> tuple[Indices, Floats, Floats]:
        """Room for one set. The Poisson number exceeds it with a probability below 1e-30."""
        fixed = len(self.included)
        capacity = fixed + _most_items(self.count, self.rate)
        members, lower = np.empty(capacity, np.int64), np.empty((capacity, capacity))
        members[:fixed], lower[:fixed, :fixed] = self.included, self.lower
        return members, np.empty(capacity), lower

    def draw(self, similarity: Similarity, stream: Stream, budget: Budget) -> Indices:
        """One exact sample."""
        room, trials = self.workspace(), math.ceil(_STRIDE_SECONDS / self.trial_seconds)
        budget.require("Sampling exactly", 0.0, room[2].nbytes)  # None of it has been touched yet.
        law = self.cumulative, self.count, self.rate, len(self.included)
        while (size := _try_sets(similarity.form, *law, *room, trials, 0.0, stream)[0]) < 0:
            budget.spend("Sampling exactly", trials * self.trial_seconds)
            report("rejection", 0, 1)
        return np.sort(room[0][:size])


def plan_independent(pool: Pool, included: Pivots, count: int, budget: Budget) -> Independent | None:
    """The sampler, with its cost forecast by a seeded pilot; None if it is hopeless. Costs O(n)."""
    log_weights = included.log_weights_left(pool, budget)
    top = log_weights.max(initial=-np.inf)
    if top == -np.inf and count > 0:
        return None
    cumulative = cumulative_weights(log_weights, top if top > -np.inf else 0.0)
    rate = 0.0
    if count == ANY_SIZE and top > -np.inf:
        rate = math.exp(min(top, 100.0)) * float(cumulative[-1])
    size = len(included.positions) + (rate if count == ANY_SIZE else count)
    if size > _LARGEST_SIZE:
        return None
    # A large set is judged by a part of it: -log det C grows with the number of pairs, and at least as fast as that.
    share = _LARGEST_PILOT / max(size - len(included.positions), _LARGEST_PILOT)
    plan = Independent(cumulative, count, rate, included.positions, included.upper.T.copy())
    pilot = replace(plan, count=count if count == ANY_SIZE else math.ceil(share * count), rate=share * rate)
    trials = min(math.ceil(_PILOT_SECONDS / _set_seconds(share * size, pool.dimension)), _PILOT_TRIALS)
    law = cumulative, pilot.count, pilot.rate, len(plan.included)
    _, accepted, depth = _try_sets(
        pool.similarity.form, *law, *pilot.workspace(), trials, _PILOT_FLOOR, new_stream(0, 0)
    )
    chance, depth = (accepted / trials) ** share**-2, depth / trials / share
    if chance < 1e-100:
        return None
    trial = 1e-7 + depth * (3e-8 + novelty_seconds(len(plan.included) + depth / 2, pool.dimension))
    return replace(
        plan, trial_seconds=trial, seconds_per_sample=2e-5 + _set_seconds(size, pool.dimension) + trial / chance
    )


def pilot_seconds(size: int, dimension: int) -> float:
    """About the most that the pilot of `plan_independent` takes."""
    return min(_PILOT_TRIALS * _set_seconds(size, dimension), _PILOT_SECONDS)


def _set_seconds(size: float, dimension: int) -> float:
    return 1e-6 + size * novelty_seconds(size / 2, dimension)


def _most_items(count: int, rate: float) -> int:
    return math.ceil(rate + 12 * math.sqrt(rate) + 60) if count == ANY_SIZE else count


@lean_vectorised
def _try_sets(
    form: Form,
    cumulative: Floats,
    count: int,
    rate: float,
    fixed: int,
    members: Indices,
    lengths: Floats,
    lower: Floats,
    trials: int,
    pilot_floor: float,
    stream: Stream,
) -> tuple[int, float, float]:
    """Propose up to `trials` sets, and return the size of the first one accepted, left in `members`, or -1.

    Given a `pilot_floor` it accepts none, and returns also the expected number of acceptances and of items looked at.
    """
    for a in range(fixed):
        lengths[a] = length(form, members[a])
    accepted = depth = 0.0
    for _ in range(trials):
        floor = pilot_floor if pilot_floor else uniform(stream)
        size, volume, time = fixed, 1.0, 0.0
        while volume > floor and size < len(members):
            if count == ANY_SIZE:
                time -= math.log(1.0 - uniform(stream))
                if time >= rate:
                    break
            item = members[size] = draw_index(cumulative, uniform(stream))
            own = lengths[size] = length(form, item)
            depth += volume
            novelty = relative_to = 1.0
            for a in range(size):
                value = correlation(form, item, members[a], own, lengths[a])
                for b in range(a):
                    value -= lower[size, b] * lower[a, b]
                value = lower[size, a] = value / lower[a, a]
                novelty = novelty - value * value if item != members[a] else 0.0
                if a < fixed:
                    relative_to = novelty
                elif novelty * volume <= floor * relative_to:
                    break
            lower[size, size] = math.sqrt(max(novelty, 0.0))
            volume *= novelty / relative_to
            size += 1
        if volume > floor:
            if not pilot_floor:
                return size, 0.0, 0.0
            accepted += volume
    return -1, accepted, depth
