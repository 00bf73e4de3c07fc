"""One chain's current set, and the plain Python around its compiled steps."""

from dataclasses import dataclass

import numpy as np

from dppserve.kernels.novelty.pivots import Pivots
from dppserve.kernels.novelty.pool import Pool
from dppserve.runtime.arrays import Indices
from dppserve.runtime.blocks import report
from dppserve.runtime.streams import Stream
from dppserve.samplers.chains.gibbs import gibbs_steps
from dppserve.samplers.chains.members import room_for
from dppserve.samplers.chains.metropolis import metropolis_steps
from dppserve.samplers.chains.proposal import build_proposal
from dppserve.samplers.costs import novelty_seconds

# Compiled steps run for about this long between chances to cancel.
_STRIDE_SECONDS = 0.2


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
