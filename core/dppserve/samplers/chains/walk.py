"""Running one chain: for a sample, or to estimate the α at which the DPP of αL has a given expected size."""

import math
from dataclasses import dataclass

import numpy as np

from dppserve.kernels.novelty.pivot_search import PivotSearch
from dppserve.kernels.novelty.pivots import Pivots, novelty_seconds
from dppserve.kernels.novelty.pool import Pool
from dppserve.runtime.arrays import Indices
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import Budget
from dppserve.runtime.streams import Stream, new_stream
from dppserve.samplers.chains.members import room_for
from dppserve.samplers.chains.proposal import build_proposal
from dppserve.samplers.chains.steps import gibbs_steps, metropolis_steps

# Compiled steps run for about this long between chances to cancel.
_STRIDE_SECONDS = 0.2
_FULL_STEPS, _AVERAGED_STEPS = 16, 24
_LARGEST_STEP = 1.5
_LEAST_VARIANCE = 0.02
# With x = α tr L, the mean size lies between x / (1 + x) and x. Below this, that is closer than a chain would come.
_RARELY_ANY = 0.03


def step_seconds(chain: str, size: float, dimension: int) -> float:
    """The seconds of one step on one core, with `size` members."""
    return novelty_seconds(size, dimension) * (2 * size + 4 if chain == "gibbs" else 2)


@dataclass
class Tally:
    """What some steps did: the moves accepted, and the sums of the number of free members and of its square."""

    accepted: int = 0
    total: float = 0.0
    squares: float = 0.0


class Walk:
    """A chain that starts at `pivots`. Building it takes two passes over the items; restarting it takes none."""

    def __init__(self, pool: Pool, pivots: Pivots, chain: str) -> None:
        self._form, self._fixed, self._chain = pool.similarity.form, len(pool.included), chain
        self._proposal = build_proposal(pool, pivots)
        self._start, self._count = pivots.positions, len(pivots.positions)
        self._members = room_for(self._start, self._count + 1)
        # Each stride builds the inverse afresh, which costs as much as `count` Metropolis steps.
        timely = int(_STRIDE_SECONDS / step_seconds(chain, self._count, pool.dimension))
        self._stride = max(timely, 1 if chain == "gibbs" else 4 * self._count)

    @property
    def can_move(self) -> bool:
        """Whether any item can join the included ones."""
        return bool(self._proposal.cumulative.any())

    def restart(self) -> None:
        self._count = len(self._start)
        self._members.items[: self._count] = self._start

    def sample(self) -> Indices:
        return np.sort(self._members.items[: self._count])

    def advance(self, steps: int, log_scale: float, stream: Stream, stage: str, part: int, parts: int) -> Tally:
        """Take `steps` steps under exp(log_scale) L. Progress is reported as that of one `part` of `stage`."""
        tally, done = Tally(), 0
        while done < steps:
            report(stage, part * steps + done, parts * steps)
            done += self._stride_on(min(self._stride, steps - done), log_scale, stream, tally)
        return tally

    def _stride_on(self, steps: int, log_scale: float, stream: Stream, tally: Tally) -> int:
        if self._count == len(self._members.items):
            self._members = room_for(self._members.items, self._count + 8 + self._count // 4)
        state = self._form, self._proposal, self._members, self._fixed, self._count, steps, stream
        if self._chain == "gibbs":
            tally.accepted += gibbs_steps(*state)
            return steps
        resizes, room = self._chain == "add_delete_swap", np.empty(len(self._members.items))
        self._count, taken, accepted, total, squares = metropolis_steps(*state, resizes, log_scale, room)
        tally.accepted += accepted
        tally.total += total
        tally.squares += squares
        return taken


def rescaling_steps(size: float) -> int:
    """How many chain steps `estimate_log_scale` takes."""
    return (_FULL_STEPS // 4 + _AVERAGED_STEPS) * _run_length(size)


def estimate_log_scale(pool: Pool, search: PivotSearch, walk: Walk, target: float, budget: Budget) -> tuple[float, str]:
    """log α for `target` free items on average, and a note that gives its error. The same every time.

    `walk` starts from the ceil(target) free pivots of `search`.
    """
    if target < _RARELY_ANY:
        log_diagonal = search.pivots.first(len(pool.included)).log_weights_left(pool, budget)
        log_scale, error = math.log(target) - float(np.logaddexp.reduce(log_diagonal)), target * target
    else:  # The last pivot's key is about 1 / α.
        log_scale, error = _follow(walk, target, math.log(target / math.ceil(target)) - search.log_keys[-1])
    note = (
        f"L was multiplied by exp({log_scale:.6g}). That factor is estimated, so the expected size may differ from the "
        f"one asked for by about {error:.2g}."
    )
    return log_scale, note


def _follow(walk: Walk, target: float, log_scale: float) -> tuple[float, float]:
    """log α, and the standard error of the mean size.

    The mean size grows with log α at a rate equal to the size's variance, so the chain gives both parts of a Newton
    step. After a few full steps the gain falls as 1 / j (Robbins and Monro), which averages the noise away.
    """
    stream, runs, variance, misses = new_stream(0, 0), _FULL_STEPS + _AVERAGED_STEPS, 0.0, []
    for run in range(runs):
        averaged = max(run - _FULL_STEPS + 1, 0)
        steps = _run_length(target) // (1 if averaged else 4)
        tally = walk.advance(steps, log_scale, stream, "rescaling", run, runs)
        mean = tally.total / steps
        variance += (tally.squares / steps - mean * mean - variance) / max(averaged, 1)
        newton = (target - mean) / max(variance, _LEAST_VARIANCE * min(target, 1.0))
        log_scale += min(max(newton, -_LARGEST_STEP), _LARGEST_STEP) / max(averaged, 1)
        misses.append(mean - target)
    return log_scale, math.sqrt(np.mean(np.square(misses[_FULL_STEPS:])) / _AVERAGED_STEPS)


def _run_length(size: float) -> int:
    return max(8000, 64 * math.ceil(size))
