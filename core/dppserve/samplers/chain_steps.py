"""The steps of each Markov chain, compiled.

The current set X is held with C_X and its inverse M, which each move updates in O(k²). An item with correlations c to
the members has coefficients v = M c and novelty 1 - c·v. Putting it in the place of member a multiplies the
determinant by novelty M_aa + v_a².

**Gibbs**, for an m-DPP. A uniform member leaves, and an item enters the remaining set Y in proportion to
w_i novelty(i | Y). That is drawn exactly, by rejection under the bound in `chains`, so a step never scans the items.

**Metropolis-Hastings**: swaps for an m-DPP, and additions and deletions besides for a DPP.
With h = w / π and k free members, an item b proposed from π is
  added    with probability min(1, h_b novelty_b / (k + 1)); or
  swapped  for member a, drawn in proportion to r_a = (h_b / h_a) det C_{X-a+b} / det C_X, with probability
           min(1, R / (R - r_a + 1)), where R = Σ r_a. One product gives every r_a, so b finds a member it can replace.
A uniform member a is deleted with probability min(1, k M_aa / h_a). Each move is in detailed balance with det L_X.
"""

import math
from typing import NamedTuple

import numpy as np

from dppserve.kernels.entries import Form, correlation, length
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import inlined, lean, lean_vectorised
from dppserve.runtime.streams import Stream, uniform
from dppserve.samplers.pivots import SURELY_NOVEL, rounding
from dppserve.samplers.route import draw_index

SWAP, GIBBS, ADD_DELETE_SWAP = range(3)

# Up to this trace, M c is accurate to about ten digits.
_WELL_CONDITIONED = 1e4
# M is built afresh once its trace has fallen by this factor, which leaves the errors of its larger past.
_CANCELLED = 1e-3
# Ratios are capped at e^600, which only a state of probability e^-600 could notice.
_LOG_CAP = 600.0
# After this many proposals a member, the set stays as it was. The chance of that depends on Y alone, which keeps the
# chain reversible.
_PATIENCE = 100


class Proposal(NamedTuple):
    """The `cumulative` sums of π; log h, and h itself or NaN if that is extreme; the free `pivots`; log b, b_0 last.

    h and b are in units of exp(log_unit), a typical pivot's h.
    """

    cumulative: Floats
    log_ratios: Floats
    ratios: Floats
    pivots: Indices
    log_bounds: Floats
    log_unit: float


class Members(NamedTuple):
    """Room for a set. The slot after the last member holds the item last measured, with its c in `block`.

    `coefficients` is that item's v, and `traces` holds tr M and its largest value since M was built.
    """

    items: Indices
    lengths: Floats
    block: Floats
    inverse: Floats
    coefficients: Floats
    work: Floats
    traces: Floats


def room_for(items: Indices, capacity: int) -> Members:
    """`capacity` slots, the first of which hold `items`. The first step computes the rest."""
    square = capacity, capacity
    padded = np.pad(items, (0, capacity - len(items)))
    vectors = np.zeros(capacity), np.zeros((2, capacity)), np.zeros(2)
    return Members(padded, np.zeros(capacity), np.zeros(square), np.zeros(square), *vectors)


@lean
def take_steps(
    form: Form,
    proposal: Proposal,
    members: Members,
    fixed: int,
    count: int,
    steps: int,
    stream: Stream,
    tally: Floats,
    chain: int,
    log_scale: float,
) -> tuple[int, int]:
    """Advance `count` members, whose first `fixed` stay, by the `chain` with that number, under exp(log_scale) L.

    Returns the new count and the steps taken, which are fewer if the set has filled its room. `tally` gains the moves,
    and the sums over the steps of the number of free members and of its square.
    """
    log_ratios, items, log_scale = proposal.log_ratios, members.items, log_scale + proposal.log_unit
    _rebuild(form, members, count)
    for step in range(steps):
        if count == len(items):
            return count, step
        free, novelty = count - fixed, 0.0
        tally[1] += free
        tally[2] += free * free
        kind = 3 * uniform(stream) if chain == ADD_DELETE_SWAP else 2.0  # Below 1 deletes, and below 2 adds.
        if chain == GIBBS:
            slot, novelty = _gibbs_slot(form, proposal, members, fixed, count, stream)
        elif kind < 1:
            slot = fixed + int(uniform(stream) * free)
            least = uniform(stream) * _exp(log_ratios[items[slot]] + log_scale) if free else np.inf
            slot = slot if least < free * members.inverse[slot, slot] else -1
        else:
            item = draw_index(proposal.cumulative, uniform(stream))
            least = uniform(stream) * (free + 1) * _exp(-log_ratios[item] - log_scale) if kind < 2 else 0.0
            hopeless = least >= 1.0
            for a in range(count):
                hopeless |= items[a] == item
            if hopeless:
                continue
            novelty, noise = _measure(form, members, count, item)
            slot = count if novelty > least else -1
            if kind >= 2:
                slot = _swap_slot(proposal, members, fixed, count, novelty, noise, stream)
        if slot >= 0:
            count = _move(form, members, count, slot, kind >= 1, novelty)
            tally[0] += 1
    return count, steps


