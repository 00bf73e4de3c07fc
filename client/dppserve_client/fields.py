"""The keyword arguments of calls.

Written by `make generate` from the service's models, whose fields `/docs` describes.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike, NDArray

Strings = Sequence[str | int] | NDArray[Any]


class FilterSpec(TypedDict, total=False):
    attribute: str
    any_of: Strings | None
    none_of: Strings | None


class Candidates(TypedDict, total=False):
    candidates: Strings | None
    filter: Sequence[FilterSpec] | None


class BoostSpec(TypedDict, total=False):
    by: float
    ids: Strings | None
    attribute: str | None
    value: str | None


class ScoredFields(Candidates, total=False):
    scores: ArrayLike | None
    score_type: Literal["similarity", "distance", "rank"]
    query: ArrayLike | None
    query_row: Mapping[str, Any] | None
    query_text: str | None
    fetch: int
    boosts: Sequence[BoostSpec] | None
    include: Strings | None
    exclude: Strings | None
    on_missing: Literal["keep", "skip", "error"]


class CandidateFields(ScoredFields, total=False):
    diversity: float | None


class CapSpec(TypedDict, total=False):
    attribute: str
    max: int
    window: int | None
    value: str | None
    soft: bool


class QuotaSpec(TypedDict, total=False):
    attribute: str
    value: str
    min: int


class SlotSpec(TypedDict, total=False):
    id: str
    position: int


class BlendSpec(TypedDict, total=False):
    attribute: str
    weight: float


class RerankQuery(CandidateFields, total=False):
    size: int
    strategy: Literal["dpp", "coverage", "mmr"]
    shown: Strings | None
    window: int | None
    caps: Sequence[CapSpec] | None
    quotas: Sequence[QuotaSpec] | None
    slots: Sequence[SlotSpec] | None
    max_similarity: float | None
    blend: Sequence[BlendSpec] | None
    candidate_attributes: Mapping[str, Strings] | None
    temperature: float
    seed: int | None
    min_relevance: float | None
    with_metrics: bool


class ItemFields(TypedDict, total=False):
    texts: Strings | None
    ids: Strings | None
    quality: ArrayLike | None
    attributes: Mapping[str, Strings] | None
    tags: Mapping[str, Sequence[Strings]] | None
    target_columns: Mapping[str, ArrayLike] | None


class GraphSpec(TypedDict, total=False):
    sources: ArrayLike
    targets: ArrayLike
    weights: ArrayLike | None
    n_nodes: int | None


class InlineFields(ItemFields, total=False):
    kernel_matrix: ArrayLike | None
    marginal_kernel: ArrayLike | None
    graph: GraphSpec | None


class SourceFields(InlineFields, total=False):
    pass


class KernelSpec(TypedDict, total=False):
    type: str
    bandwidth: float | None
    degree: int | None
    approximation: Literal["fourier", "nystrom"] | None
    rank: int | None


class KernelFields(SourceFields, total=False):
    kernel: KernelSpec | None


class RerankRequest(RerankQuery, KernelFields, total=False):
    pass


class SelectRequest(Candidates, KernelFields, total=False):
    size: int
    goal: Literal["representative", "spread"]
    have: Strings | None
    weights: ArrayLike | None
    weight_column: str | None
    seed: int | None


class DeduplicateRequest(Candidates, KernelFields, total=False):
    max_similarity: float
    have: Strings | None
    exact: bool | None


class Judgment(TypedDict, total=False):
    id: str
    gain: float
    intents: Strings | None


class JudgedQuery(ScoredFields, total=False):
    judgments: Sequence[Judgment]


class EvaluateRequest(KernelFields, total=False):
    queries: Sequence[JudgedQuery]
    size: int
    strategies: Sequence[Literal["dpp", "coverage", "mmr"]] | None
    diversities: ArrayLike | None


class QueryFields(CandidateFields, KernelFields, total=False):
    pass


class SampleFields(QueryFields, total=False):
    n_samples: int
    seed: int | None
    method: Literal["auto", "mcmc"]
    steps: int | None
    with_probabilities: bool


class MDppSampleRequest(SampleFields, total=False):
    size: int
    chain: Literal["swap", "gibbs"] | None


class DppSampleRequest(SampleFields, total=False):
    expected_size: float | None


class CoresetRequest(Candidates, SourceFields, total=False):
    size: int | None
    target_error: float | None
    objective: Literal["kmeans", "kmedians", "linear_regression", "logistic_regression", "uniform"] | None
    clusters: int | None
    targets: ArrayLike | None
    target_column: str | None
    intercept: bool | None
    sensitivities: ArrayLike | None
    weights: ArrayLike | None
    weight_column: str | None
    sensitivity_column: str | None
    strata: str | None
    include: Strings | None
    exclude: Strings | None
    method: Literal["projection", "m_dpp", "iid_sensitivity", "iid_uniform"]
    kernel: KernelSpec | None
    with_error: bool
    n_samples: int
    seed: int | None


class EstimateRequest(SourceFields, total=False):
    sample: Strings
    weights: ArrayLike
    values: ArrayLike
    strata: str | None
    confidence: float


class GraphFields(SourceFields, total=False):
    laplacian: Literal["combinatorial", "normalized"]
    component: Literal["all", "largest"]


class GraphSampleRequest(GraphFields, total=False):
    size: int
    method: Literal["spectral", "polynomial", "forest"]
    n_samples: int
    seed: int | None
    with_probabilities: bool
