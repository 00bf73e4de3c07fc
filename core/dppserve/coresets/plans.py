"""Plans: all that a method computes once for some data and a size, so that each draw is cheap. They can be cached."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dppserve.coresets.pivotal import capped_probabilities, draw_positions
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import allocate

# An item this close to certain is made so. No item on the line is then long enough to cover two cuts.
_NEARLY_CERTAIN = 1 - 1e-10


@dataclass(frozen=True)
class CoresetPlan(ABC):
    """A law on samples of `size` items, in which item i comes `expected_counts[i]` times on average."""

    size: int
    expected_counts: Floats
    notes: tuple[str, ...]

    @abstractmethod
    def draw(self, n_samples: int, rng: np.random.Generator) -> Indices:
        """Independent samples (n_samples, size), each sorted."""


@dataclass(frozen=True)
class ProjectionPlan(CoresetPlan):
    """The items in `certain`, and an ordered pivotal sample of those in `order`, whose lengths add up to `ends`."""

    certain: Indices
    order: Indices
    ends: Floats
    cuts: Indices

    @classmethod
    def of(
        cls, sensitivities: Floats, size: int, arrange: Callable[[Floats], Indices], notes: tuple[str, ...] = ()
    ) -> "ProjectionPlan":
        """Inclusion probabilities min(1, c σ_i) that sum to `size`. More than `size` sensitivities must be above 0.

        `arrange(masses)` orders the items whose masses are above 0.
        """
        probabilities = allocate((len(sensitivities),))
        capped_probabilities(sensitivities, size, probabilities)
        certain = np.flatnonzero(probabilities > _NEARLY_CERTAIN)
        n_strata = size - len(certain)
        if n_strata == 0:
            note = "The most sensitive items fill the size; the others' chances round to 0. Ask for a larger size."
            return cls.of_certain(certain, len(sensitivities), (*notes, note))
        probabilities[certain] = 0.0
        order = arrange(probabilities)
        probabilities[certain] = 1.0
        ends = np.take(probabilities, order, out=allocate((len(order),)), mode="clip")
        np.cumsum(ends, out=ends)
        ends /= ends[-1]
        ends *= n_strata
        cuts = np.minimum(np.searchsorted(ends, np.arange(n_strata + 1.0), "right"), len(order) - 1)
        return cls(size, probabilities, notes, certain, order, ends, cuts)

    @classmethod
    def of_certain(cls, rows: Indices, n_items: int, notes: tuple[str, ...]) -> "ProjectionPlan":
        """The plan that always gives `rows`."""
        probabilities = np.zeros(n_items)
        probabilities[rows] = 1.0
        return cls(len(rows), probabilities, notes, rows, np.empty(0, np.int64), np.empty(0), np.zeros(1, np.int64))

    def draw(self, n_samples: int, rng: np.random.Generator) -> Indices:
        """Exact, O(size log n) a sample."""
        positions = np.empty((n_samples, len(self.cuts) - 1), np.int64)
        draw_positions(frozen(self.ends), frozen(self.cuts), rng.random(positions.shape), positions)
        samples = np.hstack([np.broadcast_to(self.certain, (n_samples, len(self.certain))), self.order[positions]])
        samples.sort(axis=1)
        return samples


@dataclass(frozen=True)
class IndependentPlan(CoresetPlan):
    """`size` independent draws, with replacement: an item drawn twice is listed twice."""

    ends: Floats

    @classmethod
    def of(cls, masses: Floats, size: int, notes: tuple[str, ...] = ()) -> "IndependentPlan":
        """Each draw takes item i with a probability in proportion to `masses[i]`."""
        ends = np.cumsum(masses)
        return cls(size, masses * (size / masses.sum()), notes, ends / ends[-1])

    def draw(self, n_samples: int, rng: np.random.Generator) -> Indices:
        """Exact, O(size log n) a sample."""
        return np.searchsorted(self.ends, np.sort(rng.random((n_samples, self.size))), "right")
