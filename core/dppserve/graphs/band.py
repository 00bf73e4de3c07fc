"""The band of a graph's smoothest signals, as a spectrum to sample from."""

from dataclasses import dataclass

import numpy as np

from dppserve.graphs.eigenvectors import lowest_eigenvectors
from dppserve.graphs.graph import Graph
from dppserve.graphs.laplacian import Laplacian, LaplacianKind
from dppserve.graphs.polynomial import filtered_basis
from dppserve.graphs.transforms import TIE
from dppserve.runtime.arrays import Floats, Indices, Seed
from dppserve.runtime.cost import workspace_budget
from dppserve.samplers.spectral import Ensemble
from dppserve.spectra.spectrum import Spectrum

ADVICE = 'Methods "polynomial" and "forest" sample without eigenvectors.'


@dataclass(frozen=True)
class Band:
    """The `size` lowest eigenvectors of a Laplacian; row i of `spectrum` is node `nodes[i]`.

    The first `spectrum.n_certain` lie below the cut. Any others are tied there; a sample takes a random part.
    `eigenvalues` rise, and are None for a band of filtered signals.

    >>> band = Band.of_graph(Graph.of_edges(range(99), range(1, 100)), 10)
    >>> [len(nodes) for nodes in band.sample(2, rng=0)]
    [10, 10]
    """

    spectrum: Spectrum
    nodes: Indices
    size: int
    eigenvalues: Floats | None
    exact: bool
    notes: tuple[str, ...]

    @classmethod
    def of_graph(cls, graph: Graph, size: int, *, laplacian: LaplacianKind = "combinatorial") -> "Band":
        """The exact band. Memory is O(n · size) plus the sparse factors, if the graph has such."""
        graph.require_size(size)
        operator = Laplacian(graph, laplacian)
        values, vectors = lowest_eigenvectors(operator, size, workspace_budget(ADVICE))
        n_certain, notes = size, graph.notes
        if len(values) > size:
            n_certain = max(graph.n_components, int((values < values[size - 1] * (1 - TIE)).sum()))
            notes += (
                f"Eigenvalues {n_certain + 1} to {len(values)} are tied at the cut, so their eigenvectors are treated "
                f"alike. The nearest sizes without a tie are {n_certain} and {len(values)}.",
            )
        with np.errstate(over="ignore"):
            eigenvalues = np.maximum(values, 0) * operator.unit
        log_values = np.where(np.arange(len(values)) < n_certain, np.inf, 0.0)
        return cls(Spectrum.of_eigenvectors(vectors, log_values), graph.nodes, size, eigenvalues, True, notes)

    @classmethod
    def of_filtered_signals(cls, graph: Graph, size: int, *, laplacian: LaplacianKind = "combinatorial") -> "Band":
        """An approximate band from products with the adjacency matrix alone. Memory is O(edges + n · size)."""
        graph.require_size(size)
        operator, exact, notes = Laplacian(graph, laplacian), size == graph.n_components, graph.notes
        if exact:
            vectors = operator.null_space.toarray()
        else:
            vectors, note = filtered_basis(operator, size)
            notes += (note,)
        return cls(Spectrum.of_eigenvectors(vectors, np.full(size, np.inf)), graph.nodes, size, None, exact, notes)

    @property
    def ensemble(self) -> Ensemble:
        """The law of the samples, over positions in `nodes`."""
        return Ensemble(self.spectrum, size=self.size)

    def sample(self, n_samples: int = 1, *, rng: Seed = None) -> list[Indices]:
        """Each sample's `size` nodes, ascending: the projection DPP on the band."""
        return [self.nodes[positions] for positions in self.ensemble.sample(n_samples, rng=rng)]
