"""Draw coresets. Sensitivities, sampling schemes and trial costs are cached, so later draws cost O(size log n)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from blake3 import blake3

from dppserve.coresets import REGRESSIONS, Coreset, CoresetProblem, CoresetSampler, Shape, coreset_cost
from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel
from dppserve.runtime import Floats, Indices, cached_property
from dppserve_service.datasets.content import ATTRIBUTE, TARGET
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan, answer_cost, choose_seed
from dppserve_service.operations.query import allowed_rows, known_rows, name_ids
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.coreset import CoresetRequest
from dppserve_service.schemas.source import SourceFields

Value = TypeVar("Value")

_ADVICE = "Ask for fewer samples or clusters or a smaller size; method projection is far cheaper than m_dpp."
# Each field of one number an item, and the field that names a stored column in its place.
_COLUMN_FIELDS = {"targets": "target_column", "weights": "weight_column", "sensitivities": "sensitivity_column"}
_FASTEST_FIRST = ("memory", "disk", "redis", "computed")


@dataclass(frozen=True)
class _Strata:
    """The number of each row's stratum, kept so that later draws need not read every label."""

    numbers: Indices


@dataclass(frozen=True)
class _Population:
    """The `rows` that a coreset stands for, or None for all, and what the answer calls each, or None for the row."""

    rows: Indices | None
    indices: Indices | None
    include: Indices
    exclude: Indices
    notes: list[str]

    @classmethod
    def of(cls, dataset: Dataset, request: CoresetRequest) -> "_Population":
        notes: list[str] = []
        rows, indices = allowed_rows(dataset, request.candidates, request.filter, notes)
        include = known_rows(dataset, list(dict.fromkeys(request.include or ())), "include")
        exclude = dataset.rows_of(request.exclude or [])
        if unknown := [id_ for id_, row in zip(request.exclude or (), exclude, strict=True) if row < 0]:
            notes.append(f"exclude holds {name_ids(unknown)}, which the dataset lacks.")
        if len(both := np.intersect1d(include, exclude)):
            named = name_ids(dataset.ids_of(both))
            raise InvalidInputError(f"include and exclude both hold {named}; take each out of one of them.")
        if rows is not None and len(added := include[~np.isin(include, rows)]):
            notes.append(f"include holds {name_ids(dataset.ids_of(added))}: added after the other candidates.")
            if request.candidates is not None:
                assert indices is not None
                indices = np.append(indices, len(request.candidates) + np.arange(len(added)))
            rows = np.append(rows, added)
        return cls(rows, None if request.candidates is None else indices, include, exclude[exclude >= 0], notes)

    def entries(self, column: Floats, name: str, n_candidates: int | None, n_rows: int) -> Floats:
        """A column that was sent for each candidate or for each row of the data, cut down to `rows`."""
        if self.indices is not None and len(column) == n_candidates and (self.indices < len(column)).all():
            return column[self.indices]
        if len(column) != n_rows:
            counts = f"{n_rows} items" + ("" if n_candidates is None else f" and {n_candidates} candidates")
            raise InvalidInputError(f"{name} has {len(column)} numbers, but there are {counts}; send one for each.")
        return column if self.rows is None else column[self.rows]

    def describe(self, dataset: Dataset, coreset: Coreset) -> dict[str, Any]:
        """One of the answer's samples."""
        rows, indices, weights = coreset.indices, coreset.indices, coreset.weights
        if self.rows is not None and self.indices is not None:
            places = np.searchsorted(self.rows, rows, sorter=self._by_row)
            order = np.argsort(indices := self.indices[self._by_row[places]], kind="stable")
            rows, indices, weights = rows[order], indices[order], weights[order]
        sample = {"indices": indices, "ids": dataset.ids_of(rows), "weights": weights}
        if coreset.max_error is None:
            return sample
        return sample | {"mean_error": coreset.mean_error, "max_error": coreset.max_error}

    @cached_property
    def _by_row(self) -> Indices:
        assert self.rows is not None
        return np.argsort(self.rows)


