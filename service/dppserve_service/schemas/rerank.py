"""Re-ranking, for one query or a batch of them."""

from typing import Any

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Answer, Count, Double, Id, Model, Positive
from dppserve_service.schemas.query import CandidateFields, KernelFields

MAX_CAPS = 32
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


class CapSpec(Model):
    """At most `max` items with one value of an attribute or tag."""

    attribute: str = Field(description="The name of one of the data's `attributes` or `tags`.")
    max: Count = Field(description="How many items may share a value.")
    window: Positive | None = Field(
        None, description="Count in any run of this many places, `shown` included. Default: count in this answer."
    )


class RerankQuery(CandidateFields):
    """One list to re-rank."""

    size: Count = Field(10, description="How many results. Fewer come back if there are fewer.")
    shown: list[Id] | None = Field(
        None,
        description="Earlier pages or history, oldest first. They are never returned, results differ from them, "
        "and they need not be candidates.",
    )
    window: Count | None = Field(
        None, description="Measure novelty against this many places before each result only. Default: all."
    )
    caps: list[CapSpec] | None = Field(None, max_length=MAX_CAPS, description="Limits on items that share a value.")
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
                _CATALOGUE | _HITS | {"size": 3, "diversity": 0.5},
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
    score: Double | None = Field(description="The score that was sent for it, or its cosine with `query`, if any.")
    novelty: Double = Field(description="det S of the items before it and this one, over det S of those before it.")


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
    metrics: RerankMetrics | None = Field(None, description="Only with `with_metrics`.")
    notes: list[str] = Field(description="Each repair or fallback, in a sentence.")


class RerankAnswer(RankedList, Answer):
    pass


class RerankBatchAnswer(Answer):
    lists: list[RankedList] = Field(description="One for each of `queries`, in order.")
