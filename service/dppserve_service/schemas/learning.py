"""Fitting a kernel to observed subsets."""

from typing import Literal

from pydantic import ConfigDict, Field, StrictBool

from dppserve_service.schemas.base import Count, Double, Ids, KernelSpec, Model, RandomAnswer, SeedField
from dppserve_service.schemas.source import SourceFields


class ObservedSubset(Model):
    """One choice, such as the clicks on a slate or the sentences of a summary."""

    chosen: Ids = Field(description="Ids of the items that were chosen. May be empty.")
    candidates: Ids | None = Field(None, description="Ids of the items that were on offer. Default: every item.")
    scores: list[Double] | None = Field(None, description="One per candidate, as sampling and re-ranking take them.")


class FitRequest(SourceFields):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "features": [[0, 0], [0, 1], [1, 0], [3, 3], [3, 4], [6, 0]],
                    "observations": [
                        {"chosen": ["0", "3"]},
                        {"chosen": ["1", "4", "5"]},
                        {"chosen": ["0", "1", "5"]},
                        {"chosen": ["2"], "candidates": ["0", "2", "4"], "scores": [0.2, 0.9, 0.4]},
                        {"chosen": ["3", "5"], "candidates": ["3", "4", "5"], "scores": [0.8, 0.7, 0.1]},
                    ],
                    "seed": 1,
                }
            ]
        }
    )

    observations: list[ObservedSubset] = Field(min_length=1, description="The subsets to learn from.")
    likelihood: Literal["dpp", "m_dpp"] = Field(
        "dpp", description="`dpp` also explains how many items were chosen; `m_dpp` takes each subset's size as given."
    )
    kernel: KernelSpec | None = Field(
        None, description="Default: `auto`. A `bandwidth` given here is kept, not fitted."
    )
    diversity: Double | None = Field(None, gt=0, le=1, description="If given, it is kept, not fitted.")
    fit_repulsion: StrictBool = Field(
        True, description="With scores, fit how much similar items are avoided. If false, fit the likeliest DPP."
    )
    quality_features: list[list[Double]] | None = Field(
        None,
        description="n x p numbers; log quality is fitted as a linear function of them. Default: the features "
        "themselves if they have fewer than 32 columns. Send `[]` for none.",
    )
    penalty: Double = Field(
        1.0, ge=0, description="Each weight of a standardised feature costs `penalty` / 2 times its square."
    )
    held_out: Double = Field(0.2, ge=0, lt=1, description="Share of the observations that the fit is scored on.")
    on_missing: Literal["keep", "skip", "error"] = Field(
        "keep",
        description="For candidates that the dataset lacks: `keep` them as unlike every other item, `skip` them, or "
        "`error`.",
    )
    seed: SeedField = None


class FitAnswer(RandomAnswer):
    """`kernel`, `diversity` and `quality` are the fields of those names in sampling and re-ranking."""

    diversity: Double = Field(description="repulsion / (repulsion + sharpness), unless it was given.")
    sharpness: Double | None = Field(description="Log odds of being chosen, per deviation of the scores, if any.")
    repulsion: Double = Field(description="How much similar items are avoided: 0 is not at all, and 1 as in a DPP.")
    quality: list[Double] = Field(description="One number an item: its own quality, if any, times the fitted one.")
    quality_weights: list[Double] = Field(description="Fitted log quality is the intercept plus these times the row.")
    quality_intercept: Double = Field(description="Under `dpp`, it sets how many items are chosen.")
    log_likelihood: Double = Field(
        description="Mean over all observations, at the settings returned. A pseudo-likelihood unless `repulsion` is 1."
    )
    held_out_log_likelihood: Double | None = Field(
        description="Mean over the held-out observations, at settings fitted to the others."
    )
    default_held_out_log_likelihood: Double | None = Field(
        description="The same at sampling's default settings, with only the intercept fitted."
    )
    n_observations: Count = Field(description="How many observations were used.")
    n_held_out: Count = Field(description="How many of them were held out.")
    converged: bool = Field(description="Whether the search reached a maximum.")
