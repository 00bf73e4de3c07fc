"""One distribution over subsets: a DPP or an m-DPP on some items, perhaps given that some are in or out."""

import math
import warnings
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import ImpossibleConditionError, InvalidInputError, RankError
from dppserve.kernels import Similarity
from dppserve.kernels.quality_gaps import Tiers
from dppserve.kernels.rank_advice import WORTH_A_NOTE, rounding_notes, ways_out
from dppserve.laws.bandwidth import resolve
from dppserve.laws.items import GroundSet
from dppserve.laws.sensitivity import MOST_PIVOTS
from dppserve.runtime.arrays import Floats, Indices, Seed, as_indices
from dppserve.runtime.memo import Memo, cached_property, forgetful, within
from dppserve.samplers.chains import ChainSamples, run_chains
from dppserve.samplers.spectral import Ensemble
from dppserve.spectra.conditioning import can_exclude, conditioned
from dppserve.spectra.leading import leading_spectrum
from dppserve.spectra.long import long_spectrum
from dppserve.spectra.spectrum import Spectrum
from dppserve.spectra.subsets import Stack, Subsets, stacks_of

_NO_ITEMS = np.empty(0, np.int64)
# Across a wider range of log eigenvalues, what a light item has of a heavy eigenvector underflows.
_WIDEST_SPECTRUM = 1000.0


def check_sizes(n_allowed: int, n_included: int, size: int | None, expected_size: float | None) -> None:
    """Refuse sizes that no kernel on these many items could have."""
    if size is not None and expected_size is not None:
        raise InvalidInputError("Send size or expected_size, not both.")
    name, target = ("size", size) if size is not None else ("expected_size", expected_size)
    if target is None:
        return
    if not target >= 0 or (size is not None and size != int(size)):
        raise InvalidInputError(f"{name} must be a {'whole ' * (name == 'size')}number, 0 or more; got {target}.")
    if target > n_allowed:
        raise RankError(
            f"{name} is {target:g}, but there are only {n_allowed} items to choose from, so the kernel's rank is at "
            f"most {n_allowed}. Ask for fewer."
        )
    if target < n_included:
        raise InvalidInputError(f"{name} is {target:g}, but the {n_included} items in include count towards it.")


