"""Exact sampling by independent proposals, for small samples or narrow kernels.

Draw items independently, each in proportion to w_i = L_ii: m of them for an m-DPP, a Poisson number of mean Σ w for a
DPP. Accept the set X with probability det C_X, which is at most 1 by Hadamard's inequality and 0 if an item repeats.
X is proposed with probability proportional to Π w_i, so it is returned in proportion to Π w_i det C_X = det L_X. The
determinant is a product of novelties, none above 1, so most sets are rejected after their first few items.

Given included items, the same holds for the Schur complement of L: w_i and each novelty are taken relative to them.
"""

import math
from dataclasses import dataclass

import numpy as np

from dppserve.kernels import Similarity
from dppserve.kernels.entries import Form
from dppserve.kernels.stepwise import append_row
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import vectorised
from dppserve.runtime.cost import Budget
from dppserve.runtime.streams import Stream, new_stream, uniform
from dppserve.samplers.pivots import Pivots, novelty_seconds
from dppserve.samplers.route import Pool, cumulative_weights, draw_index
from dppserve.spectra.eigenvector_choice import ANY_SIZE

_LARGEST_SIZE, _LARGEST_PILOT = 20_000, 500
# The pilot follows a set until its determinant falls to this.
_PILOT_FLOOR = 1e-10
_PILOT_TRIALS, _PILOT_SECONDS = 256, 0.01
_STRIDE_SECONDS = 0.1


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


def pilot_seconds(size: int, dimension: int) -> float:
    """About the most that the pilot of `plan_independent` takes."""
    return min(_PILOT_TRIALS * _set_seconds(size, dimension), _PILOT_SECONDS)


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
