"""Decomposing a stored dataset ahead of traffic."""

from typing import Literal

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Answer, Count, Double, KernelSpec, Model


class PrepareRequest(Model):
    model_config = ConfigDict(json_schema_extra={"examples": [{}]})

    kernel: KernelSpec | None = Field(None, description="The kernel that requests will use. Default: `auto`.")
    size: Count | None = Field(
        None, description="The size that they will ask for. A default bandwidth, and a graph's spectrum, depend on it."
    )
    laplacian: Literal["combinatorial", "normalized"] | None = Field(
        None, description="For a graph: whose eigenvectors. Default: `combinatorial`."
    )
    component: Literal["all", "largest"] | None = Field(
        None, description="For a graph: which of its components. Default: `all`."
    )


class PrepareAnswer(Answer):
    dataset: str = Field(description="The dataset's id.")
    rank: Count | None = Field(description="The largest size that can be sampled; null if nothing was decomposed.")
    spectrum: list[Double | None] = Field(
        description="The eigenvalues of L, falling, with null for infinite ones; for a graph, the Laplacian's, rising."
    )
