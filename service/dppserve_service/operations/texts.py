"""Embeds a request's `texts` and `query_text` ahead of its call, which then sees only vectors."""

from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import BaseModel

from dppserve.errors import InvalidInputError
from dppserve.runtime import workspace_budget
from dppserve.text import TextModel
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan
from dppserve_service.operations.source import EmbeddedTexts
from dppserve_service.process.text_model import require_same_model, text_model

_ADVICE = "Fewer or shorter texts cost less, and a stored dataset's are embedded only once."


def plan_with_texts(plan: Callable[..., Plan], context: Context, request: BaseModel, **parameters: str) -> Plan:
    """`plan`, if the request holds no text. Otherwise the embedding is priced now, and the call once it has vectors."""
    texts, query_texts = vars(request).get("texts"), _query_texts(request)
    if texts is None and not query_texts:
        return plan(context, request, **parameters)
    model = text_model(context.settings)

    @cache  # `run` may be started again.
    def planned() -> tuple[Plan, list[str]]:
        notes: list[str] = []
        embedded = request
        if query_texts:
            _check_source(context, model, request, notes)
            vectors = model.embed(query_texts, notes=notes).tolist()
            embedded = _with_queries(embedded, dict(zip(query_texts, vectors, strict=True)))
        if texts is not None:
            embedded = embedded.model_copy(update={"texts": EmbeddedTexts(model.embed(texts, notes=notes), model.name)})
        return plan(context, embedded, **parameters), notes

    def run() -> dict[str, Any]:
        call, notes = planned()
        workspace_budget(call.advice).require("This call", call.cost.seconds, call.cost.bytes)
        answer = call.run()
        return answer | {"notes": [*notes, *answer["notes"]]} if "notes" in answer else answer

    return Plan(model.cost([*query_texts, *(texts or ())]), run, _ADVICE)


def _query_texts(request: BaseModel) -> list[str]:
    fields = vars(request)
    if "queries" in fields:
        return [text for query in fields["queries"] for text in _query_texts(query)]
    if (text := fields.get("query_text")) is None:
        return []
    if any(fields[name] is not None for name in ("scores", "query", "query_row")):
        raise InvalidInputError("Send only one of scores, query, query_row and query_text.")
    return [text]


def _with_queries(request: BaseModel, vectors: dict[str, list[float]]) -> BaseModel:
    fields = vars(request)
    if "queries" in fields:
        return request.model_copy(update={"queries": [_with_queries(query, vectors) for query in fields["queries"]]})
    text = fields["query_text"]
    return request if text is None else request.model_copy(update={"query": vectors[text], "query_text": None})


def _check_source(context: Context, model: TextModel, request: BaseModel, notes: list[str]) -> None:
    """Refuse a query in text on items that another model embedded."""
    fields = vars(request)
    encoding = None if fields["dataset"] is None else context.datasets.open(fields["dataset"]).encoding
    if stored_name := (encoding or {}).get("text_model"):
        require_same_model(model, stored_name)
    elif fields["texts"] is None:
        notes.append(f"query_text was embedded by {model.name}. It means nothing unless the items' vectors were too.")
