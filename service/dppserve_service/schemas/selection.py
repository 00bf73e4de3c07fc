"""`POST /v1/select` and `POST /v1/deduplicate`."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, JsonValue

from dppserve_service.schemas.base import Answer, Count, Double, Ids, Model, Positive, RandomAnswer, SeedField
from dppserve_service.schemas.query import Candidates, KernelFields

_POINTS: JsonValue = [[0, 0], [0, 1], [1, 0], [0.01, 0], [5, 5], [5, 6], [6, 5]]


class SelectRequest(Candidates, KernelFields):
    """Items, and how many of them to choose."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"features": [[0, 0], [0, 1], [1, 0], [5, 5], [5, 6], [6, 5]], "size": 2},
                {"features": _POINTS, "size": 2, "goal": "spread", "have": ["0"], "seed": 1},
                {
                    "features": [[4, 0], [4, 1], [3, 3], [1, 4]],
                    "size": 2,
                    "goal": "spread",
                    "kernel": {"type": "cosine"},
                },
            ]
        }
    )

    size: Positive = Field(description="How many items to choose. Copies are chosen last.")
    goal: Literal["representative", "spread"] = Field(
        "representative",
        description="`representative` gives every item a chosen one nearby. `spread` seeks the largest determinant: "
        "rare cases, extremes and D-optimal designs.",
    )
    have: Ids | None = Field(
        None, description="Ids chosen before. They count as chosen, need not be candidates, and are never returned."
    )
    weights: list[Annotated[Double, Field(ge=0)]] | None = Field(
        None, description="How much each item matters: one number >= 0 for each of `candidates`, or else each item."
    )
    weight_column: str | None = Field(None, description="In place of `weights`: one of the data's `target_columns`.")
    seed: SeedField = None


class SelectAnswer(RandomAnswer):
    indices: list[Count] = Field(description="Positions in `candidates`, or else rows.")
    ids: list[str] = Field(description="Their ids.")
    weights: list[Double] | None = Field(
        None, description="For `representative`: the total weight of the items nearest to each, largest first."
    )
    mean_distance: Double | None = Field(
        None,
        description="For `representative`: the items' weighted mean distance to the nearest one chosen, now or before. "
        "It is Euclidean under the linear, Gaussian and Matérn kernels, and otherwise 1 - similarity.",
    )
    uniform_mean_distance: Double | None = Field(
        None, description="The same after a uniform draw of this size, measured on up to 2,000 items."
    )


class DeduplicateRequest(Candidates, KernelFields):
    """Items, in order of preference."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"features": _POINTS, "have": ["4"]}]})

    max_similarity: Double = Field(
        0.95,
        gt=0,
        le=1,
        description="An item more alike than this to a kept one is dropped, on the unit-diagonal kernel. "
        "1 drops exact copies only.",
    )
    have: Ids | None = Field(
        None, description="Ids kept before. Their copies are dropped, and they are never returned."
    )
    exact: bool | None = Field(
        None, description="Whether to consider every pair. Default: yes, up to about 300,000 items."
    )


class Duplicate(Model):
    id: str = Field(description="An item that was dropped.")
    duplicate_of: str = Field(description="The most similar of `have` and the earlier items that were kept.")
    similarity: Double = Field(description="Between the two.")


class DeduplicateAnswer(Answer):
    indices: list[Count] = Field(description="The items kept, in order: positions in `candidates`, or else rows.")
    ids: list[str] = Field(description="Their ids.")
    duplicates: list[Duplicate] = Field(description="The items dropped, in order.")
    recall: Double | None = Field(
        description="The share of duplicates found, measured on a sample; null if every pair was considered."
    )
