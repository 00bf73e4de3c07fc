"""What a route must sample from: some items and conditions, under a kernel that can tell the items apart."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dppserve.errors import ImpossibleConditionError, RankError
from dppserve.kernels import Kernel, Similarity
from dppserve.kernels.conditions import NO_ITEMS, WORTH_A_NOTE, Conditions, rounding_notes, ways_out
from dppserve.kernels.kernel import WITH_BANDWIDTH
from dppserve.kernels.similarity import entry_seconds
from dppserve.laws.items import Items
from dppserve.laws.rounding import MOST_PIVOTS, Resolution, kernel_with_rank, resolve
from dppserve.laws.weights import NarrowedGaps, with_missing_weighed
from dppserve.runtime.arrays import Floats
from dppserve.runtime.cost import Cost
from dppserve.runtime.memo import Memo, cached_property, forgetful, within
from dppserve.samplers.route import Kept, Outline, Pool
from dppserve.samplers.spectral import Ensemble
from dppserve.spectra.conditioning import can_condition, conditioned
from dppserve.spectra.decomposition import ALWAYS_DENSE, decomposition_cost, long_spectrum, search_cost
from dppserve.spectra.determinants import Sets, log_dets
from dppserve.spectra.eigenvector_choice import ANY_SIZE
from dppserve.spectra.scored import Tridiagonal, fits_at_once, leading_spectrum, tridiagonal
from dppserve.spectra.spectrum import Spectrum


class Target:
    """The kernel is not read until it is needed. `notes` grows by a sentence for each repair or fallback.

    `lasting` says that the items and their qualities will serve many queries.
    """

    def __init__(self, items: Items, conditions: Conditions, lasting: bool) -> None:
        if items.rows is not None and not items.is_marginal and np.count_nonzero(items.rows < 0):
            items = with_missing_weighed(items, conditions, kernel_with_rank(items, conditions))
        self.items, self.conditions, self.include, kernel = items, conditions, conditions.include, items.kernel
        self.notes: dict[str, None] = {}
        self.last_routes: tuple[int, list[Any]] = -1, []  # `routes` keeps its ranking here, for so many samples
        self._exact = True
        self.outline = Outline(
            items.n_items,
            items.rank_bound,
            1 if kernel is None else kernel.rank or items.dimension,
            entry_seconds(kernel, items.dimension),
            ANY_SIZE if conditions.size is None else int(conditions.size) - len(self.include),
            conditions.expected_size,
            len(self.include),
            conditions.name_items,
            items.one_off,
            lasting,
        )

    def note(self, *sentences: str) -> None:
        """Add to `notes`, once."""
        self.notes |= dict.fromkeys(sentences)

    @cached_property
    def resolution(self) -> Resolution:
        """The kernel with every default resolved, and how many digits it takes."""
        resolution, default = resolve(self.items, self.conditions), self.items.resolved_kernel
        if resolution.kernel is not None and default is not None and resolution.kernel.bandwidth != default.bandwidth:
            self.note(
                f"The default bandwidth, {default.bandwidth:.4g}, was narrowed to {resolution.kernel.bandwidth:.4g} so "
                "that the kernel can tell this many items apart."
            )
        return resolution

    @property
    def kernel(self) -> Kernel | None:
        """None for a matrix."""
        return self.resolution.kernel

    @property
    def exact(self) -> bool:
        """False once rounding is found to move probabilities by more than 1e-6."""
        return self._exact and self.resolution.error <= WORTH_A_NOTE

    def mark_inexact(self, *reasons: str) -> None:
        """Note the `reasons`, if there are any, why the law is not `exact`."""
        self.note(*reasons)
        self._exact &= not reasons

    def require_possible(self) -> None:
        """Refuse a law that rounding decides, and included items that cannot be in one sample."""
        if self.resolution.error > WORTH_A_NOTE:
            self.mark_inexact(*rounding_notes(self.resolution.error, ways_out(self.kernel)))
        if len(self.include) and self._log_det_included == -math.inf:
            raise ImpossibleConditionError(
                "The items in include cannot be in one sample: one has quality 0 or is a zero vector, or the kernel "
                "cannot tell it from the others (copies, or more items than its rank). Include fewer."
            )

    @cached_property
    def memo(self) -> Memo:
        """For results on these items and this kernel, whatever is included or excluded."""
        return forgetful if self.items.memo is forgetful else within(self.items.memo, str(self.kernel))

    def prepared(self, name: str, cls: type[Kept], compute: Callable[[], Kept]) -> Kept:
        """What the route of this `name` prepares for this law. It is kept, unless the law has conditions of its own."""
        if self.outline.conditioned or self.outline.scored:
            return compute()
        return self.memo(f"{name}/{self.conditions[:2]}", cls, compute)

    def may_hold(self, name: str = "") -> bool:
        """Whether the spectrum, or what the route of this `name` prepares, may be kept already. Computes nothing.

        Both are kept under their kernel, so under a default bandwidth it cannot be ruled out.
        """
        memo, kernel = self.items.memo, self.items.kernel
        if memo is forgetful or self.items.default_bandwidth:
            return memo is not forgetful
        return (name != "" and memo.holds(f"{kernel}/{name}/{self.conditions[:2]}")) or memo.holds(f"{kernel}/spectrum")

    def opening_cost(self) -> Cost:
        """What `kernel` and `similarity` cost on first use. A kernel with a bandwidth is probed for rounding."""
        kernel, cost = self.items.kernel, self.items.similarity_cost()
        return cost + Cost(1.5e-3) if kernel is not None and kernel.type in WITH_BANDWIDTH else cost

    def spectrum_cost(self) -> Cost:
        """What `ensemble` is sure to cost. A large kernel may show its rank only in computing."""
        n, rank_bound, _, each, *_ = self.outline
        if self.may_hold():
            return Cost()
        if rank_bound > n > ALWAYS_DENSE:
            return self.opening_cost() + search_cost(n, each)
        return self.opening_cost() + decomposition_cost(n, rank_bound) + Cost(n * n * each if rank_bound > n else 0.0)

    @cached_property
    def similarity(self) -> Similarity:
        """S among the items."""
        return self.items.similarity(None, self.kernel)

    @cached_property
    def gaps(self) -> NarrowedGaps | None:
        """The qualities as the conditioned law sees them: 0 if excluded, and for included items any will do."""
        log_quality, exclude = self.items.log_quality(), self.conditions.exclude
        if self.outline.conditioned and (log_quality is not None or len(exclude)):
            log_quality = np.zeros(self.items.n_items) if log_quality is None else log_quality.copy()
            log_quality[exclude] = log_quality[self.include] = -np.inf
            top = log_quality.max(initial=-np.inf)
            log_quality[self.include] = top if top > -np.inf else 0.0
        return None if log_quality is None else NarrowedGaps.of(log_quality)

    @property
    def log_quality(self) -> Floats | None:
        """The log qualities of `gaps`, if any."""
        return None if self.gaps is None else self.gaps.log_quality

    @cached_property
    def pool(self) -> Pool:
        """The items with their weights."""
        return Pool.of(self.similarity, self.log_quality, self.include)

    def log_dets(self, sets: Sets, *, whole_samples: bool) -> Floats:
        """log det L among each set of free items, given the included ones."""
        result = self._log_dets(sets.joined(self.include) if len(self.include) else sets, whole_samples)
        gaps = self.gaps if self.outline.scored else None
        log_quality = self.items.log_quality(sets.items) if gaps is None else gaps.log_quality[sets.items]
        result -= self._log_det_included if len(self.include) else 0.0
        return result if log_quality is None else result + 2 * sets.sums(log_quality)

    def _log_dets(self, sets: Sets, whole_samples: bool) -> Floats:
        if self.outline.scored and not self.items.is_marginal:  # Its similarity is read whole anyway.
            return log_dets(self.similarity, sets)
        return self.items.log_dets(self.kernel, sets, whole_samples=whole_samples)

    @cached_property
    def _log_det_included(self) -> float:
        """log det S among the included items; -inf too if one has quality 0."""
        if (log_quality := self.items.log_quality(self.include)) is not None and log_quality.min() == -np.inf:
            return -math.inf
        return float(self._log_dets(Sets(self.include, np.zeros_like(self.include), 1), False)[0])

    @cached_property
    def whole_spectrum(self) -> Spectrum:
        """The spectrum before conditioning, which the memo keeps."""
        items, kernel, memo = self.items, self.kernel, self.memo
        spectrum = memo("spectrum", Spectrum, lambda: items.spectrum(kernel, items.log_quality(), memo))
        self.note(*spectrum.notes)
        return spectrum

    @cached_property
    def ensemble(self) -> Ensemble:
        """The law of the items that are neither included nor excluded, if they have the rank and the digits for it."""
        self.require_possible()
        spectrum, fixed, asked = self._conditioned_spectrum(), len(self.include), self.conditions.target_size
        self.note(*spectrum.notes)
        if asked is not None and asked > spectrum.rank + fixed:
            raise RankError(
                f"{self.conditions.size_name} is {asked:g}, above the kernel's rank of "
                f"{spectrum.rank + fixed} among the items allowed. {ways_out(self.kernel)}"
            )
        size = None if self.conditions.size is None else self.outline.n_free
        ensemble = Ensemble(spectrum, size, None if asked is None else asked - fixed)
        reached = min(math.ceil(ensemble.expected_size - 1e-3), len(spectrum.uncertainty))
        judged_before = MOST_PIVOTS - fixed if self.kernel is not None and self.kernel.has_long_form else 0
        if reached > max(judged_before, 0) and (error := float(spectrum.uncertainty[reached - 1])) > WORTH_A_NOTE:
            self.mark_inexact(*rounding_notes(error, ways_out(self.kernel)))
        return ensemble

    @cached_property
    def tridiagonal(self) -> Tridiagonal | None:
        """A quicker form than `ensemble` for a few probabilities of an m-DPP under scores, where it is accurate."""
        self.require_possible()
        if not self.outline.scored or self.conditions.size is None or "ensemble" in vars(self):
            return None
        if self.gaps is None or len(self.gaps.starts) > 1 or not self._fits_at_once:
            return None
        return tridiagonal(self.similarity, self.pool.log_weights, self.include, self.outline.n_free)

    @cached_property
    def _fits_at_once(self) -> bool:
        if self.resolution.delicate or self.items.is_marginal:
            return False
        self.note(*self.similarity.notes)
        return fits_at_once(self.similarity)

    def _conditioned_spectrum(self) -> Spectrum:
        (size, _, include, exclude), delicate = self.conditions, self.resolution.delicate
        if rank := self.resolution.long_rank:
            memo, places = forgetful if self.outline.conditioned else self.memo, self.conditions.places
            return memo(
                f"long/{places}",
                Spectrum,
                lambda: long_spectrum(self.similarity, self.pool.log_weights, include, places, rank),
            )
        if not (delicate or self.outline.scored) and can_condition(self.whole_spectrum, include, exclude):
            return conditioned(self.whole_spectrum, include, exclude)
        if (asked := self.conditions.target_size) is not None and self.gaps is not None and self._fits_at_once:
            free = asked - len(include) + (size is None)
            if (leading := leading_spectrum(self.similarity, self.pool.log_weights, include, free)) is not None:
                return leading
        return conditioned(self.items.spectrum(self.kernel, self.log_quality, delicate=delicate), include, NO_ITEMS)
