"""Draw coresets. Sensitivities, sampling schemes and trial costs are cached, so later draws cost O(size log n)."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from blake3 import blake3

from dppserve.coresets import REGRESSIONS, Coreset, CoresetProblem, CoresetSampler, Shape, coreset_cost
from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel
from dppserve_service.datasets.content import TARGET
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan, choose_seed
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.coreset import CoresetRequest
from dppserve_service.schemas.source import SourceFields

Value = TypeVar("Value")

_ADVICE = "Ask for fewer samples or clusters or a smaller size; method projection is far cheaper than m_dpp."
_FASTEST_FIRST = ("memory", "disk", "redis", "computed")


def plan(context: Context, request: CoresetRequest) -> Plan:
    dataset = open_features(context, request)
    column = _target_column(dataset, request)
    kernel = Kernel() if request.kernel is None else request.kernel.to_kernel()
    columns = {
        name: np.array(values, np.float64)
        for name in ("targets", "weights", "sensitivities")
        if (values := getattr(request, name)) is not None
    }
    prefix = _problem_key(request, column, columns)
    with_error = request.with_error or request.size is None

    def run() -> dict[str, Any]:
        tiers: list[str] = []

        def memo(key: str, cls: type[Value], compute: Callable[[], Value]) -> Value:
            value, tier = context.cache.fetch(dataset, prefix + key, cls, compute)
            tiers.append(tier)
            return value

        problem = CoresetProblem.of(
            dataset.values,
            objective=request.objective,
            clusters=request.clusters,
            intercept=request.intercept,
            targets=columns.get("targets") if column is None else dataset.column(column),
            weights=columns.get("weights"),
            sensitivities=columns.get("sensitivities"),
            check_features=False,
        )
        sampler = CoresetSampler(problem, method=request.method, kernel=kernel, memo=memo)
        size = request.size or sampler.size_for(request.target_error or 0.0)
        seed = choose_seed(request.seed)
        coresets = sampler.sample(size, request.n_samples, with_error=with_error, rng=seed)
        return {
            "samples": [_sample(dataset, coreset) for coreset in coresets],
            "size": len(coresets[0].indices),
            "objective": problem.objective,
            "seed": seed,
            "method": request.method,
            "exact": True,
            "kernel": sampler.kernel_for(size),
            "cache": max(tiers, key=_FASTEST_FIRST.index, default="computed"),
            "notes": [*coresets[0].notes, *unused_quality(dataset)],
        }

    cost = coreset_cost(
        Shape.of(dataset.n_items, dataset.dimension, request.objective, request.clusters),
        request.size,
        request.n_samples,
        target_error=request.target_error,
        with_error=request.with_error,
        method=request.method,
        kernel=kernel,
        holds=lambda key: context.cache.holds(dataset, prefix + key),
        peek=lambda key: context.cache.peek(dataset, prefix + key),
    )
    return Plan(cost, run, _ADVICE)


def open_features(context: Context, request: SourceFields) -> Dataset:
    """The request's data, which must be features."""
    dataset = open_source(context, request)
    if dataset.kind != "features":
        raise InvalidInputError(f"This call needs features, but the data is of kind {dataset.kind}.")
    return dataset


def unused_quality(dataset: Dataset) -> list[str]:
    """A note if the data has a quality, which only DPP sampling and re-ranking read."""
    return ["The data's quality plays no part in this call."] if dataset.has_quality else []


def _target_column(dataset: Dataset, request: CoresetRequest) -> str | None:
    if request.target_column is not None:
        if request.targets is not None:
            raise InvalidInputError("Send either targets or target_column, not both.")
        return request.target_column
    if request.targets is not None or request.objective not in REGRESSIONS:
        return None
    names = dataset.names(TARGET)
    if len(names) != 1:
        raise InvalidInputError(
            f"{request.objective} needs targets, or a target_column naming one of the data's target_columns "
            f"(it has {names or 'none'})."
        )
    return names[0]


def _problem_key(request: CoresetRequest, column: str | None, columns: dict[str, np.ndarray]) -> str:
    hashes = {name: blake3(values.view(np.uint8).data).hexdigest() for name, values in columns.items()}
    options = request.objective or "kmeans", request.clusters or 1, bool(request.intercept), column, hashes
    return f"coreset {options} "


def _sample(dataset: Dataset, coreset: Coreset) -> dict[str, Any]:
    sample = {"indices": coreset.indices, "ids": dataset.ids_of(coreset.indices), "weights": coreset.weights}
    if coreset.max_error is None:
        return sample
    return sample | {"mean_error": coreset.mean_error, "max_error": coreset.max_error}
