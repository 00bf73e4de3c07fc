"""Ordered pivotal sampling: the projection DPP with any given diagonal.

Lay the items end to end, each as long as its probability. The whole numbers cut that line into strata, and a draw
takes one item from each. An item that lies across a cut belongs to both strata, and is taken by at most one. This is
Deville's systematic design, whose law is that of ordered pivotal sampling: P(S ⊆ X) = det K_S for a projection K.
"""

import numpy as np

from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiled import compiled


def capped_probabilities(sensitivities: Floats, size: int, out: Floats) -> None:
    """Write min(1, c σ_i) into `out`, with c such that they sum to `size`. Costs O(n + size log size).

    More than `size` sensitivities must be above 0.
    """
    np.divide(sensitivities, sensitivities.max(), out=out)
    total = out.sum()
    if total >= size:
        out *= size / total
        return
    out.partition(len(out) - size)
    largest = np.sort(out[-size:])
    # With the j + 1 smallest of these left to chance, they share j + 1 places with all the smaller items.
    shared = (out[:-size].sum() + np.cumsum(largest)) / np.arange(1, size + 1)
    level = shared[np.flatnonzero(largest <= shared)[-1]]
    np.divide(sensitivities, sensitivities.max(), out=out)
    np.minimum(out, level, out=out)
    out /= level


@compiled
def draw_positions(ends: Floats, cuts: Indices, uniforms: Floats, out: Indices) -> None:
    """Fill `out` (draws, m) with increasing positions on the line, from `uniforms` (draws, m). Exact, O(m log(n / m)).

    Item i covers [ends[i - 1], ends[i]); `cuts[k]` (m + 1,) is the item that covers k, or the last item for k = m.
    """
    for draw in range(out.shape[0]):
        taken = -1
        for stratum in range(out.shape[1]):
            low, high = cuts[stratum], cuts[stratum + 1]
            before = stratum - ends[low - 1] if low > 0 else 0.0
            inside = ends[low] - stratum
            chance = 0.0 if taken == low else inside / (1.0 - before)
            uniform = uniforms[draw, stratum]
            if uniform >= chance:
                point = ends[low] + (1.0 - inside) * (uniform - chance) / (1.0 - chance)
                low = min(low + 1, high)
                while low < high:
                    middle = (low + high) // 2
                    if ends[middle] > point:
                        high = middle
                    else:
                        low = middle + 1
            taken = low
            out[draw, stratum] = taken
