"""Compare strategies and diversities on judged queries."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.laws import Items
from dppserve.reranking import DIVERSITIES, STRATEGIES, JudgedQuery, Judgment, evaluate, evaluation_cost
from dppserve.runtime import Cost
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.matching import query_cost
from dppserve_service.operations.plan import Plan
from dppserve_service.operations.query import Query, name_ids, resolve_query, score_notes
from dppserve_service.operations.similarity import items_of
from dppserve_service.operations.source import open_source
from dppserve_service.schemas import evaluation as schemas

_ADVICE = "Send fewer queries, candidates, strategies or diversities, or submit a job."
_NOTES_GIVEN = 5


def plan(context: Context, request: schemas.EvaluateRequest) -> Plan:
    dataset = open_source(context, request)
    items = items_of(context, dataset, request.kernel)
    strategies, diversities = request.strategies or STRATEGIES, request.diversities or DIVERSITIES

    def run() -> dict[str, Any]:
        shared, notes = items.similarity(np.empty(0, np.int64)), list[str]()
        queries = _judged_queries(dataset, items, request.queries, notes)
        answer = asdict(evaluate(queries, request.size, strategies=strategies, diversities=diversities))
        if len(notes) > _NOTES_GIVEN:
            notes[_NOTES_GIVEN:] = [f"There are {len(notes) - _NOTES_GIVEN} more notes on single queries."]
        answer["notes"] += [*shared.notes, *notes]
        return answer | {
            "method": "greedy",
            "exact": shared.error is None,
            "kernel": shared.kernel,
            "cache": "computed",
        }

    seconds, most_bytes = 0.0, 0.0
    for query in request.queries:
        n = dataset.n_items if query.candidates is None else len(query.candidates)
        cost = query_cost(dataset, query.candidates) if query.has_query else Cost()
        n = min(n, query.fetch) if query.has_query and query.candidates is None else n
        cost += evaluation_cost(items.kernel, dataset.dimension, n, request.size, strategies, diversities)
        seconds, most_bytes = seconds + cost.seconds, max(most_bytes, cost.bytes)
    return Plan(Cost(seconds, most_bytes) + items.similarity_cost(0), run, _ADVICE)


def _judged_queries(
    dataset: Dataset, items: Items, sent: list[schemas.JudgedQuery], notes: list[str]
) -> Iterator[JudgedQuery]:
    """One at a time, so that only one query's items are in memory."""
    for number, fields in enumerate(sent):
        try:
            query = resolve_query(dataset, fields)
            judged = _judged(items, query, fields)
        except InvalidInputError as error:
            raise type(error)(f"In queries[{number}], {error}") from None
        notes += [f"In queries[{number}], {note}" for note in query.notes + score_notes(query, fields)]
        yield judged


def _judged(items: Items, query: Query, fields: schemas.JudgedQuery) -> JudgedQuery:
    ids = [judgment.id for judgment in fields.judgments]
    if len(set(ids)) < len(ids):
        raise InvalidInputError("judgments repeats an id; give it one gain, and all its intents together.")
    positions, rows = query.positions_of(ids), query.dataset.rows_of(ids)
    if unknown := [ids[index] for index in np.flatnonzero((positions < 0) & (rows < 0)).tolist()]:
        query.notes.append(f"judgments holds {name_ids(unknown)}, which no list can hold: no item has such an id.")
    judgments = [
        Judgment(None if position < 0 else position, judgment.gain, judgment.intents or ())
        for position, judgment in zip(positions.tolist(), fields.judgments, strict=True)
    ]
    scores = np.zeros(query.n_candidates) if query.scores is None else query.scores
    controls: dict[str, Any] = {"quality": query.dataset.quality(query.rows), "boosts": query.boosts}
    controls |= {"include": query.include, "exclude": query.exclude}
    if fields.score_type != "rank":  # Distances have been negated already.
        return JudgedQuery(items.similarity(query.rows), scores, judgments, controls)
    if query.n_items > query.n_candidates:
        raise InvalidInputError("include names an item that is no candidate, and so has no rank; add it to candidates.")
    return JudgedQuery(items.similarity(query.rows), None, judgments, controls | {"score_type": "rank"})
