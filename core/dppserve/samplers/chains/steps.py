"""The steps of each chain, compiled.

**Gibbs**, for an m-DPP. A uniform member leaves, and an item enters the remaining set Y in proportion to
w_i novelty(i | Y). That is drawn exactly, by rejection under the bound in `proposal`, so a step never scans the items.

**Metropolis-Hastings**: swaps for an m-DPP, and additions and deletions besides for a DPP.
With h = w / π, M = C_X⁻¹ and k free members, an item b proposed from π is
  added    with probability min(1, h_b novelty_b / (k + 1)); or
  swapped  for member a, drawn in proportion to r_a = (h_b / h_a) det C_{X-a+b} / det C_X, with probability
           min(1, R / (R - r_a + 1)), where R = Σ r_a. One product gives every r_a, so b finds a member it can replace.
A uniform member a is deleted with probability min(1, k M_aa / h_a). Each move is in detailed balance with det L_X.
"""

import math

import numpy as np

from dppserve.kernels.entries import Form
from dppserve.kernels.novelty.pool import draw_index
from dppserve.runtime.arrays import Floats
from dppserve.runtime.compiling import inlined, lean
from dppserve.runtime.streams import Stream, uniform
from dppserve.samplers.chains.members import Members, exchange_ratio, measure, move, rebuild
from dppserve.samplers.chains.proposal import Proposal

# Ratios are capped at e^600, which only a state of probability e^-600 could notice.
_LOG_CAP = 600.0
# After this many proposals a member, the set stays as it was. The chance of that depends on Y alone, which keeps the
# chain reversible.
_PATIENCE = 100


@lean
def gibbs_steps(
    form: Form, proposal: Proposal, members: Members, fixed: int, count: int, steps: int, stream: Stream
) -> int:
    """Advance `count` members, whose first `fixed` stay, and return how many steps changed the set.

    A step takes O(k) novelties, O(k² d + k³) in all.
    """
    rebuild(form, members, count)
    changed = 0
    for _ in range(steps):
        slot = fixed + int(uniform(stream) * (count - fixed))
        own = members.inverse[slot, slot]  # an item's novelty against Y is its exchange ratio over this

        log_bound = proposal.log_bounds[-1]
        for a in range(len(proposal.pivots)):
            novelty, noise = measure(form, members, count, proposal.pivots[a])
            ratio = exchange_ratio(members, slot, novelty, noise)
            if ratio > 0.0:
                log_bound = np.logaddexp(log_bound, proposal.log_bounds[a] + math.log(ratio / own))

        for _ in range(_PATIENCE * (count - fixed + 1)):
            item = draw_index(proposal.cumulative, uniform(stream))
            least = uniform(stream) * math.exp(log_bound - proposal.log_ratios[item])
            if not least < 1.0:
                continue
            novelty, noise = measure(form, members, count, item)
            if exchange_ratio(members, slot, novelty, noise) > least * own:
                differs = item != members.items[slot]
                if differs:
                    move(form, members, count, slot, differs, novelty)
                    changed += 1
                break
    return changed


@lean
def metropolis_steps(
    form: Form,
    proposal: Proposal,
    members: Members,
    fixed: int,
    count: int,
    steps: int,
    stream: Stream,
    resizes: bool,
    log_scale: float,
    lightness: Floats,
) -> tuple[int, int, int, float, float]:
    """Advance `count` members, whose first `fixed` stay, under exp(log_scale) L. A step is O(k d + k²).

    `lightness` is room for each member's 1 / h. Returns the new count, the steps taken (fewer if the set has filled its
    room), the moves accepted, and the sums over the steps of the number of free members and of its square.
    """
    log_ratios, items, log_scale = proposal.log_ratios, members.items, log_scale + proposal.log_unit
    rebuild(form, members, count)
    for a in range(fixed, count):
        lightness[a] = _exp_or_nan(-log_ratios[items[a]])
    accepted, total, squares = 0, 0.0, 0.0
    for step in range(steps):
        if count == len(items):
            return count, step, accepted, total, squares
        free = count - fixed
        total += free
        squares += free * free

        kind = 3 * uniform(stream) if resizes else 2.0
        if kind < 1:
            slot = fixed + int(uniform(stream) * free)
            if (
                free
                and uniform(stream) * _exp(log_ratios[items[slot]] + log_scale) < free * members.inverse[slot, slot]
            ):
                count = move(form, members, count, slot, kind >= 1, 0.0)
                lightness[slot] = lightness[count]
                accepted += 1
            continue

        item = draw_index(proposal.cumulative, uniform(stream))
        least = uniform(stream) * (free + 1) * _exp(-log_ratios[item] - log_scale) if kind < 2 else 0.0
        taken = least >= 1.0
        for a in range(count):
            taken |= items[a] == item
        if taken:
            continue
        novelty, noise = measure(form, members, count, item)
        heaviness = _exp_or_nan(log_ratios[item])
        if kind < 2:
            slot = count if novelty > least else -1
        else:
            slot = _swap_slot(members, fixed, count, novelty, noise, heaviness, lightness, log_ratios, stream)
        if slot >= 0:
            count = move(form, members, count, slot, kind >= 1, novelty)
            lightness[slot] = 1.0 / heaviness
            accepted += 1
    return count, steps, accepted, total, squares


@inlined
def _swap_slot(
    members: Members,
    fixed: int,
    count: int,
    novelty: float,
    noise: float,
    heaviness: float,
    lightness: Floats,
    log_ratios: Floats,
    stream: Stream,
) -> int:
    """The slot that the measured item takes, or -1 if the swap is rejected."""
    items, sums, everyone = members.items, members.work[0], 0.0
    for a in range(fixed, count):
        odds = heaviness * lightness[a]
        if math.isnan(odds):
            odds = _exp(log_ratios[items[count]] - log_ratios[items[a]])
        everyone += odds * exchange_ratio(members, a, novelty, noise)
        sums[a] = everyone
    if not everyone > 0.0:
        return -1
    slot = fixed + draw_index(sums[fixed:count], uniform(stream))
    chosen = sums[slot] - (sums[slot - 1] if slot > fixed else 0.0)
    return slot if uniform(stream) * (everyone - chosen + 1.0) < everyone else -1


@inlined
def _exp(log_ratio: float) -> float:
    return math.exp(min(log_ratio, _LOG_CAP))


@inlined
def _exp_or_nan(log_ratio: float) -> float:
    """NaN sends a ratio too far from 1 back to its logarithm."""
    return math.exp(log_ratio) if abs(log_ratio) < _LOG_CAP / 2 else math.nan