def plan(context: Context, request: CoresetRequest) -> Plan:
    dataset = open_features(context, request)
    population, stored = _Population.of(dataset, request), _stored_columns(dataset, request)
    kernel = Kernel() if request.kernel is None else request.kernel.to_kernel()
    n_candidates = None if request.candidates is None else len(request.candidates)
    sent = {
        name: population.entries(np.array(values, np.float64), name, n_candidates, dataset.n_items)
        for name in _COLUMN_FIELDS
        if (values := getattr(request, name)) is not None
    }
    prefix = _problem_key(request, population, stored, sent)
    with_error = request.with_error or request.size is None

    def run() -> dict[str, Any]:
        tiers: list[str] = []

        def memo(key: str, cls: type[Value], compute: Callable[[], Value]) -> Value:
            value, tier = context.cache.fetch(dataset, prefix + key, cls, compute)
            tiers.append(tier)
            return value

        def of_rows(column: np.ndarray) -> np.ndarray:
            return column if population.rows is None else column[population.rows]

        columns = sent | {field: of_rows(dataset.column(name)) for field, name in stored.items()}
        problem = CoresetProblem.of(
            dataset.values,
            objective=request.objective,
            clusters=request.clusters,
            intercept=request.intercept,
            targets=columns.get("targets"),
            weights=columns.get("weights"),
            sensitivities=columns.get("sensitivities"),
            strata=None if request.strata is None else of_rows(_all_strata(context, dataset, request.strata)),
            candidates=population.rows,
            include=population.include,
            exclude=population.exclude,
            check_features=False,
        )
        sampler = CoresetSampler(problem, method=request.method, kernel=kernel, memo=memo)
        size = request.size or sampler.size_for(request.target_error or 0.0)
        seed = choose_seed(request.seed)
        coresets = sampler.sample(size, request.n_samples, with_error=with_error, rng=seed)
        return {
            "samples": [population.describe(dataset, coreset) for coreset in coresets],
            "size": len(coresets[0].indices),
            "objective": problem.objective,
            "seed": seed,
            "method": request.method,
            "exact": True,
            "kernel": sampler.kernel_for(size),
            "cache": max(tiers, key=_FASTEST_FIRST.index, default="computed"),
            "notes": [*population.notes, *coresets[0].notes, *unused_quality(dataset)],
        }

    n_items = dataset.n_items if population.rows is None else len(population.rows)
    cost = coreset_cost(
        Shape.of(n_items, dataset.dimension, request.objective, request.clusters),
        request.size,
        request.n_samples,
        target_error=request.target_error,
        with_error=request.with_error,
        reads_columns=bool(stored or sent or request.exclude) or population.rows is not None,
        method=request.method,
        kernel=kernel,
        holds=lambda key: context.cache.holds(dataset, prefix + key),
        peek=lambda key: context.cache.peek(dataset, prefix + key),
    )
    n_ids = float(request.n_samples) * min(request.size or 1000, n_items)
    return Plan(cost + answer_cost(n_ids, dataset.id_bytes), run, _ADVICE)


def open_features(context: Context, request: SourceFields) -> Dataset:
    """The request's data, which must be features."""
    dataset = open_source(context, request)
    if dataset.kind != "features":
        raise InvalidInputError(f"This call needs features, but the data is of kind {dataset.kind}.")
    return dataset


def unused_quality(dataset: Dataset) -> list[str]:
    """A note if the data has a quality, which only DPP sampling and re-ranking read."""
    return ["The data's quality plays no part in this call."] if dataset.has_quality else []


def strata_of(dataset: Dataset, name: str, rows: Indices | None = None) -> Indices:
    """A number for each row's value of the attribute `name`."""
    if name not in (names := dataset.names(ATTRIBUTE)):
        raise InvalidInputError(
            f"strata is {name!r}, but must be one of the data's attributes: {names or 'it has none'}."
        )
    return dataset.labels(name, rows)[1]


def _all_strata(context: Context, dataset: Dataset, name: str) -> Indices:
    return context.cache.fetch(
        dataset, f"strata {name}", _Strata, lambda: _Strata(strata_of(dataset, name)), memory_only=True
    )[0].numbers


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


def _problem_key(
    request: CoresetRequest, population: _Population, stored: dict[str, str], sent: dict[str, Floats]
) -> str:
    arrays = sent | {"rows": population.rows, "include": population.include, "exclude": population.exclude}
    hashes = {
        name: blake3(values.view(np.uint8).data).hexdigest()
        for name, values in arrays.items()
        if values is not None and len(values)
    }
    options = request.objective or "kmeans", request.clusters or 1, bool(request.intercept), request.strata
    return f"coreset {options} {stored} {hashes} "
