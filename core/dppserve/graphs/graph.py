"""An undirected, weighted graph, and the rules that turn an edge list into one."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats, Indices, as_indices, as_vector, frozen
from dppserve.runtime.cost import Cost

Component = Literal["all", "largest"]

MAX_NODES = 2**31 - 1
MIN_WEIGHT_RATIO = 1e-300


@dataclass(frozen=True)
class Graph:
    """Node i is joined to `neighbours[starts[i]:starts[i + 1]]`, with the `weights` at the same places.

    Weights are held in multiples of `unit`, the largest one sent, so that no sum overflows. `nodes` gives each node's
    number in the edge list, and `labels` its connected component.
    """

    starts: Indices
    neighbours: NDArray[np.int32]
    weights: Floats
    unit: float
    nodes: Indices
    labels: NDArray[np.int32]
    n_components: int
    notes: tuple[str, ...]

    @classmethod
    def of_edges(
        cls,
        sources: ArrayLike,
        targets: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        n_nodes: int | None = None,
        component: Component = "all",
    ) -> "Graph":
        """The graph with an edge between `sources[e]` and `targets[e]`, in time and memory linear in its size.

        Direction is ignored, edges between the same two nodes add their weights, and self-loops and edges of weight 0
        are left out. `component="largest"` keeps the component with the most nodes; of equals, the earliest.

        >>> Graph.of_edges([0, 1], [1, 2], n_nodes=4).n_components
        2
        """
        if component not in ("all", "largest"):
            raise InvalidInputError(f"component is {component!r}; it must be 'all' or 'largest'.")
        most = MAX_NODES if n_nodes is None else n_nodes
        first, second = as_indices(sources, "sources", most), as_indices(targets, "targets", most)
        strengths = np.ones(len(first)) if weights is None else as_vector(weights, "weights", non_negative=True)
        if not len(first) == len(second) == len(strengths):
            raise InvalidInputError(
                f"There are {len(first)} sources, {len(second)} targets and {len(strengths)} weights; "
                "send one of each per edge."
            )
        if n_nodes is None:
            n_nodes = int(max(first.max(initial=-1), second.max(initial=-1))) + 1
        if not 1 <= n_nodes <= MAX_NODES:
            raise InvalidInputError(f"The graph has {n_nodes} nodes; it needs from 1 to {MAX_NODES:,}.")

        adjacency, unit, notes = _merge_edges(first, second, strengths, n_nodes)
        n_components, labels = connected_components(adjacency, connection="strong")
        nodes = np.arange(n_nodes)
        if component == "largest" and n_components > 1:
            nodes = np.flatnonzero(labels == labels[np.bincount(labels)[labels].argmax()])
            notes.append(
                f"Only the largest of {n_components:,} components is used: {len(nodes):,} of {n_nodes:,} nodes."
            )
            adjacency, n_components, labels = adjacency[nodes][:, nodes], 1, labels[nodes] * 0
        return cls(
            starts=frozen(adjacency.indptr.astype(np.int64)),
            neighbours=frozen(adjacency.indices.astype(np.int32, copy=False)),
            weights=frozen(adjacency.data),
            unit=unit,
            nodes=frozen(nodes),
            labels=frozen(labels),
            n_components=int(n_components),
            notes=tuple(notes),
        )

    @staticmethod
    def cost(n_nodes: int, n_edges: int) -> Cost:
        """Of `of_edges`, and of a Laplacian on the result."""
        return Cost(1e-2 + 1e-7 * n_nodes + 5e-7 * n_edges, 50 * n_nodes + 150 * n_edges)

    @property
    def n_nodes(self) -> int:
        return len(self.nodes)

    def adjacency(self) -> sparse.csr_array:
        """The symmetric (n, n) matrix of weights."""
        return sparse.csr_array((self.weights, self.neighbours, self.starts), shape=(self.n_nodes, self.n_nodes))

    def require_size(self, size: int, name: str = "size") -> None:
        """Refuse a number of eigenvectors or nodes that leaves a component out, or that the graph does not have."""
        if size > self.n_nodes:
            raise InvalidInputError(f"{name} is {size:,}, but there are only {self.n_nodes:,} nodes to choose from.")
        if size < 1:
            raise InvalidInputError(f"{name} is {size}; it must be 1 or more.")
        if size < self.n_components:
            raise InvalidInputError(
                f"{name} is {size:,}, but the graph has {self.n_components} connected components (an isolated node is "
                f'one), and each needs a node. Use a {name} of {self.n_components} or more, or component "largest".'
            )


def positions_among(nodes: Indices, wanted: Indices) -> Indices:
    """Where each of `wanted` stands in the sorted `nodes`; -1 if it is not there."""
    places = np.minimum(np.searchsorted(nodes, wanted), len(nodes) - 1)
    return np.where(nodes[places] == wanted, places, -1)


def _merge_edges(
    sources: Indices, targets: Indices, weights: Floats, n_nodes: int
) -> tuple[sparse.csr_array, float, list[str]]:
    """The symmetric adjacency matrix, the unit of its weights, and a note for each rule that applied."""
    loops, weightless = sources == targets, weights == 0
    kept = ~(loops | weightless)
    weights = weights[kept]
    unit = float(weights.max()) if len(weights) else 1.0
    if len(weights) and float(weights.min()) / unit < MIN_WEIGHT_RATIO:
        raise InvalidInputError(
            f"weights run from {weights.min():g} to {unit:g}; the least may be {MIN_WEIGHT_RATIO:g} of the greatest. "
            "Set smaller ones to 0."
        )
    ends = (sources[kept].astype(np.int32), targets[kept].astype(np.int32))
    one_way = sparse.csr_array((weights / unit, ends), shape=(n_nodes, n_nodes))
    adjacency = one_way + one_way.T
    counts = {
        "Self-loops are left out": int(loops.sum()),
        "Edges of weight 0 are left out": int(weightless.sum()),
        "Edges that repeat a pair of nodes, in either direction, add their weights": len(weights) - adjacency.nnz // 2,
    }
    notes = [f"{rule} ({count:,} of {len(sources):,} edges)." for rule, count in counts.items() if count]
    return adjacency, unit, notes
