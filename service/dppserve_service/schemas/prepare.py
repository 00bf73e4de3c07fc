"""Decomposing a stored dataset ahead of traffic."""

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Answer, Count, Double, KernelSpec
from dppserve_service.schemas.probabilities import GraphLawFields


class PrepareRequest(GraphLawFields):
    model_config = ConfigDict(json_schema_extra={"examples": [{}]})

    kernel: KernelSpec | None = Field(None, description="The kernel that requests will use. Default: `auto`.")
    size: Count | None = Field(
        None, description="The size that they will ask for. A default bandwidth, and a graph's spectrum, depend on it."
    )


class PrepareAnswer(Answer):
    dataset: str = Field(description="The dataset's id.")
    rank: Count | None = Field(description="The largest size that can be sampled; null if nothing was decomposed.")
    spectrum: list[Double | None] = Field(
        description="The eigenvalues of L, falling, with null for infinite ones; for a graph, the Laplacian's, rising."
    )
