"""What all objectives share: units in which squares neither overflow nor cancel, pilot samples, and the verbs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from dppserve.coresets.problem import CoresetProblem
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import map_blocks
from dppserve.runtime.compiling import lean
from dppserve.runtime.cost import DENSE_SECONDS, Cost

_LEAST_PILOT, _MOST_PILOT = 768, 4096
_CENTRE_ROWS = 256


@dataclass(frozen=True)
class Frame:
    """The map x -> (x - centre) / (2 reach), with one `centre` and `reach` per column. Values land in [-1, 1]."""

    centre: Floats
    reach: Floats

    @classmethod
    def of(cls, features: Floats, rows: Indices | None = None, *, centred: bool, by_column: bool) -> "Frame":
        """A frame about a median row, which outliers cannot move, or about 0. One pass over `rows` of `features`.

        Unless `by_column`, all columns share a scale, so that distances keep their proportions.
        """
        n_rows, width = len(features if rows is None else rows), features.shape[1]
        centre, reach = np.zeros(width), np.full(width, 1e-300)
        if centred:
            some = slice(None, None, max(1, n_rows // _CENTRE_ROWS))
            spaced = np.sort(features[some if rows is None else rows[some]], axis=0)
            centre[:] = spaced[len(spaced) // 2]
        for block_reach in map_blocks("scaling", _reach_of_block, n_rows, 8 * width, features, rows, centre):
            np.maximum(reach, block_reach, out=reach)
        return cls(centre, reach if by_column else np.full(width, reach.max()))

    def rows(self, features: Floats, rows: Indices, spare: int = 0) -> Floats:
        """Those `rows` of `features` in this frame, as float64, followed by `spare` columns for the caller to fill."""
        out = np.empty((len(rows), features.shape[1] + spare))
        _gather(frozen(features), frozen(rows), self.centre / 2, 1 / self.reach, out)
        return out


@dataclass(frozen=True)
class Sensitivities:
    """`values` (n,): each item's largest share of the cost at any parameter, or a bound in proportion to it.

    They include the items' weights, and are above 0 wherever those are.
    """

    values: Floats
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Loss(ABC):
    """An objective f(x, θ) on the items of a `problem`, in the units of a `frame`. Every step is deterministic."""

    problem: CoresetProblem
    frame: Frame

    @staticmethod
    @abstractmethod
    def frame_for(problem: CoresetProblem) -> Frame:
        """The units to work in."""

    @abstractmethod
    def points(self, items: Indices) -> Floats:
        """One row for each of `items`, with all that its cost depends on."""

    @abstractmethod
    def sensitivities(self) -> Sensitivities:
        """In time linear in n."""

    @abstractmethod
    def costs(self, points: Floats, trials: Floats) -> Floats:
        """f(x_i, θ_t) without weights, shape (trials, points)."""

    @abstractmethod
    def fit(self, points: Floats, weights: Floats) -> Floats:
        """The parameter that a user would fit to these `points`, whose `weights` sum to 1."""

    @abstractmethod
    def trials(self, points: Floats, weights: Floats, count: int, rng: np.random.Generator) -> Floats:
        """`count` parameters, along the first axis, from near the optimum for a `pilot` to far from it."""

    def pilot(self, masses: Floats, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """A rough coreset drawn by `masses` (n,): its points, and weights that sum to 1."""
        items, shares = pilot(masses, Shape.of_problem(self.problem).pilot_size, rng)
        weights = shares / masses[items] * self.problem.weights_of(items)
        return self.points(items), weights / weights.sum()


@dataclass(frozen=True)
class Shape:
    """All that the time and memory of a coreset depend on, known without reading the data."""

    n_items: int
    dimension: int
    clusters: int
    is_regression: bool

    @classmethod
    def of_problem(cls, problem: CoresetProblem) -> "Shape":
        return cls(problem.n_items, problem.features.shape[1], problem.clusters, problem.targets is not None)

    @property
    def pilot_size(self) -> int:
        """A share of the items, within limits, so that work on a pilot stays a small part of the whole."""
        wanted = max(self.n_items // 5, 4 * self.dimension) if self.is_regression else self.n_items // 10
        usual = min(max(wanted, _LEAST_PILOT), _MOST_PILOT)
        return max(usual, 16 * self.clusters)

    def sensitivities_cost(self) -> Cost:
        """Of `Loss.sensitivities`: a few passes over the data, and a fit to a pilot."""
        n, d = self.n_items, self.dimension
        width = d if self.is_regression else self.clusters
        passes = Cost(n * (1e-7 + d * (1e-8 + DENSE_SECONDS * width)), 64 * n + min(8e6, 32 * n * d))
        return passes + self.fit_cost(min(n, self.pilot_size))

    def fit_cost(self, n_rows: float) -> Cost:
        """Of `Loss.fit`."""
        d, width = self.dimension, self.dimension if self.is_regression else self.clusters
        products = 8 * DENSE_SECONDS * (n_rows + self.is_regression * d) * (d + 16) * (width + 8)
        return Cost(5e-4 + 3e-5 * width + products, 40 * (n_rows + 2 * width) * d)

    def costs_cost(self, n_rows: float, n_trials: int) -> Cost:
        """Of `Loss.costs`, block by block."""
        d, n_centres = self.dimension, n_trials * self.clusters
        each = 20 * d + n_centres * (d + 16) + 100 * n_trials
        return Cost(DENSE_SECONDS * n_rows * each, 24 * n_centres * d + min(8e6, 3e3 * n_rows))


def pilot(masses: Floats, size: int, rng: np.random.Generator) -> tuple[Indices, Floats]:
    """At most `size` distinct items drawn by `masses` (n,), and the share of the total mass that each stands for.

    All items with mass are taken when there are no more than `size`.
    """
    if np.count_nonzero(masses > 0) <= size:
        items = np.flatnonzero(masses)
        return items, masses[items] / masses.sum()
    ends = np.cumsum(masses)
    marks = (np.arange(size) + rng.random(size)) / size * ends[-1]
    counts = np.bincount(ends.searchsorted(marks))
    return (items := counts.nonzero()[0]), counts[items] / size


def _reach_of_block(start: int, stop: int, features: Floats, rows: Indices | None, centre: Floats) -> Floats:
    reach = np.zeros(features.shape[1])
    _widen(frozen(features[start:stop] if rows is None else features[rows[start:stop]]), centre / 2, reach)
    return reach


@lean
def _widen(block: Floats, half_centre: Floats, reach: Floats) -> None:
    for row in range(block.shape[0]):
        for column in range(block.shape[1]):
            reach[column] = max(reach[column], abs(block[row, column] * 0.5 - half_centre[column]))


@lean
def _gather(features: Floats, rows: Indices, half_centre: Floats, scale: Floats, out: Floats) -> None:
    for place in range(len(rows)):
        row = rows[place]
        for column in range(features.shape[1]):
            out[place, column] = (features[row, column] * 0.5 - half_centre[column]) * scale[column]
