"""Inclusion probabilities and log-probabilities."""

from typing import Literal

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Answer, Count, Double, Ids
from dppserve_service.schemas.query import QueryFields
from dppserve_service.schemas.sampling import EXAMPLE_ITEMS


class LawFields(QueryFields):
    size: Count | None = Field(None, description="Ask about the m-DPP with this many items. Default: the DPP.")
    expected_size: Double | None = Field(
        None, ge=0, description="Ask about the DPP rescaled to this many items on average."
    )


class InclusionRequest(LawFields):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                EXAMPLE_ITEMS | {"size": 3},
                EXAMPLE_ITEMS | {"size": 3, "subsets": [["a", "b"], ["a", "e"]]},
            ]
        }
    )

    subsets: list[Ids] | None = Field(
        None, description="Lists of ids: give the chance that a sample holds all of each. Default: each item alone."
    )
    method: Literal["exact", "saddlepoint"] = Field(
        "exact", description="`saddlepoint` approximates an m-DPP by the DPP with the same expected size."
    )
    laplacian: Literal["combinatorial", "normalized"] | None = Field(
        None, description="For a graph: whose eigenvectors. Default: `combinatorial`."
    )
    component: Literal["all", "largest"] | None = Field(
        None, description="For a graph: which of its components. Default: `all`."
    )


class InclusionAnswer(Answer):
    probabilities: list[Double] = Field(
        description="One per subset; or one per item, in the order of `candidates` (0 for a repeat) or of the data."
    )
    expected_size: Double = Field(description="The mean number of items in a sample.")


class LogProbabilityRequest(LawFields):
    model_config = ConfigDict(
        json_schema_extra={"examples": [EXAMPLE_ITEMS | {"size": 2, "subsets": [["a", "b"], ["a", "e"], ["a"]]}]}
    )

    subsets: list[Ids] = Field(description="Lists of ids: give the chance of drawing exactly each.")


class LogProbabilityAnswer(Answer):
    log_probabilities: list[Double | None] = Field(description="Natural logs, one per subset; null if impossible.")
