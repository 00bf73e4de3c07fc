"""Sample a graph's nodes, give their probabilities, and reconstruct a signal from them."""

from collections.abc import Callable
from typing import Any

from dppserve.errors import InvalidInputError
from dppserve.graphs import EIGENVECTOR_ADVICE, Band, Forest, Graph, positions_among, reconstruct, reconstruction_cost
from dppserve.runtime import Cost
from dppserve.samplers import Ensemble
from dppserve.spectra import Spectrum
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan, answer_cost, choose_seed
from dppserve_service.operations.query import known_rows, name_ids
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
_BUILDERS: dict[str, Any] = {
    "spectral": Band.of_graph,
    "polynomial": Band.of_filtered_signals,
    "forest": Forest.of_graph,
}
_GRAPH_FIELDS = "does not apply to a graph, which takes size, laplacian and component."


class _GraphLaw:
    """The `Band` or `Forest` that a request asks for. `name` is the field that holds its size."""

    def __init__(
        self,
        context: Context,
        dataset: Dataset,
        request: Any,
        size: int | None,
        method: str = "spectral",
        name: str = "size",
    ) -> None:
        if dataset.kind != "graph":
            raise InvalidInputError(f"This call needs a graph, but the data is of kind {dataset.kind}.")
        if not size:
            raise InvalidInputError("For a graph, send a size of 1 or more: how many nodes a sample has.")
        if size > dataset.n_items:
            raise InvalidInputError(f"{name} is {size:,}, but the graph has only {dataset.n_items:,} nodes.")
        self._cache, self._dataset, self._method, self._name, self.size = context.cache, dataset, method, name, size
        self._laplacian = request.laplacian or "combinatorial"
        self._component: Any = request.component or "all"
        self.key = f"graph/{self._component}/{self._laplacian}/{method}/{size}"
        self.n_edges = len(dataset.edges.sources)
        #: At most this many nodes are in use: each component is spanned by edges, and `size` bounds their number.
        self.n_nodes = min(dataset.n_items, self.n_edges + size)

    def fetch(self) -> tuple[Any, dict[str, Any]]:
        """The band or forest, and the fields of an answer that describe it."""
        dataset, is_forest = self._dataset, self._method == "forest"

        def compute() -> Any:
            graph = Graph.of_edges(*dataset.edges, n_nodes=dataset.n_items, component=self._component)
            graph.require_size(self.size, self._name)
            return _BUILDERS[self._method](graph, self.size, laplacian=self._laplacian)

        kind: type[Any] = Forest if is_forest else Band
        law, tier = self._cache.fetch(dataset, self.key, kind, compute, memory_only=is_forest)
        exact = is_forest or law.exact
        return law, {"method": self._method, "exact": exact, "kernel": None, "cache": tier, "notes": law.notes}

    def plan(self, cost: Cost, run: Callable[[], dict[str, Any]]) -> Plan:
        """Work that takes `cost` beside `fetch`."""
        if not self._cache.holds(self._dataset, self.key):
            cost += Graph.cost(self._dataset.n_items, self.n_edges)
            if self._method == "forest":
                cost += Forest.cost(self.n_nodes)
            else:
                cost += Band.cost(self.n_nodes, self.n_edges, self.size, filtered=self._method == "polynomial")
        return Plan(cost, run, _ADVICE[self._method])


def plan_sample(context: Context, request: GraphSampleRequest) -> Plan:
    dataset, size, n_samples = open_source(context, request), request.size, request.n_samples
    asked, seed = _GraphLaw(context, dataset, request, size, request.method), choose_seed(request.seed)
    is_forest, measured = request.method == "forest", request.with_probabilities

    def run() -> dict[str, Any]:
        law, answer = asked.fetch()
        if measured and is_forest:
            spectrum, _ = context.cache.fetch(dataset, f"{asked.key}/spectrum", Spectrum, law.spectrum)
        drawn = law.sample(n_samples, rng=seed)
        samples = [{"indices": sample, "ids": dataset.ids_of(sample)} for sample in drawn]
        if measured:
            ensemble, nodes = (Ensemble(spectrum), law.graph.nodes) if is_forest else (law.ensemble, law.nodes)
            places = [positions_among(nodes, sample) for sample in drawn]
            for sample, own, log in zip(samples, places, ensemble.log_probabilities(places), strict=True):
                sample |= {"log_probability": log, "inclusion_probabilities": ensemble.inclusion_probabilities(own)}
        return answer | {"seed": seed, "samples": samples} | ({"killing_rate": law.killing_rate} if is_forest else {})

    if is_forest:
        drawing = Forest.sample_cost(asked.n_nodes, asked.n_edges, size, n_samples, with_probabilities=measured)
    else:
        drawing = Band.sample_cost(size, n_samples, with_probabilities=measured)
    return asked.plan(drawing + answer_cost(float(n_samples) * size, dataset.id_bytes), run)


def plan_graph_probabilities(context: Context, request: InclusionRequest, dataset: Dataset) -> Plan:
    """The probabilities of `spectral` sampling. Nodes outside the component in use have 0."""
    for name in [*QueryFields.model_fields, "expected_size"]:
        is_taken = name in SourceFields.model_fields or name == "on_missing"
        if not is_taken and getattr(request, name) != InclusionRequest.model_fields[name].default:
            raise InvalidInputError(f"{name} {_GRAPH_FIELDS}")
    if request.method != "exact":
        raise InvalidInputError(f"method {request.method!r} does not apply to a graph; its probabilities are exact.")
    asked = _GraphLaw(context, dataset, request, request.size)

    def run() -> dict[str, Any]:
        subsets = [known_rows(dataset, ids, f"subsets[{k}]") for k, ids in enumerate(request.subsets or [])]
        band, answer = asked.fetch()
        probabilities = band.inclusion_probabilities(dataset.n_items, None if request.subsets is None else subsets)
        return answer | {"probabilities": probabilities, "expected_size": asked.size, "method": "exact"}

    lengths = None if request.subsets is None else [len(ids) for ids in request.subsets]
    return asked.plan(Band.probabilities_cost(dataset.n_items, asked.size, lengths), run)


def plan_graph_prepare(context: Context, request: PrepareRequest, dataset: Dataset) -> Plan:
    """Put the eigenvectors for a size in the cache."""
    if request.kernel is not None:
        raise InvalidInputError(f"kernel {_GRAPH_FIELDS}")
    asked = _GraphLaw(context, dataset, request, request.size)

    def run() -> dict[str, Any]:
        band, answer = asked.fetch()
        return answer | {"rank": band.spectrum.rank, "spectrum": band.eigenvalues}

    return asked.plan(Cost(), run)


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
    asked = _GraphLaw(context, dataset, request, bandwidth, name="bandwidth")
    nodes = known_rows(dataset, request.nodes, "nodes")

    def run() -> dict[str, Any]:
        band, answer = asked.fetch()
        if len(outside := nodes[positions_among(band.nodes, nodes) < 0]):
            raise InvalidInputError(
                f"nodes holds {name_ids(dataset.ids_of(outside))}, outside the largest component. Leave them out, or "
                'use component "all".'
            )
        signal = reconstruct(band, nodes, request.values)
        return answer | vars(signal) | {"ids": dataset.ids_of(band.nodes), "method": "least_squares"}

    cost = reconstruction_cost(asked.n_nodes, bandwidth, n_measured) + answer_cost(asked.n_nodes, dataset.id_bytes)
    return asked.plan(cost, run)
