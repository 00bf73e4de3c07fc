"""The library's front door for sampling and probabilities."""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np
from numpy.typing import ArrayLike

from dppserve.kernels import Kernel, Similarity
from dppserve.kernels.scores import ScoreType, higher_is_better, log_quality_from_scores
from dppserve.laws.items import GroundSet
from dppserve.laws.law import Law
from dppserve.runtime.arrays import Floats, Indices, Seed, as_matrix, as_vector
from dppserve.runtime.memo import remembering
from dppserve.spectra.marginal import marginal_spectrum, similarity_of_spectrum

SAMPLING_DIVERSITY = 0.2


class DPP:
    """Items with a kernel L_ij = q_i S_ij q_j. It is decomposed on first use, and the decomposition is kept.

    q is `quality` (n,), times exp(z (1 - δ) / (2δ)) for standardised `scores` z and `diversity` δ. `score_type`
    is `similarity` (higher is better), `distance` (lower is better) or `rank` (no scores: the best rows come first).
    The arrays are read in place, so they must not change afterwards.

    >>> dpp = DPP.of_features(np.random.default_rng(0).standard_normal((1000, 64)))
    >>> dpp.sample(5, rng=0).shape
    (5,)
    >>> round(float(dpp.law(5).inclusion_probabilities().sum()), 9)
    5.0
    """

    def __init__(self, items: GroundSet) -> None:
        self.items = items
        self._plain_law = lru_cache(maxsize=16)(lambda size, expected: Law(items, size=size, expected_size=expected))

    @classmethod
    def of_features(
        cls,
        features: ArrayLike,
        kernel: Kernel | None = None,
        *,
        quality: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        score_type: ScoreType = "similarity",
        diversity: float = SAMPLING_DIVERSITY,
    ) -> "DPP":
        """S from `features` (n, d) and a `kernel`. Under cosine, linear and polynomial kernels it is never formed."""
        matrix = as_matrix(features, "features")
        asked = (kernel or Kernel()).for_dimension(matrix.shape[1])

        def similarity(kernel: Kernel | None, rows: Indices | None) -> Similarity:
            return Similarity.of_checked_features(matrix, kernel or asked, rows)

        scores = higher_is_better(scores, score_type, len(matrix))
        weights = _log_quality(len(matrix), quality, scores, diversity)
        resolved, one_off = asked.resolved(matrix), scores is not None
        return cls(
            GroundSet(
                len(matrix),
                matrix.shape[1],
                resolved,
                similarity,
                weights,
                remembering(),
                asked.lacks_bandwidth,
                one_off,
            )
        )

    @classmethod
    def of_matrix(
        cls,
        matrix: ArrayLike,
        *,
        quality: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        score_type: ScoreType = "similarity",
        diversity: float = SAMPLING_DIVERSITY,
    ) -> "DPP":
        """S given as a symmetric, positive semi-definite `matrix` (n, n)."""
        whole = Similarity.of_matrix(matrix)
        scores = higher_is_better(scores, score_type, whole.n_items)
        weights = _log_quality(whole.n_items, quality, scores, diversity)
        return cls(
            GroundSet(
                whole.n_items, 0, None, _part_of(lambda: whole), weights, remembering(), False, scores is not None
            )
        )

    @classmethod
    def of_marginal_kernel(cls, matrix: ArrayLike, *, quality: ArrayLike | None = None) -> "DPP":
        """The DPP with P(S ⊆ X) = det K_S, for `matrix` K (n, n) with eigenvalues in [0, 1]."""
        spectrum = marginal_spectrum(as_matrix(matrix, "marginal_kernel"))
        similarity = _part_of(cache(lambda: similarity_of_spectrum(spectrum)))
        weights = _log_quality(spectrum.n_items, quality, None, SAMPLING_DIVERSITY)
        return cls(
            GroundSet(spectrum.n_items, 0, None, similarity, weights, remembering(), marginal=lambda: (spectrum, None))
        )

    def law(
        self,
        size: int | None = None,
        *,
        expected_size: float | None = None,
        include: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
    ) -> Law:
        """The m-DPP of this `size`, or else the DPP. It gives many samples at once, and probabilities."""
        if include is None and exclude is None:
            return self._plain_law(size, expected_size)
        include, exclude = () if include is None else include, () if exclude is None else exclude
        return Law(self.items, size=size, expected_size=expected_size, include=include, exclude=exclude)

    def sample(
        self,
        size: int | None = None,
        *,
        expected_size: float | None = None,
        include: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
        rng: Seed = None,
    ) -> Indices:
        """One exact sample of that `law`, as sorted row numbers."""
        return self.law(size, expected_size=expected_size, include=include, exclude=exclude).sample(rng=rng)[0]


def _part_of(whole: Callable[[], Similarity]) -> Callable[[Kernel | None, Indices | None], Similarity]:
    return lambda _, positions: whole() if positions is None else whole().take(positions)


def _log_quality(
    n_items: int, quality: ArrayLike | None, scores: ArrayLike | None, diversity: float
) -> Callable[[Indices | None], Floats | None]:
    if quality is None and scores is None:
        return lambda _: None
    total = np.zeros(n_items)
    if quality is not None:
        with np.errstate(divide="ignore"):
            total += np.log(as_vector(quality, "quality", n_items, non_negative=True))
    if scores is not None:
        total += log_quality_from_scores(as_vector(scores, "scores", n_items), diversity)
    return lambda positions: total if positions is None else total[positions]
