"""Coresets, estimates from values measured on one, and column subsets.

Sensitivities, sampling schemes, trial costs and factorisations are cached, so later draws need no pass over the data.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from blake3 import blake3

from dppserve.coresets import (
    REGRESSIONS,
    ColumnSelector,
    Coreset,
    CoresetProblem,
    CoresetSampler,
    Shape,
    coreset_cost,
    estimate,
    estimate_cost,
    one_a_row,
)
from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel
from dppserve.runtime import Cost, Indices
from dppserve_service.datasets.content import ATTRIBUTE, TARGET
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan, answer_cost, choose_seed
from dppserve_service.operations.query import Allowed, allowed_rows, known_rows, name_ids, present_rows
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.coreset import ColumnSubsetRequest, CoresetRequest, EstimateRequest
from dppserve_service.schemas.source import SourceFields

Value = TypeVar("Value")

# Each field of one number an item, and the field that names a stored column in its place.
_COLUMN_FIELDS = {"targets": "target_column", "weights": "weight_column", "sensitivities": "sensitivity_column"}
_FASTEST_FIRST = ("memory", "disk", "redis", "computed")


@dataclass(frozen=True)
class _Strata:
    """The number of each row's stratum, kept so that later draws need not read every label."""

    numbers: Indices


def plan(context: Context, request: CoresetRequest) -> Plan:
    dataset, notes = _open_features(context, request), list[str]()
    allowed, arrays = _sent_arrays(dataset, request, notes)
    stored, kernel = _stored_columns(dataset, request), request.kernel.to_kernel() if request.kernel else Kernel()
    hashes = {name: blake3(array.view(np.uint8).data).hexdigest() for name, array in arrays.items()}
    options = request.objective or "kmeans", request.clusters or 1, bool(request.intercept), request.strata
    prefix, with_error = f"coreset {options} {stored} {hashes} ", request.with_error or request.size is None

    def run() -> dict[str, Any]:
        tiers: list[str] = []

        def memo(key: str, cls: type[Value], compute: Callable[[], Value]) -> Value:
            value, tier = context.cache.fetch(dataset, prefix + key, cls, compute)
            tiers.append(tier)
            return value

        given: dict[str, Any] = arrays | {field: dataset.column(name) for field, name in stored.items()}
        if (name := request.strata) is not None:
            given["strata"] = context.cache.fetch(
                dataset, f"strata {name}", _Strata, lambda: _Strata(_strata_of(dataset, name)), memory_only=True
            )[0].numbers
        given |= {"objective": request.objective, "clusters": request.clusters, "intercept": request.intercept}
        problem = CoresetProblem.of(dataset.values, check_features=False, **given)
        sampler, seed = (
            CoresetSampler(problem, method=request.method, kernel=kernel, memo=memo),
            choose_seed(request.seed),
        )
        size = request.size or sampler.size_for(request.target_error or 0.0)
        coresets = sampler.sample(size, request.n_samples, with_error=with_error, rng=seed)
        indices = allowed.indices_of(np.array([coreset.indices for coreset in coresets]))
        return {
            "samples": [_sample(dataset, *pair) for pair in zip(coresets, indices, strict=True)],
            "size": indices.shape[1],
            "objective": problem.objective,
            "seed": seed,
            "method": request.method,
            "exact": True,
            "kernel": sampler.kernel_for(size),
            "cache": max(tiers, key=_FASTEST_FIRST.index, default="computed"),
            "notes": [*notes, *coresets[0].notes, *_unused_quality(dataset)],
        }

    n_items = dataset.n_items if allowed.rows is None else len(allowed.rows)
    cost = coreset_cost(
        Shape(n_items, dataset.dimension, min(request.clusters or 1, n_items), request.objective in REGRESSIONS),
        request.size,
        request.target_error,
        request.n_samples,
        with_error,
        request.method,
        kernel,
        holds=lambda key: context.cache.holds(dataset, prefix + key),
        peek=lambda key: context.cache.peek(dataset, prefix + key),
    )
    if stored or arrays or request.strata:  # These are read and checked on every call.
        cost += Cost(5e-8 * n_items + 3e-9 * dataset.n_items, 64 * n_items + 10 * dataset.n_items)
    cost += answer_cost(float(request.n_samples) * min(request.size or 1000, n_items), dataset.id_bytes)
    return Plan(cost, run, "Ask for fewer samples or clusters or a smaller size; m_dpp is by far the dearest method.")


def plan_estimate(context: Context, request: EstimateRequest) -> Plan:
    """Only the sample's rows are read."""
    dataset, size = _open_features(context, request), len(request.sample)
    if not size == len(request.weights) == len(request.values):
        raise InvalidInputError(
            f"There are {size} ids in sample, {len(request.weights)} weights and {len(request.values)} values; "
            "send one of each for every item of the coreset."
        )

    def run() -> dict[str, Any]:
        rows, sample = np.unique(known_rows(dataset, request.sample, "sample"), return_inverse=True)
        strata = None if request.strata is None else _strata_of(dataset, request.strata, rows)
        features = dataset.numbers("values", rows)
        found = estimate(
            features, sample, request.weights, request.values, strata=strata, confidence=request.confidence
        )
        return vars(found) | {"method": "local_mean", "exact": False, "kernel": None, "cache": "computed"}

    return Plan(estimate_cost(size, dataset.dimension), run)


