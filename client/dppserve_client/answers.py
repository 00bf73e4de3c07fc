"""The keys of answers, which are plain dicts.

Written by `make generate` from the service's models, whose fields `/docs` describes.
"""

from typing import NotRequired, TypedDict


class RankedItem(TypedDict):
    index: int
    id: str
    score: float | None
    novelty: float
    probability: NotRequired[float | None]


class ListMetrics(TypedDict):
    mean_distance: float | None
    least_distance: float | None
    relevance_kept: float


class RerankMetrics(TypedDict):
    reranked: ListMetrics
    score_order: ListMetrics


class RankedList(TypedDict):
    results: list[RankedItem]
    diversity: float
    seed: NotRequired[int | None]
    metrics: NotRequired[RerankMetrics | None]
    notes: list[str]


class KernelSpec(TypedDict):
    type: NotRequired[str]
    bandwidth: NotRequired[float | None]
    degree: NotRequired[int | None]
    approximation: NotRequired[str | None]
    rank: NotRequired[int | None]


class Answer(TypedDict):
    method: str
    exact: bool
    kernel: KernelSpec | None
    cache: str
    notes: list[str]
    dataset: NotRequired[str | None]


class RerankAnswer(RankedList, Answer):
    pass


class RandomAnswer(Answer):
    seed: int


class SelectAnswer(RandomAnswer):
    indices: list[int]
    ids: list[str]
    weights: NotRequired[list[float] | None]
    mean_distance: NotRequired[float | None]
    uniform_mean_distance: NotRequired[float | None]


class Duplicate(TypedDict):
    id: str
    duplicate_of: str
    similarity: float


class DeduplicateAnswer(Answer):
    indices: list[int]
    ids: list[str]
    duplicates: list[Duplicate]
    recall: float | None


class Figure(TypedDict):
    mean: float
    difference: float
    standard_error: float | None


class Setting(TypedDict):
    strategy: str
    diversity: float
    ndcg: Figure
    alpha_ndcg: Figure | None
    intent_recall: Figure | None
    mean_distance: Figure | None


class EvaluateAnswer(Answer):
    score_order: Setting
    settings: list[Setting]
    recommended: Setting
    metric: str
    conclusive: bool
    n_queries: int


class Sample(TypedDict):
    indices: list[int]
    ids: list[str]
    log_probability: NotRequired[float | None]
    inclusion_probabilities: NotRequired[list[float] | None]


class SampleAnswer(RandomAnswer):
    samples: list[Sample]
    chain: NotRequired[str | None]
    steps: NotRequired[int | None]
    acceptance_rate: NotRequired[float | None]


class CoresetSample(TypedDict):
    indices: list[int]
    ids: list[str]
    weights: list[float]
    mean_error: NotRequired[float | None]
    max_error: NotRequired[float | None]


class CoresetAnswer(RandomAnswer):
    samples: list[CoresetSample]
    size: int
    objective: str | None


class EstimateAnswer(Answer):
    total: float
    mean: float
    standard_error: float
    low: float
    high: float


class GraphSampleAnswer(RandomAnswer):
    samples: list[Sample]
    killing_rate: NotRequired[float | None]


class ColumnReading(TypedDict):
    name: str
    role: str
    reason: NotRequired[str | None]
    n_gaps: NotRequired[int | None]
    mean: NotRequired[float | None]
    scale: NotRequired[float | None]
    levels: NotRequired[list[str] | None]


class DatasetInfo(TypedDict):
    id: str
    kind: str
    n_items: int
    dimension: int | None
    precision: str | None
    n_edges: int | None
    has_quality: bool
    attributes: list[str]
    tags: list[str]
    target_columns: list[str]
    size_bytes: int
    created_at: str
    parent: str | None
    filename: str | None
    reading: list[ColumnReading] | None


class UploadedDataset(DatasetInfo):
    columns: list[str] | None
    means: list[float] | None
    scales: list[float] | None
    notes: list[str]
