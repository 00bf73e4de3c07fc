"""One distribution over subsets: a DPP or an m-DPP on some items, perhaps given that some are in or out."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dppserve.errors import InvalidInputError, RankError
from dppserve.kernels import Kernel
from dppserve.kernels.conditions import NO_ITEMS, Conditions
from dppserve.laws.items import Items
from dppserve.laws.routes import sample_exactly, sampling_cost
from dppserve.laws.target import Target
from dppserve.runtime.arrays import Floats, Indices, Seed, as_indices
from dppserve.runtime.cost import Cost
from dppserve.runtime.memo import forgetful, within
from dppserve.runtime.streams import key_of
from dppserve.samplers.chains import ChainSamples, chain_cost, checked_chain, rescaling_cost, run_chains
from dppserve.samplers.route import Drawn
from dppserve.samplers.spectral import Ensemble
from dppserve.spectra.determinants import Sets, Subsets
from dppserve.spectra.scored import MOST_ITEMS, Tridiagonal

Result = TypeVar("Result")

_COSINE = Kernel("cosine")


class Law:
    """With `size`, P(X) = det L_X / e_size(L). Otherwise P(X) = det αL_X / det(I + αL), with α = 1 unless it is set to
    give the `expected_size`. Both are conditioned on `include` ⊆ X and `exclude` ∩ X = ∅; included items count towards
    either size. The kernel is not read until it is needed.

    `auto` says that the user left the kernel's type open. Cosine then gives way to gaussian if its rank is too low.
    """

    def __init__(self, items: Items, conditions: Conditions, *, auto: bool = False) -> None:
        self._n_items, self._n_excluded, is_whole = items.n_items, len(conditions.exclude), items.rows is None
        self._kept, self._items, self._conditions = _narrowed(items, conditions)
        self._lasting = is_whole and not items.one_off and self._items.memo is not forgetful
        self._may_leave_cosine = auto and items.kernel == _COSINE
        if self._may_leave_cosine and (conditions.target_size or 0) > items.dimension:
            self._leave_cosine()
        else:
            self.target: Target = Target(self._items, self._conditions, self._lasting)

    def _leave_cosine(self) -> None:
        self._may_leave_cosine = False
        self.target = Target(replace(self._items, kernel=Kernel("gaussian")), self._conditions, self._lasting)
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
        samples, method, exact = self._with_enough_rank(lambda law: sample_exactly(law, n_samples, key, by_spectrum))
        return Drawn(self._as_sent(samples), method, exact and self.exact)

    def sampling_cost(self, n_samples: int = 1) -> Cost:
        """What `draw` is sure to cost. Like the other costs, it leaves out steps that announce their own."""
        return sampling_cost(self.target, n_samples) + Cost(2e-7 * self._n_excluded)

    def chain_cost(self, n_samples: int = 1, *, chain: str | None = None, steps: int | None = None) -> Cost:
        """What `sample_by_chain` costs. With neither size, samples are taken to hold up to 200 items."""
        (n, _, dimension, *_), (size, expected_size, *_) = self.target.outline, self._conditions
        members = min(n / 2, 200) if (asked := self._conditions.target_size) is None else asked
        cost = chain_cost(n, dimension, members, checked_chain(chain, size), steps, n_samples)
        return self.target.opening_cost() + cost + (rescaling_cost(0, dimension, members) if expected_size else Cost())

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
            size, expected_size, *_ = self._conditions
            if target.resolution.delicate:
                target.note("A chain cannot tell these items apart, so the samples were drawn exactly instead.")
                return ChainSamples(self.draw(n_samples, rng=rng).samples, checked_chain(chain, size), 0, 0.0)
            drawn = run_chains(target.pool, size, expected_size, chain=chain, steps=steps, n_samples=n_samples, rng=rng)
            target.note(*target.similarity.notes, *drawn.notes)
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
        include = self._conditions.include
        if positions is not None:
            items, allowed = self._in_target(as_indices(positions, "positions", self._n_items))
            quick = None if saddlepoint or len(items) > MOST_ITEMS else self._tridiagonal
            chances = (quick or self._ensemble(saddlepoint)).inclusion_probabilities(items)
            return (np.where(np.isin(items, include), 1.0, chances) if len(include) else chances) * allowed
        chances = self._ensemble(saddlepoint).inclusion_probabilities()
        chances[include] = 1.0
        return chances if self._kept is None else np.asarray(np.bincount(self._kept, chances, self._n_items), float)

    def subset_probabilities(self, subsets: Subsets, *, saddlepoint: bool = False) -> Floats:
        """P(S ⊆ X) for each subset S. Exact, bar `saddlepoint`."""
        ensemble, (sets, allowed, _) = self._ensemble(saddlepoint), self._free_parts(subsets)
        return ensemble.probabilities_of(sets, partial(self.target.log_dets, whole_samples=False)) * allowed

    def log_probabilities(self, subsets: Subsets) -> Floats:
        """log P(X = S) for each subset S; -inf if it is impossible. Exact, in O(|S|² (d + |S|)) each."""
        form, target, fixed = self._tridiagonal or self.ensemble, self.target, len(self._conditions.include)
        sets, allowed, n_included = self._free_parts(subsets)
        result = form.log_probabilities_from(target.log_dets(sets, whole_samples=True), sets.sums())
        if target.outline.scored and (gaps := target.gaps) is not None and len(gaps.starts) > 1:
            asked, values = self._conditions.target_size, self.ensemble.spectrum.log_values
            typical = None if asked is None else math.ceil(asked) - fixed
            result += [gaps.log_probability_shift(sets.at(number), values, typical) for number in range(sets.n_sets)]
        return np.where(allowed & (n_included == fixed), result, -np.inf)

    def propensities(self, samples: list[Indices]) -> tuple[Floats, list[Floats]]:
        """For samples of this law, their `log_probabilities` and their items' `inclusion_probabilities`.

        If rounding let through a sample whose own probability is 0, the law is no longer `exact`.
        """
        sets = Sets(np.concatenate(samples), np.arange(len(samples)).repeat(list(map(len, samples))), len(samples))
        items = np.sort(sets.items) if len(samples) == 1 else np.unique(sets.items)
        chances, log_probabilities = self.inclusion_probabilities(items), self.log_probabilities(sets)
        if log_probabilities.min() == -np.inf:
            self.target.mark_inexact("Rounding let a sample through whose own probability is 0; ask for fewer items.")
        return log_probabilities, [chances[items.searchsorted(sample)] for sample in samples]

    @property
    def _tridiagonal(self) -> Tridiagonal | None:
        return self._with_enough_rank(lambda target: target.tridiagonal)

    def _ensemble(self, saddlepoint: bool) -> Ensemble:
        ensemble = self.ensemble
        relaxed = saddlepoint and self._conditions.size is not None
        return Ensemble(ensemble.spectrum, expected_size=ensemble.size) if relaxed else ensemble

    def _as_sent(self, samples: list[Indices]) -> list[Indices]:
        """Samples of the target's items, numbered as the caller knows them."""
        return samples if self._kept is None else [self._kept[sample] for sample in samples]

    def _in_target(self, sent: Indices) -> tuple[Indices, NDArray[np.bool_]]:
        """The positions among the target's items, and whether each is there and not excluded."""
        kept, exclude = self._kept, self._conditions.exclude
        if kept is None:
            return sent, ~np.isin(sent, exclude) if len(exclude) else sent >= 0
        own = np.minimum(np.searchsorted(kept, sent), len(kept) - 1)
        return own, kept[own] == sent

    def _free_parts(self, subsets: Subsets) -> tuple[Sets, NDArray[np.bool_] | bool, Indices | int]:
        """The subsets' free items; whether each subset holds no excluded item; and how many included ones it holds."""
        sent = Sets.of(subsets, self._n_items)
        if self._kept is None and not self._conditions.name_items:
            return sent, True, 0
        items, allowed = self._in_target(sent.items)
        included, possible = np.isin(items, self._conditions.include), sent.sums(~allowed) == 0
        free = possible[sent.owners] & ~included
        return Sets(items[free], sent.owners[free], sent.n_sets), possible, sent.sums(included)


def _narrowed(items: Items, conditions: Conditions) -> tuple[Indices | None, Items, Conditions]:
    """If most items cannot be drawn: the positions of the others, and the question as if only those had been sent."""
    _, _, include, exclude = conditions
    if items.is_marginal or not 0 < 2 * items.count_drawable(exclude) < items.n_items:
        return None, items, conditions
    kept = np.union1d(items.drawable(exclude), include) if len(include) else items.drawable(exclude)
    memo = within(items.memo, "live") if not len(exclude) and len(kept) == items.count_drawable(exclude) else forgetful
    fewer = items.of_query(items.rows_at(kept), None if items.log_factors is None else items.log_factors[kept], memo)
    return kept, fewer, conditions._replace(include=np.searchsorted(kept, include), exclude=NO_ITEMS)
