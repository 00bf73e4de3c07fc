"""One distribution over subsets: a DPP or an m-DPP on some items, perhaps given that some are in or out."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dppserve.errors import InvalidInputError, RankError
from dppserve.kernels import Kernel
from dppserve.kernels.conditions import Conditions
from dppserve.laws.items import Items
from dppserve.laws.routes import sample_exactly, sampling_cost
from dppserve.laws.target import Target
from dppserve.runtime.arrays import Floats, Indices, Seed, as_indices
from dppserve.runtime.cost import Cost
from dppserve.runtime.streams import key_of
from dppserve.samplers.chains import ChainSamples, chain_cost, run_chains
from dppserve.samplers.route import Drawn
from dppserve.samplers.spectral import Ensemble
from dppserve.spectra.subsets import Stack, Subsets, stacks_of
from dppserve.spectra.tridiagonal import MOST_ITEMS, Tridiagonal

Result = TypeVar("Result")

_COSINE = Kernel("cosine")


class Law:
    """With `size`, P(X) = det L_X / e_size(L). Otherwise P(X) = det αL_X / det(I + αL), with α = 1 unless it is set to
    give the `expected_size`. Both are conditioned on `include` ⊆ X and `exclude` ∩ X = ∅; included items count towards
    either size. Nothing is computed until it is needed.

    `auto` says that the user left the kernel's type open. Cosine then gives way to gaussian if its rank is too low.
    """

    def __init__(self, items: Items, conditions: Conditions, *, auto: bool = False) -> None:
        self._items, self._conditions, self.target = items, conditions, Target(items, conditions)
        self._may_leave_cosine = auto and items.kernel == _COSINE
        if self._may_leave_cosine and (conditions.target_size or 0) > items.dimension:
            self._leave_cosine()

    def _leave_cosine(self) -> None:
        self._may_leave_cosine = False
        self.target = Target(replace(self._items, kernel=Kernel("gaussian")), self._conditions)
        self.target.note(
            f"{self._conditions.size_name} is above the rank of the cosine kernel, which is at most the "
            f"{self._items.dimension} columns, so the gaussian kernel was used."
        )

    def _with_enough_rank(self, compute: Callable[[Target], Result]) -> Result:
        """Dependent columns make the rank lower than their number, which shows only in computing."""
        target = self.target
        try:
            return compute(target)
        except RankError:
            if self._may_leave_cosine:
                self._leave_cosine()
            if self.target is target:
                raise
        return compute(self.target)

    @property
    def kernel(self) -> Kernel | None:
        """The kernel with all its defaults resolved; None for a matrix."""
        return self.target.kernel

    @property
    def notes(self) -> list[str]:
        """A sentence for each repair or fallback so far."""
        return list(self.target.notes)

    @property
    def exact(self) -> bool:
        """False once rounding is found to move probabilities by more than 1e-6."""
        return self.target.exact

    @property
    def ensemble(self) -> Ensemble:
        """The spectral form of the law, on the `target`'s items less those included."""
        return self._with_enough_rank(lambda target: target.ensemble)

    def sample(self, n_samples: int = 1, *, rng: Seed = None) -> list[Indices]:
        """Independent exact samples, each a sorted array of positions. Warns if they are not quite exact."""
        drawn = self.draw(n_samples, rng=rng)
        if not drawn.exact:
            warnings.warn(" ".join(self.notes), stacklevel=2)
        return drawn.samples

    def draw(self, n_samples: int = 1, *, rng: Seed = None, estimate: bool = True) -> Drawn:
        """`sample`, with the name of the route that served it and whether it is exact.

        Unless it may `estimate` the α for an `expected_size`, it decomposes the kernel however large that is.
        """
        if n_samples < 0:
            raise InvalidInputError(f"n_samples must be 0 or more; got {n_samples}.")
        key, by_spectrum = key_of(rng), not estimate and self._conditions.expected_size is not None
        samples, method, exact = self._with_enough_rank(
            lambda target: sample_exactly(target, n_samples, key, by_spectrum=by_spectrum)
        )
        return Drawn(self._as_sent(samples), method, exact and self.exact)

    def sampling_cost(self, n_samples: int = 1) -> Cost:
        """What `draw` is sure to cost. Like the other costs, it leaves out steps that announce their own."""
        return sampling_cost(self.target, n_samples) + Cost(2e-7 * len(self._conditions.exclude))

    def chain_cost(self, n_samples: int = 1, *, chain: str | None = None, steps: int | None = None) -> Cost:
        """What `sample_by_chain` costs."""
        outline, (size, expected_size, *_) = self.target.outline, self._conditions
        cost = chain_cost(
            outline.n_items,
            outline.dimension,
            size=size,
            expected_size=expected_size,
            chain=chain,
            steps=steps,
            n_samples=n_samples,
        )
        return self.target.opening_cost() + cost

    def probabilities_cost(self) -> Cost:
        """What any probability is sure to cost."""
        return self.target.spectrum_cost()

    def sample_by_chain(
        self, n_samples: int = 1, *, chain: str | None = None, steps: int | None = None, rng: Seed = None
    ) -> ChainSamples:
        """Approximate samples, each the last state of its own Markov chain. Needs no decomposition."""
        if self._items.is_marginal:
            raise InvalidInputError("mcmc needs features or a kernel_matrix; sample a marginal_kernel exactly instead.")

        def run(target: Target) -> ChainSamples:
            target.require_possible()
            if target.delicate:
                target.note("A chain cannot tell these items apart, so the samples were drawn exactly instead.")
                name = chain or ("add_delete_swap" if target.size is None else "swap")
                return ChainSamples(self.draw(n_samples, rng=rng).samples, name, 0, 0.0)
            similarity = target.similarity()
            drawn = run_chains(
                similarity,
                target.items.log_quality(),
                **target.conditions._asdict(),
                chain=chain,
                steps=steps,
                n_samples=n_samples,
                rng=rng,
            )
            target.note(*similarity.notes, *drawn.notes)
            return replace(drawn, samples=self._as_sent(drawn.samples))

        return self._with_enough_rank(run)

    @property
    def expected_size(self) -> float:
        """E|X|."""
        return self.ensemble.expected_size + len(self._conditions.include)

    def inclusion_probabilities(self, positions: ArrayLike | None = None, *, saddlepoint: bool = False) -> Floats:
        """P(i ∈ X) for `positions` (default: all items), in O(r) each.

        Exact, unless `saddlepoint` swaps an m-DPP for the DPP of the same expected size.
        """
        if positions is not None:
            sent = as_indices(positions, "positions", self._items.n_items)
            quick = None if saddlepoint or len(sent) > MOST_ITEMS else self._tridiagonal
            form, (items, allowed) = quick or self._ensemble(saddlepoint), self._in_target(sent)
            chances, include = form.inclusion_probabilities(items) * allowed, self.target.include
            return np.where(np.isin(items, include) & allowed, 1.0, chances) if len(include) else chances
        ensemble, target = self._ensemble(saddlepoint), self.target
        probabilities = ensemble.inclusion_probabilities()
        probabilities[target.include] = 1.0
        if target.kept is None:
            return probabilities
        spread = np.zeros(self._items.n_items)
        spread[target.kept] = probabilities
        return spread

    def subset_probabilities(self, subsets: Subsets, *, saddlepoint: bool = False) -> Floats:
        """P(S ⊆ X) for each subset S. Exact, bar `saddlepoint`."""
        ensemble, result = self._ensemble(saddlepoint), np.zeros(len(subsets))
        for stack, log_dets in self._given_included(subsets, whole_samples=False):
            result[stack.numbers] = ensemble.stack_probabilities(stack.items, log_dets)
        return result

    def log_probabilities(self, subsets: Subsets) -> Floats:
        """log P(X = S) for each subset S; -inf if it is impossible. Exact, in O(|S|² (d + |S|)) each."""
        form, target, result = self._tridiagonal or self.ensemble, self.target, np.full(len(subsets), -np.inf)
        typical = None if target.target_size is None else math.ceil(target.target_size) - len(target.include)
        for (numbers, sets, n_included), log_dets in self._given_included(subsets, whole_samples=True):
            log_dets[n_included < len(target.include)] = -np.inf
            result[numbers] = form.log_probabilities_from(log_dets, sets.shape[1])
            if isinstance(form, Ensemble) and target.items.one_off and (gaps := target.gaps) is not None:
                result[numbers] += [gaps.log_probability_shift(s, form.spectrum.log_values, typical) for s in sets]
        return result

    def propensities(self, samples: list[Indices]) -> tuple[Floats, list[Floats]]:
        """For samples of this law, their `log_probabilities` and their items' `inclusion_probabilities`.

        If rounding let through a sample whose own probability is 0, the law is no longer `exact`.
        """
        items = np.unique(np.concatenate(samples))
        chances, log_probabilities = self.inclusion_probabilities(items), self.log_probabilities(samples)
        if log_probabilities.min() == -np.inf:
            self.target.mark_inexact("Rounding let a sample through whose own probability is 0; ask for fewer items.")
        return log_probabilities, [chances[np.searchsorted(items, sample)] for sample in samples]

    @property
    def _tridiagonal(self) -> Tridiagonal | None:
        return self._with_enough_rank(lambda target: target.tridiagonal)

    def _ensemble(self, saddlepoint: bool) -> Ensemble:
        ensemble = self.ensemble
        relaxed = saddlepoint and self._conditions.size is not None
        return Ensemble(ensemble.spectrum, expected_size=ensemble.size) if relaxed else ensemble

    def _as_sent(self, samples: list[Indices]) -> list[Indices]:
        """Samples of the target's items, numbered as the caller knows them."""
        kept = self.target.kept
        return samples if kept is None else [kept[sample] for sample in samples]

    def _in_target(self, sent: Indices) -> tuple[Indices, NDArray[np.bool_]]:
        """The positions among the target's items, and whether each is there and not excluded."""
        kept, exclude = self.target.kept, self.target.exclude
        if kept is None:
            return sent, ~np.isin(sent, exclude) if len(exclude) else np.full(sent.shape, True)
        own = np.minimum(np.searchsorted(kept, sent), len(kept) - 1)
        return own, kept[own] == sent

    def _given_included(self, subsets: Subsets, *, whole_samples: bool) -> list[tuple[Stack, Floats]]:
        """The subsets that hold no excluded item, less the included items, with their log det in the conditioned L."""
        target, stacks = self.target, []
        for numbers, sent, dropped in stacks_of(subsets, self._items.n_items, self._conditions.include):
            sets, allowed = self._in_target(sent)
            if (rows := allowed.all(axis=1)).any():
                stacks.append(Stack(numbers[rows], sets[rows], dropped[rows]))
        whole = [np.hstack([np.tile(target.include, (len(stack.items), 1)), stack.items]) for stack in stacks]
        found = list(zip(stacks, target.items.log_dets(target.kernel, whole, whole_samples=whole_samples), strict=True))
        gaps = target.gaps if target.items.one_off else None
        for (_, sets, _), log_dets in found:
            log_quality = target.items.log_quality(sets.ravel()) if gaps is None else gaps.log_quality[sets]
            log_dets -= target.log_det_included
            if log_quality is not None:
                log_dets += 2 * log_quality.reshape(sets.shape).sum(axis=1)
        return found
