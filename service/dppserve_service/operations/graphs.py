"""Sample a graph's nodes, give their probabilities, and reconstruct a signal from them."""

from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.graphs.graph import positions_among
from dppserve.graphs.reconstruction import reconstruct
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.cost import Cost
from dppserve.samplers.spectral import Ensemble, draw_seconds
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.graph_laws import GraphLaws
from dppserve_service.operations.plan import Plan, choose_seed
from dppserve_service.operations.query import name_ids
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.graphs import GraphSampleRequest, ReconstructRequest
from dppserve_service.schemas.prepare import PrepareRequest
from dppserve_service.schemas.probabilities import InclusionRequest
from dppserve_service.schemas.query import QueryFields
from dppserve_service.schemas.source import SourceFields

_NOT_FOR_GRAPHS = [
    *(name for name in QueryFields.model_fields if name not in SourceFields.model_fields),
    "expected_size",
]


def plan_sample(context: Context, request: GraphSampleRequest) -> Plan:
    dataset, size, n_samples = open_source(context, request), request.size, request.n_samples
    laws = GraphLaws(context, dataset, request.laplacian, request.component, size, request.method)
    seed = choose_seed(request.seed)

    def run() -> dict[str, Any]:
        answer: dict[str, Any] = {"seed": seed}
        if request.method == "forest":
            forest, tier = laws.forest()
            ensemble = Ensemble(laws.forest_spectrum(forest)) if request.with_probabilities else None
            nodes, drawn = forest.graph.nodes, forest.sample(n_samples, rng=seed)
            answer |= _described("forest", True, tier, forest.notes) | {"killing_rate": forest.killing_rate}
        else:
            band, tier = laws.band()
            ensemble = band.ensemble if request.with_probabilities else None
            nodes, drawn = band.nodes, band.sample(n_samples, rng=seed)
            answer |= _described(request.method, band.exact, tier, band.notes)
        answer["samples"] = [{"indices": sample, "ids": dataset.ids_of(sample)} for sample in drawn]
        if ensemble is not None:
            places = [positions_among(nodes, sample) for sample in drawn]
            for sample, own, log in zip(answer["samples"], places, ensemble.log_probabilities(places), strict=True):
                sample |= {"log_probability": log, "inclusion_probabilities": ensemble.inclusion_probabilities(own)}
        return answer

    each = laws.walk_seconds() + 2e-7 * size if request.method == "forest" else draw_seconds(size, size)
    cost = laws.cost()
    if request.with_probabilities:
        each += 2e-4 + 2e-10 * size**2 * (laws.n_nodes if request.method == "forest" else size)
        cost += laws.forest_spectrum_cost() if request.method == "forest" else Cost()
    return Plan(cost + Cost(n_samples * each, n_samples * (400 + 120 * size)), run, laws.advice)


def plan_graph_probabilities(context: Context, request: InclusionRequest, dataset: Dataset) -> Plan:
    """The probabilities of `spectral` sampling. Nodes outside the component in use have 0."""
    for name in _NOT_FOR_GRAPHS:
        if name not in ("on_missing", "score_type") and getattr(request, name) is not None:
            raise InvalidInputError(f"{name} does not apply to a graph, which takes size, laplacian and component.")
    if request.method != "exact":
        raise InvalidInputError(f"method {request.method!r} does not apply to a graph; its probabilities are exact.")
    laws = _spectral_laws(context, request, dataset)
    size = laws.size

    def run() -> dict[str, Any]:
        subsets = [np.unique(_nodes_of(dataset, ids, f"subsets[{k}]")) for k, ids in enumerate(request.subsets or [])]
        band, tier = laws.band()
        probabilities: Floats
        if request.subsets is None:
            probabilities = np.zeros(dataset.n_items)
            probabilities[band.nodes] = band.ensemble.inclusion_probabilities()
        else:
            places = [positions_among(band.nodes, subset) for subset in subsets]
            probabilities = band.ensemble.subset_probabilities([own[own >= 0] for own in places])
            probabilities *= [(own >= 0).all() for own in places]
        return {"probabilities": probabilities, "expected_size": size} | _described("exact", True, tier, band.notes)

    cost = Cost(sum(5e-4 + 2e-8 * size * min(len(ids), size) ** 2 for ids in request.subsets or []))
    if request.subsets is None:
        cost = Cost(1e-7 * dataset.n_items + 2e-9 * laws.n_nodes * size, 40 * dataset.n_items)
    return Plan(laws.cost() + cost, run, laws.advice)


