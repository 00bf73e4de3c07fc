"""The fixed distribution π from which chains propose items: a stand-in for the inclusion probabilities.

Write item i as Σ_a v_ia (pivot a) plus a part of squared length e_i outside the pivots' span. π is a mixture: half is
proportional to w_i e_i, and the other half is shared by the free pivots, each proportional to w_i v_ia². So every pivot
has its possible replacements proposed as often as any other, however rare they are or low their quality is. By the
Cauchy-Schwarz inequality, for every set Y that holds the included items,

    w_i novelty(i | Y) <= π_i (b_0 + Σ_a b_a novelty(pivot a | Y)),

where b is each component's total over the items, divided by its share of the mixture.
"""

from typing import NamedTuple

import numpy as np

from dppserve.kernels import Similarity
from dppserve.kernels.entries import Form
from dppserve.kernels.novelty.pivots import Pivots, log_or_minus_infinity
from dppserve.kernels.novelty.pool import Pool, cumulative_weights
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import allocate, for_blocks, map_blocks


class Proposal(NamedTuple):
    """`cumulative` sums of π and `log_ratios` = log(w / π), each (n,); the free `pivots`; log b, with b_0 last.

    w and b are in units of exp(log_unit), a typical pivot's w / π.
    """

    cumulative: Floats
    log_ratios: Floats
    pivots: Indices
    log_bounds: Floats
    log_unit: float


def build_proposal(pool: Pool, pivots: Pivots) -> Proposal:
    """π for these pivots, from two passes over the items: O(n k (d + k)) time and O(n) memory."""
    free = pivots.positions[len(pool.included) :]
    shape = pool.similarity.n_items, 8 * (len(pivots.positions) + pool.dimension + 1)
    arguments = pool.similarity.form, pivots, pool.log_weights, len(pool.included)
    log_totals = np.full(len(free) + 1, -np.inf)
    for block in map_blocks("weighing", _totals_block, *shape, *arguments):
        log_totals = np.logaddexp(log_totals, block)
    log_bounds = log_totals + np.log(np.append(np.full(len(free), 2.0 * len(free)), 2.0))
    log_mixture, log_ratios = allocate(shape[:1]), allocate(shape[:1])
    for_blocks("proposing", _mixture_block, *shape, *arguments, log_bounds, log_mixture)
    cumulative = cumulative_weights(log_mixture, 0.0)

    # π sums to a half when one half of the mixture is empty.
    log_total = np.log(cumulative[-1]) if cumulative.any() else 0.0
    log_ratios[:] = -np.inf
    np.subtract(pool.log_weights, log_mixture, out=log_ratios, where=log_mixture > -np.inf)
    log_ratios += log_total
    log_unit = float(np.sort(log_ratios[free])[len(free) // 2]) if len(free) else 0.0
    log_ratios -= log_unit
    log_bounds += log_total - log_unit
    return Proposal(cumulative, frozen(log_ratios), frozen(free), frozen(log_bounds), log_unit)


def _log_components(start: int, stop: int, form: Form, pivots: Pivots, log_weights: Floats, n_included: int) -> Floats:
    """log(w_i v_ia²) for each free pivot a, then log(w_i e_i)."""
    coordinates, novelty = pivots.project(Similarity(form), np.arange(start, stop))
    parts = np.column_stack([np.square(pivots.coefficients(coordinates)[:, n_included:]), novelty])
    return log_or_minus_infinity(parts) + log_weights[start:stop, None]


def _totals_block(start: int, stop: int, form: Form, pivots: Pivots, log_weights: Floats, n_included: int) -> Floats:
    return _log_sum(_log_components(start, stop, form, pivots, log_weights, n_included), axis=0)


def _mixture_block(
    start: int,
    stop: int,
    form: Form,
    pivots: Pivots,
    log_weights: Floats,
    n_included: int,
    log_bounds: Floats,
    log_mixture: Floats,
) -> None:
    components = _log_components(start, stop, form, pivots, log_weights, n_included)
    log_mixture[start:stop] = _log_sum(components - np.where(log_bounds > -np.inf, log_bounds, 0.0), axis=1)


def _log_sum(logs: Floats, axis: int) -> Floats:
    """SciPy's `logsumexp`, at a fraction of its cost. Overwrites `logs`."""
    top = np.nan_to_num(logs.max(axis=axis, keepdims=True), neginf=0.0)
    logs -= top
    return log_or_minus_infinity(np.exp(logs, out=logs).sum(axis=axis)) + top.squeeze(axis)
