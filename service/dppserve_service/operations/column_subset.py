"""Choose columns for a low-rank approximation. The factorisation is cached for all sizes."""

from typing import Any

from dppserve.coresets import ColumnSelector
from dppserve_service.operations.context import Context
from dppserve_service.operations.coreset import open_features, unused_quality
from dppserve_service.operations.plan import Plan, choose_seed
from dppserve_service.schemas.column_subset import ColumnSubsetRequest

_KEY = "column subset"


def plan(context: Context, request: ColumnSubsetRequest) -> Plan:
    dataset = open_features(context, request)

    def run() -> dict[str, Any]:
        selector, tier = context.cache.fetch(dataset, _KEY, ColumnSelector, lambda: ColumnSelector.of(dataset.values))
        seed = choose_seed(request.seed)
        subsets = selector.sample(request.size, request.n_samples, rng=seed)
        return {
            "samples": [
                {"indices": one.indices, "error": one.error, "relative_error": one.relative_error} for one in subsets
            ],
            "pca_error": subsets[0].pca_error,
            "pca_relative_error": subsets[0].pca_relative_error,
            "seed": seed,
            "method": "projection",
            "exact": True,
            "kernel": None,
            "cache": tier,
            "notes": [*subsets[0].notes, *unused_quality(dataset)],
        }

    cost = ColumnSelector.sample_cost(dataset.n_items, dataset.dimension, request.size, request.n_samples)
    if not context.cache.holds(dataset, _KEY):
        cost += ColumnSelector.cost(dataset.n_items, dataset.dimension)
    return Plan(cost, run, "Send fewer columns, or ask for fewer samples.")
