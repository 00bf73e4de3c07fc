"""Markov chains for DPPs and m-DPPs. They need no decomposition, and are not exact.

Chains propose items from a fixed distribution π, which stands in for the inclusion probabilities. Write item i as
Σ_a v_ia (pivot a) plus a part of squared length e_i outside the pivots' span. Half of π is proportional to w_i e_i,
and the other half is shared by the free pivots, each proportional to w_i v_ia². So every pivot has its possible
replacements proposed as often as any other, however rare they are. For every set Y that holds the included items,

    w_i novelty(i | Y) <= π_i (b_0 + Σ_a b_a novelty(pivot a | Y))

by the Cauchy-Schwarz inequality, where b is each component's total over the items, divided by its share of π.
"""

import math
from dataclasses import dataclass

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.kernels.stepwise import log_of, log_sum
from dppserve.runtime.arrays import Floats, Indices, Seed, frozen
from dppserve.runtime.blocks import BLOCK_BYTES, allocate, for_blocks, map_blocks, report
from dppserve.runtime.cost import Budget, Cost, workspace_budget
from dppserve.runtime.streams import Stream, key_of, new_stream
from dppserve.runtime.threads import one_blas_thread
from dppserve.samplers.chain_steps import Proposal, room_for, take_steps
from dppserve.samplers.pivots import Pivots, PivotSearch, novelty_seconds, projection_seconds
from dppserve.samplers.route import Pool, cumulative_weights

# Default steps of each chain, in units of m log(100 m). They are numbered in this order in `chain_steps`.
_SWEEPS = {"swap": 8, "gibbs": 2, "add_delete_swap": 16}
# Compiled steps run for about this long between chances to cancel.
_STRIDE_SECONDS = 0.2
# Rescaling takes so many Newton steps on short runs, and then so many on long ones, which are averaged.
_FULL_STEPS, _AVERAGED_STEPS = 16, 24
_LARGEST_STEP, _LEAST_VARIANCE = 1.5, 0.02
# With x = α tr L, the mean size lies between x / (1 + x) and x. Below this, that is closer than a chain would come.
_RARELY_ANY = 0.03


@dataclass(frozen=True)
class ChainSamples:
    """Independent `samples`, each the end of its own run of `steps` steps, and the share of steps that moved."""

    samples: list[Indices]
    chain: str
    steps: int
    acceptance_rate: float
    notes: tuple[str, ...] = ()


def checked_chain(chain: str | None, size: int | None) -> str:
    """`swap` (the default) or `gibbs` for an m-DPP, and `add_delete_swap` for a DPP."""
    law, allowed = ("a DPP", ["add_delete_swap"]) if size is None else ("an m-DPP", ["swap", "gibbs"])
    if chain is not None and chain not in allowed:
        raise InvalidInputError(f"chain is {chain!r}, but {law} is sampled by {' or '.join(allowed)}.")
    return chain or allowed[0]


def chain_cost(n_items: int, dimension: int, size: float, chain: str, steps: int | None, n_samples: int) -> Cost:
    """What `run_chains` costs for samples of `size` items, bar any rescaling."""
    seconds = 1e-3 + 5e-5 * (size + n_samples) + 3 * projection_seconds(n_items, size + 1, dimension)
    seconds += float(n_samples) * (steps or _default_steps(chain, size)) * _step_seconds(chain, size, dimension)
    return Cost(seconds, 64 * n_items + min(40 * n_items * (size + dimension), 8 * BLOCK_BYTES) + 32 * size**2)