class Law:
    """With `size`, P(X) = det L_X / e_size(L). Otherwise P(X) = det αL_X / det(I + αL), with α = 1 unless it is set to
    give the `expected_size`. Both are conditioned on `include` ⊆ X and `exclude` ∩ X = ∅; included items count towards
    either size. Nothing is computed until it is needed.

    `kernel` has its defaults resolved. `notes` grows by a sentence for each repair or fallback. `exact` turns False
    once rounding is found to move probabilities by more than 1e-6.

    If most items cannot be drawn, the law is computed on the others alone, as if only those had been sent. `items`,
    `include` and `exclude` are then numbered among those; arguments and results never are.
    """

    def __init__(
        self,
        items: GroundSet,
        *,
        size: int | None = None,
        expected_size: float | None = None,
        include: ArrayLike = (),
        exclude: ArrayLike = (),
    ) -> None:
        self.items, self.size, self.target_size = items, size, size if size is not None else expected_size
        self.include, self.exclude = self._item_set(include, "include"), self._item_set(exclude, "exclude")
        self._size_name = "size" if size is not None else "expected_size"
        if len(self.include) and len(both := np.intersect1d(self.include, self.exclude)):
            raise InvalidInputError(f"include and exclude both hold item {both[0]}; take it out of one of them.")
        check_sizes(items.n_items - len(self.exclude), len(self.include), size, expected_size)
        self.sent_items, self.n_items, self._sent_include = items, items.n_items, self.include
        self.resolution = resolve(items, self.include, self.exclude, self.target_size, fixed=size is not None)
        self.kernel, self.delicate = self.resolution.kernel, self.resolution.delicate
        self._kept = self._drop_barred_majority()
        self.memo: Memo = within(self.items.memo, str(self.kernel))
        self.exact = self.resolution.error <= WORTH_A_NOTE
        self.notes: dict[str, None] = {}
        if self.kernel is not None and items.kernel is not None and self.kernel != items.kernel:
            self.note(
                f"The default bandwidth, {items.kernel.bandwidth:.4g}, was narrowed to {self.kernel.bandwidth:.4g} so "
                "that the kernel can tell this many items apart."
            )

    def _item_set(self, positions: ArrayLike, name: str) -> Indices:
        if isinstance(positions, np.ndarray | tuple) and not len(positions):
            return _NO_ITEMS
        indices = as_indices(positions, name, self.items.n_items)
        return np.unique(indices)

    def _drop_barred_majority(self) -> Indices | None:
        """If most items cannot be drawn, keep the others alone, and return their positions."""
        items, exclude = self.items, self.exclude
        if items.marginal is not None or not 0 < 2 * items.count_drawable(exclude) < items.n_items:
            return None
        kept = np.union1d(
            np.setdiff1d(np.arange(items.n_items) if items.live is None else items.live, exclude), self.include
        )
        memo = forgetful if len(exclude) else within(items.memo, "live")
        self.items = items.take(kept, memo, narrowed=len(exclude) > 0)
        self.include, self.exclude = np.searchsorted(kept, self.include), _NO_ITEMS
        return kept

    def sent_positions(self, samples: list[Indices]) -> list[Indices]:
        """Samples of `items`, numbered as the caller knows them."""
        return samples if self._kept is None else [self._kept[sample] for sample in samples]

    def _own_positions(self, sent: Indices) -> tuple[Indices, np.ndarray]:
        """The positions among `items`, and whether each is there and not excluded."""
        if self._kept is None:
            return sent, ~np.isin(sent, self.exclude) if len(self.exclude) else np.full(sent.shape, True)
        own = np.minimum(np.searchsorted(self._kept, sent), len(self._kept) - 1)
        return own, self._kept[own] == sent

    def require_resolved(self) -> None:
        """Refuse included items that cannot be in one sample, and a law that rounding decides."""
        if not self.exact:
            self._judge_rounding(self.resolution.error)
        if len(self.include):
            _ = self.log_det_included

    def _judge_rounding(self, error: float) -> None:
        self.note(*rounding_notes(error, ways_out(self.kernel)))
        self.exact &= error <= WORTH_A_NOTE

    def note(self, *sentences: str) -> None:
        """Add to `notes`, once."""
        self.notes.update(dict.fromkeys(sentences))

    def similarity(self, positions: Indices | None = None) -> Similarity:
        """S among `positions` (default: all items)."""
        return self.items.similarity(self.kernel, positions)

    @cached_property
    def tiers(self) -> Tiers | None:
        """The qualities as the conditioned law sees them: 0 if excluded, and for included items any will do."""
        log_quality = self.items.log_quality(None)
        if log_quality is None and not len(self.exclude):
            return None
        log_quality = np.zeros(self.items.n_items) if log_quality is None else log_quality.copy()
        log_quality[self.exclude] = log_quality[self.include] = -np.inf
        top = log_quality.max(initial=-np.inf)
        log_quality[self.include] = top if top > -np.inf else 0.0
        return Tiers.of(log_quality)

    @property
    def conditioned_log_quality(self) -> Floats | None:
        """The log qualities of `tiers`, if any. Refuses included items that cannot be in one sample."""
        _ = self.log_det_included
        return None if self.tiers is None else self.tiers.log_quality

    @cached_property
    def whole_spectrum(self) -> Spectrum:
        """The spectrum before conditioning, which the memo keeps."""
        spectrum = self.memo(
            "spectrum", Spectrum, lambda: self.items.spectrum(self.kernel, self.items.log_quality(None), self.memo)
        )
        self.note(*spectrum.notes)
        return spectrum

    @cached_property
    def log_det_included(self) -> float:
        """log det S among the included items. Refuses them if they cannot be in one sample."""
        if not len(self.include):
            return 0.0
        log_quality = self.items.log_quality(self.include)
        log_det = float(self.items.log_dets(self.kernel, [self.include[None]], whole_samples=False)[0][0])
        if log_det == -math.inf or (log_quality is not None and log_quality.min() == -np.inf):
            raise ImpossibleConditionError(
                "The items in include cannot be in one sample: one has quality 0 or is a zero vector, or the kernel "
                "cannot tell it from the others (copies, or more items than its rank). Include fewer."
            )
        return log_det

    @cached_property
    def ensemble(self) -> Ensemble:
        """The law of the items that are neither included nor excluded."""
        self.require_resolved()
        spectrum: Spectrum | None
        if self.delicate:
            spectrum = self._delicate_spectrum()
        elif not self.items.one_off and self._can_condition():
            spectrum = conditioned(self.whole_spectrum, self.include, self.exclude)
        elif (spectrum := self._leading_spectrum()) is None:
            afresh = self.items.spectrum(self.kernel, self.conditioned_log_quality)
            spectrum = conditioned(afresh, self.include, self.include[:0])
        self.note(*spectrum.notes)
        return self._ensemble_of(spectrum)

    def _delicate_spectrum(self) -> Spectrum:
        log_quality, rank = self.conditioned_log_quality, self.resolution.long_rank
        if not rank:
            return conditioned(self.items.spectrum(self.kernel, log_quality, delicate=True), self.include, _NO_ITEMS)
        size = None if self.target_size is None else math.floor(self.target_size) + (self.size is None)
        memo = forgetful if len(self.include) + len(self.exclude) else self.memo
        return memo(
            f"long/{size}", Spectrum, lambda: long_spectrum(self.similarity(), log_quality, self.include, size, rank)
        )

    def _leading_spectrum(self) -> Spectrum | None:
        if self.target_size is None or self.tiers is None or self.items.marginal is not None:
            return None
        size = self.target_size - len(self.include)
        # A DPP's α is set by the first eigenvalue that it tends to leave out.
        return leading_spectrum(self.similarity(), self.tiers.log_quality, self.include, size + (self.size is None))

    def _can_condition(self) -> bool:
        spectrum = self.whole_spectrum
        if len(self.include) and (
            np.abs(spectrum.rows(self.include)).max(axis=1, initial=0.0).min() < 1e-100
            or np.ptp(spectrum.log_values) > _WIDEST_SPECTRUM
        ):
            return False
        return not len(self.exclude) or can_exclude(spectrum, self.exclude)

    def _ensemble_of(self, spectrum: Spectrum) -> Ensemble:
        """This law's sizes on `spectrum`, if it has the rank and the precision for them."""
        rest = None if self.target_size is None else self.target_size - len(self.include)
        if rest is not None and rest > spectrum.rank:
            raise RankError(
                f"{self._size_name} is {self.target_size:g}, above the kernel's rank of "
                f"{spectrum.rank + len(self.include)} among the items allowed. {ways_out(self.kernel)}"
            )
        fixed = self.size is not None
        ensemble = Ensemble(spectrum, int(rest or 0) if fixed else None, None if fixed else rest)
        reached = min(math.ceil(ensemble.expected_size - 1e-3), len(spectrum.uncertainty))
        probed = MOST_PIVOTS - len(self.include) if self.kernel is not None and self.kernel.has_long_form else 0
        if reached > max(probed, 0):
            self._judge_rounding(float(spectrum.uncertainty[reached - 1]))
        return ensemble

    def sample_by_chain(
        self, n_samples: int = 1, *, chain: str | None = None, steps: int | None = None, rng: Seed = None
    ) -> ChainSamples:
        """Approximate samples, each the last state of its own Markov chain. Needs no decomposition."""
        if self.items.marginal is not None:
            raise InvalidInputError("mcmc needs features or a kernel_matrix; sample a marginal_kernel exactly instead.")
        self.require_resolved()
        if self.delicate:
            self.note("A chain cannot tell these items apart, so the samples were drawn exactly instead.")
            name = chain or ("swap" if self.size is not None else "add_delete_swap")
            return ChainSamples(self.sample(n_samples, rng=rng), name, 0, 0.0)
        similarity = self.similarity()
        drawn = run_chains(
            similarity,
            self.items.log_quality(None),
            size=self.size,
            expected_size=self.target_size if self.size is None else None,
            chain=chain,
            steps=steps,
            n_samples=n_samples,
            include=self.include,
            exclude=self.exclude,
            rng=rng,
        )
        self.note(*similarity.notes, *drawn.notes)
        return replace(drawn, samples=self.sent_positions(drawn.samples))

    def sample(self, n_samples: int = 1, *, rng: Seed = None) -> list[Indices]:
        """Independent exact samples, each a sorted array of positions."""
        from dppserve.laws.routes import sample_exactly  # it builds on this module

        drawn = sample_exactly(self, n_samples, rng)
        if not drawn.exact:
            warnings.warn(" ".join(self.notes), stacklevel=2)
        return drawn.samples

    @property
    def expected_size(self) -> float:
        """E|X|."""
        return self.ensemble.expected_size + len(self.include)

    def inclusion_probabilities(self, positions: ArrayLike | None = None, *, saddlepoint: bool = False) -> Floats:
        """P(i ∈ X) for `positions` (default: all items), in O(r) each.

        Exact, unless `saddlepoint` swaps an m-DPP for the DPP of the same expected size.
        """
        ensemble = self._relaxed if saddlepoint else self.ensemble
        if positions is not None:
            items, allowed = self._own_positions(as_indices(positions, "positions", self.n_items))
            return np.where(np.isin(items, self.include), 1.0, ensemble.inclusion_probabilities(items)) * allowed
        probabilities = ensemble.inclusion_probabilities()
        probabilities[self.include] = 1.0
        if self._kept is None:
            return probabilities
        spread = np.zeros(self.n_items)
        spread[self._kept] = probabilities
        return spread

    def subset_probabilities(self, subsets: Subsets, *, saddlepoint: bool = False) -> Floats:
        """P(S ⊆ X) for each subset S. Exact, bar `saddlepoint`."""
        ensemble = self._relaxed if saddlepoint else self.ensemble
        result = np.zeros(len(subsets))
        for stack, log_dets in self._given_included(subsets, whole_samples=False):
            result[stack.numbers] = ensemble.stack_probabilities(stack.items, log_dets)
        return result

    @cached_property
    def _relaxed(self) -> Ensemble:
        ensemble = self.ensemble
        return ensemble if self.size is None else Ensemble(ensemble.spectrum, expected_size=ensemble.size)

    def log_probabilities(self, subsets: Subsets) -> Floats:
        """log P(X = S) for each subset S; -inf if it is impossible. Exact, in O(|S|² (d + |S|)) each."""
        ensemble, result = self.ensemble, np.full(len(subsets), -np.inf)
        typical = None if self.target_size is None else math.ceil(self.target_size) - len(self.include)
        for (numbers, sets, n_included), log_dets in self._given_included(subsets, whole_samples=True):
            log_dets[n_included < len(self.include)] = -np.inf
            result[numbers] = ensemble.log_probabilities_from(log_dets, sets.shape[1])
            if self.items.one_off and (tiers := self.tiers) is not None:
                result[numbers] += [tiers.log_probability_shift(s, ensemble.spectrum.log_values, typical) for s in sets]
        return result

    def _given_included(self, subsets: Subsets, *, whole_samples: bool) -> list[tuple[Stack, Floats]]:
        """The subsets less the included items, with their log det in the conditioned L. None that is excluded."""
        stacks = []
        for numbers, sent, dropped in stacks_of(subsets, self.n_items, self._sent_include):
            sets, allowed = self._own_positions(sent)
            if (rows := allowed.all(axis=1)).any():
                stacks.append(Stack(numbers[rows], sets[rows], dropped[rows]))
        whole = [np.hstack([np.tile(self.include, (len(stack.items), 1)), stack.items]) for stack in stacks]
        found = list(zip(stacks, self.items.log_dets(self.kernel, whole, whole_samples=whole_samples), strict=True))
        tiers = self.tiers if self.items.one_off else None
        for (_, sets, _), log_dets in found:
            log_quality = self.items.log_quality(sets.ravel()) if tiers is None else tiers.log_quality[sets]
            log_dets -= self.log_det_included
            if log_quality is not None:
                log_dets += 2 * log_quality.reshape(sets.shape).sum(axis=1)
        return found
