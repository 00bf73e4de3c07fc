"""Fit a kernel to observed subsets."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.learning import Observation, fit_kernel, fitting_cost
from dppserve.runtime import Cost
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan, choose_seed
from dppserve_service.operations.query import name_ids, resolve_query
from dppserve_service.operations.similarity import items_of
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.learning import FitRequest, ObservedSubset
from dppserve_service.schemas.query import QueryFields

# Wider features are embeddings or word counts, whose many weights would fit noise.
_OWN_FEATURES_BELOW = 32
_NOTES_NAMED = 3
_ADVICE = "Time grows with the cube of each observation's candidates: send fewer, or fewer observations."


def plan(context: Context, request: FitRequest) -> Plan:
    dataset = open_source(context, request)
    if dataset.kind not in ("features", "kernel_matrix"):
        raise InvalidInputError(f"Fitting needs features or a kernel_matrix, but the data is of kind {dataset.kind}.")
    items, seed = items_of(context, dataset, request.kernel), choose_seed(request.seed)

    def run() -> dict[str, Any]:
        observations, notes = _observations(dataset, request)
        fit = fit_kernel(
            items.similarity(),
            observations,
            quality_features=_quality_features(dataset, request, notes),
            quality=dataset.quality(),
            fixed_size=request.likelihood == "m_dpp",
            fit_bandwidth=request.kernel is None or request.kernel.bandwidth is None,
            fit_repulsion=request.fit_repulsion,
            diversity=request.diversity,
            penalty=request.penalty,
            held_out=request.held_out,
            rng=seed,
        )
        described = {"method": request.likelihood, "exact": fit.converged, "cache": "computed", "seed": seed}
        return vars(fit) | described | {"notes": [*notes, *fit.notes]}

    return Plan(items.similarity_cost() + _cost(dataset, request), run, _ADVICE)


def _cost(dataset: Dataset, request: FitRequest) -> Cost:
    """Observations with the same candidates and scores share their algebra, so only distinct ones are counted."""
    fixed_size = request.likelihood == "m_dpp"
    groups = {
        (seen.candidates and tuple(seen.candidates), seen.scores and (*seen.scores, fixed_size and len(seen.chosen))): (
            dataset.n_items if seen.candidates is None else len(seen.candidates)
        )
        for seen in request.observations
        if seen.candidates != [] and seen.scores != []
    }
    n_swaps = 0
    if request.fit_repulsion and request.diversity is None and any(seen.scores for seen in request.observations):
        n_swaps = sum(
            len(seen.chosen) * len(seen.candidates or range(dataset.n_items)) for seen in request.observations
        )
    width = dataset.dimension if dataset.kind == "features" else 1
    return fitting_cost(dataset.n_items, width, list(groups.values()), n_swaps, len(request.observations), fixed_size)


def _quality_features(dataset: Dataset, request: FitRequest, notes: list[str]) -> ArrayLike | None:
    if request.quality_features is not None:
        return request.quality_features or None
    if dataset.kind == "features" and dataset.dimension < _OWN_FEATURES_BELOW:
        return dataset.values
    notes.append("No quality weights are fitted; send quality_features for them.")
    return None


def _observations(dataset: Dataset, request: FitRequest) -> tuple[list[Observation], list[str]]:
    observations, notes = [], list[str]()
    for number, seen in enumerate(request.observations):
        try:
            observation, own_notes = _observation(dataset, seen, request.on_missing)
        except InvalidInputError as error:
            raise InvalidInputError(f"In observations[{number}], {error}") from None
        observations.append(observation)
        notes += [f"In observations[{number}], {note}" for note in own_notes]
    if len(notes) > _NOTES_NAMED:
        notes[_NOTES_NAMED:] = [f"Later observations have {len(notes) - _NOTES_NAMED:,} more repairs of these kinds."]
    return observations, notes


def _observation(dataset: Dataset, seen: ObservedSubset, on_missing: Any) -> tuple[Observation, list[str]]:
    """The ids of one observation, looked up by the rules of a query."""
    fields = QueryFields.model_construct(candidates=seen.candidates, scores=seen.scores, on_missing=on_missing)
    query = resolve_query(dataset, fields)
    ids = list(dict.fromkeys(seen.chosen))
    if len(ids) < len(seen.chosen):
        query.notes.append("chosen repeats an id; it counts once.")
    chosen = query.positions_of(ids)
    if (chosen < 0).any():
        where = "the dataset" if seen.candidates is None else "candidates"
        strangers = name_ids([ids[place] for place in np.flatnonzero(chosen < 0)])
        raise InvalidInputError(f"chosen holds {strangers}, which {where} lacks; only an item on offer can be chosen.")
    return Observation(chosen, query.rows, query.scores, query.exclude), query.notes
