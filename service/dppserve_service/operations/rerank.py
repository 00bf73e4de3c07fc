"""Re-rank one query, or a batch of them."""

from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.kernels import Similarity
from dppserve.laws import Items
from dppserve.reranking import Blend, Cap, Labels, Quota, RuleLoad, Slot, rerank, rerank_cost
from dppserve.runtime import Cost, Floats, report
from dppserve_service.datasets.content import ATTRIBUTE, TAG
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.texts import Texts
from dppserve_service.operations.context import Context
from dppserve_service.operations.matching import query_cost
from dppserve_service.operations.plan import Plan, answer_cost, choose_seed
from dppserve_service.operations.query import Query, place_items, resolve_query, score_notes, take_shown
from dppserve_service.operations.similarity import items_of
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.rerank import (
    BlendSpec,
    CapSpec,
    QuotaSpec,
    RerankBatchRequest,
    RerankQuery,
    RerankRequest,
)

_ADVICE = "Send fewer candidates, a smaller size, a shorter shown or a window."
_NO_SCORES = "There are no scores, so only variety counts. To choose items that represent the rest, use /v1/select."


def plan(context: Context, request: RerankRequest) -> Plan:
    dataset = open_source(context, request)
    items = items_of(context, dataset, request.kernel)

    def run() -> dict[str, Any]:
        return _described(*_ranked_list(dataset, items, request))

    return Plan(items.similarity_cost(0) + _cost(dataset, items, request), run, _ADVICE)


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

    # Queries run in turn, so their times add up, but of their memory only the answers do.
    costs = [Cost(), *(_cost(dataset, items, fields) for fields in request.queries)]
    n_results = sum(min(fields.size, len(fields.candidates or ()) or dataset.n_items) for fields in request.queries)
    n_bytes = max(cost.bytes for cost in costs) + answer_cost(n_results, dataset.id_bytes + 100).bytes
    return Plan(items.similarity_cost(0) + Cost(sum(cost.seconds for cost in costs), n_bytes), run, _ADVICE)


def _cost(dataset: Dataset, items: Items, fields: RerankQuery) -> Cost:
    """Of one query, beyond what all queries share."""
    n = dataset.n_items if fields.candidates is None else len(fields.candidates)
    has_query, rules = fields.has_query, None
    if has_query and fields.candidates is None:
        n = min(n, fields.fetch)
    size = min(fields.size, n + len(fields.include or ()) + len(fields.slots or ()))
    if fields.caps or fields.quotas or fields.blend or fields.slots or fields.max_similarity is not None:
        label_bytes = [_label_bytes(dataset, rule.attribute) for rule in _rules_of(fields)]
        n_promised = min(len(fields.slots or ()) + sum(quota.min for quota in fields.quotas or ()), size)
        limited = fields.max_similarity is not None
        rules = RuleLoad(len(label_bytes), sum(label_bytes), bool(fields.blend), n_promised, limited)
    weighs_all = fields.temperature > 0 or not (fields.scores is not None or has_query or fields.score_type == "rank")
    shape = items.kernel, dataset.dimension, n, size
    controls = fields.strategy, fields.diversity, len(fields.shown or ()), fields.window, rules, fields.with_metrics
    cost = rerank_cost(*shape, *controls, weighs_all, fields.min_relevance is not None)
    cost += answer_cost(size, dataset.id_bytes + 100)
    if items.kernel is not None and items.kernel.rank is not None:  # Each query approximates its own candidates.
        cost += items.similarity_cost(n)
    return cost + query_cost(dataset, fields.candidates) if has_query else cost


def _label_bytes(dataset: Dataset, name: str) -> float:
    """The mean length of an item's values, in O(1): for a version, in its most wordy part."""
    return max(
        len(texts.text) / max(part.n_items, 1) if (texts := part.content.texts.get(key)) else 0
        for part in dataset.parts or [dataset]
        for key in (ATTRIBUTE + name, TAG + name)
    )


def _rules_of(fields: RerankQuery) -> list[CapSpec | QuotaSpec | BlendSpec]:
    return [*(fields.caps or ()), *(fields.quotas or ()), *(fields.blend or ())]


