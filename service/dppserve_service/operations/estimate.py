"""Turn values measured on a coreset into a mean and its interval. Only the sample's rows are read."""

from typing import Any

import numpy as np

from dppserve.coresets import estimate, estimate_cost
from dppserve.errors import InvalidInputError
from dppserve_service.operations.context import Context
from dppserve_service.operations.coreset import open_features, strata_of
from dppserve_service.operations.plan import Plan
from dppserve_service.operations.query import known_rows
from dppserve_service.schemas.estimate import EstimateRequest


def plan(context: Context, request: EstimateRequest) -> Plan:
    dataset, size = open_features(context, request), len(request.sample)
    if not size == len(request.weights) == len(request.values):
        raise InvalidInputError(
            f"There are {size} ids in sample, {len(request.weights)} weights and {len(request.values)} values; "
            "send one of each for every item of the coreset."
        )

    def run() -> dict[str, Any]:
        rows, positions = np.unique(known_rows(dataset, request.sample, "sample"), return_inverse=True)
        found = estimate(
            dataset.numbers("values", rows),
            positions,
            request.weights,
            request.values,
            strata=None if request.strata is None else strata_of(dataset, request.strata, rows),
            confidence=request.confidence,
        )
        return vars(found) | {"method": "local_mean", "exact": False, "kernel": None, "cache": "computed"}

    return Plan(estimate_cost(size, dataset.dimension), run)