def plan_graph_prepare(context: Context, request: PrepareRequest, dataset: Dataset) -> Plan:
    """Put the eigenvectors for a size in the cache."""
    if request.kernel is not None:
        raise InvalidInputError("kernel does not apply to a graph, which takes size, laplacian and component.")
    laws = _spectral_laws(context, request, dataset)

    def run() -> dict[str, Any]:
        band, tier = laws.band()
        return {"rank": band.spectrum.rank, "spectrum": band.eigenvalues} | _described(
            "spectral", True, tier, band.notes
        )

    return Plan(laws.cost(), run, laws.advice)


def plan_reconstruct(context: Context, request: ReconstructRequest) -> Plan:
    dataset, n_measured, n_distinct = open_source(context, request), len(request.nodes), len(set(request.nodes))
    if len(request.values) != n_measured:
        raise InvalidInputError(
            f"values has {len(request.values)} numbers, but nodes has {n_measured}; send one a node."
        )
    bandwidth = request.bandwidth or n_distinct
    if bandwidth > n_distinct:
        raise InvalidInputError(
            f"bandwidth is {bandwidth:,}, but {n_distinct:,} distinct nodes cannot determine that many eigenvectors' "
            "shares. Measure more nodes, or lower it."
        )
    nodes = _nodes_of(dataset, request.nodes, "nodes")
    laws = GraphLaws(context, dataset, request.laplacian, request.component, bandwidth, name="bandwidth")

    def run() -> dict[str, Any]:
        band, tier = laws.band()
        if len(outside := nodes[positions_among(band.nodes, nodes) < 0]):
            raise InvalidInputError(
                f"nodes holds {name_ids(dataset.ids_of(outside))}, outside the largest component. Leave them out, or "
                'use component "all".'
            )
        signal = reconstruct(band, nodes, request.values)
        answer = {"ids": dataset.ids_of(band.nodes), "values": signal.values, "noise_gain": signal.noise_gain}
        return answer | _described("least_squares", signal.exact, tier, signal.notes)

    seconds = 3e-4 + laws.n_nodes * (3e-7 + 1e-9 * bandwidth) + 1e-9 * n_measured * bandwidth**2
    cost = Cost(seconds, 120 * laws.n_nodes + 48 * n_measured * bandwidth)
    return Plan(laws.cost() + cost, run, laws.advice)


def _spectral_laws(context: Context, request: InclusionRequest | PrepareRequest, dataset: Dataset) -> GraphLaws:
    if not request.size:
        raise InvalidInputError("For a graph, send a size of 1 or more: how many nodes a sample has.")
    return GraphLaws(context, dataset, request.laplacian or "combinatorial", request.component or "all", request.size)


def _described(method: str, exact: bool, tier: str, notes: tuple[str, ...]) -> dict[str, Any]:
    return {"method": method, "exact": exact, "kernel": None, "cache": tier, "notes": notes}


def _nodes_of(dataset: Dataset, ids: list[str], name: str) -> Indices:
    nodes = dataset.rows_of(ids)
    if (nodes < 0).any():
        unknown = name_ids([ids[place] for place in np.flatnonzero(nodes < 0)])
        raise InvalidInputError(f"{name} holds {unknown}, which the graph lacks; send the ids of its nodes.")
    return nodes