def _ranked_list(dataset: Dataset, items: Items, fields: RerankQuery) -> tuple[dict[str, Any], Similarity]:
    for name, values in (fields.candidate_attributes or {}).items():
        if len(values) != (n := dataset.n_items if fields.candidates is None else len(fields.candidates)):
            raise InvalidInputError(
                f"candidate_attributes[{name!r}] has {len(values)} strings for {n} candidates; send one for each."
            )
    query = resolve_query(dataset, fields, fields.candidate_attributes)
    slots = _slots(query, fields) if fields.slots else ()
    if fields.shown:
        take_shown(query, fields.shown, fields.on_missing)
    similarity, seed = items.similarity(query.rows), choose_seed(fields.seed) if fields.temperature else None
    ranking = rerank(
        similarity,
        _sent_scores(query, fields),
        fields.size,
        fields.diversity,
        strategy=fields.strategy,
        score_type="distance" if fields.score_type == "distance" else "similarity",
        quality=dataset.quality(query.rows),
        boosts=query.boosts,
        include=query.include if len(query.include) else None,
        slots=slots,
        exclude=query.exclude if len(query.exclude) else None,
        shown=query.shown if len(query.shown) else None,
        window=fields.window,
        max_similarity=fields.max_similarity,
        temperature=fields.temperature,
        rng=seed,
        min_relevance=fields.min_relevance,
        with_metrics=fields.with_metrics,
        **(_labelled_rules(query, fields) if fields.caps or fields.quotas or fields.blend else {}),
    )
    chosen, indices = ranking.indices, query.indices_of(ranking.indices).tolist()
    scores, places = (query.scores, chosen.tolist()) if fields.has_query else (fields.scores, indices)
    sent = () if scores is None else scores
    n_sent = len(sent)  # Items that were added after the candidates have no score.
    results = [
        {"index": index, "id": id_, "score": float(sent[place]) if place < n_sent else None, "novelty": novelty}
        for index, id_, place, novelty in zip(
            indices, query.ids_of(chosen), places, ranking.novelty.tolist(), strict=True
        )
    ]
    ranked = {"results": results, "diversity": ranking.diversity, "notes": [*query.notes, *ranking.notes]}
    if ranking.probability is not None:
        ranked["seed"] = seed
        for result, probability in zip(results, ranking.probability.tolist(), strict=True):
            result["probability"] = probability
    if ranking.metrics is not None:
        ranked["metrics"] = ranking.metrics
    return ranked, similarity


def _sent_scores(query: Query, fields: RerankQuery) -> Floats:
    """The candidates' scores as `rerank` takes them. It cannot count ranks itself: pins and shown items have none."""
    if query.scores is None:
        if query.n_candidates and query.boosts is None:
            query.notes.append(" ".join([*score_notes(query, fields), _NO_SCORES]))
        return np.zeros(query.n_candidates)
    if fields.score_type == "rank" and fields.strategy == "mmr":
        return np.linspace(1, 0, query.n_candidates)
    return -query.scores if fields.score_type == "distance" else query.scores


def _slots(query: Query, fields: RerankQuery) -> list[Slot]:
    sent = fields.slots or ()
    if len({slot.id for slot in sent}) < len(sent):
        raise InvalidInputError("slots names an id twice; an item can stand at one position only.")
    items = place_items(query, fields, "slots", [slot.id for slot in sent]).tolist()
    return [Slot(item, slot.position) for item, slot in zip(items, sent, strict=True) if item >= 0]


def _labelled_rules(query: Query, fields: RerankQuery) -> dict[str, Any]:
    """The caps, quotas and blends, with each attribute's labels read once."""
    named: dict[str, list[str]] = {}
    for rule in _rules_of(fields):
        values = named.setdefault(rule.attribute, [])
        values += [] if isinstance(rule, BlendSpec) or rule.value is None else [rule.value]
    labels = {name: _labels(query, name, values, fields.candidate_attributes or {}) for name, values in named.items()}
    return {
        "caps": [Cap(labels[cap.attribute], cap.max, cap.window, cap.value, cap.soft) for cap in fields.caps or ()],
        "quotas": [Quota(labels[quota.attribute], quota.value, quota.min) for quota in fields.quotas or ()],
        "blend": [Blend(labels[one.attribute], one.weight) for one in fields.blend or ()],
    }


def _labels(query: Query, name: str, values: list[str], own: dict[str, list[str]]) -> Labels:
    """The query's labels under one attribute, with the codes of the `values` that rules name."""
    dataset, n = query.dataset, query.n_items
    if name in own:
        places = query.indices_of(np.arange(n))
        texts = Texts.of(own[name], f"candidate_attributes[{name!r}]").take(
            np.where(places < len(own[name]), places, -1)
        )
    else:
        texts = dataset.texts(dataset.label_key(name), np.arange(n) if query.rows is None else query.rows)
    return Labels(*texts.coded(values))


def _described(answer: dict[str, Any], similarity: Similarity) -> dict[str, Any]:
    answer.update(method="greedy", exact=similarity.error is None, kernel=similarity.kernel, cache="computed")
    return answer
