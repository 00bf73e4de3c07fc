"""The library's front door for sampling and probabilities."""

from numpy.typing import ArrayLike

from dppserve.kernels import AUTO, Kernel
from dppserve.kernels.conditions import Conditions
from dppserve.kernels.scores import ScoreType, higher_is_better, log_quality_from_scores
from dppserve.laws.items import FeatureItems, Items, MarginalItems, MatrixItems
from dppserve.laws.law import Law
from dppserve.runtime.arrays import Floats, Indices, Seed, as_matrix, as_vector
from dppserve.runtime.memo import remembering

SAMPLING_DIVERSITY = 0.2

_LAWS_KEPT = 16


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

    def __init__(self, items: Items, *, auto: bool = False) -> None:
        self.items, self._auto = items, auto
        self._laws: dict[tuple[int | None, float | None], Law] = {}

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
        data, kernel, memo = _Arrays(as_matrix(features, "features"), quality), kernel or AUTO, remembering()
        factors = _log_factors(data.n_items, scores, score_type, diversity)
        items = FeatureItems(data, memo, memo, kernel.for_dimension(data.dimension), None, factors)
        return cls(items, auto=kernel.type == "auto")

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
        data, memo = _Arrays(as_matrix(matrix, "kernel_matrix"), quality), remembering()
        items = MatrixItems(data, memo, memo, log_factors=_log_factors(data.n_items, scores, score_type, diversity))
        items.check()
        return cls(items)

    @classmethod
    def of_marginal_kernel(cls, matrix: ArrayLike, *, quality: ArrayLike | None = None) -> "DPP":
        """The DPP with P(S ⊆ X) = det K_S, for `matrix` K (n, n) with eigenvalues in [0, 1]."""
        memo = remembering()
        items = MarginalItems(_Arrays(as_matrix(matrix, "marginal_kernel"), quality), memo, memo)
        items.check()
        return cls(items)

    def law(
        self,
        size: int | None = None,
        *,
        expected_size: float | None = None,
        include: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
    ) -> Law:
        """The m-DPP of this `size`, or else the DPP. It gives many samples at once, and probabilities."""
        plain = include is None and exclude is None
        if plain and (law := self._laws.get((size, expected_size))) is not None:
            return law
        law = Law(self.items, Conditions.of(self.items.n_items, size, expected_size, include, exclude), auto=self._auto)
        if plain:
            self._laws = dict(list(self._laws.items())[1 - _LAWS_KEPT :]) | {(size, expected_size): law}
        return law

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


class _Arrays:
    """`Data` in memory."""

    def __init__(self, values: Floats, quality: ArrayLike | None) -> None:
        self.values, (self.n_items, self.dimension) = values, values.shape
        self._quality = None if quality is None else as_vector(quality, "quality", len(values), non_negative=True)

    def gather(self, rows: Indices) -> tuple[Floats, Indices]:
        return self.values, rows

    def quality(self, rows: Indices | None = None) -> Floats | None:
        return self._quality if self._quality is None or rows is None else self._quality[rows]


def _log_factors(n_items: int, scores: ArrayLike | None, score_type: ScoreType, diversity: float) -> Floats | None:
    scores = higher_is_better(scores, score_type, n_items)
    return None if scores is None else log_quality_from_scores(as_vector(scores, "scores", n_items), diversity)
