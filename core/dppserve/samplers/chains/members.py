"""A chain's current set X, with C_X and its inverse M, which each move updates in O(k²). Compiled.

An item with correlations c to the members has coefficients v = M c and novelty 1 - c·v = det C_{X+i} / det C_X. Putting
it in the place of member a multiplies the determinant by novelty M_aa + v_a². Where M is large or the novelty small,
v is refined against C_X itself, which makes it as accurate as a fresh Cholesky factor would.
"""

from typing import NamedTuple

import numpy as np

from dppserve.kernels.entries import Form, correlation, length
from dppserve.kernels.novelty.pivots import SURELY_NOVEL, rounding
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import inlined, lean, lean_vectorised

# Up to this trace, M c is accurate to about ten digits.
_WELL_CONDITIONED = 1e4
# M is built afresh once its trace has fallen by this factor, which leaves the errors of its larger past.
_CANCELLED = 1e-3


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
    """`capacity` slots, the first of which hold `items`. `rebuild` makes them a set."""
    square = capacity, capacity
    padded = np.pad(items, (0, capacity - len(items)))
    vectors = np.zeros(capacity), np.zeros((2, capacity)), np.zeros(2)
    return Members(padded, np.zeros(capacity), np.zeros(square), np.zeros(square), *vectors)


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
def measure(form: Form, members: Members, count: int, item: int) -> tuple[float, float]:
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
    """Improve v, and return the novelty as 1 - 2 c·v + v·C v, whose error is of second order in that of v."""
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
def exchange_ratio(members: Members, slot: int, novelty: float, noise: float) -> float:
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
def rebuild(form: Form, members: Members, count: int) -> None:
    """Compute everything from the first `count` items, in O(k² d + k³)."""
    members.traces[0] = members.traces[1] = 0.0
    for slot in range(count):
        novelty, noise = measure(form, members, slot, members.items[slot])
        _update(members, slot, slot, count > 0, max(novelty, noise))


@lean
def move(form: Form, members: Members, count: int, slot: int, enters: bool, novelty: float) -> int:
    """Add (`slot` is `count`), swap or delete (nothing `enters`), and return the new count."""
    _update(members, count, slot, enters, novelty)
    count += enters - (slot < count)
    if not members.traces[0] >= _CANCELLED * members.traces[1]:
        rebuild(form, members, count)
    return count
