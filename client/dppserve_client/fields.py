"""The keyword arguments of calls. They are the API's fields, which `/docs` on the server describes."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike, NDArray

#: Rows of features, or the id or name of a stored dataset. None if a field such as `kernel_matrix` is the source.
Data = ArrayLike | str | None
Ids = Sequence[str | int] | NDArray[Any]


class Kernel(TypedDict, total=False):
    type: str
    bandwidth: float | None
    degree: int | None
    approximation: Literal["fourier", "nystrom"] | None
    rank: int | None


class Graph(TypedDict, total=False):
    sources: ArrayLike
    targets: ArrayLike
    weights: ArrayLike | None
    n_nodes: int | None


class Cap(TypedDict, total=False):
    attribute: str
    max: int
    window: int | None


class Columns(TypedDict, total=False):
    ids: Ids | None
    quality: ArrayLike | None
    attributes: Mapping[str, Sequence[str] | NDArray[Any]] | None
    tags: Mapping[str, Sequence[Sequence[str]]] | None
    target_columns: Mapping[str, ArrayLike] | None


class Source(Columns, total=False):
    kernel_matrix: ArrayLike
    marginal_kernel: ArrayLike
    graph: Graph


class Query(Source, total=False):
    kernel: Kernel | None
    candidates: Ids | None
    scores: ArrayLike | None
    score_type: Literal["similarity", "distance", "rank"]
    diversity: float | None
    include: Ids | None
    exclude: Ids | None
    on_missing: Literal["keep", "skip", "error"]


class Draws(TypedDict, total=False):
    n_samples: int
    seed: int | None


class SampleFields(Query, Draws, total=False):
    size: int | None
    expected_size: float | None
    method: Literal["auto", "mcmc"]
    chain: Literal["swap", "gibbs"] | None
    steps: int | None
    with_probabilities: bool


class RerankFields(Query, total=False):
    size: int
    shown: Ids | None
    window: int | None
    caps: Sequence[Cap] | None
    min_relevance: float | None
    with_metrics: bool


class CoresetFields(Source, Draws, total=False):
    size: int | None
    target_error: float | None
    objective: Literal["kmeans", "kmedians", "linear_regression", "logistic_regression", "uniform"] | None
    clusters: int | None
    targets: ArrayLike | None
    target_column: str | None
    intercept: bool | None
    sensitivities: ArrayLike | None
    weights: ArrayLike | None
    method: Literal["projection", "m_dpp", "iid_sensitivity", "iid_uniform"]
    kernel: Kernel | None
    with_error: bool


class GraphSampleFields(Source, Draws, total=False):
    size: int
    laplacian: Literal["combinatorial", "normalized"]
    component: Literal["all", "largest"]
    method: Literal["spectral", "polynomial", "forest"]
    with_probabilities: bool
