"""The DPP with marginal kernel q (q I + Laplacian)⁻¹, sampled by random walks alone."""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from dppserve.graphs.eigenvectors import dense_cost
from dppserve.graphs.factor import Factor, eliminate
from dppserve.graphs.graph import Graph
from dppserve.graphs.laplacian import Laplacian, LaplacianKind
from dppserve.graphs.walks import Walker, tune_rate, walk_seconds
from dppserve.runtime.arrays import Indices, Seed
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import Cost, workspace_budget
from dppserve.samplers.spectral import Ensemble, draw_seconds
from dppserve.spectra.spectrum import Spectrum

_USUAL_STEPS_A_NODE, _USUAL_PILOTS = 5, 30
_ADVICE = 'Ask for a larger size, or use method "spectral" or "polynomial".'
# On a graph this small, walks this long cost more than algebra on the marginal kernel.
_SMALL_GRAPH = 2000
_LONG_WALK_STEPS_A_NODE = 5000


@dataclass(frozen=True)
class Forest:
    """Roots of random spanning forests: an exact DPP whose size is random.

    `rate` is q in the graph's own unit of weight: 0 for one root a component, None if every node is a root. `seconds`
    is the modelled time of one sample. `stand_in` is the same law as a spectrum, where heavy edges trap the walks.

    >>> forest = Forest.of_graph(Graph.of_edges(range(99), range(1, 100)), 10)
    >>> round(forest.killing_rate, 4)
    0.0365
    """

    graph: Graph
    laplacian: LaplacianKind
    rate: float | None
    seconds: float
    notes: tuple[str, ...]
    stand_in: Spectrum | None = None

    @classmethod
    def of_graph(cls, graph: Graph, size: int, *, laplacian: LaplacianKind = "combinatorial") -> "Forest":
        """The forests with `size` roots on average. Memory is linear in the nodes and edges."""
        graph.require_size(size)
        operator = Laplacian(graph, laplacian)
        if size in (graph.n_components, graph.n_nodes):
            rate = None if size == graph.n_nodes else 0.0
            return cls(graph, laplacian, rate, walk_seconds(0, graph.n_nodes), graph.notes)
        tuning = tune_rate(operator, size, workspace_budget(_ADVICE))
        estimated = f" ± {tuning.error:.2g}, as tuned on pilot forests" if tuning.error else ""
        notes = (*graph.notes, f"A forest's number of roots is random; its mean is {size:,}{estimated}.")
        forest = cls(graph, laplacian, tuning.rate, walk_seconds(tuning.steps, graph.n_nodes), notes)
        if graph.n_nodes > _SMALL_GRAPH or tuning.steps < _LONG_WALK_STEPS_A_NODE * graph.n_nodes:
            return forest
        notes += ("Random walks would stay long in parts of this graph, so the same law is drawn from its kernel.",)
        return replace(forest, seconds=draw_seconds(size, graph.n_nodes), notes=notes, stand_in=forest.spectrum())

    @staticmethod
    def cost(n_nodes: int) -> Cost:
        """The least that `of_graph` takes. Long walks show later, and are announced then."""
        return Cost(0.1 + _USUAL_PILOTS * walk_seconds(_USUAL_STEPS_A_NODE * n_nodes, n_nodes), 100 * n_nodes)

    @staticmethod
    def sample_cost(n_nodes: int, n_edges: int, size: int, n_samples: int, *, with_probabilities: bool) -> Cost:
        """The least that `sample` and the samples' probabilities take. `sample` announces its true time."""
        each = walk_seconds(n_nodes, n_nodes) + 2e-7 * size + with_probabilities * (2e-4 + 2e-10 * size**2 * n_nodes)
        return Cost(3e-4 + 2e-8 * n_edges + n_samples * each, 40 * (n_edges + n_nodes) + n_samples * (400 + 40 * size))

    @property
    def killing_rate(self) -> float:
        """q for the weights as they were sent."""
        unit = self.graph.unit if self.laplacian == "combinatorial" else 1.0
        return np.inf if self.rate is None else self.rate * unit

    def sample(self, n_samples: int = 1, *, rng: Seed = None) -> list[Indices]:
        """Each sample's nodes, ascending."""
        generator, graph = np.random.default_rng(rng), self.graph
        if self.rate is None:
            return [graph.nodes] * n_samples
        what = f"Growing {n_samples:,} forests at about {self.seconds:.2g} seconds each"
        workspace_budget(_ADVICE).require(what, n_samples * self.seconds)
        if self.stand_in is not None:
            return [graph.nodes[roots] for roots in Ensemble(self.stand_in).sample(n_samples, rng=generator)]
        operator = Laplacian(graph, self.laplacian)
        walker, samples = Walker(operator), []
        for done in range(n_samples):
            report("growing forests", done, n_samples)
            roots = walker.walk(self.rate, generator)[0] if self.rate else _one_per_component(operator, generator)
            samples.append(graph.nodes[roots])
        return samples

    def spectrum(self) -> Spectrum:
        """The same law as an L-ensemble over `graph.nodes`, with eigenvalues q / λ. Costs O(n³)."""
        operator, n = Laplacian(self.graph, self.laplacian), self.graph.n_nodes
        budget = workspace_budget("Ask for the samples without probabilities.")
        budget.require("The marginal kernel of these forests", dense_cost(n).seconds, dense_cost(n).bytes)
        null_space = operator.null_space.T
        if not self.rate:
            return Spectrum.projection(np.eye(n) if self.rate is None else null_space)
        elimination = eliminate(self.graph, budget)
        assert elimination is not None
        # The null space is lifted from 1 to 2, so that it cannot mix with eigenvalues near 1.
        kernel = Factor(operator, elimination, self.rate).smooth(np.eye(n)) + null_space @ null_space.T
        chances, vectors = np.linalg.eigh(kernel)
        log_values = np.where(chances > 1.5, np.inf, scipy.special.logit(np.clip(chances, 1e-17, 1 - 1e-16)))
        return Spectrum.of_eigenvectors(vectors, log_values)


def _one_per_component(laplacian: Laplacian, rng: np.random.Generator) -> Indices:
    """The limit q → 0: in each component, the node whose exponential clock, at the rate of its mass, rings first."""
    labels = laplacian.graph.labels
    clocks = np.log(laplacian.masses) + rng.gumbel(size=len(labels))
    first = np.full(laplacian.graph.n_components, -np.inf)
    np.maximum.at(first, labels, clocks)
    return np.flatnonzero(clocks == first[labels])
