"""The cached band or forest of a graph, and what it costs to get."""

from dataclasses import dataclass

from dppserve.errors import InvalidInputError
from dppserve.graphs.band import ADVICE, Band
from dppserve.graphs.eigenvectors import dense_cost, eigenvectors_cost
from dppserve.graphs.forest import Forest
from dppserve.graphs.graph import Component, Graph
from dppserve.graphs.laplacian import LaplacianKind
from dppserve.graphs.polynomial import filtered_basis_cost
from dppserve.graphs.wilson import walk_seconds
from dppserve.runtime.cost import Cost
from dppserve.spectra.spectrum import Spectrum
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context

_ADVICE = {
    "spectral": ADVICE,
    "polynomial": 'Ask for a smaller size, or use method "forest", whose cost does not grow with it.',
    "forest": "Ask for fewer samples, or without probabilities.",
}
_STEPS_A_NODE = 5
_PILOT_FORESTS = 30


@dataclass(frozen=True)
class GraphLaws:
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
        return min(self.dataset.n_items, self._n_edges + self.size)

    def band(self) -> tuple[Band, str]:
        """The exact or filtered band, and the tier it came from."""

        def compute() -> Band:
            if self.method == "polynomial":
                return Band.of_filtered_signals(self._graph(), self.size, laplacian=self.laplacian)
            return Band.of_graph(self._graph(), self.size, laplacian=self.laplacian)

        return self.context.cache.fetch(self.dataset.id, self._key, Band, compute)

    def forest(self) -> tuple[Forest, str]:
        """The tuned forest, and the tier it came from."""

        def compute() -> Forest:
            return Forest.of_graph(self._graph(), self.size, laplacian=self.laplacian)

        return self.context.cache.fetch(self.dataset.id, self._key, Forest, compute, memory_only=True)

    def forest_spectrum(self, tuned: Forest) -> Spectrum:
        key = f"{self._key}/spectrum"
        return self.context.cache.fetch(self.dataset.id, key, Spectrum, tuned.spectrum)[0]

    def cost(self) -> Cost:
        """What `band` or `forest` costs at least. Fill, ties and long walks show later, and meet the budget then."""
        if self.context.cache.holds(self.dataset.id, self._key):
            return Cost(3e-4 + 2e-8 * self._n_edges, 40 * self._n_edges) if self.method == "forest" else Cost()
        n, n_edges = self.n_nodes, self._n_edges
        reading = Cost(1e-2 + 1e-7 * self.dataset.n_items + 5e-7 * n_edges, 50 * self.dataset.n_items + 150 * n_edges)
        if self.method == "forest":
            return reading + Cost(0.1 + _PILOT_FORESTS * self.walk_seconds(), 100 * n)
        if self.method == "polynomial":
            return reading + Cost(*filtered_basis_cost(n, n_edges, self.size))
        return reading + Cost(*eigenvectors_cost(n, self.size)) + Cost(2e-5 * n, 1000 * n)

    def forest_spectrum_cost(self) -> Cost:
        known = self.context.cache.holds(self.dataset.id, f"{self._key}/spectrum")
        return Cost() if known else Cost(*dense_cost(self.n_nodes))

    def walk_seconds(self) -> float:
        """The time of one forest: as found in tuning, or else a guess."""
        tuned: Forest | None = self.context.cache.peek(self.dataset.id, self._key)
        return walk_seconds(_STEPS_A_NODE * self.n_nodes, self.n_nodes) if tuned is None else tuned.seconds

    @property
    def _n_edges(self) -> int:
        return len(self.dataset.edges.sources)

    @property
    def _key(self) -> str:
        return f"graph/{self.component}/{self.laplacian}/{self.method}/{self.size}"

    def _graph(self) -> Graph:
        graph = Graph.of_edges(*self.dataset.edges, n_nodes=self.dataset.n_items, component=self.component)
        graph.require_size(self.size, self.name)
        return graph
