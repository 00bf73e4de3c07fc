"""`POST /v1/layout`."""

from typing import Annotated

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Answer, Count, Double, Id, whole_number
from dppserve_service.schemas.source import SourceFields

MOST_ITEMS = 100_000
N_HITS = 200


class LayoutRequest(SourceFields):
    """Data of any kind, to be drawn in two dimensions."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"features": [[0, 0, 0], [1, 0, 1], [0, 2, 0], [1, 2, 2], [3, 1, 0]], "max_items": 4, "like": "0"},
                {"graph": {"sources": [0, 1, 2, 3], "targets": [1, 2, 3, 0]}},
            ]
        }
    )

    max_items: Annotated[int, whole_number(1, MOST_ITEMS)] = Field(
        1000, description="Of more items than this, a fixed random sample is laid out, with a note."
    )
    include: list[Id] | None = Field(
        None, max_length=MOST_ITEMS, description="Ids to lay out beside that sample. They move no other item."
    )
    like: Id | None = Field(
        None, description=f"An id. The {N_HITS} other items most like it, under the default kernel, are laid out too."
    )


class LayoutAnswer(Answer):
    n_items: Count = Field(description="Items in the data, shown or not.")
    indices: list[Count] = Field(description="The rows or node numbers of the items shown, ascending.")
    ids: list[str] = Field(description="Their ids.")
    x: list[Double] = Field(
        description="Their places across. Only with method `identity` are they in the data's units."
    )
    y: list[Double] = Field(description="Their places upwards, on the same scale.")
    attributes: dict[str, list[str]] = Field(
        description="Each of the data's attributes, with one string an item shown."
    )
    variance_kept: Double | None = Field(
        description="The share of the sample's variance that the two axes show; null for a graph."
    )
    sources: list[Count] = Field(description="For a graph: one end of each edge shown, as a position in `ids`.")
    targets: list[Count] = Field(description="The other end of each edge.")
    hits: list[str] = Field(description="With `like`: the ids of those items, the most similar first.")
    scores: list[Double] = Field(description="Their similarities to it, on all features.")