def plan_column_subset(context: Context, request: ColumnSubsetRequest) -> Plan:
    dataset, key = _open_features(context, request), "column subset"

    def run() -> dict[str, Any]:
        selector, tier = context.cache.fetch(dataset, key, ColumnSelector, lambda: ColumnSelector.of(dataset.values))
        subsets = selector.sample(request.size, request.n_samples, rng=(seed := choose_seed(request.seed)))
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
            "notes": [*subsets[0].notes, *_unused_quality(dataset)],
        }

    cost = ColumnSelector.sample_cost(dataset.n_items, dataset.dimension, request.size, request.n_samples)
    if not context.cache.holds(dataset, key):
        cost += ColumnSelector.cost(dataset.n_items, dataset.dimension)
    return Plan(cost, run, "Send fewer columns, or ask for fewer samples.")


def _open_features(context: Context, request: SourceFields) -> Dataset:
    dataset = open_source(context, request)
    if dataset.kind != "features":
        raise InvalidInputError(f"This call needs features, but the data is of kind {dataset.kind}.")
    return dataset


def _unused_quality(dataset: Dataset) -> list[str]:
    return ["The data's quality plays no part in this call."] if dataset.has_quality else []


def _strata_of(dataset: Dataset, name: str, rows: Indices | None = None) -> Indices:
    """A number for each row's value of the attribute `name`."""
    if name not in (names := dataset.names(ATTRIBUTE)):
        raise InvalidInputError(f"strata is {name!r}, but must be one of the data's attributes: {names or 'none'}.")
    return dataset.labels(name, rows)[1]


def _sent_arrays(dataset: Dataset, request: CoresetRequest, notes: list[str]) -> tuple[Allowed, dict[str, np.ndarray]]:
    """The items allowed, and the request's lists as options of `CoresetProblem.of`: ids as rows, and numbers by row."""
    rows, indices = allowed_rows(dataset, request.candidates, request.filter, notes)
    arrays: dict[str, np.ndarray] = {}
    if request.exclude:
        arrays["exclude"] = present_rows(dataset, request.exclude, "exclude", notes)
    sent_rows = None  # The row of each candidate, or -1 for one that is skipped.
    if request.candidates is not None:
        sent_rows = np.full(len(request.candidates), -1)
        sent_rows[indices] = rows
    if request.include:
        include = arrays["include"] = known_rows(dataset, list(dict.fromkeys(request.include)), "include")
        if len(both := include[np.isin(include, arrays.get("exclude", ()))]):
            named = name_ids(dataset.ids_of(both))
            raise InvalidInputError(f"include and exclude both hold {named}; take each out of one of them.")
        if rows is not None and len(added := include[~np.isin(include, rows)]):
            notes.append(f"include holds {name_ids(dataset.ids_of(added))}: added after the other candidates.")
            if indices is not None:
                indices = np.append(indices, len(request.candidates or ()) + np.arange(len(added)))
            rows, sent_rows = np.append(rows, added), None
    if rows is not None:
        arrays["candidates"] = np.sort(rows)
    for name in _COLUMN_FIELDS:
        if (values := getattr(request, name)) is not None:
            arrays[name] = one_a_row(np.array(values, np.float64), name, dataset.n_items, sent_rows)
    return Allowed(rows, indices), arrays


def _stored_columns(dataset: Dataset, request: CoresetRequest) -> dict[str, str]:
    """The names of the stored columns that stand in for fields."""
    stored = {field: name for field, naming in _COLUMN_FIELDS.items() if (name := getattr(request, naming)) is not None}
    for field in stored:
        if getattr(request, field) is not None:
            raise InvalidInputError(f"Send either {field} or {_COLUMN_FIELDS[field]}, not both.")
    if request.objective in REGRESSIONS and request.targets is None and "targets" not in stored:
        names = [name for name in dataset.names(TARGET) if name not in stored.values()]
        if len(names) != 1:
            raise InvalidInputError(
                f"{request.objective} needs targets, or a target_column naming one of the data's target_columns "
                f"(it has {names or 'none'})."
            )
        stored["targets"] = names[0]
    return stored


def _sample(dataset: Dataset, coreset: Coreset, indices: Indices) -> dict[str, Any]:
    """One of the answer's samples, in the order of `indices`, which are what the answer calls its items."""
    order = indices.argsort(kind="stable")
    sample = {
        "indices": indices[order],
        "ids": dataset.ids_of(coreset.indices[order]),
        "weights": coreset.weights[order],
    }
    if coreset.max_error is None:
        return sample
    return sample | {"mean_error": coreset.mean_error, "max_error": coreset.max_error}
