"""A drawing of a connected graph: places for its nodes, and few enough nodes and edges to show."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import dijkstra

from dppserve.errors import InvalidInputError
from dppserve.graphs.graph import Graph
from dppserve.linalg.plane import Plane
from dppserve.runtime.arrays import Floats, Indices, fixed_sample
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import Cost

N_PIVOTS = 32
EDGES_A_NODE = 8
_GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))


@dataclass(frozen=True)
class GraphLayout:
    """`places[i]` belongs to node `nodes[i]`. `shown` and the (edges, 2) `edges` hold node numbers, ascending.

    >>> GraphLayout.of_graph(Graph.of_edges([0, 1], [1, 2]), 100).edges.tolist()
    [[0, 1], [1, 2]]
    """

    nodes: Indices
    places: Floats
    shown: Indices
    edges: Indices
    notes: tuple[str, ...]

    @classmethod
    def of_graph(cls, graph: Graph, max_nodes: int) -> "GraphLayout":
        """Pivot MDS (Brandes and Pich) on hop counts, in 33 searches of the graph. Weights play no part.

        Of more than `max_nodes` nodes a fixed sample is shown, and each stands for the nodes nearest to it.
        """
        if graph.n_components > 1:
            raise InvalidInputError(f'A layout needs one component, not {graph.n_components}; use component "largest".')
        adjacency, shown, notes = graph.adjacency(), fixed_sample(graph.n_nodes, max_nodes), graph.notes
        _, _, nearest = dijkstra(adjacency, indices=shown, unweighted=True, min_only=True, return_predecessors=True)
        ends = np.repeat(nearest.astype(np.int64), np.diff(graph.starts)), nearest[graph.neighbours]
        pairs = np.unique((ends[0] * graph.n_nodes + ends[1])[ends[0] < ends[1]])
        if len(shown) < graph.n_nodes:
            notes += ("Each node shown stands for those nearest to it, and an edge joins two such groups that touch.",)
        if len(pairs) > (most := EDGES_A_NODE * max_nodes):
            notes += (f"Thinned to a fixed random sample of {most:,} of the {len(pairs):,} edges.",)
            pairs = pairs[fixed_sample(len(pairs), most)]
        edges = np.column_stack(np.divmod(pairs, graph.n_nodes))
        return cls(graph.nodes, _parted(_pivot_mds(adjacency)), graph.nodes[shown], graph.nodes[edges], notes)

    @staticmethod
    def cost(n_nodes: int, n_edges: int) -> Cost:
        """Of reading a graph's largest component, and of `of_graph`."""
        n = min(n_nodes, n_edges + 1)
        return Graph.cost(n_nodes, n_edges) + Cost(
            N_PIVOTS * (5e-4 + 3e-7 * n + 5e-8 * n_edges), 1000 * n + 50 * n_edges
        )


def _pivot_mds(adjacency: sparse.csr_array) -> Floats:
    """(n, 2) places within [-1, 1]. Each pivot is the node farthest from those before it."""
    n_nodes = adjacency.shape[0]
    squares, to_nearest = np.empty((n_nodes, min(N_PIVOTS, n_nodes))), np.full(n_nodes, np.inf)
    for column in range(squares.shape[1]):
        report("pivots", column, squares.shape[1])
        hops = dijkstra(adjacency, indices=int(to_nearest.argmax()), unweighted=True)
        squares[:, column], to_nearest = hops**2, np.minimum(to_nearest, hops)
    squares -= squares.mean(axis=1, keepdims=True)
    places = Plane.of_rows(squares[fixed_sample(n_nodes)]).place(squares)
    # Squared distances stretch each axis by its own length.
    lengths = np.linalg.norm(places, axis=0)
    places /= np.sqrt(np.where(lengths > 0, lengths, 1.0))
    return places / (np.abs(places).max() or 1.0)


def _parted(places: Floats) -> Floats:
    """Nodes in one place, such as the leaves of one hub, are set on a small spiral about it."""
    _, groups, counts = np.unique(places.round(6) @ np.array([1, 1j]), return_inverse=True, return_counts=True)
    turns = np.empty(len(places))
    turns[np.argsort(groups, kind="stable")] = np.arange(len(places)) - np.repeat(np.cumsum(counts) - counts, counts)
    radii, angles = 0.5 * np.sqrt(turns / len(places)), turns * _GOLDEN_ANGLE
    return places + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
