"""Re-ranking, for one query or a batch of them."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Answer, Count, Double, Id, Ids, Model, Positive, SeedField
from dppserve_service.schemas.query import CandidateFields, KernelFields
from dppserve_service.schemas.source import MAX_NAMED_COLUMNS, ColumnName

MAX_RULES, MAX_SLOTS = 32, 100
MAX_QUERIES = 10_000

_CATALOGUE: dict[str, Any] = {
    "features": [[1, 0, 0], [1, 0.125, 0], [0, 1, 0], [0, 0.5, 1]],
    "ids": ["red-boot", "red-boot-2", "blue-sandal", "green-clog"],
    "attributes": {"brand": ["acme", "acme", "acme", "zenith"]},
    "kernel": {"type": "cosine"},
}
_HITS: dict[str, Any] = {
    "candidates": ["red-boot", "red-boot-2", "blue-sandal", "green-clog"],
    "scores": [0.9, 0.88, 0.8, 0.7],
}
_NEXT_PAGE: dict[str, Any] = {
    "shown": ["red-boot"],
    "window": 5,
    "caps": [{"attribute": "brand", "max": 2, "window": 3}],
}
_RULES: dict[str, Any] = {
    "slots": [{"id": "blue-sandal", "position": 1}],
    "quotas": [{"attribute": "brand", "value": "zenith", "min": 1}],
    "max_similarity": 0.95,
}


class CapSpec(Model):
    """At most `max` items with one value of an attribute or tag."""

    attribute: str = Field(description="The name of one of the data's `attributes` or `tags`.")
    max: Count = Field(description="How many items may share a value.")
    window: Positive | None = Field(
        None, description="Count in any run of this many places, `shown` included. Default: count in this answer."
    )
    value: Id | None = Field(None, description="Cap this value alone. Default: every value.")
    soft: bool = Field(False, description="Give way, as little as possible and with a note, rather than end short.")


class QuotaSpec(Model):
    """At least `min` results with one value of an attribute or tag, whenever the other rules allow."""

    attribute: str = Field(description="The name of one of the data's `attributes` or `tags`.")
    value: Id = Field(description="The value that they must have.")
    min: Count = Field(description="How many results of this answer.")


class SlotSpec(Model):
    """One item at a fixed position."""

    id: Id = Field(description="The item. It need not be a candidate.")
    position: Count = Field(description="Where it stands in this answer, from 0.")


class BlendSpec(Model):
    """Items that share values of an attribute or tag count as more alike."""

    attribute: str = Field(description="The name of one of the data's `attributes` or `tags`.")
    weight: Double = Field(ge=0, le=1, description="Its share of the similarity. The kernel has what is left of 1.")


class RerankQuery(CandidateFields):
    """One list to re-rank."""

    size: Count = Field(10, description="How many results. Fewer come back if there are fewer.")
    strategy: Literal["dpp", "coverage", "mmr"] = Field(
        "dpp",
        description="`dpp` moves near-copies down. `coverage` serves each intent behind the query, and is the best for "
        "search. `mmr` is the classic rule on the scores as sent, with λ = 1 - `diversity`.",
    )
    shown: Ids | None = Field(
        None,
        description="Earlier pages or history, oldest first. They are never returned, results differ from them, "
        "and they need not be candidates.",
    )
    window: Count | None = Field(
        None, description="Measure novelty against this many places before each result only. Default: all."
    )
    caps: list[CapSpec] | None = Field(None, max_length=MAX_RULES, description="Limits on items that share a value.")
    quotas: list[QuotaSpec] | None = Field(
        None, max_length=MAX_RULES, description="Least numbers of results with a value. If they clash, the first wins."
    )
    slots: list[SlotSpec] | None = Field(None, max_length=MAX_SLOTS, description="Items that stand at fixed positions.")
    max_similarity: Double | None = Field(
        None, ge=-1, le=1, description="No result is more alike than this to another, a pin or a `shown` item."
    )
    blend: list[BlendSpec] | None = Field(None, max_length=MAX_RULES, description="Labels to mix into the similarity.")
    candidate_attributes: dict[ColumnName, list[Id]] | None = Field(
        None,
        max_length=MAX_NAMED_COLUMNS,
        description="For this request's rules: a name, and one string a candidate. It hides a stored namesake.",
    )
    temperature: Double = Field(
        0.0,
        ge=0,
        description="Above 0, each free place is drawn with a chance in proportion to exp(gain / temperature), and "
        "each result has its `probability`.",
    )
    seed: SeedField = None
    min_relevance: Double | None = Field(
        None,
        ge=0,
        le=1,
        description="In place of `diversity`: use the largest of 0, 0.05, ..., 1 that keeps this share of the "
        "relevance of plain score order.",
    )
    with_metrics: bool = Field(False, description="Add distances and relevance kept, beside those of score order.")


class RerankRequest(RerankQuery, KernelFields):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                _CATALOGUE | _HITS | {"size": 3, "strategy": "coverage"},
                _CATALOGUE | _HITS | _RULES | {"size": 3, "temperature": 0.1, "seed": 1},
                _CATALOGUE | _HITS | _NEXT_PAGE | {"min_relevance": 0.8, "with_metrics": True},
                _CATALOGUE | _HITS | {"kernel": {"type": "jaccard"}, "include": ["green-clog"]},
            ]
        }
    )


class RerankBatchRequest(KernelFields):
    model_config = ConfigDict(
        json_schema_extra={"examples": [_CATALOGUE | {"queries": [_HITS | {"size": 2}, _HITS | _NEXT_PAGE]}]}
    )

    queries: list[RerankQuery] = Field(max_length=MAX_QUERIES, description="Lists to re-rank, each on its own.")


class RankedItem(Model):
    index: Count = Field(description="The item's place in `candidates` if that was sent, otherwise its row.")
    id: str = Field(description="The item's id.")
    score: Double | None = Field(description="The score that was sent for it, or that the query gave it, if any.")
    novelty: Double = Field(description="det S of the items before it and this one, over det S of those before it.")
    probability: Double | None = Field(
        None, description="Only with `temperature`: the chance that it had of this place, given the places before it."
    )


class ListMetrics(Model):
    mean_distance: Double | None = Field(
        description="The mean over pairs of 1 - S_ij / sqrt(S_ii S_jj); null for fewer than two results."
    )
    least_distance: Double | None = Field(description="The same distance, for the closest pair.")
    relevance_kept: Double = Field(
        description="The total of (score - lowest unmasked score), as a share of that of score order."
    )


class RerankMetrics(Model):
    reranked: ListMetrics = Field(description="Of the results.")
    score_order: ListMetrics = Field(description="Of the list that `diversity` 0 gives under the same controls.")


class RankedList(Model):
    results: list[RankedItem] = Field(description="In display order.")
    diversity: Double = Field(description="The diversity that was used. Send it with later pages.")
    seed: Count | None = Field(None, description="Only with `temperature`. Send it back to get the same list.")
    metrics: RerankMetrics | None = Field(None, description="Only with `with_metrics`.")
    notes: list[str] = Field(description="Each repair or fallback, in a sentence.")


class RerankAnswer(RankedList, Answer):
    pass


class RerankBatchAnswer(Answer):
    lists: list[RankedList] = Field(description="One for each of `queries`, in order.")
