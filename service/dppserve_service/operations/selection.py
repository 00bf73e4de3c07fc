"""Choose items to label or keep, and drop near copies."""

from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.runtime import Floats, Indices
from dppserve.selection import (
    Deduplication,
    Selection,
    deduplicate,
    deduplication_cost,
    require_telling_columns,
    select,
    selection_cost,
)
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan, answer_cost, choose_seed
from dppserve_service.operations.query import Allowed, allowed_rows, present_rows
from dppserve_service.operations.similarity import items_of
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.selection import DeduplicateRequest, SelectRequest


def plan_select(context: Context, request: SelectRequest) -> Plan:
    dataset = open_source(context, request)
    items = items_of(context, dataset, request.kernel)
    allowed, have, notes = _resolve(dataset, request)
    if dataset.has_quality and request.goal == "representative":
        notes.append("The data's quality plays no part in this goal; weights say which items matter more.")

    def run() -> dict[str, Any]:
        seed = choose_seed(request.seed)
        found = select(
            items.similarity(),
            request.size,
            goal=request.goal,
            have=have,
            weights=_weights(dataset, request, allowed),
            candidates=allowed.rows,
            kernel=items.kernel,
            rng=seed,
        )
        answer = _answer(dataset, allowed, found, notes)
        if request.goal == "spread":
            return answer | {"method": "fedorov", "seed": seed}
        distances = {"mean_distance": found.mean_distance, "uniform_mean_distance": found.uniform_mean_distance}
        return answer | distances | {"weights": found.weights, "method": "k_medoids", "seed": seed}

    n_items = dataset.n_items if allowed.rows is None else len(allowed.rows)
    cost = selection_cost(n_items, len(have), request.size, request.goal, items.kernel, dataset.dimension)
    cost += items.similarity_cost(dataset.n_items)
    cost += answer_cost(min(request.size, n_items), dataset.id_bytes)
    return Plan(cost, run, "Ask for a smaller size, or send fewer candidates.")


def plan_deduplicate(context: Context, request: DeduplicateRequest) -> Plan:
    dataset = open_source(context, request)
    items = items_of(context, dataset, request.kernel)
    allowed, have, notes = _resolve(dataset, request)

    def run() -> dict[str, Any]:
        found = deduplicate(
            items.similarity(),
            request.max_similarity,
            have=have,
            candidates=allowed.rows,
            exact=request.exact,
            kernel=items.kernel,
        )
        if request.kernel is None:
            require_telling_columns((dataset.reading or {}).get("columns") or (), len(found.duplicates))
        pairs = dataset.ids_of(found.duplicates), dataset.ids_of(found.duplicate_of), found.similarities.tolist()
        answer = _answer(dataset, allowed, found, notes)
        return answer | {
            "duplicates": [
                {"id": id_, "duplicate_of": original, "similarity": value}
                for id_, original, value in zip(*pairs, strict=True)
            ],
            "recall": found.recall,
            "method": "all_pairs" if found.recall is None else "nearby_cells",
            "exact": answer["exact"] and found.recall is None,
        }

    n_items = dataset.n_items if allowed.rows is None else len(allowed.rows)
    cost = deduplication_cost(n_items, len(have), request.exact, items.kernel, dataset.dimension)
    cost += items.similarity_cost(dataset.n_items)
    return Plan(cost + answer_cost(4 * n_items, dataset.id_bytes), run, "Set exact to false, or send fewer candidates.")


def _resolve(dataset: Dataset, request: SelectRequest | DeduplicateRequest) -> tuple[Allowed, Indices, list[str]]:
    """The candidates, the rows of `have`, and notes on ids that the data lacks."""
    notes: list[str] = []
    allowed = allowed_rows(dataset, request.candidates, request.filter, notes)
    return allowed, present_rows(dataset, request.have or [], "have", notes), notes


def _weights(dataset: Dataset, request: SelectRequest, allowed: Allowed) -> Floats | None:
    """One weight for each allowed row. For `spread` it includes the squared quality, as in L."""
    rows = np.arange(dataset.n_items) if allowed.rows is None else allowed.rows
    weights = None if request.weight_column is None else dataset.column(request.weight_column)[rows]
    if request.weights is not None:
        if weights is not None:
            raise InvalidInputError("Send either weights or weight_column, not both.")
        n_sent = dataset.n_items if request.candidates is None else len(request.candidates)
        if len(request.weights) != n_sent:
            counts = f"{len(request.weights)} numbers, but there are {n_sent}"
            what = "item" if request.candidates is None else "candidate"
            raise InvalidInputError(f"weights has {counts} {what}s; send one per {what}.")
        weights = np.array(request.weights)[rows if allowed.indices is None else allowed.indices]
    if request.goal == "spread" and (quality := dataset.quality(rows)) is not None and quality.any():
        return np.square(quality / quality.max(), dtype=np.float64) * (1.0 if weights is None else weights)
    return weights


def _answer(dataset: Dataset, allowed: Allowed, found: Selection | Deduplication, notes: list[str]) -> dict[str, Any]:
    return {
        "indices": allowed.indices_of(found.indices),
        "ids": dataset.ids_of(found.indices),
        "exact": found.kernel is None or found.kernel.approximation is None,
        "kernel": found.kernel,
        "cache": "computed",
        "notes": [*notes, *found.notes],
    }
