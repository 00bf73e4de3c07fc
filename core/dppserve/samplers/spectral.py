"""The DPP or m-DPP of a spectrum: samples and exact probabilities."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from dppserve.errors import ImpossibleConditionError, InvalidInputError, RankError
from dppserve.kernels.conditions import NO_ITEMS
from dppserve.linalg.cholesky import qr
from dppserve.runtime.arrays import Floats, Indices, Seed
from dppserve.runtime.blocks import BLOCK_BYTES, map_blocks, report
from dppserve.runtime.cost import Cost, announce
from dppserve.runtime.memo import cached_property
from dppserve.runtime.streams import key_of, new_stream
from dppserve.samplers.projection import draw_batched, draw_many
from dppserve.spectra.conditioning import conditioned
from dppserve.spectra.determinants import Sets, Subsets, log_dets_of_spectrum, weighted_determinants
from dppserve.spectra.eigenvector_choice import (
    ANY_SIZE,
    fixed_size_chances,
    log_elementary,
    log_scale_for,
    logistic,
    select,
)
from dppserve.spectra.spectrum import Spectrum

BATCHED_FROM = 160
_BLOCK_SECONDS = 0.02
# A smaller probability may be all that rounding leaves of an impossible set.
_DOUBTFUL = 1e-24


def draw_seconds(size: float, rank: float) -> float:
    """Roughly how long one draw of `size` items takes."""
    return 3e-6 + 4e-9 * rank * math.sqrt(size + 1) + 2e-6 * size + 5e-8 * size**2 + 1e-10 * size**3


class Ensemble:
    """With `size`, P(X) = det L_X / e_size(L). Otherwise P(X) = det αL_X / det(I + αL).

    α is 1, or makes E|X| the `expected_size`. Everything here is exact.
    """

    def __init__(self, spectrum: Spectrum, size: int | None = None, expected_size: float | None = None) -> None:
        target = size if size is not None else expected_size
        if target is not None and target > spectrum.rank:
            raise RankError(f"The size asked, {target:g}, is above the kernel's rank, {spectrum.rank}.")
        if target is not None and target < spectrum.n_certain:
            raise InvalidInputError(
                f"The size asked is too small: eigenvalues of 1 put {spectrum.n_certain} items in every sample."
            )
        self.spectrum, self.size = spectrum, size
        self.log_scale = 0.0 if target is None else log_scale_for(spectrum.log_values, float(target))
        if size is None and math.isinf(self.log_scale):  # α is 0 or ∞, which fixes the size
            self.size = 0 if self.log_scale < 0 else spectrum.rank
        self._chances = logistic(spectrum.log_values, self.log_scale)

    @property
    def expected_size(self) -> float:
        """E|X|."""
        return float(self._chances.sum() if self.size is None else self.size)

    def sample(self, n_samples: int = 1, *, rng: Seed = None) -> list[Indices]:
        """Independent sorted samples, each in O(r √m + m³): the cost does not grow with the number of items."""
        spectrum, size = self.spectrum, self.expected_size
        seconds = draw_seconds(size, spectrum.rank)
        if n_samples * seconds > 1e-4:  # Even the wording would slow a small draw.
            what = f"Drawing {n_samples:,} samples of about {size:,.0f} items"
            announce(
                what, Cost(n_samples * seconds, 64 * size**2 + 16 * n_samples * size), "Ask for fewer, or submit a job."
            )
        if spectrum.rotation is not None:
            borrowing = 2e-4 + 1e-9 * size * spectrum.rank**2
            if n_samples * borrowing > spectrum.n_items * spectrum.rank * (5e-9 + 5e-11 * spectrum.rank):
                spectrum = spectrum.materialised()
            else:
                announce("Drawing under include and exclude", Cost(n_samples * borrowing))
        batched = size >= BATCHED_FROM or spectrum.rotation is not None
        arguments = spectrum, self._chances, ANY_SIZE if self.size is None else self.size, key_of(rng), batched
        if n_samples * seconds < _BLOCK_SECONDS:
            return _sample_block(0, n_samples, *arguments)
        weight = math.ceil(BLOCK_BYTES * seconds / _BLOCK_SECONDS)
        return [
            sample for block in map_blocks("samples", _sample_block, n_samples, weight, *arguments) for sample in block
        ]

    @cached_property
    def _eigenvector_chances(self) -> Floats:
        if self.size is None:
            return self._chances
        numbers = self.spectrum.rank * self.size
        announce("Counting the eigenvectors' chances", Cost(8e-9 * numbers, 16 * numbers))
        return fixed_size_chances(self.spectrum.log_values, self.size)

    def inclusion_probabilities(self, items: Indices | None = None) -> Floats:
        """P(i ∈ X) = Σ_j U_ij² P(j ∈ J) for `items` (default: all), in O(r) each."""
        if items is None:
            probabilities = self.spectrum.diagonal(self._eigenvector_chances)
        else:
            numbers = len(items) * self.spectrum.vectors.shape[1]
            turning = 0.0 if self.spectrum.rotation is None else 5e-11 * self.spectrum.rank
            announce("Summing the probabilities", Cost(numbers * (3e-9 + turning), 16 * numbers))
            probabilities = np.square(self.spectrum.rows(items)) @ self._eigenvector_chances
        return np.minimum(probabilities, 1.0, out=probabilities)

    def subset_probabilities(self, subsets: Subsets) -> Floats:
        """P(S ⊆ X) for each subset S, in O(r |S|²), times √m for an m-DPP."""
        log_dets = partial(log_dets_of_spectrum, self.spectrum, whole_samples=False)
        return self.probabilities_of(Sets.of(subsets, self.spectrum.n_items), log_dets)

    def probabilities_of(self, sets: Sets, log_dets: Callable[[Sets], Floats]) -> Floats:
        """`subset_probabilities`, given a way to log det L_S, which only the least likely sets need."""
        sizes, most = sets.sums(), self.spectrum.rank if self.size is None else self.size
        probabilities = (sizes == 0).astype(np.float64)
        for numbers, stack in sets.stacks():
            if stack.shape[1] <= most:
                probabilities[numbers] = self._resolved_probabilities(stack)
        if (doubtful := (probabilities < _DOUBTFUL) & (sizes <= most)).any():
            few = sets.only(doubtful)
            probabilities[doubtful] = self._tiny_probabilities(few, log_dets(few), probabilities[doubtful])
        return np.minimum(probabilities, 1.0)

    def _resolved_probabilities(self, sets: Indices) -> Floats:
        """For the rows of `sets`, by determinants of the marginal kernel; 0 where those cancel too many digits."""
        if (size := sets.shape[1]) == 1:
            return self.inclusion_probabilities(sets.ravel())
        (weights, eigenvalues), result = self._circle, np.empty(len(sets))
        points, rank = eigenvalues.shape
        seconds = len(sets) * size**2 * (3e-9 * rank + points * (1e-8 + 1e-10 * rank + 5e-10 * size))
        step = max(1, BLOCK_BYTES // (set_bytes := 8 * size * (2 * rank + size * points)))
        n_bytes = 2 * min(step, len(sets)) * set_bytes + 64 * points * rank
        announce("Taking the determinants", Cost(seconds + 3e-8 * points * rank, n_bytes))
        for start in range(0, len(sets), step):
            report("probabilities", start, len(sets))
            rows = self.spectrum.rows(sets[start : start + step].T.ravel()).reshape(size, -1, rank)
            with np.errstate(all="ignore"):
                found = (weighted_determinants(rows, eigenvalues) @ weights).real
            result[start : start + step] = np.where(
                found > 1e-7 * (rows * rows @ self._chances).prod(axis=0), found, 0.0
            )
        return result

    def _tiny_probabilities(self, sets: Sets, log_dets: Floats, found: Floats) -> Floats:
        """Those `found`, with 0 for impossible sets, and a slower way for possible ones that came out as 0."""
        rank, found = self.spectrum.rank, found * (log_dets > -np.inf)
        unresolved = np.flatnonzero((log_dets > -np.inf) & (found == 0) & (sets.sums() > 1)).tolist()
        each = 1e-4 if self.size is None else 5e-4 + rank**2 * (2e-7 + 5e-10 * rank)
        announce("Finding the smallest probabilities", Cost(len(unresolved) * each))
        for number in unresolved:
            report("probabilities", number, sets.n_sets)
            subset = sets.at(number)
            if self.size is None:
                found[number] = np.prod(qr((self.spectrum.rows(subset) * np.sqrt(self._chances)).T)[1].diagonal() ** 2)
                continue
            with suppress(ImpossibleConditionError):  # P(S ⊆ X) = det L_S e_{m-|S|}(L given S) / e_m(L), in O(r³).
                rest, places = conditioned(self.spectrum, subset, NO_ITEMS), self.size - len(subset)
                log_chance = log_dets[number] + log_elementary(rest.log_values, places) - self._log_normaliser
                found[number] = math.exp(log_chance) if rest.n_certain <= places else 0.0
        return found

    @cached_property
    def _circle(self) -> tuple[np.ndarray, np.ndarray]:
        """Weights w_z and eigenvalues k_z on a circle, with P(S ⊆ X) = Re Σ_z w_z det (U diag(k_z) Uᵀ)_S.

        This reads the z^m coefficient of E[z^|X|; S ⊆ X] by a Fourier sum, which confuses m with sizes that lie as
        far from it as there are points. By Bernstein's inequality, those weigh less than 1e-17. For a small m there
        are none below it, and a smaller radius damps those above, so fewer points do. A DPP needs only z = 1.
        """
        chances, radius = self._chances, 1.0
        if self.size is None:
            return np.ones(1), chances[None]
        points = min(self.spectrum.rank + 1, 14 + int(math.sqrt(170 + 80 * chances @ (1 - chances)))) | 1
        if self.size <= 16 and self.size + 16 < points:
            points, radius = (self.size + 15) | 1, 0.4
        z = radius * np.exp(2j * np.pi * np.arange(points // 2 + 1) / points)  # the other half are their conjugates
        turned = chances * z[:, None]
        factors = turned + (1 - chances)
        weights = factors.prod(axis=1) * z**-self.size
        weights[1:] *= 2
        return weights / weights.real.sum(), turned / factors

    @cached_property
    def _log_normaliser(self) -> float:
        if self.size is not None:
            return log_elementary(self.spectrum.log_values, self.size)
        return float(np.logaddexp(0, self.spectrum.log_values + self.log_scale).sum())

    def log_probabilities_from(self, log_dets: Floats, sizes: Indices) -> Floats:
        """log P(X) for sets with these log det L_X and `sizes`."""
        log_factors = sizes * self.log_scale if self.size is None else np.where(sizes == self.size, 0.0, -np.inf)
        return np.minimum(log_dets + log_factors - self._log_normaliser, 0.0)

    def log_probabilities(self, subsets: Subsets) -> Floats:
        """log P(X = S) for each subset S; -inf if it is impossible."""
        sets = Sets.of(subsets, self.spectrum.n_items)
        return self.log_probabilities_from(log_dets_of_spectrum(self.spectrum, sets, whole_samples=True), sets.sums())


def _sample_block(
    start: int, stop: int, spectrum: Spectrum, chances: Floats, size: int, key: int, batched: bool
) -> list[Indices]:
    if not batched:
        items, ends = draw_many(spectrum.vectors, spectrum.cumulative, chances, size, key, start, stop)
        bounds = ends.tolist()
        items = items if size != ANY_SIZE or not bounds else items[: bounds[-1]].copy()
        return [items[first:last] for first, last in zip([0, *bounds], bounds, strict=False)]
    samples, chosen = [], np.empty(len(chances) + 1, np.int64)
    for index in range(start, stop):
        stream = new_stream(key, index)
        samples.append(draw_batched(spectrum, chosen[: select(chances, size, stream, chosen)], stream))
    return samples
