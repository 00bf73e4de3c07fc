"""Which eigenvectors a sample uses. Every DPP and m-DPP is a mixture of projection DPPs over such sets J.

Under the DPP of αL, eigenvector j is in J independently with p_j = αλ_j / (1 + αλ_j). The m-DPP is that law given
|J| = m, for any α. At the α that makes E|J| = m the event is likely, so nothing overflows at any scale of L.
"""

import math

import numpy as np

from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.compiling import compiled
from dppserve.runtime.streams import Stream, uniform

ANY_SIZE = -1


@compiled
def logistic(logits: Floats, shift: float) -> Floats:
    """1 / (1 + exp(-logits - shift)), with full relative accuracy in the lower tail."""
    result = np.empty(len(logits))
    for j in range(len(logits)):
        result[j] = 1.0 / (1.0 + math.exp(-logits[j] - shift))
    return result


@compiled
def log_scale_for(log_values: Floats, expected: float) -> float:
    """log α with Σ p_j = `expected`, for falling `log_values`, by safeguarded Newton steps. ±inf at the two ends."""
    rank = len(log_values)
    if expected <= 0:
        return -np.inf
    if expected >= rank:
        return np.inf
    whole = int(expected)
    low, high = -log_values[0] - 800.0, -log_values[-1] + 800.0
    shift = -log_values[whole] if expected > whole else -0.5 * (log_values[whole - 1] + log_values[whole])
    for _ in range(200):
        gained, lost, slope = 0.0, expected - whole, 0.0  # kept apart, so that neither cancels against 1
        for j in range(rank):
            logit = log_values[j] + shift
            share = 1.0 / (1.0 + math.exp(logit if j < whole else -logit))
            slope += share * (1.0 - share)
            if j < whole:
                lost += share
            else:
                gained += share
        if abs(gained - lost) <= 1e-13 * lost or high - low <= 1e-15 * abs(shift):
            break
        low, high = (low, shift) if gained > lost else (shift, high)
        step = shift - math.log(gained / lost) * 0.5 * (gained + lost) / slope
        shift = step if low < step < high else 0.5 * (low + high)
    return shift


@compiled
def select(chances: Floats, size: int, stream: Stream, chosen: Indices) -> int:
    """Write J into `chosen` and return its size. Redraws until that is `size`: O(√size) times at the right α."""
    while True:
        count = 0
        for j in range(len(chances)):
            chosen[count] = j
            count += uniform(stream) < chances[j]
        if size in (ANY_SIZE, count):
            return count


@compiled
def _count_table(chances: Floats, misses: Floats, size: int) -> Floats:
    """table[j, k] = P(exactly k of the first j eigenvectors are in J)."""
    table = np.zeros((len(chances) + 1, size + 1))
    table[0, 0] = 1.0
    for j in range(len(chances)):
        before, after = table[j], table[j + 1]
        after[0] = before[0] * misses[j]
        for k in range(1, size + 1):
            value = before[k] * misses[j] + before[k - 1] * chances[j]
            after[k] = value if value > 1e-300 else 0.0  # subnormal numbers are slow
    return table


def fixed_size_chances(log_values: Floats, size: int) -> Floats:
    """P(j ∈ J) under the m-DPP, exact, from forward and backward tables in O(r m)."""
    shift = log_scale_for(log_values, float(size))
    chances, misses = logistic(log_values, shift), logistic(frozen(-log_values), -shift)
    forward = _count_table(chances, misses, size)
    backward = _count_table(chances[::-1].copy(), misses[::-1].copy(), size)[::-1]
    others = np.einsum("jk,jk->j", forward[:-1, :size], backward[1:, :size][:, ::-1])
    return chances * others / forward[-1, size]


def log_elementary(log_values: Floats, size: int) -> float:
    """log e_m(λ), the m-DPP's normaliser, in O(r m); -inf above the rank."""
    if size == 0 or size >= len(log_values):
        return float(log_values[:size].sum()) if size <= len(log_values) else -math.inf
    shift = log_scale_for(log_values, float(size))
    chance = _count_table(logistic(log_values, shift), logistic(frozen(-log_values), -shift), size)[-1, size]
    logits = log_values + shift
    rest = np.logaddexp(0, -logits[:size]).sum() + np.logaddexp(0, logits[size:]).sum()
    return float(log_values[:size].sum() + rest + math.log(chance))
