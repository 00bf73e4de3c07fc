"""Drawing DPP and m-DPP samples."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Count, Double, Int64, Model, NSamples, Positive, RandomAnswer, SeedField
from dppserve_service.schemas.query import QueryFields

EXAMPLE_ITEMS: dict[str, Any] = {
    "features": [[0.0, 0.0], [0.125, 0.0], [1.0, 0.0], [0.0, 1.0], [1.0, 1.0], [0.875, 1.0]],
    "ids": ["a", "b", "c", "d", "e", "f"],
}


class SampleFields(QueryFields):
    n_samples: NSamples = 1
    seed: SeedField = None
    method: Literal["auto", "mcmc"] = Field(
        "auto", description="`auto` is exact. `mcmc` runs a Markov chain, which needs no decomposition."
    )
    steps: Positive | None = Field(None, description="Steps of each `mcmc` chain. Default: from the size and the data.")
    with_probabilities: bool = Field(
        False, description="Add each sample's `log_probability` and its items' `inclusion_probabilities`."
    )


class DppSampleRequest(SampleFields):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                EXAMPLE_ITEMS | {"expected_size": 3, "seed": 1},
                EXAMPLE_ITEMS
                | {
                    "attributes": {"side": ["west", "west", "east", "west", "east", "east"]},
                    "filter": [{"attribute": "side", "any_of": ["east"]}],
                    "query": [1, 0.5],
                    "boosts": [{"by": 1, "ids": ["f"]}],
                },
                EXAMPLE_ITEMS | {"expected_size": 3, "method": "mcmc"},
            ]
        }
    )

    expected_size: Double | None = Field(
        None, ge=0, description="Rescale L so that samples have this many items on average, included ones among them."
    )


class MDppSampleRequest(SampleFields):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                EXAMPLE_ITEMS | {"size": 3, "seed": 1},
                EXAMPLE_ITEMS | {"size": 3, "scores": [6, 5, 4, 3, 2, 1], "include": ["c"], "with_probabilities": True},
                EXAMPLE_ITEMS | {"size": 3, "method": "mcmc"},
                EXAMPLE_ITEMS | {"size": 3, "method": "mcmc", "chain": "gibbs"},
            ]
        }
    )

    size: Count = Field(description="How many items each sample has, included ones among them.")
    chain: Literal["swap", "gibbs"] | None = Field(
        None, description="The `mcmc` chain: Metropolis swaps (default), or Gibbs down-up steps."
    )


class Sample(Model):
    indices: list[Int64] = Field(description="Positions in `candidates` if that was sent, otherwise rows of the data.")
    ids: list[str] = Field(description="The same items' ids: in score order, or else by index.")
    log_probability: Double | None = Field(None, description="Natural log of the chance of drawing exactly this set.")
    inclusion_probabilities: list[Double] | None = Field(None, description="Each item's chance of being in a sample.")


class SampleAnswer(RandomAnswer):
    samples: list[Sample] = Field(description="Independent samples.")
    chain: str | None = Field(None, description="The `mcmc` chain: `swap`, `gibbs` or `add_delete_swap`.")
    steps: Count | None = Field(None, description="Steps that each `mcmc` chain took.")
    acceptance_rate: Double | None = Field(None, description="Share of the `mcmc` steps that changed the set.")
