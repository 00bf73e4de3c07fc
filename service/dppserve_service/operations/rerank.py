"""Re-rank one query, or a batch of them."""

from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.kernels import Similarity
from dppserve.laws import Items
from dppserve.reranking import Cap, Labels, rerank
from dppserve.runtime.blocks import report
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan
from dppserve_service.operations.query import resolve_query, score_notes
from dppserve_service.operations.rerank_cost import cost_of
from dppserve_service.operations.similarity import items_of
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.rerank import RerankBatchRequest, RerankQuery, RerankRequest

_ADVICE = "Send fewer candidates, a smaller size, a shorter shown or a window."


def plan(context: Context, request: RerankRequest) -> Plan:
    dataset = open_source(context, request)
    items = items_of(context, dataset, request.kernel)

    def run() -> dict[str, Any]:
        return _described(*_ranked_list(dataset, items, request))

    return Plan(cost_of(context, dataset, request.kernel, items.kernel, (request,)), run, _ADVICE)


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

    return Plan(cost_of(context, dataset, request.kernel, items.kernel, request.queries), run, _ADVICE)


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
        include=query.include if len(query.include) else None,
        exclude=query.exclude if len(query.exclude) else None,
        shown=query.shown if len(query.shown) else None,
        window=fields.window,
        caps=caps,
        min_relevance=fields.min_relevance,
        with_metrics=fields.with_metrics,
    )
    chosen, scores = ranking.indices, fields.scores or ()
    results = [
        {"index": index, "id": id_, "score": scores[index] if index < len(scores) else None, "novelty": novelty}
        for index, id_, novelty in zip(
            query.indices_of(chosen).tolist(), query.ids_of(chosen), ranking.novelty.tolist(), strict=True
        )
    ]
    ranked = {"results": results, "diversity": ranking.diversity, "notes": [*query.notes, *ranking.notes]}
    if ranking.metrics is not None:
        ranked["metrics"] = ranking.metrics
    return ranked, similarity


def _described(answer: dict[str, Any], similarity: Similarity) -> dict[str, Any]:
    answer.update(method="greedy", exact=similarity.error is None, kernel=similarity.kernel, cache="computed")
    return answer
