"""What a route must sample from: the items that a law can draw, under a kernel that can tell them apart."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from dppserve.errors import ImpossibleConditionError, RankError
from dppserve.kernels import Kernel, Similarity
from dppserve.kernels.conditions import NO_ITEMS, WORTH_A_NOTE, Conditions, rounding_notes, ways_out
from dppserve.kernels.kernel import WITH_BANDWIDTH
from dppserve.kernels.quality_gaps import NarrowedGaps
from dppserve.kernels.similarity import entry_seconds
from dppserve.laws.bandwidth import Resolution, kernel_with_rank, resolve
from dppserve.laws.items import Items
from dppserve.laws.missing import with_missing_weighed
from dppserve.laws.sensitivity import MOST_PIVOTS
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.cost import Cost
from dppserve.runtime.memo import Memo, cached_property, forgetful, within
from dppserve.samplers.route import Outline, Preparation
from dppserve.samplers.spectral import Ensemble
from dppserve.spectra.conditioning import can_exclude, can_include, conditioned
from dppserve.spectra.decomposition import least_decomposition_cost
from dppserve.spectra.eigenvector_choice import ANY_SIZE
from dppserve.spectra.leading import fits_at_once, leading_spectrum
from dppserve.spectra.long import long_spectrum
from dppserve.spectra.spectrum import Spectrum
from dppserve.spectra.tridiagonal import Tridiagonal, tridiagonal

Kept = TypeVar("Kept", bound=Preparation)


class Target:
    """Nothing is computed until it is needed. `notes` grows by a sentence for each repair or fallback.

    If most items cannot be drawn, only the others are `kept`, as if only those had been sent. `items`, `include` and
    `exclude` are then numbered among those.
    """

    def __init__(self, items: Items, conditions: Conditions) -> None:
        self.sent_items, self._sent_conditions = items, conditions
        self.size, self.target_size = conditions.size, conditions.target_size
        self.notes: dict[str, None] = {}
        self.last_routes: tuple[int, list[Any]] = -1, []  # `routes` keeps its ranking here, for so many samples
        self._exact = True

    def note(self, *sentences: str) -> None:
        """Add to `notes`, once."""
        self.notes.update(dict.fromkeys(sentences))

    @cached_property
    def kept(self) -> Indices | None:
        """The sorted positions, as sent, of `items`; None if they are all there."""
        items, (_, _, include, exclude) = self.sent_items, self._sent_conditions
        if not len(exclude) and items.live is None:
            return None
        if items.is_marginal or not 0 < 2 * items.count_drawable(exclude) < items.n_items:
            return None
        return np.union1d(items.drawable(exclude), include) if len(include) else items.drawable(exclude)

    @cached_property
    def conditions(self) -> Conditions:
        """The conditions on `items`."""
        sent = self._sent_conditions
        if self.kept is None:
            return sent
        return sent._replace(include=np.searchsorted(self.kept, sent.include), exclude=NO_ITEMS)

    @cached_property
    def items(self) -> Items:
        """The items that are kept, with a weight for those that the data lacks."""
        items, sent = self.sent_items, self._sent_conditions
        if self.kept is not None:
            lasting = not len(sent.exclude) and len(self.kept) == items.count_drawable(NO_ITEMS)
            items = items.take(self.kept, within(items.memo, "live") if lasting else forgetful)
        if items.rows is None or items.is_marginal or not np.count_nonzero(items.rows < 0):
            return items
        return with_missing_weighed(items, self.conditions, kernel_with_rank(items, self.conditions))

    @property
    def include(self) -> Indices:
        """The positions among `items` that every sample holds."""
        return self.conditions.include

    @property
    def exclude(self) -> Indices:
        """The positions among `items` that no sample holds."""
        return self.conditions.exclude

    @cached_property
    def outline(self) -> Outline:
        """What routes are chosen from."""
        items, (size, expected_size, include, exclude), kernel = self.items, self.conditions, self.items.kernel
        return Outline(
            items.n_items,
            items.rank_bound,
            1 if kernel is None else kernel.rank or items.dimension,
            entry_seconds(kernel, items.dimension),
            ANY_SIZE if size is None else int(size) - len(include),
            expected_size,
            len(include),
            conditioned=len(include) + len(exclude) > 0,
            scored=items.one_off,
            lasting=not items.one_off and self.sent_items.rows is None and items.memo is not forgetful,
        )

    @cached_property
    def resolution(self) -> Resolution:
        """The kernel, and how many digits it takes."""
        resolution, default = resolve(self.items, self.conditions), self.items.resolved_kernel
        if resolution.kernel is not None and default is not None and resolution.kernel.bandwidth != default.bandwidth:
            self.note(
                f"The default bandwidth, {default.bandwidth:.4g}, was narrowed to {resolution.kernel.bandwidth:.4g} so "
                "that the kernel can tell this many items apart."
            )
        return resolution

    @property
    def kernel(self) -> Kernel | None:
        """With every default resolved; None for a matrix."""
        return self.resolution.kernel

    @property
    def delicate(self) -> bool:
        """Whether only `ensemble` has the digits to sample this law."""
        return self.resolution.delicate

    @property
    def exact(self) -> bool:
        """False once rounding is found to move probabilities by more than 1e-6."""
        return self._exact and self.resolution.error <= WORTH_A_NOTE

    @cached_property
    def memo(self) -> Memo:
        """For results on these items and this kernel, whatever is included or excluded."""
        return forgetful if self.items.memo is forgetful else within(self.items.memo, str(self.kernel))

    def prepared(self, name: str, cls: type[Kept], compute: Callable[[], Kept]) -> Kept:
        """What the route of this `name` prepares for this law. It is kept, unless the law has conditions of its own."""
        return compute() if self.outline.conditioned else self.memo(self._key_of(name), cls, compute)

    def may_hold(self, name: str) -> bool:
        """Whether the spectrum, or what that route prepares, may be kept already. Computes nothing.

        Both are kept under their kernel, so under a default bandwidth it cannot be ruled out.
        """
        items = self.items
        if items.memo is forgetful or items.default_bandwidth:
            return items.memo is not forgetful
        memo = within(items.memo, str(items.kernel))
        return (name != "spectrum" and memo.holds(self._key_of(name))) or memo.holds("spectrum")

    def _key_of(self, name: str) -> str:
        return f"{name}/{self.size}/{self.target_size}"

    def opening_cost(self) -> Cost:
        """What `kernel` and `similarity` cost on first use. A kernel with a bandwidth is probed for rounding."""
        kernel, cost = self.items.kernel, self.items.similarity_cost()
        return cost + Cost(1.5e-3) if kernel is not None and kernel.type in WITH_BANDWIDTH else cost

    def spectrum_cost(self) -> Cost:
        """What `ensemble` is sure to cost. Each step that is dearer announces itself."""
        if self.may_hold("spectrum"):
            return Cost()
        n, rank_bound, _, seconds_an_entry, *_ = self.outline
        return self.opening_cost() + least_decomposition_cost(n, rank_bound, seconds_an_entry)

    def similarity(self, positions: Indices | None = None) -> Similarity:
        """S among `positions` (default: all items)."""
        return self.items.similarity(positions, self.kernel)

    def require_possible(self) -> None:
        """Refuse a law that rounding decides, and included items that cannot be in one sample."""
        if self.resolution.error > WORTH_A_NOTE:
            self._judge_rounding(self.resolution.error)
        if len(self.include) and self.log_det_included == -math.inf:
            raise ImpossibleConditionError(
                "The items in include cannot be in one sample: one has quality 0 or is a zero vector, or the kernel "
                "cannot tell it from the others (copies, or more items than its rank). Include fewer."
            )

    def _judge_rounding(self, error: float) -> None:
        for reason in rounding_notes(error, ways_out(self.kernel)):
            self.mark_inexact(reason)

    def mark_inexact(self, reason: str) -> None:
        """Note why the law is not `exact`."""
        self.note(reason)
        self._exact = False

    @cached_property
    def log_det_included(self) -> float:
        """log det S among the included items; -inf too if one has quality 0."""
        if not len(self.include):
            return 0.0
        if (log_quality := self.items.log_quality(self.include)) is not None and log_quality.min() == -np.inf:
            return -math.inf
        return float(self.items.log_dets(self.kernel, [self.include[None]], whole_samples=False)[0][0])

    @cached_property
    def gaps(self) -> NarrowedGaps | None:
        """The qualities as the conditioned law sees them: 0 if excluded, and for included items any will do."""
        log_quality = self.items.log_quality()
        if self.conditions.name_items and (log_quality is not None or len(self.exclude)):
            log_quality = np.zeros(self.items.n_items) if log_quality is None else log_quality.copy()
            log_quality[self.exclude] = log_quality[self.include] = -np.inf
            top = log_quality.max(initial=-np.inf)
            log_quality[self.include] = top if top > -np.inf else 0.0
        return None if log_quality is None else NarrowedGaps.of(log_quality)

    @property
    def conditioned_log_quality(self) -> Floats | None:
        """The log qualities of `gaps`, if any."""
        return None if self.gaps is None else self.gaps.log_quality

    @cached_property
    def whole_spectrum(self) -> Spectrum:
        """The spectrum before conditioning, which the memo keeps."""
        spectrum = self.memo(
            "spectrum", Spectrum, lambda: self.items.spectrum(self.kernel, self.items.log_quality(), self.memo)
        )
        self.note(*spectrum.notes)
        return spectrum

    @cached_property
    def ensemble(self) -> Ensemble:
        """The law of the items that are neither included nor excluded, if they have the rank and the digits for it."""
        self.require_possible()
        spectrum, fixed = self._conditioned_spectrum(), len(self.include)
        self.note(*spectrum.notes)
        rest = None if self.target_size is None else self.target_size - fixed
        if rest is not None and rest > spectrum.rank:
            raise RankError(
                f"{self.conditions.size_name} is {self.target_size:g}, above the kernel's rank of "
                f"{spectrum.rank + fixed} among the items allowed. {ways_out(self.kernel)}"
            )
        ensemble = Ensemble(spectrum, None, rest) if self.size is None else Ensemble(spectrum, int(self.size) - fixed)
        reached = min(math.ceil(ensemble.expected_size - 1e-3), len(spectrum.uncertainty))
        judged_before = MOST_PIVOTS - fixed if self.kernel is not None and self.kernel.has_long_form else 0
        if reached > max(judged_before, 0):
            self._judge_rounding(float(spectrum.uncertainty[reached - 1]))
        return ensemble

    @cached_property
    def tridiagonal(self) -> Tridiagonal | None:
        """A quicker form than `ensemble` for a few probabilities of an m-DPP under scores, where it is accurate."""
        self.require_possible()
        outline, gaps = self.outline, self.gaps
        if not outline.scored or outline.n_free == ANY_SIZE or gaps is None:
            return None
        if len(gaps.starts) > 1 or "ensemble" in vars(self) or not self._fits_at_once:
            return None
        similarity = self.similarity()
        self.note(*similarity.notes)
        return tridiagonal(similarity, gaps.log_quality, self.include, outline.n_free)

    @cached_property
    def _fits_at_once(self) -> bool:
        return not (self.delicate or self.items.is_marginal) and fits_at_once(self.similarity())

    def _conditioned_spectrum(self) -> Spectrum:
        items, (_, _, include, exclude) = self.items, self.conditions
        if self.resolution.long_rank:
            memo = forgetful if self.conditions.name_items else self.memo
            return memo(f"long/{self.conditions.places}", Spectrum, self._long_spectrum)
        if not (self.delicate or items.one_off):
            whole = self.whole_spectrum
            if can_include(whole, include) and can_exclude(whole, exclude):
                return conditioned(whole, include, exclude)
        log_quality = self.conditioned_log_quality
        if self.target_size is not None and log_quality is not None and self._fits_at_once:
            size = self.target_size - len(include) + (self.size is None)
            if (leading := leading_spectrum(self.similarity(), log_quality, include, size)) is not None:
                return leading
        return conditioned(items.spectrum(self.kernel, log_quality, delicate=self.delicate), include, NO_ITEMS)

    def _long_spectrum(self) -> Spectrum:
        places, rank = self.conditions.places, self.resolution.long_rank
        return long_spectrum(self.similarity(), self.conditioned_log_quality, self.include, places, rank)
