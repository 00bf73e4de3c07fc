"""How well some settings explain the observed subsets, and the gradient of that.

A DPP fixes the strength of repulsion, so it can explain careless clicks only by making scores count for little.
`SwapLikelihood` leaves that strength free.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from dppserve.learning.items import NamedItems
from dppserve.learning.normalisers import any_size, given_sizes, inverted
from dppserve.learning.observations import Checked, Stack, stack_observations
from dppserve.runtime.arrays import Floats
from dppserve.runtime.blocks import report

# A vector of parameters holds log(bandwidth / starting bandwidth), log(sharpness), the repulsion (1 in a DPP), and then
# the coefficients of the design's columns in log q²: a constant first.
BANDWIDTH, SHARPNESS, REPULSION, SCALE = 0, 1, 2, 3

# Of the log bandwidth, for its derivative.
_STEP = 1e-6
# The novelty of an exact copy, so that choosing one is unlikely and not impossible.
_LEAST_NOVELTY = 1e-6


class Likelihood(ABC):
    """A sum over stacks of observations. Each stack's *geometry*, which only the bandwidth changes, is kept."""

    def __init__(self, items: NamedItems, observations: Sequence[Checked], fixed_size: bool = False) -> None:
        self.items, self.n_observations, self.fixed_size = items, len(observations), fixed_size
        self._stacks = stack_observations(observations, fixed_size)
        self._kept: dict[int, tuple[float, Floats]] = {}

    def __call__(self, parameters: Floats, with_bandwidth: bool = False) -> tuple[float, Floats]:
        """The mean log-likelihood and its gradient. The bandwidth's derivative is 0 unless asked for."""
        width, sharpness = float(parameters[BANDWIDTH]), np.exp(parameters[SHARPNESS])
        logits = self.items.offsets + self.items.design @ parameters[SCALE:]
        total, gradient, surplus = 0.0, np.zeros(len(parameters)), np.zeros(len(logits))
        for number, stack in enumerate(self._stacks):
            report("fitting the kernel", number, len(self._stacks))
            if number not in self._kept or self._kept[number][0] != width:
                self._kept[number] = width, self._geometry(stack, width)
            geometry, own = self._kept[number][1], logits[stack.rows] + sharpness * stack.z
            change = self._geometry(stack, width + _STEP) - geometry if with_bandwidth else None
            value, excess, along_change, in_repulsion = self._terms(stack, geometry, own, parameters[REPULSION], change)
            total += value
            gradient[:SCALE] += along_change / _STEP, sharpness * np.vdot(excess, stack.z), in_repulsion
            surplus += np.bincount(stack.rows.ravel(), excess.ravel(), len(logits))
        gradient[SCALE:] = surplus @ self.items.design
        return total / self.n_observations, gradient / self.n_observations

    @abstractmethod
    def _geometry(self, stack: Stack, width: float) -> Floats: ...

    @abstractmethod
    def _terms(
        self, stack: Stack, geometry: Floats, logits: Floats, repulsion: float, change: Floats | None
    ) -> tuple[float, Floats, float, float]:
        """The log-likelihood, and its derivatives: in each log L_ii, along a `change` of geometry, and in repulsion."""


class DppLikelihood(Likelihood):
    """log P(chosen) under a DPP, or with `fixed_size` under the m-DPP of each subset's own size.

    One evaluation costs O(n³ + n² d) for each distinct list of n candidates and scores.
    """

    def _geometry(self, stack: Stack, width: float) -> Floats:
        return self.items.correlations(stack.rows, width)

    def _terms(
        self, stack: Stack, geometry: Floats, logits: Floats, repulsion: float, change: Floats | None
    ) -> tuple[float, Floats, float, float]:
        value, expected, slope = (given_sizes if self.fixed_size else any_size)(stack, geometry, logits, change)
        for groups, chosen in stack.subsets:
            minors = groups[:, None, None], chosen[:, :, None], chosen[:, None, :]
            log_dets, inverses = inverted(geometry[minors])
            value += log_dets.sum()
            if change is not None:
                slope += np.vdot(inverses, change[minors])
        return value, stack.counts - expected, slope, 0.0


class SwapLikelihood(Likelihood):
    """Σ log P(a chosen item is the one chosen | the other chosen items), over every chosen item.

    The law P(Y) ∝ exp(Σ u_i) det(S_Y)^repulsion has no tractable normaliser, but each of these chances is a softmax.
    Their product is a pseudo-likelihood (Besag, 1975). Its arrays have one row for each chosen item of a stack.

    With m of n candidates chosen, an evaluation costs O(m n) an observation, and O(n² d + m² n) at a new bandwidth.
    """

    def __init__(self, items: NamedItems, observations: Sequence[Checked]) -> None:
        super().__init__(items, observations)
        self._log_diagonal = np.nan_to_num(items.similarity.log_diagonal(), neginf=0.0)

    def _geometry(self, stack: Stack, width: float) -> Floats:
        """Each candidate's log novelty beside the subset's other items."""
        blocks, rows = self.items.correlations(stack.rows, width), []
        for groups, chosen in stack.subsets:
            with_all = blocks[groups[:, None], chosen]
            among = np.take_along_axis(with_all, chosen[:, None, :], axis=2)
            _, inverse = inverted(among + _LEAST_NOVELTY * np.eye(chosen.shape[1]))
            solved = inverse @ with_all
            beside_all = 1 + _LEAST_NOVELTY - (solved * with_all).sum(axis=1, keepdims=True)
            novelties = beside_all + solved**2 / np.diagonal(inverse, axis1=1, axis2=2)[:, :, None]
            rows.append(novelties.reshape(chosen.size, -1))
        return np.log(np.maximum(np.concatenate(rows), _LEAST_NOVELTY))

    def _terms(
        self, stack: Stack, geometry: Floats, logits: Floats, repulsion: float, change: Floats | None
    ) -> tuple[float, Floats, float, float]:
        log_diagonal, by_item = self._log_diagonal[stack.rows], np.zeros(logits.shape)
        logits = logits + (repulsion - 1) * log_diagonal
        value, end, excess = 0.0, 0, np.empty(geometry.shape)
        for groups, chosen in stack.subsets:
            rows = slice(end, end := end + chosen.size)
            subsets, places = np.arange(len(chosen))[:, None], np.arange(chosen.shape[1])
            gains = logits[groups, None] + repulsion * geometry[rows].reshape(*chosen.shape, -1)
            # Each chosen item competes with the candidates that were not chosen.
            own = gains[subsets, places, chosen]
            gains[subsets, :, chosen] = -np.inf
            gains[subsets, places, chosen] = own
            top = gains.max(axis=2)
            totals = (chances := np.exp(gains - top[:, :, None])).sum(axis=2)
            chances /= -totals[:, :, None]
            chances[subsets, places, chosen] += 1
            value += float((own - top - np.log(totals)).sum())
            excess[rows] = chances.reshape(chosen.size, -1)
            np.add.at(by_item, groups, chances.sum(axis=1))
        along_change = 0.0 if change is None else repulsion * float(np.vdot(excess, change))
        return value, by_item, along_change, float(np.vdot(excess, geometry) + np.vdot(by_item, log_diagonal))
