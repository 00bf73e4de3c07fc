"""How much choosers mind similarity, apart from how closely they follow scores.

A DPP fixes the strength of repulsion, so it can explain careless clicks only by making scores count for little. Here
P(Y) ∝ exp(Σ u_i) det(S_Y)^repulsion instead. That law has no tractable normaliser, but the chance of each chosen item,
given the other chosen ones, is a softmax. The product of those chances is a pseudo-likelihood (Besag, 1975).
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dppserve.learning.likelihood import BANDWIDTH, REPULSION, SCALE, SHARPNESS, STEP, Items, correlations_among
from dppserve.learning.observations import Checked, stack_observations
from dppserve.learning.search import maximise
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import report

# The novelty of an exact copy, so that choosing one is unlikely and not impossible.
_LEAST_NOVELTY = 1e-6
# What a fitted repulsion, and a fitted bandwidth, must each add to the log pseudo-likelihood to be believed.
_EVIDENCE = 5.0


class SwapLikelihood:
    """Σ log P(a chosen item is the one chosen | the other chosen items), over every chosen item.

    With m of n candidates chosen, an evaluation costs O(m n) an observation, and O(n² d + m² n) at a new bandwidth.
    """

    def __init__(self, items: Items, observations: Sequence[Checked]) -> None:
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


def choose_repulsion(
    likelihood: SwapLikelihood, start: Floats, free: NDArray[np.bool_], penalty: float
) -> tuple[Floats, NDArray[np.bool_]]:
    """The best of no repulsion, a DPP's and a fitted one: its parameters, and which of them were fitted.

    Each pays for the parameters that it fits, so that noise is not taken for a wish for variety.
    """
    none_start, none_free, all_free = start.copy(), free.copy(), free.copy()
    none_start[REPULSION], none_free[BANDWIDTH], all_free[REPULSION] = 0.0, False, True
    none = maximise(likelihood, none_start, none_free, penalty)[0]
    dpp = maximise(likelihood, start, free, penalty)[0]
    fitted = maximise(likelihood, dpp, all_free, penalty)[0]
    models = [(none, none_free), (dpp, free), (fitted, all_free)]
    merits = [likelihood(best)[0] - _EVIDENCE * moved[[BANDWIDTH, REPULSION]].sum() for best, moved in models]
    # Rounded, so that data which says nothing of repulsion, such as single clicks, gets none.
    return models[int(np.argmax(np.round(np.array(merits) - merits[0], 2)))]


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
