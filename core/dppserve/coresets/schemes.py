"""Sampling schemes: all that a method computes once for some data and a size, so that each draw is cheap.

`projection` lays the items end to end on a line, each as long as its probability. The whole numbers cut that line into
segments, and a draw takes one item from each. An item that lies across a cut is taken by at most one of its two
segments. This is Deville's systematic design, or ordered pivotal sampling: P(S ⊆ X) = det K_S for a projection K.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dppserve.coresets.problem import CoresetProblem, Shape
from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel
from dppserve.laws.dpp import DPP
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import allocate
from dppserve.runtime.compiled import compiled
from dppserve.runtime.cost import DENSE_SECONDS, Cost
from dppserve.samplers.spectral import Ensemble
from dppserve.spectra.decomposition import decomposition_cost
from dppserve.spectra.spectrum import Spectrum

# An item this close to certain is made so. No item on the line is then long enough to cover two cuts.
_NEARLY_CERTAIN = 1 - 1e-10


@dataclass(frozen=True)
class Scheme(ABC):
    """A law on samples of `size` items, in which item i comes `expected_counts[i]` times on average."""

    size: int
    expected_counts: Floats
    notes: tuple[str, ...]

    @abstractmethod
    def draw(self, n_samples: int, rng: np.random.Generator) -> Indices:
        """Independent samples (n_samples, size), each sorted."""


@dataclass(frozen=True)
class ProjectionScheme(Scheme):
    """The items in `certain`, and an ordered pivotal sample of those in `order`, whose lengths add up to `ends`."""

    certain: Indices
    order: Indices
    ends: Floats
    cuts: Indices

    @classmethod
    def of(
        cls, sensitivities: Floats, size: int, arrange: Callable[[Floats], Indices], notes: tuple[str, ...] = ()
    ) -> "ProjectionScheme":
        """Inclusion probabilities min(1, c σ_i) that sum to `size`. More than `size` sensitivities must be above 0.

        `arrange(masses)` orders the items whose masses are above 0.
        """
        probabilities = allocate((len(sensitivities),))
        capped_probabilities(sensitivities, size, probabilities)
        certain = np.flatnonzero(probabilities > _NEARLY_CERTAIN)
        n_segments = size - len(certain)
        if n_segments == 0:
            note = "The most sensitive items fill the size; the others' chances round to 0. Ask for a larger size."
            return cls.of_certain(certain, len(sensitivities), (*notes, note))
        probabilities[certain] = 0.0
        order = arrange(probabilities)
        probabilities[certain] = 1.0
        ends = np.take(probabilities, order, out=allocate((len(order),)), mode="clip")
        np.cumsum(ends, out=ends)
        ends /= ends[-1]
        ends *= n_segments
        cuts = np.minimum(np.searchsorted(ends, np.arange(n_segments + 1.0), "right"), len(order) - 1)
        return cls(size, probabilities, notes, certain, order, ends, cuts)

    @classmethod
    def of_certain(cls, rows: Indices, n_items: int, notes: tuple[str, ...]) -> "ProjectionScheme":
        """The scheme that always gives `rows`."""
        probabilities = np.zeros(n_items)
        probabilities[rows] = 1.0
        return cls(len(rows), probabilities, notes, rows, np.empty(0, np.int64), np.empty(0), np.zeros(1, np.int64))

    def draw(self, n_samples: int, rng: np.random.Generator) -> Indices:
        """Exact, O(size log n) a sample."""
        positions = np.empty((n_samples, len(self.cuts) - 1), np.int64)
        _draw_positions(frozen(self.ends), frozen(self.cuts), rng.random(positions.shape), positions)
        samples = np.hstack([np.broadcast_to(self.certain, (n_samples, len(self.certain))), self.order[positions]])
        samples.sort(axis=1)
        return samples


@dataclass(frozen=True)
class IndependentScheme(Scheme):
    """`size` independent draws, with replacement: an item drawn twice is listed twice."""

    ends: Floats

    @classmethod
    def of(cls, masses: Floats, size: int, notes: tuple[str, ...] = ()) -> "IndependentScheme":
        """Each draw takes item i with a probability in proportion to `masses[i]`."""
        ends = np.cumsum(masses)
        return cls(size, masses * (size / masses.sum()), notes, ends / ends[-1])

    def draw(self, n_samples: int, rng: np.random.Generator) -> Indices:
        """Exact, O(size log n) a sample."""
        return np.searchsorted(self.ends, np.sort(rng.random((n_samples, self.size))), "right")


def _fourier_kernel(kernel: Kernel, size: int) -> Kernel:
    """`kernel` as `m_dpp` reads it: Gaussian unless it says otherwise, and by default on 4 × size Fourier features."""
    if kernel.approximation == "nystrom":
        raise InvalidInputError("Method m_dpp works on Fourier features; set kernel.approximation to fourier.")
    kind = "gaussian" if kernel.type == "auto" else kernel.type
    return replace(kernel, type=kind, approximation="fourier", rank=kernel.rank or max(64, 4 * size))


@dataclass(frozen=True)
class FourierScheme(Scheme):
    """The m-DPP of L = √w F Fᵀ √w, with F the Fourier features of `kernel` and w the input weights."""

    kernel: Kernel
    spectrum: Spectrum

    @classmethod
    def of(cls, problem: CoresetProblem, size: int, kernel: Kernel) -> "FourierScheme":
        """Costs O(n rank (d + rank))."""
        quality = None if problem.weights is None else np.sqrt(problem.weights)
        law = DPP.of_features(problem.features, _fourier_kernel(kernel, size), quality=quality).law(size)
        probabilities = law.inclusion_probabilities()
        assert law.kernel is not None
        return cls(size, probabilities, tuple(law.notes), law.kernel, law.ensemble.spectrum)

    @staticmethod
    def cost(shape: Shape, size: int, kernel: Kernel) -> Cost:
        """Of `of`."""
        n, d, rank = shape.n_items, shape.dimension, float(_fourier_kernel(kernel, size).rank or 0)
        return decomposition_cost(n, rank) + Cost(n * rank * (3e-8 + DENSE_SECONDS * d), 8 * rank * (n + d))

    def draw(self, n_samples: int, rng: np.random.Generator) -> Indices:
        """Exact, O(size³) a sample."""
        return np.array(Ensemble(self.spectrum, self.size).sample(n_samples, rng=rng))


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
def _draw_positions(ends: Floats, cuts: Indices, uniforms: Floats, out: Indices) -> None:
    """Fill `out` (draws, m) with increasing positions on the line, from `uniforms` (draws, m). Exact, O(m log(n / m)).

    Item i covers [ends[i - 1], ends[i]); `cuts[k]` (m + 1,) is the item that covers k, or the last item for k = m.
    """
    for draw in range(out.shape[0]):
        taken = -1
        for segment in range(out.shape[1]):
            low, high = cuts[segment], cuts[segment + 1]
            before = segment - ends[low - 1] if low > 0 else 0.0
            inside = ends[low] - segment
            chance = 0.0 if taken == low else inside / (1.0 - before)
            uniform = uniforms[draw, segment]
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
            out[draw, segment] = taken
