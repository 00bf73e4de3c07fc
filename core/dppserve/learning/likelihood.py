"""The log-likelihood of observed subsets, and its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import log_expit

from dppserve.kernels import Similarity
from dppserve.learning.normalisers import any_size, given_sizes
from dppserve.learning.observations import Checked, Stack, stack_observations
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import report

# A vector of parameters holds log(bandwidth / starting bandwidth), log(sharpness), the repulsion (1 in a DPP), and then
# the coefficients of the design's columns in log q²: a constant first.
BANDWIDTH, SHARPNESS, REPULSION, SCALE = 0, 1, 2, 3

# Added to the diagonal of C, so that the search can pass through settings where it is singular to rounding.
_JITTER = 1e-12
# Of the log bandwidth, for its derivative.
STEP = 1e-6


@dataclass(frozen=True)
class Items:
    """The items that observations name. Their arrays end with a row for a missing item, which row -1 reads.

    log L_ii = offsets + design @ coefficients + sharpness · z.
    """

    similarity: Similarity
    offsets: Floats
    design: Floats

    def widened(self, log_factor: float) -> Similarity:
        """The similarity with its bandwidth multiplied by exp(`log_factor`)."""
        kernel, form = self.similarity.kernel, self.similarity.form
        if not log_factor or kernel is None or kernel.bandwidth is None:
            return self.similarity
        bandwidth = float(np.clip(kernel.bandwidth * float(np.exp(log_factor)), 1e-300, np.finfo(float).max))
        return Similarity.of_checked_features(form.data, replace(kernel, bandwidth=bandwidth), form.rows)


def correlations_among(similarity: Similarity, rows: Indices) -> Floats:
    """C (g, n, n) among each of g lists of `rows`."""
    blocks = similarity.take(rows.ravel()).correlations_among(np.arange(rows.size).reshape(rows.shape))
    np.einsum("gii->gi", blocks)[:] = 1 + _JITTER
    return blocks


class Likelihood:
    """Σ log P(chosen) under a DPP, or with `fixed_size` under the m-DPP of each subset's own size.

    One evaluation costs O(n³ + n² d) for each distinct list of n candidates and scores.
    """

    def __init__(self, items: Items, observations: Sequence[Checked], fixed_size: bool) -> None:
        self.items, self.fixed_size, self.n_observations = items, fixed_size, len(observations)
        self._stacks = stack_observations(observations, fixed_size)
        self._kept: tuple[float, list[Floats]] | None = None

    def __call__(self, parameters: Floats, with_bandwidth: bool = False) -> tuple[float, Floats]:
        """The value and the gradient. The bandwidth's derivative is 0 unless asked for."""
        width, sharpness = float(parameters[BANDWIDTH]), np.exp(parameters[SHARPNESS])
        if self._kept is None or self._kept[0] != width:
            similarity, self._kept = self.items.widened(width), None
            self._kept = width, [correlations_among(similarity, stack.rows) for stack in self._stacks]
        wider = self.items.widened(width + STEP) if with_bandwidth else None
        logits = self.items.offsets + self.items.design @ parameters[SCALE:]
        total, gradient, surplus = 0.0, np.zeros(len(parameters)), np.zeros(len(logits))
        for done, (stack, blocks) in enumerate(zip(self._stacks, self._kept[1], strict=True)):
            report("fitting the kernel", done, len(self._stacks))
            change = None if wider is None else (correlations_among(wider, stack.rows) - blocks) / STEP
            value, excess, slope = self._of_stack(stack, blocks, logits[stack.rows] + sharpness * stack.z, change)
            total += value
            gradient[BANDWIDTH] += slope
            gradient[SHARPNESS] += sharpness * np.vdot(excess, stack.z)
            np.add.at(surplus, stack.rows, excess)
        gradient[SCALE:] = surplus @ self.items.design
        return total, gradient

    def _of_stack(
        self, stack: Stack, blocks: Floats, logits: Floats, change: Floats | None
    ) -> tuple[float, Floats, float]:
        """The log-likelihood, its derivative in each logit, and its derivative as C moves along `change`."""
        if self.fixed_size:
            groups, sizes, repeats = stack.tallies.T
            normaliser = given_sizes(blocks, logits, groups, sizes, repeats.astype(np.float64), change is not None)
        else:
            normaliser = any_size(blocks, logits, stack.repeats, change is not None)
        passed_over = stack.repeats[:, None] - stack.counts
        value = np.vdot(stack.counts, log_expit(normaliser.logits)) + np.vdot(
            passed_over, log_expit(-normaliser.logits)
        )
        slope = 0.0 if change is None or normaliser.slopes is None else -np.vdot(normaliser.slopes, change)
        for groups, chosen in stack.subsets:
            minors = groups[:, None, None], chosen[:, :, None], chosen[:, None, :]
            value += np.linalg.slogdet(blocks[minors])[1].sum()
            if change is not None:
                slope += np.vdot(np.linalg.inv(blocks[minors]), change[minors])
        return float(value - normaliser.total), stack.counts - normaliser.counts, float(slope)
