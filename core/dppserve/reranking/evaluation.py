"""Choosing a strategy and a diversity from judged queries, and saying when the queries cannot tell."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel, Similarity
from dppserve.reranking.cost import rerank_cost
from dppserve.reranking.metrics import pair_distances
from dppserve.reranking.ranking import Strategy, rerank
from dppserve.runtime.arrays import Floats, as_indices, as_vector
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import Cost, announce

STRATEGIES: tuple[Strategy, ...] = ("dpp", "coverage", "mmr")
DIVERSITIES = (0.1, 0.3, 0.5, 0.7, 0.9)

# Each earlier result on an intent leaves this share of its worth to the next: 1 - α.
_WORTH_LEFT = 0.5
_SIGN_FLIPS, _LEVEL = 2000, 0.05


class Judgment(NamedTuple):
    """The `gain` (0 or more) of the item at this position, and the `intents` behind the query that it serves.

    `item` is None for an item that was judged but is no candidate. It counts towards the ideal list.
    """

    item: int | None
    gain: float
    intents: Collection[Hashable] = ()


@dataclass(frozen=True)
class JudgedQuery:
    """`features` and `scores` as `rerank` takes them, and any of its other arguments in `controls`.

    An item without a judgment has gain 0.
    """

    features: ArrayLike | Similarity
    scores: ArrayLike | None
    judgments: Sequence[Judgment]
    controls: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Figure:
    """A `mean` over the queries, its `difference` from score order's, and the `standard_error` of that (or None)."""

    mean: float
    difference: float
    standard_error: float | None


@dataclass(frozen=True)
class Setting:
    """How one strategy did at one diversity. A figure is None if no query has what it needs, such as intents."""

    strategy: Strategy
    diversity: float
    ndcg: Figure | None
    alpha_ndcg: Figure | None
    intent_recall: Figure | None
    mean_distance: Figure | None


@dataclass(frozen=True)
class Evaluation:
    """`recommended` has the best mean of `metric`. `conclusive`: chance does not explain its lead on score order."""

    score_order: Setting
    settings: list[Setting]
    recommended: Setting
    metric: str
    conclusive: bool
    n_queries: int
    notes: list[str]


def evaluate(
    queries: Iterable[JudgedQuery],
    size: int = 10,
    *,
    strategies: Sequence[Strategy] = STRATEGIES,
    diversities: Sequence[float] = DIVERSITIES,
    kernel: Kernel | None = None,
) -> Evaluation:
    """Re-rank each query to `size` results under every strategy and diversity, and compare with score order.

    nDCG has the gains as they are, and the discount 1 / log2(1 + place). α-nDCG (Clarke and others, 2008; α = 0.5) and
    intent recall count the intents of items with a gain above 0. The recommendation goes by α-nDCG if there are any.

    >>> query = JudgedQuery(np.eye(2)[[0, 0, 1]], [3, 2, 1], [Judgment(i, 1, [k]) for i, k in enumerate("aab")])
    >>> evaluate([query], 2).recommended.alpha_ndcg.mean
    1.0
    """
    if size < 1:
        raise InvalidInputError(f"size must be 1 or more; got {size}.")
    tried: list[tuple[Strategy, float]] = [
        ("dpp", 0.0),
        *((name, level) for name in strategies for level in diversities),
    ]
    measured = []
    for number, query in enumerate(queries):
        report("queries", number, number + 1)
        try:
            measured.append(_measure(query, size, tried, kernel))
        except InvalidInputError as error:
            raise type(error)(f"In queries[{number}], {error}") from None
    figures = np.array([one for one in measured if one is not None])  # by query, setting and figure
    if not len(figures):
        raise InvalidInputError("No query has a judgment with a gain above 0, so no list is better than another.")
    notes = []
    if left_out := len(measured) - len(figures):
        notes.append(f"{left_out} of the queries have no judgment with a gain above 0, and were left out.")

    by_figure = [_summaries(figures[:, :, k]) for k in range(figures.shape[2])]
    settings = [Setting(*setting, *own) for setting, *own in zip(tried, *by_figure, strict=True)]
    has_intents = ~np.isnan(figures[:, 0, 1])
    metric, values = ("alpha_ndcg", figures[has_intents, :, 1]) if has_intents.any() else ("ndcg", figures[:, :, 0])
    if not has_intents.any():
        notes.append("No judgment has intents, so nDCG decides. It gives no credit for variety: see mean_distance too.")
    best = int(values.mean(axis=0).round(12).argmax())
    conclusive = best > 0 and bool(_beat_chance(values - values[:, :1], allowing_for_all=True)[best])
    notes += _verdict(values, tried, best, conclusive)
    return Evaluation(settings[0], settings[1:], settings[best], metric, conclusive, len(figures), notes)


def evaluation_cost(
    kernel: Kernel | None,
    dimension: int,
    n_candidates: int,
    size: int,
    strategies: Sequence[Strategy],
    diversities: Sequence[float],
) -> Cost:
    """What `evaluate` costs for one query."""
    size = min(size, n_candidates)
    costs = [rerank_cost(kernel, dimension, n_candidates, size, name, 1.0) for name in strategies]
    measuring = 3e-5 + size**2 * (2e-8 + 2e-10 * dimension)
    seconds = len(diversities) * sum(cost.seconds + measuring for cost in costs)
    return Cost(3e-4 + seconds, max(cost.bytes for cost in costs))


