"""`POST /v1/coreset`, `POST /v1/estimate` and `POST /v1/column-subset`."""

from typing import Literal

from pydantic import ConfigDict, Field, JsonValue, StrictBool

from dppserve_service.schemas.base import (
    Answer,
    Count,
    Double,
    Ids,
    KernelSpec,
    Model,
    NSamples,
    Positive,
    RandomAnswer,
    SeedField,
)
from dppserve_service.schemas.query import Candidates
from dppserve_service.schemas.source import ColumnName, SourceFields

Objective = Literal["kmeans", "kmedians", "linear_regression", "logistic_regression", "uniform"]
Method = Literal["projection", "m_dpp", "iid_sensitivity", "iid_uniform"]

_POINTS: JsonValue = [[0, 0], [0, 1], [1, 0], [1, 2], [4, 5], [5, 4], [5, 6], [6, 6], [9, 0], [9, 1], [8, 1], [2, 9]]
_ROWS: JsonValue = [[1, 2, 0, 1], [2, 4, 1, 0], [3, 6, 0, 2], [4, 8, 1, 1], [5, 9, 3, 0]]
_MEASURED: dict[str, JsonValue] = {"sample": ["1", "2", "5", "8"], "weights": [3] * 4, "values": [10.5, 11, 14, 13.5]}
_CLASSES: JsonValue = [0, 0, 0, 1, 0, 1, 1, 1, 0, 1, 0, 1]


class CoresetRequest(Candidates, SourceFields):
    """Features, an objective and a size."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"features": _POINTS, "size": 5, "clusters": 3, "with_error": True, "seed": 1},
                {"features": _POINTS, "size": 4, "objective": "logistic_regression", "targets": _CLASSES},
                {"features": _POINTS, "size": 3, "method": "m_dpp"},
            ]
        }
    )

    size: Positive | None = Field(None, description="Items in a coreset. From n on, all items come back.")
    target_error: Double | None = Field(
        None, gt=0, description="In place of `size`: choose one at which about 95% of coresets keep `max_error` within."
    )
    objective: Objective | None = Field(
        None, description="The cost to preserve. Default: `kmeans`. `uniform` gives equal weights."
    )
    clusters: Positive | None = Field(None, description="Number of centres, for `kmeans` and `kmedians`. Default: 1.")
    targets: list[Double] | None = Field(
        None, description="One number an item, for the regressions. `logistic_regression` takes any two values."
    )
    target_column: ColumnName | None = Field(
        None, description="In place of `targets`: one of the data's `target_columns`. Default: the only one."
    )
    intercept: StrictBool | None = Field(
        None, description="For `linear_regression`: add a constant column to the features. Default: false."
    )
    sensitivities: list[Double] | None = Field(
        None, description="In place of an objective: one number above 0 an item, which its chance is to follow."
    )
    weights: list[Double] | None = Field(
        None, description="One number >= 0 an item, such as the weights of coresets being merged. Default: 1."
    )
    weight_column: ColumnName | None = Field(None, description="In place of `weights`: a stored column of numbers.")
    sensitivity_column: ColumnName | None = Field(None, description="Likewise, in place of `sensitivities`.")
    strata: ColumnName | None = Field(
        None, description="An attribute. Each of its values gets its expected count, rounded up or down, in every draw."
    )
    include: Ids | None = Field(
        None, description="Ids that are in every coreset, with their own weights. They count towards `size`."
    )
    exclude: Ids | None = Field(None, description="Ids that a coreset neither holds nor stands for.")
    method: Method = Field("projection", description="`projection` has the least variance; the others are baselines.")
    kernel: KernelSpec | None = Field(None, description="For `m_dpp`: the bandwidth and rank of its Fourier features.")
    with_error: StrictBool = Field(False, description="Add each coreset's relative cost errors.")
    n_samples: NSamples = 1
    seed: SeedField = None


class CoresetSample(Model):
    """Weighted items. The independent methods list an item once for each time it was drawn."""

    indices: list[Count] = Field(
        description="Positions in `candidates`, or else rows of the data, in increasing order."
    )
    ids: list[str] = Field(description="The items' ids.")
    weights: list[Double] = Field(description="Input weight / expected count, so every weighted sum is unbiased.")
    mean_error: Double | None = Field(
        None, description="Mean relative error of the cost, at 64 trial parameters and at the fit to this coreset."
    )
    max_error: Double | None = Field(None, description="The largest of those errors; no bound on other parameters.")


class CoresetAnswer(RandomAnswer):
    samples: list[CoresetSample] = Field(description="Independent coresets.")
    size: Count = Field(description="Items in each coreset.")
    objective: Objective | None = Field(description="The objective; null with the caller's own sensitivities.")


class EstimateRequest(SourceFields):
    """The data that a coreset was drawn from, that coreset, and what was measured on it."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"features": _POINTS, **_MEASURED}]})

    sample: Ids = Field(min_length=1, description="The `ids` of one coreset of method `projection`.")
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


class ColumnSubsetRequest(SourceFields):
    """Features X, which are not centred, and how many of their columns to keep."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"features": _ROWS, "size": 2, "seed": 1}]})

    size: Positive = Field(description="How many columns; at most the rank of the features.")
    n_samples: NSamples = 1
    seed: SeedField = None


class ColumnSample(Model):
    """Columns, and how well their span holds all the features."""

    indices: list[Count] = Field(description="Column numbers, in increasing order.")
    error: Double | None = Field(description="Frobenius norm of X less its projection on them; null if it overflows.")
    relative_error: Double = Field(description="`error` over the norm of X.")


class ColumnSubsetAnswer(RandomAnswer):
    samples: list[ColumnSample] = Field(description="Independent subsets.")
    pca_error: Double | None = Field(description="The least `error` of any approximation of rank `size`.")
    pca_relative_error: Double = Field(description="`pca_error` over the norm of X.")
