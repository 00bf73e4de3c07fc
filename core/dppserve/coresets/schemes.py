"""Sampling schemes: all that a method computes once for some data and a size, so that each draw is cheap.

`projection` lays the items end to end on a line, each as long as its probability. The whole numbers cut that line into
segments, and a draw takes one item from each. An item that lies across a cut is taken by at most one of its two
segments. This is Deville's systematic design, or ordered pivotal sampling: P(S ⊆ X) = det K_S for a projection K.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dppserve.coresets.ordering import padding
from dppserve.coresets.problem import CoresetProblem, Shape
from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel
from dppserve.laws.dpp import DPP
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import allocate
from dppserve.runtime.compiling import compiled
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
        cls,
        sensitivities: Floats,
        size: int,
        arrange: Callable[[Floats], Indices],
        notes: tuple[str, ...] = (),
        strata: Indices | None = None,
    ) -> "ProjectionScheme":
        """Inclusion probabilities min(1, c σ_i) that sum to `size`. More than `size` sensitivities must be above 0.

        `arrange(masses)` orders the items whose masses are above 0, keeping each of the `strata` together.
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
        if strata is not None:
            return StratifiedScheme.of_order(size, probabilities, notes, certain, order, strata)
        ends = np.take(probabilities, order, out=allocate((len(order),)), mode="clip")
        np.cumsum(ends, out=ends)
        ends /= ends[-1]
        ends *= n_segments
        return cls(size, probabilities, notes, certain, order, ends, _cuts(ends))

    @classmethod
    def of_certain(cls, rows: Indices, n_items: int, notes: tuple[str, ...]) -> "ProjectionScheme":
        """The scheme that always gives `rows`."""
        probabilities = np.zeros(n_items)
        probabilities[rows] = 1.0
        return cls(len(rows), probabilities, notes, rows, np.empty(0, np.int64), np.empty(0), np.zeros(1, np.int64))

    def draw(self, n_samples: int, rng: np.random.Generator) -> Indices:
        """Exact, O(size log n) a sample."""
        return self._items_at(rng.random((n_samples, len(self.cuts) - 1)))

    def _items_at(self, uniforms: Floats) -> Indices:
        positions = np.empty(uniforms.shape, np.int64)
        _draw_positions(frozen(self.ends), frozen(self.cuts), uniforms, positions)
        return _joined(self.certain, self.order[positions])


@dataclass(frozen=True)
class StratifiedScheme(ProjectionScheme):
    """Every stratum's count is its expected count, rounded up or down, and the counts add up to the size.

    A blank, -1 in `order`, opens each stratum and pads it to a whole number of segments. A draw that takes the blank
    rounds that stratum down. `blanks` draws which strata do so, and `firsts` holds the segment in which each starts.
    """

    firsts: Indices
    paddings: Floats
    blanks: ProjectionScheme

    @classmethod
    def of_order(
        cls, size: int, probabilities: Floats, notes: tuple[str, ...], certain: Indices, order: Indices, strata: Indices
    ) -> "StratifiedScheme":
        """The scheme for an `order` in which each of the `strata` is one run."""
        starts = np.flatnonzero(np.diff(strata[order], prepend=-1))
        totals = np.add.reduceat(probabilities[order], starts)
        paddings = padding(totals)
        edges = np.cumsum(np.rint(np.append(0.0, totals + paddings)))
        ends = np.cumsum(np.insert(probabilities[order], starts, paddings))
        # Rounding must not carry any item across the edge of its stratum.
        bounds = np.append(starts, len(order)) + np.arange(len(starts) + 1)
        lows, highs = edges[:-1] + paddings, edges[1:]
        np.clip(ends, np.repeat(lows, np.diff(bounds)), np.repeat(highs, np.diff(bounds)), out=ends)
        ends[bounds[:-1]], ends[bounds[1:] - 1] = lows, highs
        n_blanks = int(edges[-1]) - (size - len(certain))
        blanks = ProjectionScheme.of_certain(np.empty(0, np.int64), len(starts), ())
        if n_blanks:
            blanks = ProjectionScheme.of(paddings, n_blanks, np.flatnonzero)
        line = np.insert(order, starts, -1), ends, _cuts(ends)
        return cls(size, probabilities, notes, certain, *line, edges[:-1].astype(np.int64), lows - edges[:-1], blanks)

    def draw(self, n_samples: int, rng: np.random.Generator) -> Indices:
        """Exact, O((size + strata) log n) a sample."""
        uniforms = rng.random((n_samples, len(self.cuts) - 1))
        # A first segment takes its blank when its uniform is below the padding, and depends on no other segment.
        uniforms[:, self.firsts] = self.paddings + (1 - self.paddings) * uniforms[:, self.firsts]
        np.put_along_axis(uniforms, self.firsts[self.blanks.draw(n_samples, rng)], 0.0, axis=1)
        return self._items_at(uniforms)[:, self.blanks.size :]


@dataclass(frozen=True)
class IncludingScheme(Scheme):
    """The `included` items, and a draw of the `rest`."""

    included: Indices
    rest: Scheme

    @classmethod
    def of(cls, included: Indices, rest: Scheme) -> "IncludingScheme":
        """`rest` must never draw an included item."""
        counts = rest.expected_counts.copy()
        counts[included] = 1.0
        return cls(rest.size + len(included), counts, rest.notes, included, rest)

    def draw(self, n_samples: int, rng: np.random.Generator) -> Indices:
        return _joined(self.included, self.rest.draw(n_samples, rng))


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
    def of(cls, problem: CoresetProblem, weights: Floats, size: int, kernel: Kernel) -> "FourierScheme":
        """`weights` are those of the items that may be drawn, and 0 for others. Costs O(n rank (d + rank))."""
        quality = None if (weights == 1).all() else np.sqrt(weights)
        features = problem.features if problem.rows is None else problem.features[problem.rows]
        law = DPP.of_features(features, _fourier_kernel(kernel, size), quality=quality).law(size)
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


def _cuts(ends: Floats) -> Indices:
    """The item that covers each whole number on the line."""
    return np.minimum(np.searchsorted(ends, np.arange(ends[-1] + 1), "right"), len(ends) - 1)


def _joined(always: Indices, drawn: Indices) -> Indices:
    """Each row of `drawn` with the items in `always`, sorted."""
    samples = np.hstack([np.broadcast_to(always, (len(drawn), len(always))), drawn])
    samples.sort(axis=1)
    return samples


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
