"""How well some settings explain the observed subsets, and the gradient of that.

A DPP fixes the strength of repulsion, so it can explain careless clicks only by making scores count for little.
`SwapLikelihood` leaves that strength free.
"""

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
# The novelty of an exact copy, so that choosing one is unlikely and not impossible.
_LEAST_NOVELTY = 1e-6


@dataclass(frozen=True)
class NamedItems:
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

    def __init__(self, items: NamedItems, observations: Sequence[Checked], fixed_size: bool) -> None:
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


class SwapLikelihood:
    """Σ log P(a chosen item is the one chosen | the other chosen items), over every chosen item.

    The law P(Y) ∝ exp(Σ u_i) det(S_Y)^repulsion has no tractable normaliser, but each of these chances is a softmax.
    Their product is a pseudo-likelihood (Besag, 1975).

    With m of n candidates chosen, an evaluation costs O(m n) an observation, and O(n² d + m² n) at a new bandwidth.
    """

    def __init__(self, items: NamedItems, observations: Sequence[Checked]) -> None:
        self.items, self.n_observations = items, len(observations)
        self._stacks = stack_observations(observations, fixed_size=False)
        self._subsets = [(stack, *subset) for stack in self._stacks for subset in stack.subsets]
        self._log_diagonal = np.append(np.nan_to_num(items.similarity.log_diagonal(), neginf=0.0), 0.0)
        self._kept: tuple[float, list[Floats]] | None = None

    def __call__(self, parameters: Floats, with_bandwidth: bool = False) -> tuple[float, Floats]:
        """The value and the gradient. The bandwidth's derivative is 0 unless asked for."""
        width, sharpness, repulsion = float(parameters[BANDWIDTH]), np.exp(parameters[SHARPNESS]), parameters[REPULSION]
        if self._kept is None or self._kept[0] != width:
            self._kept = width, self._log_novelties(width)
        wider = self._log_novelties(width + STEP) if with_bandwidth else None
        logits = self.items.offsets - self._log_diagonal + self.items.design @ parameters[SCALE:]
        total, gradient, surplus = 0.0, np.zeros(len(parameters)), np.zeros(len(logits))
        for number, ((stack, groups, chosen), novelties) in enumerate(zip(self._subsets, self._kept[1], strict=True)):
            report("fitting the repulsion", number, len(self._subsets))
            rows, z = stack.rows[groups], stack.z[groups]
            value, excess = _choices((logits[rows] + sharpness * z)[:, None] + repulsion * novelties, chosen)
            by_item = excess.sum(axis=1)
            total += value
            gradient[SHARPNESS] += sharpness * np.vdot(by_item, z)
            gradient[REPULSION] += np.vdot(excess, novelties)
            if wider is not None:
                gradient[BANDWIDTH] += repulsion * np.vdot(excess, wider[number] - novelties) / STEP
            np.add.at(surplus, rows, by_item)
        gradient[SCALE:] = surplus @ self.items.design
        return total, gradient

    def _log_novelties(self, width: float) -> list[Floats]:
        similarity = self.items.widened(width)
        return [
            np.log(_novelties(blocks[groups[:, None], chosen], chosen)) + self._log_diagonal[stack.rows[groups, None]]
            for stack in self._stacks
            for blocks in [correlations_among(similarity, stack.rows)]
            for groups, chosen in stack.subsets
        ]


def _novelties(correlations: Floats, chosen: Indices) -> Floats:
    """Entry (k, j, i) is the novelty of candidate i beside all of subset k but its j-th item.

    `correlations` (k, m, n) are those of the `chosen` (k, m) with all candidates.
    """
    among = np.take_along_axis(correlations, chosen[:, None, :], axis=2) + _LEAST_NOVELTY * np.eye(chosen.shape[1])
    inverse = np.linalg.inv(among)
    solved = inverse @ correlations
    beside_all = 1 + _LEAST_NOVELTY - (solved * correlations).sum(axis=1, keepdims=True)
    return np.maximum(beside_all + solved**2 / np.diagonal(inverse, axis1=1, axis2=2)[:, :, None], _LEAST_NOVELTY)


def _choices(gains: Floats, chosen: Indices) -> tuple[float, Floats]:
    """Σ log softmax(`gains` (k, m, n)) at each chosen item, among it and the unchosen; and the derivative in gains."""
    subsets, places = np.arange(len(chosen))[:, None], np.arange(chosen.shape[1])
    own = gains[subsets, places, chosen]
    gains[subsets, :, chosen] = -np.inf
    gains[subsets, places, chosen] = own
    top = gains.max(axis=2)
    chances = np.exp(gains - top[:, :, None])
    totals = chances.sum(axis=2)
    excess = chances / -totals[:, :, None]
    excess[subsets, places, chosen] += 1
    return float((own - top - np.log(totals)).sum()), excess