def rescaling_cost(n_items: int, dimension: int, size: float) -> Cost:
    """What `Walk.log_scale_for` costs, from the start."""
    return chain_cost(n_items, dimension, size, "swap", _run_length(size), _FULL_STEPS // 4 + _AVERAGED_STEPS)


@one_blas_thread()
def run_chains(
    pool: Pool,
    size: int | None = None,
    expected_size: float | None = None,
    *,
    chain: str | None = None,
    steps: int | None = None,
    n_samples: int = 1,
    rng: Seed = None,
) -> ChainSamples:
    """Samples of the m-DPP (given `size`) or the DPP, as sorted positions. Included items count towards both sizes.

    Each chain leaves the law invariant, and is exact only in the limit of many steps. With m members, setting up costs
    O(n m (d + m)) time and O(n + m²) memory; steps do not depend on n.
    """
    chain, asked = checked_chain(chain, size), expected_size if size is None else size
    if n_samples < 0 or (steps is not None and steps < 1):
        raise InvalidInputError("steps must be 1 or more, and n_samples 0 or more.")
    budget = workspace_budget("Ask for fewer samples, fewer steps, or a smaller size or expected_size.")
    search, n_items = PivotSearch(pool, budget), pool.similarity.n_items
    if asked is None:  # An item is worth adding while its key is above 1, so this stops near the mean size.
        search.extend(n_items, floor=0.0)
    else:
        search.reach("expected_size" if size is None else "size", asked)

    usual, members = _default_steps(chain, len(search.log_keys)), len(search.pivots.positions)
    steps, notes = steps or usual, list(search.pivots.notes())
    cost = chain_cost(n_items, pool.dimension, members, chain, steps, n_samples)
    budget.spend(
        f"Taking {steps:,} steps for each of {n_samples:,} samples of about {members} items", cost.seconds, cost.bytes
    )
    if asked == len(pool.included) or not (walk := Walk(pool, search, chain)).proposal.cumulative.any():
        return ChainSamples([pool.included.copy() for _ in range(n_samples)], chain, 0, 0.0)
    log_scale, key, samples, accepted = 0.0, key_of(rng), [], 0.0
    if expected_size is not None:
        log_scale, note = walk.log_scale_for(expected_size, budget)
        notes.append(note)
    for run in range(n_samples):
        walk.restart()
        accepted += walk.advance(steps, log_scale, new_stream(key, run), "chains", run, n_samples)[0]
        samples.append(np.sort(walk.members.items[: walk.count]))
    if steps < usual:
        notes.append(
            f"{steps:,} steps are fewer than the default of {usual:,}, "
            "so the samples may still resemble the set that every chain starts from."
        )
    return ChainSamples(samples, chain, steps, float(accepted) / max(n_samples, 1), tuple(notes))


class Walk:
    """A chain that starts at the pivots of a search. Building it takes two passes over the items."""

    def __init__(self, pool: Pool, search: PivotSearch, chain: str) -> None:
        self._pool, self._search, self._chain = pool, search, chain
        self.proposal = _proposal(pool, search.pivots)
        self.count = len(search.pivots.positions)
        self.members = room_for(search.pivots.positions, self.count + 1)
        # Each stride builds the inverse afresh, which costs as much as `count` Metropolis steps.
        timely = int(_STRIDE_SECONDS / _step_seconds(chain, self.count, pool.dimension))
        self._stride = max(timely, 1 if chain == "gibbs" else 4 * self.count)

    def restart(self) -> None:
        """Go back to the pivots."""
        self.count = len(self._search.pivots.positions)
        self.members.items[: self.count] = self._search.pivots.positions

    def advance(self, steps: int, log_scale: float, stream: Stream, stage: str, part: int, parts: int) -> Floats:
        """Take `steps` steps under exp(log_scale) L, and report them as one `part` of `stage`.

        Returns the share that moved, and the means of the number of free members and of its square.
        """
        tally, done, fixed, chain = np.zeros(3), 0, len(self._pool.included), list(_SWEEPS).index(self._chain)
        while done < steps:
            report(stage, part * steps + done, parts * steps)
            if self.count == len(self.members.items):
                self.members = room_for(self.members.items, self.count + 8 + self.count // 4)
            state = self._pool.similarity.form, self.proposal, self.members, fixed, self.count
            self.count, taken = take_steps(*state, min(self._stride, steps - done), stream, tally, chain, log_scale)
            done += taken
        return tally / steps

    def log_scale_for(self, expected_size: float, budget: Budget) -> tuple[float, str]:
        """An estimate of the log α that gives `expected_size`, the same every time, and a note with its error.

        The mean size grows with log α at a rate equal to the size's variance, so the chain gives both parts of a Newton
        step. After a few full steps the gain falls as 1 / j (Robbins and Monro), which averages the noise away.
        """
        pool, target = self._pool, expected_size - len(self._pool.included)
        if target < _RARELY_ANY:
            log_trace = log_sum(self._search.pivots.first(len(pool.included)).log_weights_left(pool, budget))
            return _noted(math.log(target) - log_trace, target * target)
        seconds = rescaling_cost(0, pool.dimension, expected_size).seconds
        budget.spend(f"Rescaling the kernel to an expected size of {expected_size:g}", seconds)
        log_scale = math.log(target / math.ceil(target)) - self._search.log_keys[-1]  # The last key is about 1 / α.
        stream, runs, variance, misses = new_stream(0, 0), _FULL_STEPS + _AVERAGED_STEPS, 0.0, []
        for run in range(runs):
            steps, gain = _run_length(target) // (4 if run < _FULL_STEPS else 1), 1 / max(run - _FULL_STEPS + 1, 1)
            _, mean, mean_square = self.advance(steps, log_scale, stream, "rescaling", run, runs).tolist()
            variance += gain * (mean_square - mean * mean - variance)
            newton = (target - mean) / max(variance, _LEAST_VARIANCE * min(target, 1.0))
            log_scale += gain * min(max(newton, -_LARGEST_STEP), _LARGEST_STEP)
            misses.append(mean - target)
        return _noted(log_scale, math.sqrt(np.mean(np.square(misses[_FULL_STEPS:])) / _AVERAGED_STEPS))


def _noted(log_scale: float, error: float) -> tuple[float, str]:
    return log_scale, (
        f"L was multiplied by exp({log_scale:.6g}). That factor is estimated, so the expected size may differ from the "
        f"one asked for by about {error:.2g}."
    )


def _default_steps(chain: str, free: float) -> int:
    """A multiple of m log(100 m), with m the free members and two to spare.

    After m log(100 m) down-up steps each member has been redrawn with probability 0.99. The other chains propose items
    about as often as those are sampled, so they need a constant factor more, whatever n and the qualities are.
    """
    return math.ceil(_SWEEPS[chain] * (free + 2) * math.log(100 * (free + 2)))


def _run_length(size: float) -> int:
    return max(8000, 64 * math.ceil(size))


def _step_seconds(chain: str, size: float, dimension: int) -> float:
    return novelty_seconds(size, dimension) * (2 * size + 4 if chain == "gibbs" else 2)


def _proposal(pool: Pool, pivots: Pivots) -> Proposal:
    free = pivots.positions[len(pool.included) :]
    shape = pool.similarity.n_items, 8 * (len(pivots.positions) + pool.dimension + 1)
    totals = [np.full(len(free) + 1, -np.inf), *map_blocks("weighing", _totals_block, *shape, pool, pivots)]
    log_bounds = np.logaddexp.reduce(totals) + np.log(np.append(np.full(len(free), 2.0 * len(free)), 2.0))
    log_mixture, log_ratios = allocate(shape[:1]), allocate(shape[:1])
    for_blocks("proposing", _mixture_block, *shape, pool, pivots, log_bounds, log_mixture)
    log_ratios[:] = -np.inf
    np.subtract(pool.log_weights, log_mixture, out=log_ratios, where=log_mixture > -np.inf)
    cumulative, log_unit = cumulative_weights(log_mixture, 0.0), 0.0
    if len(free):
        log_unit = float(np.sort(log_ratios[free])[len(free) // 2])
    log_ratios -= log_unit
    ratios = log_mixture  # Its memory serves again.
    ratios[:] = np.nan
    np.exp(log_ratios, out=ratios, where=np.abs(log_ratios) < 300)
    log_total = math.log(cumulative[-1]) if cumulative.any() else 0.0  # A half, if one half of π is empty.
    arrays = map(frozen, (log_ratios, ratios, free, log_bounds - log_unit))
    return Proposal._make((cumulative, *arrays, log_unit + log_total))


def _log_components(start: int, stop: int, pool: Pool, pivots: Pivots) -> Floats:
    """log(w_i v_ia²) for each free pivot a, then log(w_i e_i)."""
    coordinates, novelty = pivots.project(pool.similarity, np.arange(start, stop))
    parts = np.column_stack([pivots.squared_coefficients(coordinates)[:, len(pool.included) :], novelty])
    return log_of(parts) + pool.log_weights[start:stop, None]


def _totals_block(start: int, stop: int, pool: Pool, pivots: Pivots) -> Floats:
    logs = _log_components(start, stop, pool, pivots)
    tops = np.nan_to_num(logs.max(axis=0), neginf=0.0)
    return log_of(np.exp(logs - tops).sum(axis=0)) + tops


def _mixture_block(start: int, stop: int, pool: Pool, pivots: Pivots, log_bounds: Floats, log_mixture: Floats) -> None:
    """An item whose share of π is too small for a float is never proposed, so it may as well have none."""
    logs = _log_components(start, stop, pool, pivots) - np.nan_to_num(log_bounds, neginf=0.0)
    log_mixture[start:stop] = log_of(np.exp(logs, out=logs).sum(axis=1))
