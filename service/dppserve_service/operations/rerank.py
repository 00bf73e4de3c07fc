"""Re-rank one query, or a batch of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.kernels import Similarity, cosines_cost
from dppserve.laws import Items
from dppserve.reranking import Cap, Labels, rerank, rerank_cost
from dppserve.runtime.arrays import Indices
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import Cost
from dppserve_service.datasets.content import ATTRIBUTE, TAG
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan, answer_cost
from dppserve_service.operations.query import Query, resolve_query, score_notes
from dppserve_service.operations.similarity import items_of
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.rerank import RerankBatchRequest, RerankQuery, RerankRequest

_ADVICE = "Send fewer candidates, a smaller size, a shorter shown or a window."


def plan(context: Context, request: RerankRequest) -> Plan:
    dataset = open_source(context, request)
    items = items_of(context, dataset, request.kernel)

    def run() -> dict[str, Any]:
        return _described(*_ranked_list(dataset, items, request))

    return Plan(_cost(dataset, items, (request,)), run, _ADVICE)


def plan_batch(context: Context, request: RerankBatchRequest) -> Plan:
    dataset = open_source(context, request)
    items = items_of(context, dataset, request.kernel)

    def run() -> dict[str, Any]:
        shared, lists = items.similarity(np.empty(0, np.int64)), []
        for number, fields in enumerate(request.queries):
            report("queries", number, len(request.queries))
            try:
                lists.append(_ranked_list(dataset, items, fields)[0])
            except InvalidInputError as error:
                raise type(error)(f"In queries[{number}], {error}") from None
        return _described({"lists": lists, "notes": shared.notes}, shared)

    return Plan(_cost(dataset, items, request.queries), run, _ADVICE)


def _cost(dataset: Dataset, items: Items, queries: Sequence[RerankQuery]) -> Cost:
    """Queries run in turn, so their times add up and their memory does not."""
    seconds, most_bytes, n_results = 0.0, 0.0, 0
    for fields in queries:
        n = dataset.n_items if fields.candidates is None else len(fields.candidates)
        if fields.has_query:
            seconds += cosines_cost(n, dataset.dimension).seconds
            n = min(n, fields.fetch) if fields.candidates is None else n
        size, caps = min(fields.size, n + len(fields.include or ())), fields.caps or ()
        cost = rerank_cost(
            items.kernel,
            dataset.dimension,
            n,
            size,
            diversity=fields.diversity,
            has_scores=fields.scores is not None or fields.has_query or fields.score_type == "rank",
            n_shown=len(fields.shown or ()),
            window=fields.window,
            n_rules=len(caps),
            label_bytes=sum(_label_bytes(dataset, cap.attribute) for cap in caps) if caps else 0,
            seeks_diversity=fields.min_relevance is not None,
            with_metrics=fields.with_metrics,
        )
        if items.kernel is not None and items.kernel.rank is not None:  # Each query approximates its own candidates.
            cost += items.similarity_cost(n)
        seconds, most_bytes, n_results = seconds + cost.seconds, max(most_bytes, cost.bytes), n_results + size
    return Cost(seconds, most_bytes) + items.similarity_cost(0) + answer_cost(n_results, dataset.id_bytes + 100)


def _label_bytes(dataset: Dataset, name: str) -> float:
    """The mean length of an item's values, in O(1): for a version, in its most wordy part."""
    return max(
        len(texts.text) / max(part.n_items, 1) if (texts := part.content.texts.get(key)) else 0
        for part in dataset.parts or [dataset]
        for key in (ATTRIBUTE + name, TAG + name)
    )


def _ranked_list(dataset: Dataset, items: Items, fields: RerankQuery) -> tuple[dict[str, Any], Similarity]:
    query = resolve_query(dataset, fields, fields.shown or ())
    similarity = items.similarity(query.rows)
    caps = [Cap(Labels(*dataset.labels(cap.attribute, query.rows)), cap.max, cap.window) for cap in fields.caps or ()]
    if query.scores is None:
        query.notes += score_notes(query, fields)
    sent = np.zeros(query.n_candidates) if query.scores is None else query.scores
    is_distance = fields.score_type == "distance"
    ranking = rerank(
        similarity,
        -sent if is_distance else sent,
        fields.size,
        fields.diversity,
        score_type="distance" if is_distance else "similarity",
        quality=dataset.quality(query.rows),
        boosts=query.boosts,
        include=query.include if len(query.include) else None,
        exclude=query.exclude if len(query.exclude) else None,
        shown=query.shown if len(query.shown) else None,
        window=fields.window,
        caps=caps,
        min_relevance=fields.min_relevance,
        with_metrics=fields.with_metrics,
    )
    chosen, scores = ranking.indices, _scores_of(query, fields, ranking.indices)
    results = [
        {"index": index, "id": id_, "score": score, "novelty": novelty}
        for index, id_, score, novelty in zip(
            query.indices_of(chosen).tolist(), query.ids_of(chosen), scores, ranking.novelty.tolist(), strict=True
        )
    ]
    ranked = {"results": results, "diversity": ranking.diversity, "notes": [*query.notes, *ranking.notes]}
    if ranking.metrics is not None:
        ranked["metrics"] = ranking.metrics
    return ranked, similarity


def _scores_of(query: Query, fields: RerankQuery, chosen: Indices) -> list[float | None]:
    """Each result's score as it was sent, or its cosine with the `query`."""
    if fields.has_query and query.scores is not None:
        return [float(query.scores[item]) if item < query.n_candidates else None for item in chosen.tolist()]
    sent = fields.scores or ()
    return [sent[index] if index < len(sent) else None for index in query.indices_of(chosen).tolist()]


def _described(answer: dict[str, Any], similarity: Similarity) -> dict[str, Any]:
    answer.update(method="greedy", exact=similarity.error is None, kernel=similarity.kernel, cache="computed")
    return answer
