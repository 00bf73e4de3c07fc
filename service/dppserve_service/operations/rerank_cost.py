"""What re-ranking may cost, from shapes alone."""

from collections.abc import Sequence

from dppserve.kernels import Kernel
from dppserve.reranking.memory import ROW_BYTES
from dppserve.reranking.ranking import DIVERSITY_STEPS
from dppserve.runtime.cost import Cost
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.similarity import items_of
from dppserve_service.schemas.base import KernelSpec
from dppserve_service.schemas.rerank import RerankQuery

# Up to this diversity, scores keep most candidates from ever being measured.
_LAZY_DIVERSITY, _LAZY_SHARE = 0.5, 0.3


def cost_of(
    context: Context, dataset: Dataset, spec: KernelSpec | None, kernel: Kernel | None, queries: Sequence[RerankQuery]
) -> Cost:
    """Queries run in turn, so their times add up and their memory does not. `kernel` is what `spec` asks for."""
    seconds, most_bytes, most_rows = 0.0, 0.0, 0
    for fields in queries:
        n = dataset.n_items if fields.candidates is None else len(fields.candidates)
        query_seconds, query_bytes = _query_cost(dataset, kernel, fields, n)
        seconds, most_bytes, most_rows = seconds + query_seconds, max(most_bytes, query_bytes), max(most_rows, n)
    if kernel is not None and kernel.type == "cosine" and kernel.rank is None:
        return Cost(seconds, most_bytes)
    opening = items_of(context, dataset, spec).similarity_cost(most_rows)
    repeats = 1 if kernel is None or kernel.rank is None else len(queries) + 1
    return Cost(seconds + repeats * opening.seconds, most_bytes + opening.bytes)


def _query_cost(dataset: Dataset, kernel: Kernel | None, fields: RerankQuery, n: int) -> tuple[float, float]:
    """At worst each of the n candidates is measured against every member of Y. The rates are in nanoseconds."""
    width = 100 if kernel is None else kernel.rank or dataset.dimension * (1 + 10 * (kernel.degree or 0))
    is_dot = kernel is not None and (kernel.type in ("cosine", "linear") or kernel.rank is not None)
    n_shown, size = len(fields.shown or ()), min(fields.size, n + len(fields.include or ()))
    places = n_shown + size
    slides = fields.window is not None and fields.window < places
    members = min(places, dataset.n_items, width if is_dot else places, fields.window or 0 if slides else places)

    entry = 8 + 0.08 * width if is_dot and not slides else 30 + 0.2 * width + (1 if slides else 0.12) * members
    measured = float(n)
    if fields.diversity == 0:
        measured = 0.0
    elif (
        (fields.scores or fields.score_type == "rank")
        and fields.min_relevance is None
        and (fields.diversity or 0) <= _LAZY_DIVERSITY
    ):
        measured *= _LAZY_SHARE
    one_pass = entry * (measured + members) * (places) + n * (10 + size * (0.1 + 10 / max(members, 1)))
    passes = DIVERSITY_STEPS + 2 if fields.min_relevance is not None else 1 + fields.with_metrics
    n_caps = len(fields.caps or ())
    around = 3e4 + n * (30 + 100 * n_caps) + 300 * n_shown + size * (500 + fields.with_metrics * size * entry)
    rows = min(8.0 * (n + places) * members, ROW_BYTES)
    memory = rows + 8.0 * members * (members + 2 * width) + (n + places) * (160 + 60 * n_caps) + 600 * size
    return 1e-9 * (passes * one_pass + around), memory
