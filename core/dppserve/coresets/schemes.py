"""Sampling schemes: all that a method computes once for some data and a size, so that each draw is cheap.

`projection` lays the items end to end on a line, each as long as its probability. The whole numbers cut that line into
segments, and a draw takes one item from each. An item that lies across a cut is taken by at most one of its two
segments. This is Deville's systematic design, or ordered pivotal sampling: P(S ⊆ X) = det K_S for a projection K.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dppserve.coresets.loss import Shape
from dppserve.coresets.ordering import padding
from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel
from dppserve.laws.dpp import DPP
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import allocate
from dppserve.runtime.compiling import lean
from dppserve.runtime.cost import DENSE_SECONDS, Cost
from dppserve.runtime.streams import first_above
from dppserve.samplers.spectral import Ensemble
from dppserve.spectra.decomposition import decomposition_cost
from dppserve.spectra.spectrum import Spectrum

_NO_ITEMS = np.empty(0, np.int64)
# An item this close to certain is made so. No item on the line is then long enough to cover two cuts.
_NEARLY_CERTAIN = 1 - 1e-10


@dataclass(frozen=True)
class Scheme:
    """A law on samples that hold the `certain` items, and in which item i comes `expected_counts[i]` times on average.

    This class always gives just the `certain` items. Its subclasses add others by chance.
    """

    expected_counts: Floats
    certain: Indices
    notes: tuple[str, ...]

    def including(self, items: Indices) -> "Scheme":
        """This scheme with `items`, which it never draws, in every sample too."""
        counts = self.expected_counts.copy()
        counts[items] = 1.0
        return replace(self, expected_counts=counts, certain=np.append(self.certain, items))

    def draw(self, n_samples: int, rng: np.random.Generator) -> Indices:
        """Independent samples (n_samples, size), each sorted. Exact."""
        samples = self._by_chance(n_samples, rng)
        if len(self.certain):
            samples = np.hstack([np.broadcast_to(self.certain, (n_samples, len(self.certain))), samples])
        samples.sort(axis=1)
        return samples

    def _by_chance(self, n_samples: int, rng: np.random.Generator) -> Indices:
        return np.empty((n_samples, 0), np.int64)


def projection_scheme(
    sensitivities: Floats, size: int, arrange: Callable[[Floats], Indices], strata: Indices | None = None
) -> Scheme:
    """Inclusion probabilities min(1, c σ_i) that sum to `size`. More than `size` sensitivities must be above 0.

    `arrange(masses)` orders the items whose masses are above 0, keeping each of the `strata` together.
    """
    chances = capped_probabilities(sensitivities, size)
    certain = np.flatnonzero(chances > _NEARLY_CERTAIN)
    if len(certain) == size:
        note = "The most sensitive items fill the size; the others' chances round to 0. Ask for a larger size."
        return Scheme(np.zeros(len(chances)), _NO_ITEMS, (note,)).including(certain)
    chances[certain] = 0.0
    order = arrange(chances)
    chances[certain] = 1.0
    if strata is not None:
        return StratifiedScheme.of(chances, certain, order, strata, size)
    ends = np.cumsum(chances[order], out=allocate(order.shape))
    ends /= ends[-1]
    ends *= size - len(certain)
    return LineScheme(chances, certain, (), order, ends, _cuts(ends))


@dataclass(frozen=True)
class LineScheme(Scheme):
    """An ordered pivotal sample of the items in `order`, whose lengths add up to `ends`. O(size log n) a sample."""

    order: Indices
    ends: Floats
    cuts: Indices

    def _by_chance(self, n_samples: int, rng: np.random.Generator) -> Indices:
        return self._items_at(rng.random((n_samples, len(self.cuts) - 1)))

    def _items_at(self, uniforms: Floats) -> Indices:
        positions = np.empty(uniforms.shape, np.int64)
        _draw_positions(frozen(self.ends), frozen(self.cuts), uniforms, positions)
        return self.order[positions]


@dataclass(frozen=True)
class StratifiedScheme(LineScheme):
    """Every stratum's count is its expected count, rounded up or down, and the counts add up to the size.

    A blank, -1 in `order`, opens each stratum and pads it to a whole number of segments. A draw that takes the blank
    rounds that stratum down. `blanks` draws which strata do so, and `firsts` holds the segment in which each starts.
    """

    firsts: Indices
    paddings: Floats
    blanks: Scheme

    @classmethod
    def of(cls, chances: Floats, certain: Indices, order: Indices, strata: Indices, size: int) -> "StratifiedScheme":
        """The scheme for an `order` in which each of the `strata` is one run."""
        starts = np.flatnonzero(np.diff(strata[order], prepend=-1))
        totals = np.add.reduceat(chances[order], starts)
        paddings = padding(totals)
        edges = np.cumsum(np.rint(np.append(0.0, totals + paddings)))
        ends = np.cumsum(np.insert(chances[order], starts, paddings))
        # Rounding must not carry any item across the edge of its stratum.
        bounds = np.append(starts, len(order)) + np.arange(len(starts) + 1)
        lows, highs = edges[:-1] + paddings, edges[1:]
        np.clip(ends, np.repeat(lows, np.diff(bounds)), np.repeat(highs, np.diff(bounds)), out=ends)
        ends[bounds[:-1]], ends[bounds[1:] - 1] = lows, highs
        n_blanks = int(edges[-1]) - (size - len(certain))
        blanks = projection_scheme(paddings, n_blanks, np.flatnonzero) if n_blanks else Scheme(paddings, _NO_ITEMS, ())
        line = np.insert(order, starts, -1), ends, _cuts(ends)
        return cls(chances, certain, (), *line, edges[:-1].astype(np.int64), lows - edges[:-1], blanks)

    def _by_chance(self, n_samples: int, rng: np.random.Generator) -> Indices:
        uniforms = rng.random((n_samples, len(self.cuts) - 1))
        # A first segment takes its blank when its uniform is below the padding, and depends on no other segment.
        uniforms[:, self.firsts] = self.paddings + (1 - self.paddings) * uniforms[:, self.firsts]
        np.put_along_axis(uniforms, self.firsts[self.blanks.draw(n_samples, rng)], 0.0, axis=1)
        items = self._items_at(uniforms)
        return items[items >= 0].reshape(n_samples, -1)


@dataclass(frozen=True)
class IndependentScheme(Scheme):
    """`size` independent draws, with replacement: an item drawn twice is listed twice. O(size log n) a sample."""

    size: int
    ends: Floats

    @classmethod
    def of(cls, masses: Floats, size: int) -> "IndependentScheme":
        """Each draw takes item i with a probability in proportion to `masses[i]`."""
        ends = np.cumsum(masses)
        return cls(masses * (size / masses.sum()), _NO_ITEMS, (), size, ends / ends[-1])

    def _by_chance(self, n_samples: int, rng: np.random.Generator) -> Indices:
        return np.searchsorted(self.ends, np.sort(rng.random((n_samples, self.size))), "right")


@dataclass(frozen=True)
class FourierScheme(Scheme):
    """The m-DPP of L = √w F Fᵀ √w, with F the Fourier features of `kernel` and w the weights. O(size³) a sample."""

    size: int
    kernel: Kernel
    spectrum: Spectrum

    @classmethod
    def of(cls, features: Floats, weights: Floats, size: int, kernel: Kernel) -> "FourierScheme":
        """`weights` are those of the items that may be drawn, and 0 for others. Costs O(n rank (d + rank))."""
        quality = None if (weights == 1).all() else np.sqrt(weights)
        law = DPP.of_features(features, _fourier_kernel(kernel, size), quality=quality).law(size)
        chances = law.inclusion_probabilities()
        assert law.kernel is not None
        return cls(chances, _NO_ITEMS, tuple(law.notes), size, law.kernel, law.ensemble.spectrum)

    @staticmethod
    def cost(shape: Shape, size: int, kernel: Kernel) -> Cost:
        """Of `of`."""
        n, d, rank = shape.n_items, shape.dimension, float(_fourier_kernel(kernel, size).rank or 0)
        return decomposition_cost(n, rank) + Cost(n * rank * (3e-8 + DENSE_SECONDS * d), 8 * rank * (n + d))

    def _by_chance(self, n_samples: int, rng: np.random.Generator) -> Indices:
        return np.array(Ensemble(self.spectrum, self.size).sample(n_samples, rng=rng))


def _fourier_kernel(kernel: Kernel, size: int) -> Kernel:
    """`kernel` as `m_dpp` reads it: Gaussian unless it says otherwise, and by default on 4 × size Fourier features."""
    if kernel.approximation == "nystrom":
        raise InvalidInputError("Method m_dpp works on Fourier features; set kernel.approximation to fourier.")
    kind = "gaussian" if kernel.type == "auto" else kernel.type
    return replace(kernel, type=kind, approximation="fourier", rank=kernel.rank or max(64, 4 * size))


def capped_probabilities(sensitivities: Floats, size: int) -> Floats:
    """min(1, c σ_i), with c such that they sum to `size`. More than `size` must be above 0. O(n + size log size)."""
    scaled = np.divide(sensitivities, sensitivities.max(), out=allocate(sensitivities.shape))
    level = scaled.sum() / size
    if level < 1:
        parted = np.partition(scaled, -size)
        largest = np.sort(parted[-size:])
        # With the j + 1 smallest of these left to chance, they share j + 1 places with all the smaller items.
        shared = (parted[:-size].sum() + np.cumsum(largest)) / np.arange(1, size + 1)
        level = shared[np.flatnonzero(largest <= shared)[-1]]
        np.minimum(scaled, level, out=scaled)
    scaled /= level
    return scaled


def _cuts(ends: Floats) -> Indices:
    """The item that covers each whole number on the line, and the last item for the line's end."""
    return np.minimum(np.searchsorted(ends, np.arange(ends[-1] + 1), "right"), len(ends) - 1)


@lean
def _draw_positions(ends: Floats, cuts: Indices, uniforms: Floats, out: Indices) -> None:
    """Fill `out` (draws, m) with increasing positions on the line, where item i covers [ends[i - 1], ends[i])."""
    for draw in range(out.shape[0]):
        taken = -1
        for segment in range(out.shape[1]):
            first, last = cuts[segment], cuts[segment + 1]
            # The first item lies partly in the segment before. Unless taken there, it gets the rest of its chance.
            before, inside = segment - ends[first - 1] if first > 0 else 0.0, ends[first] - segment
            chance, uniform = 0.0 if taken == first else inside / (1.0 - before), uniforms[draw, segment]
            taken = first
            if uniform >= chance:
                mark = ends[first] + (1.0 - inside) * (uniform - chance) / (1.0 - chance)
                taken = first_above(ends, min(first + 1, last), last, mark)
            out[draw, segment] = taken
