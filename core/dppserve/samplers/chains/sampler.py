"""Samples from Markov chains: where they start, how long they run and what they report."""

import math
from dataclasses import dataclass

from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels import Similarity
from dppserve.kernels.novelty.pivot_search import PivotSearch
from dppserve.kernels.novelty.pivots import projection_seconds
from dppserve.kernels.novelty.pool import Pool
from dppserve.runtime.arrays import Floats, Indices, Seed
from dppserve.runtime.blocks import BLOCK_BYTES
from dppserve.runtime.cost import Cost, workspace_budget
from dppserve.runtime.streams import key_of, new_stream
from dppserve.runtime.threads import one_blas_thread
from dppserve.samplers.chains.walk import Walk, estimate_log_scale, rescaling_steps, step_seconds

# Default steps of each chain, in units of m log(100 m).
_SWEEPS = {"swap": 8, "gibbs": 2, "add_delete_swap": 16}
CHAINS = tuple(_SWEEPS)
_ADVICE = "Ask for fewer samples, fewer steps, or a smaller size or expected_size."


@dataclass(frozen=True)
class ChainSamples:
    """Independent `samples`, each the end of its own run of `steps` steps, and the share of steps that moved."""

    samples: list[Indices]
    chain: str
    steps: int
    acceptance_rate: float
    notes: tuple[str, ...] = ()


@one_blas_thread()
def run_chains(
    similarity: Similarity,
    log_quality: Floats | None = None,
    *,
    size: int | None = None,
    expected_size: float | None = None,
    chain: str | None = None,
    steps: int | None = None,
    n_samples: int = 1,
    include: ArrayLike = (),
    exclude: ArrayLike = (),
    rng: Seed = None,
) -> ChainSamples:
    """Approximate samples of the m-DPP (given `size`) or the DPP of L_ij = q_i S_ij q_j, as sorted positions.

    `chain` is `swap` (the default) or `gibbs` for an m-DPP, and `add_delete_swap` for a DPP. Each leaves the law
    invariant, and is exact only in the limit of many steps. Included items count towards both sizes. With m members,
    setting up costs O(n m (d + m)) time and O(n + m²) memory; steps do not depend on n.
    """
    chain = _checked_chain(chain, size)
    if n_samples < 0 or (steps is not None and steps < 1):
        raise InvalidInputError("steps must be 1 or more, and n_samples 0 or more.")
    budget = workspace_budget(_ADVICE)
    pool = Pool.of(similarity, log_quality, include, exclude)
    search = PivotSearch(pool, budget)
    name, asked = ("size", size) if size is not None else ("expected_size", expected_size)
    places = None if asked is None else pool.free_places(asked, name)
    if asked is None:
        # An item is worth adding while w novelty exceeds an exponential variable, so this stops near the mean size.
        search.extend(similarity.n_items, floor=0.0)
    else:
        search.reach(name, asked)

    free, members = len(search.log_keys), len(search.pivots.positions)
    steps, notes = steps or default_steps(chain, free), list(search.pivots.notes())
    work = float(n_samples) * steps + (rescaling_steps(free) if expected_size is not None else 0)
    cost = _cost(similarity.n_items, pool.dimension, members, chain, work, n_samples)
    budget.spend(
        f"Taking {steps:,} steps for each of {n_samples:,} samples of about {members} items", cost.seconds, cost.bytes
    )
    walk = None if places == 0 else Walk(pool, search.pivots, chain)
    if walk is None or not walk.can_move:
        return ChainSamples([pool.included.copy() for _ in range(n_samples)], chain, 0, 0.0)

    log_scale = 0.0
    if places and size is None:
        log_scale, note = estimate_log_scale(pool, search, walk, places, budget)
        notes.append(note)
    key, samples, accepted = key_of(rng), [], 0
    for run in range(n_samples):
        walk.restart()
        accepted += walk.advance(steps, log_scale, new_stream(key, run), "chains", run, n_samples).accepted
        samples.append(walk.sample())
    if steps < default_steps(chain, free):
        notes.append(
            f"{steps:,} steps are fewer than the default of {default_steps(chain, free):,}, "
            "so the samples may still resemble the set that every chain starts from."
        )
    return ChainSamples(samples, chain, steps, accepted / max(n_samples * steps, 1), tuple(notes))


def default_steps(chain: str, free: float) -> int:
    """A multiple of m log(100 m), with m the free members and two to spare.

    After m log(100 m) down-up steps each member has been redrawn with probability 0.99. The other chains propose items
    about as often as those are sampled, so they need a constant factor more, whatever n and the qualities are.
    """
    return math.ceil(_SWEEPS[chain] * (free + 2) * math.log(100 * (free + 2)))


def chain_cost(
    n_items: int,
    dimension: int,
    *,
    size: int | None = None,
    expected_size: float | None = None,
    chain: str | None = None,
    steps: int | None = None,
    n_samples: int = 1,
) -> Cost:
    """What `run_chains` costs. `dimension` is 1 for a given matrix.

    With neither size, the samples are taken to hold min(n / 2, 200) items; the workspace bounds the true cost.
    """
    chain = _checked_chain(chain, size)
    asked = size if size is not None else expected_size
    members = min(n_items / 2, 200) if asked is None else min(max(asked, 0), n_items)
    work = float(n_samples) * (steps or default_steps(chain, members))
    work += rescaling_steps(members) if expected_size is not None else 0
    return _cost(n_items, dimension, members, chain, work, n_samples)


def _cost(n_items: int, dimension: int, members: float, chain: str, steps: float, n_samples: int) -> Cost:
    setting_up = 1e-3 + 5e-5 * members + 3 * projection_seconds(n_items, members + 1, dimension)
    seconds = setting_up + 5e-5 * n_samples + steps * step_seconds(chain, members, dimension)
    return Cost(seconds, 64 * n_items + min(40 * n_items * (members + dimension), 8 * BLOCK_BYTES) + 32 * members**2)


def _checked_chain(chain: str | None, size: int | None) -> str:
    law, allowed = ("a DPP", CHAINS[2:]) if size is None else ("an m-DPP", CHAINS[:2])
    if chain is not None and chain not in allowed:
        raise InvalidInputError(f"chain is {chain!r}, but {law} is sampled by {' or '.join(allowed)}.")
    return chain or allowed[0]
