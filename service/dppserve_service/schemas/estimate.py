"""`POST /v1/estimate`."""

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Answer, Double, Id
from dppserve_service.schemas.source import ColumnName, SourceFields


class EstimateRequest(SourceFields):
    """The data that a coreset was drawn from, that coreset, and what was measured on it."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "features": [[0], [1], [2], [3], [4], [5], [6], [7]],
                    "sample": ["1", "2", "5", "6"],
                    "weights": [2, 2, 2, 2],
                    "values": [10.5, 11, 14, 13.5],
                }
            ]
        }
    )

    sample: list[Id] = Field(min_length=1, description="The `ids` of one coreset of method `projection`.")
    weights: list[Double] = Field(description="Its `weights`.")
    values: list[Double] = Field(description="What was measured on each of its items. For a share, send 0 or 1.")
    strata: ColumnName | None = Field(None, description="The `strata` that the coreset was drawn with.")
    confidence: Double = Field(0.95, gt=0, lt=1, description="How often such an interval should hold the true mean.")


class EstimateAnswer(Answer):
    total: Double = Field(description="The sum of weight times value: an unbiased estimate of the sum over all items.")
    mean: Double = Field(description="`total` over the sum of the weights.")
    standard_error: Double = Field(description="Of the mean, from how much neighbours in the sample differ.")
    low: Double = Field(description="The lower end of the mean's interval.")
    high: Double = Field(description="Its upper end.")