@inlined
def _gibbs_slot(
    form: Form, proposal: Proposal, members: Members, fixed: int, count: int, stream: Stream
) -> tuple[int, float]:
    """The slot that the measured item takes, or -1 if the set stays; and its novelty. Takes O(k) novelties."""
    slot = fixed + int(uniform(stream) * (count - fixed))
    own = members.inverse[slot, slot]  # An item's novelty beside Y is its exchange ratio over this.
    log_bound = proposal.log_bounds[-1]
    for a in range(len(proposal.pivots)):
        novelty, noise = _measure(form, members, count, proposal.pivots[a])
        ratio = _exchange_ratio(members, slot, novelty, noise)
        if ratio > 0.0:
            log_bound = np.logaddexp(log_bound, proposal.log_bounds[a] + math.log(ratio / own))
    for _ in range(_PATIENCE * (count - fixed + 1)):
        item = draw_index(proposal.cumulative, uniform(stream))
        least = uniform(stream) * math.exp(log_bound - proposal.log_ratios[item])
        if least < 1.0:
            novelty, noise = _measure(form, members, count, item)
            if _exchange_ratio(members, slot, novelty, noise) > least * own:
                return (slot if item != members.items[slot] else -1), novelty
    return -1, 0.0


@inlined
def _swap_slot(
    proposal: Proposal, members: Members, fixed: int, count: int, novelty: float, noise: float, stream: Stream
) -> int:
    """The slot that the measured item takes, or -1 if the swap is rejected."""
    items, sums, everyone = members.items, members.work[0], 0.0
    own = proposal.ratios[items[count]]
    for a in range(fixed, count):
        odds = own / proposal.ratios[items[a]]
        if math.isnan(odds):
            odds = _exp(proposal.log_ratios[items[count]] - proposal.log_ratios[items[a]])
        everyone += odds * _exchange_ratio(members, a, novelty, noise)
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
def _multiply(matrix: Floats, vector: Floats, count: int, out: Floats) -> float:
    """out = matrix vector; returns vector · out."""
    form = 0.0
    for a in range(count):
        total = 0.0
        for b in range(count):
            total += matrix[a, b] * vector[b]
        out[a] = total
        form += total * vector[a]
    return form


@lean_vectorised
def _measure(form: Form, members: Members, count: int, item: int) -> tuple[float, float]:
    """The item's novelty, and the most that rounding could give it, in O(k d + k²). A novelty within that is 0."""
    entries, coefficients, own = members.block[count], members.coefficients, length(form, item)
    members.items[count], members.lengths[count] = item, own
    for a in range(count):
        entries[a] = correlation(form, item, members.items[a], own, members.lengths[a])
    novelty = 1.0 - _multiply(members.inverse, entries, count, coefficients)
    if novelty < SURELY_NOVEL or members.traces[0] > _WELL_CONDITIONED:
        novelty = _refine(members, count)
    square = 0.0
    for a in range(count):
        square += coefficients[a] * coefficients[a]
    noise = rounding(square)
    return (novelty if novelty > noise else 0.0), noise


@lean_vectorised
def _refine(members: Members, count: int) -> float:
    """Refine v against C_X. The novelty 1 - 2 c·v + v·C v then is as accurate as a fresh Cholesky factor's."""
    entries, coefficients, miss, step = members.block[count], members.coefficients, members.work[0], members.work[1]
    novelty = 0.0
    for _ in range(4):
        _multiply(members.block, coefficients, count, miss)
        novelty = 1.0
        for a in range(count):
            miss[a] = entries[a] - miss[a]
            novelty -= coefficients[a] * (entries[a] + miss[a])
        gain = _multiply(members.inverse, miss, count, step)
        novelty -= gain
        for a in range(count):
            coefficients[a] += step[a]
        if abs(gain) < 1e-17:
            break
    return novelty


@inlined
def _exchange_ratio(members: Members, slot: int, novelty: float, noise: float) -> float:
    """det C with the measured item in `slot`, over det C_X; 0 if that set is singular."""
    own, coefficient = members.inverse[slot, slot], members.coefficients[slot]
    ratio = novelty * own + coefficient * coefficient
    return ratio if ratio > noise * own else 0.0


@lean_vectorised
def _update(members: Members, count: int, slot: int, enters: bool, novelty: float) -> None:
    """Empty `slot`, unless it is the one after the last member, and put the measured item there if it `enters`."""
    items, lengths, block, inverse, entering, work, traces = members
    leaving, loss, share = work[0], 0.0, 0.0
    for a in range(count):
        leaving[a] = inverse[slot, a] if slot < count else 0.0
    if slot < count:
        loss = 1.0 / leaving[slot]
        share = entering[slot] * loss
        novelty += entering[slot] * share
    gain = 1.0 / novelty if enters else 0.0
    for a in range(count):
        entering[a] = entering[a] - share * leaving[a] if enters else 0.0
    for a in range(count):
        up, down = gain * entering[a], loss * leaving[a]
        for b in range(count):
            inverse[a, b] += up * entering[b] - down * leaving[b]

    # Without an entering item, the last member fills the gap.
    source = count if enters else count - 1
    items[slot], lengths[slot] = items[source], lengths[source]
    trace = corner = gain if enters else inverse[source, source]
    for a in range(source):
        if a != slot:
            block[slot, a] = block[a, slot] = block[source, a]
            inverse[slot, a] = inverse[a, slot] = -gain * entering[a] if enters else inverse[source, a]
            trace += inverse[a, a]
    block[slot, slot], inverse[slot, slot] = 1.0, corner
    traces[0], traces[1] = trace, max(trace, traces[1])


@lean
def _rebuild(form: Form, members: Members, count: int) -> None:
    """Compute everything from the first `count` items, in O(k² d + k³)."""
    members.traces[0] = members.traces[1] = 0.0
    for slot in range(count):
        novelty, noise = _measure(form, members, slot, members.items[slot])
        _update(members, slot, slot, count > 0, max(novelty, noise))


@lean
def _move(form: Form, members: Members, count: int, slot: int, enters: bool, novelty: float) -> int:
    """Add (`slot` is `count`), swap or delete (nothing `enters`), and return the new count."""
    _update(members, count, slot, enters, novelty)
    count += enters - (slot < count)
    if not members.traces[0] >= _CANCELLED * members.traces[1]:
        _rebuild(form, members, count)
    return count