def _measure(
    query: JudgedQuery, size: int, tried: list[tuple[Strategy, float]], kernel: Kernel | None
) -> Floats | None:
    """The four figures of each setting, NaN where they do not apply. None for a query with no relevant item."""
    features = query.features
    similarity = features if isinstance(features, Similarity) else Similarity.of_features(features, kernel)
    gains = as_vector([judgment.gain for judgment in query.judgments], "the judgments' gain", non_negative=True)
    if not gains.any():
        return None
    # One row for each judgment, and a last one for every item that has none.
    gains, serves = (
        np.append(gains / gains.max(), 0.0),
        _intents_served(query.judgments, len(tried) * min(size, similarity.n_items)),
    )
    row_of = np.full(similarity.n_items, len(gains) - 1)
    item_at = {row: judgment.item for row, judgment in enumerate(query.judgments) if judgment.item is not None}
    rows, items = list(item_at), as_indices(list(item_at.values()), "judgments", similarity.n_items)
    if len(np.unique(items)) < len(items):
        raise InvalidInputError("judgments names an item twice; give it one gain, and all its intents together.")
    row_of[items] = rows
    ideal, alpha_ideal = _discounted(np.sort(gains)[::-1][:size]), _alpha_dcg(serves[_greedy_order(serves, size)])

    judged, figures = np.full((len(tried), min(size, similarity.n_items)), -1), np.full((len(tried), 4), math.nan)
    for number, (name, level) in enumerate(tried):
        chosen = rerank(similarity, query.scores, size, level, strategy=name, **query.controls).indices
        judged[number, : len(chosen)] = row_of[chosen]
        figures[number, 3] = pair_distances(similarity, chosen)[0] if len(chosen) > 1 else math.nan
    figures[:, 0] = _discounted(gains[judged]) / ideal
    if alpha_ideal:
        served = serves[judged]
        figures[:, 1], figures[:, 2] = _alpha_dcg(served) / alpha_ideal, served.any(axis=1).mean(axis=1)
    return figures


def _intents_served(judgments: Sequence[Judgment], n_places: int) -> np.ndarray:
    """Whether each judgment's item serves each intent, with a last row that serves none."""
    columns: dict[Hashable, int] = {}
    entries = [
        (row, columns.setdefault(intent, len(columns)))
        for row, (_, gain, intents) in enumerate(judgments)
        for intent in ([intents] if isinstance(intents, str) else intents)
        if gain > 0
    ]
    n_cells = (len(judgments) + 3 * n_places) * len(columns)
    announce("Tabling the intents", Cost(4e-9 * n_cells, 9 * n_cells))
    serves = np.zeros((len(judgments) + 1, len(columns)), bool)
    serves[tuple(np.array(entries, np.int64).reshape(-1, 2).T)] = True
    return serves


def _discounted(gains: Floats) -> Floats:
    """The DCG of each list, whose gains lie along the last axis."""
    return np.asarray(gains @ (1 / np.log2(np.arange(2, gains.shape[-1] + 2))))


def _alpha_dcg(served: np.ndarray) -> Floats:
    """Of each list, from whether each of its places serves each intent."""
    return _discounted((served * _WORTH_LEFT ** (served.cumsum(axis=-2) - served)).sum(axis=-1))


def _greedy_order(serves: np.ndarray, size: int) -> list[int]:
    """The usual stand-in for the list with the highest α-DCG, which is NP-hard to find."""
    order: list[int] = []
    worth = np.ones(serves.shape[1])
    for place in range(min(size, len(serves))):
        report("ideal list", place, size)
        gains = serves @ worth
        gains[order] = -1
        order.append(int(gains.argmax()))
        worth[serves[order[-1]]] *= _WORTH_LEFT
    return order


def _summaries(values: Floats) -> list[Figure | None]:
    """One figure for each setting, from `values` (queries, settings). A NaN, or one for score order, is left out."""
    differences = values - values[:, :1]
    known = ~np.isnan(differences)
    counts = known.sum(axis=0)
    means, gaps = (own.sum(axis=0, where=known) / counts.clip(1) for own in (values, differences))
    errors = np.sqrt(np.square(differences - gaps).sum(axis=0, where=known) / (counts * (counts - 1)).clip(1))
    return [
        Figure(mean, gap, error if count > 1 else None) if count else None
        for count, mean, gap, error in zip(*(own.tolist() for own in (counts, means, gaps, errors)), strict=True)
    ]


def _beat_chance(differences: Floats, *, allowing_for_all: bool) -> NDArray[np.bool_]:
    """Whether each column of `differences` (queries, settings) is above 0.

    If a setting did not differ from its baseline, each query's difference could as well have the opposite sign. So the
    column's standardised sum is compared with what random signs give it, or the largest column (Westfall and Young).
    """
    lengths = np.linalg.norm(differences, axis=0)
    scaled, rng = differences / np.where(lengths > 1e-9, lengths, np.inf), np.random.default_rng(0)
    signs = (np.sign(rng.random((100, len(scaled)), np.float32) - 0.5) for _ in range(_SIGN_FLIPS // 100))
    sums = np.concatenate([block @ scaled for block in signs])
    by_chance = sums.max(axis=1, keepdims=True) if allowing_for_all else sums
    return np.asarray((by_chance >= scaled.sum(axis=0) - 1e-9).mean(axis=0) < _LEVEL)


def _verdict(values: Floats, tried: list[tuple[Strategy, float]], best: int, conclusive: bool) -> list[str]:
    """What the queries cannot tell."""
    if best == 0:
        return ["No setting does better than score order on these queries."]
    if not conclusive:
        return [
            f"These {len(values)} queries cannot tell the recommended setting from score order: with {len(tried) - 1} "
            "settings tried, chance explains its lead. Judge more queries, or try fewer settings."
        ]
    beaten = _beat_chance(values[:, best : best + 1] - values, allowing_for_all=False)
    close = [f"{name} at {level:g}" for k, (name, level) in enumerate(tried) if k not in (0, best) and not beaten[k]]
    return [f"These queries cannot tell the recommended setting from {', '.join(close)}."] if close else []
