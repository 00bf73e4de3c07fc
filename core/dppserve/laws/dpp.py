"""The library's front door for sampling and probabilities."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dppserve.kernels import AUTO, Kernel
from dppserve.kernels.conditions import Conditions
from dppserve.kernels.frames import read_frame
from dppserve.kernels.labels import Filter
from dppserve.kernels.scores import ScoreType, higher_is_better, log_factors_of
from dppserve.kernels.search import DEFAULT_FETCH, shortlist
from dppserve.laws.items import FeatureItems, Items, MarginalItems, MatrixItems
from dppserve.laws.law import Law
from dppserve.runtime.arrays import Floats, Indices, Seed, as_matrix, as_vector
from dppserve.runtime.memo import remembering
from dppserve.tables import as_features

SAMPLING_DIVERSITY = 0.2

_LAWS_KEPT = 16


class DPP:
    """Items with a kernel L_ij = q_i S_ij q_j. It is decomposed on first use, and the decomposition is kept.

    q is `quality` (n,), times exp(z (1 - δ) / (2δ)) for standardised `scores` z and `diversity` δ. `score_type`
    is `similarity` (higher is better), `distance` (lower is better) or `rank` (no scores: the best rows come first).
    `boosts` (n,) is added to z. Only items that pass the `filter` are candidates. A `query` (d,) takes the place of
    `scores`: the candidates are then the `fetch` with the highest cosine. Results count rows of all the items.

    The arrays are read in place, so they must not change afterwards.

    >>> dpp = DPP.of_features(np.random.default_rng(0).standard_normal((1000, 64)))
    >>> dpp.sample(5, rng=0).shape
    (5,)
    >>> round(float(dpp.law(5).inclusion_probabilities().sum()), 9)
    5.0
    """

    def __init__(self, items: Items, candidates: Indices | None = None, *, auto: bool = False) -> None:
        self.items, self._candidates, self._auto = items, candidates, auto
        #: How the features were read, if they came as a data frame.
        self.notes: list[str] = []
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
        query: ArrayLike | None = None,
        fetch: int = DEFAULT_FETCH,
        filter: Sequence[Filter] = (),
        boosts: ArrayLike | None = None,
        diversity: float = SAMPLING_DIVERSITY,
    ) -> "DPP":
        """S from `features` (n, d) and a `kernel`. Under cosine, linear and polynomial kernels it is never formed."""
        features, kernel, query, notes, _ = read_frame(features, kernel, query)
        values = as_features(features, checked_later=query is not None)
        data, kernel, memo = _Arrays(values, quality), kernel or AUTO, remembering()
        candidates, factors = _scored(values, scores, score_type, filter, query, fetch, boosts, diversity)
        items = FeatureItems(data, memo, memo, kernel.for_dimension(data.dimension), None, factors)
        dpp = cls(items, candidates, auto=kernel.type == "auto")
        dpp.notes = notes
        return dpp

    @classmethod
    def of_matrix(
        cls,
        matrix: ArrayLike,
        *,
        quality: ArrayLike | None = None,
        scores: ArrayLike | None = None,
        score_type: ScoreType = "similarity",
        filter: Sequence[Filter] = (),
        boosts: ArrayLike | None = None,
        diversity: float = SAMPLING_DIVERSITY,
    ) -> "DPP":
        """S given as a symmetric, positive semi-definite `matrix` (n, n)."""
        data, memo = _Arrays(as_matrix(matrix, "kernel_matrix"), quality), remembering()
        candidates, factors = _scored(data.values, scores, score_type, filter, None, 0, boosts, diversity)
        items = MatrixItems(data, memo, memo, log_factors=factors)
        items.check()
        return cls(items, candidates)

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
        law = Law(self.items, self._conditions(size, expected_size, include, exclude), auto=self._auto)
        if plain:
            self._laws = dict(list(self._laws.items())[1 - _LAWS_KEPT :]) | {(size, expected_size): law}
        return law

    def _conditions(
        self, size: int | None, expected_size: float | None, include: ArrayLike | None, exclude: ArrayLike | None
    ) -> Conditions:
        """Items that are no candidates are excluded, unless they are included."""
        asked = Conditions.of(self.items.n_items, size, expected_size, include, exclude)
        if self._candidates is None:
            return asked
        barred = np.full(self.items.n_items, True)
        barred[self._candidates] = barred[asked.include] = False
        barred[asked.exclude] = True
        Conditions.of(len(barred) - int(np.count_nonzero(barred)), size, expected_size)
        return asked._replace(exclude=np.flatnonzero(barred))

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


def _scored(
    values: Floats,
    scores: ArrayLike | None,
    score_type: ScoreType,
    filter: Sequence[Filter],
    query: ArrayLike | None,
    fetch: int,
    boosts: ArrayLike | None,
    diversity: float,
) -> tuple[Indices | None, Floats | None]:
    """The candidates (None: all), and what their scores and boosts add to the log quality of each item."""
    candidates, n_items = None, len(values)
    if filter or query is not None:
        candidates, scores = shortlist(values, n_items, scores, score_type, filter, query, fetch)
    own = slice(None) if candidates is None else candidates
    count = n_items if candidates is None else len(candidates)
    scores = higher_is_better(scores, score_type, count)
    scores = None if scores is None else as_vector(scores, "scores", count)
    factors = log_factors_of(scores, None if boosts is None else as_vector(boosts, "boosts", n_items)[own], diversity)
    if candidates is None or factors is None:
        return candidates, factors
    return candidates, np.asarray(np.bincount(candidates, factors, n_items), np.float64)
