"""Sample a graph's nodes, give their probabilities, and reconstruct a signal from them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.graphs import (
    EIGENVECTOR_ADVICE,
    Band,
    Component,
    Forest,
    Graph,
    LaplacianKind,
    positions_among,
    reconstruct,
    reconstruction_cost,
)
from dppserve.runtime import Cost, Indices
from dppserve.samplers import Ensemble
from dppserve.spectra import Spectrum
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan, answer_cost, choose_seed
from dppserve_service.operations.query import name_ids
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.graphs import GraphSampleRequest, ReconstructRequest
from dppserve_service.schemas.prepare import PrepareRequest
from dppserve_service.schemas.probabilities import InclusionRequest
from dppserve_service.schemas.query import QueryFields
from dppserve_service.schemas.source import SourceFields

_ADVICE = {
    "spectral": EIGENVECTOR_ADVICE,
    "polynomial": 'Ask for a smaller size, or use method "forest", whose cost does not grow with it.',
    "forest": "Ask for fewer samples, or without probabilities.",
}
_NOT_FOR_GRAPHS = [
    *(name for name in QueryFields.model_fields if name not in SourceFields.model_fields),
    "expected_size",
]


@dataclass(frozen=True)
class _GraphLaws:
    """One request's choice of graph, size and method. `name` is the field that holds the size."""

    context: Context
    dataset: Dataset
    laplacian: LaplacianKind
    component: Component
    size: int
    method: str = "spectral"
    name: str = "size"

    def __post_init__(self) -> None:
        if self.dataset.kind != "graph":
            raise InvalidInputError(f"This call needs a graph, but the data is of kind {self.dataset.kind}.")
        if self.size > (n := self.dataset.n_items):
            raise InvalidInputError(f"{self.name} is {self.size:,}, but the graph has only {n:,} nodes.")

    @property
    def advice(self) -> str:
        return _ADVICE[self.method]

    @property
    def n_nodes(self) -> int:
        """At most this many nodes are in use: each component is spanned by edges, and `size` bounds their number."""
        return min(self.dataset.n_items, self.n_edges + self.size)

    def band(self) -> tuple[Band, str]:
        """The exact or filtered band, and the tier it came from."""

        def compute() -> Band:
            if self.method == "polynomial":
                return Band.of_filtered_signals(self._graph(), self.size, laplacian=self.laplacian)
            return Band.of_graph(self._graph(), self.size, laplacian=self.laplacian)

        return self.context.cache.fetch(self.dataset, self._key, Band, compute)

    def forest(self) -> tuple[Forest, str]:
        """The tuned forest, and the tier it came from."""

        def compute() -> Forest:
            return Forest.of_graph(self._graph(), self.size, laplacian=self.laplacian)

        return self.context.cache.fetch(self.dataset, self._key, Forest, compute, memory_only=True)

    def forest_spectrum(self, tuned: Forest) -> Spectrum:
        key = f"{self._key}/spectrum"
        return self.context.cache.fetch(self.dataset, key, Spectrum, tuned.spectrum)[0]

    def cost(self) -> Cost:
        """Of `band` or `forest`."""
        if self.context.cache.holds(self.dataset, self._key):
            return Cost()
        reading = Graph.cost(self.dataset.n_items, self.n_edges)
        if self.method == "forest":
            return reading + Forest.cost(self.n_nodes)
        return reading + Band.cost(self.n_nodes, self.n_edges, self.size, filtered=self.method == "polynomial")

    @property
    def n_edges(self) -> int:
        return len(self.dataset.edges.sources)

    @property
    def _key(self) -> str:
        return f"graph/{self.component}/{self.laplacian}/{self.method}/{self.size}"

    def _graph(self) -> Graph:
        graph = Graph.of_edges(*self.dataset.edges, n_nodes=self.dataset.n_items, component=self.component)
        graph.require_size(self.size, self.name)
        return graph


def plan_sample(context: Context, request: GraphSampleRequest) -> Plan:
    dataset, size, n_samples = open_source(context, request), request.size, request.n_samples
    laws = _GraphLaws(context, dataset, request.laplacian, request.component, size, request.method)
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

    measured = request.with_probabilities
    if request.method == "forest":
        drawing = Forest.sample_cost(laws.n_nodes, laws.n_edges, size, n_samples, with_probabilities=measured)
    else:
        drawing = Band.sample_cost(size, n_samples, with_probabilities=measured)
    return Plan(laws.cost() + drawing + answer_cost(float(n_samples) * size, dataset.id_bytes), run, laws.advice)


def plan_graph_probabilities(context: Context, request: InclusionRequest, dataset: Dataset) -> Plan:
    """The probabilities of `spectral` sampling. Nodes outside the component in use have 0."""
    for name in _NOT_FOR_GRAPHS:
        if getattr(request, name) != InclusionRequest.model_fields[name].default and name != "on_missing":
            raise InvalidInputError(f"{name} does not apply to a graph, which takes size, laplacian and component.")
    if request.method != "exact":
        raise InvalidInputError(f"method {request.method!r} does not apply to a graph; its probabilities are exact.")
    laws = _spectral_laws(context, request, dataset)
    size = laws.size

    def run() -> dict[str, Any]:
        subsets = [_nodes_of(dataset, ids, f"subsets[{k}]") for k, ids in enumerate(request.subsets or [])]
        band, tier = laws.band()
        probabilities = band.inclusion_probabilities(dataset.n_items, None if request.subsets is None else subsets)
        return {"probabilities": probabilities, "expected_size": size} | _described("exact", True, tier, band.notes)

    lengths = None if request.subsets is None else [len(ids) for ids in request.subsets]
    return Plan(laws.cost() + Band.probabilities_cost(dataset.n_items, size, lengths), run, laws.advice)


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
    laws = _GraphLaws(context, dataset, request.laplacian, request.component, bandwidth, name="bandwidth")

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

    cost = reconstruction_cost(laws.n_nodes, bandwidth, n_measured) + answer_cost(laws.n_nodes, dataset.id_bytes)
    return Plan(laws.cost() + cost, run, laws.advice)


def _spectral_laws(context: Context, request: InclusionRequest | PrepareRequest, dataset: Dataset) -> _GraphLaws:
    if not request.size:
        raise InvalidInputError("For a graph, send a size of 1 or more: how many nodes a sample has.")
    return _GraphLaws(context, dataset, request.laplacian or "combinatorial", request.component or "all", request.size)


def _described(method: str, exact: bool, tier: str, notes: tuple[str, ...]) -> dict[str, Any]:
    return {"method": method, "exact": exact, "kernel": None, "cache": tier, "notes": notes}


def _nodes_of(dataset: Dataset, ids: list[str], name: str) -> Indices:
    nodes = dataset.rows_of(ids)
    if (nodes < 0).any():
        unknown = name_ids([ids[place] for place in np.flatnonzero(nodes < 0)])
        raise InvalidInputError(f"{name} holds {unknown}, which the graph lacks; send the ids of its nodes.")
    return nodes
