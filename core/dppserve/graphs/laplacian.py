"""A graph's Laplacian, its null space, and polynomials in it."""

from typing import Literal

import numpy as np
from scipy import sparse

from dppserve.errors import InvalidInputError
from dppserve.graphs.graph import Graph
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.compiling import lean_vectorised
from dppserve.runtime.memo import cached_property

LaplacianKind = Literal["combinatorial", "normalized"]


class Laplacian:
    """M^-½ (D - W) M^-½, for weights W and degrees D.

    The masses M are 1 (`combinatorial`) or the degrees (`normalized`). An isolated node has mass 1 and eigenvalue 0.
    """

    def __init__(self, graph: Graph, kind: LaplacianKind) -> None:
        if kind not in ("combinatorial", "normalized"):
            raise InvalidInputError(f"laplacian is {kind!r}; it must be 'combinatorial' or 'normalized'.")
        self.graph = graph
        self.n_nodes = graph.n_nodes
        self.degrees: Floats = graph.adjacency() @ np.ones(self.n_nodes)
        self.masses: Floats = np.ones(self.n_nodes)
        self.unit = graph.unit
        if kind == "normalized":
            self.masses, self.unit = np.where(self.degrees > 0, self.degrees, 1.0), 1.0
        self.diagonal: Floats = self.degrees / self.masses
        #: Each node's entry in its component's eigenvector of eigenvalue 0.
        self.null_entries: Floats = np.sqrt(self.masses / np.bincount(graph.labels, self.masses)[graph.labels])
        #: A smaller shift, times the least mass, would underflow in a `Factor`.
        self.least_shift = 1e-305 * max(1.0, 1e-280 / float(self.masses.min()))

    @cached_property
    def matrix(self) -> sparse.csr_array:
        """The (n, n) matrix, with its whole diagonal stored. Its eigenvalues times `unit` are those as sent."""
        graph, scales, rows = self.graph, self.masses**-0.5, np.arange(self.n_nodes + 1)
        scaled = np.repeat(scales, np.diff(graph.starts)) * graph.weights * scales[graph.neighbours]
        entries = np.insert(-scaled, graph.starts[:-1], self.diagonal)
        columns = np.insert(graph.neighbours, graph.starts[:-1], rows[:-1])
        return sparse.csr_array((entries, columns, graph.starts + rows), shape=(self.n_nodes, self.n_nodes))

    @cached_property
    def null_space(self) -> Floats:
        """The orthonormal eigenvectors of eigenvalue 0, (components, n)."""
        vectors = np.zeros((self.n_nodes, self.graph.n_components))
        vectors[np.arange(self.n_nodes), self.graph.labels] = self.null_entries
        return vectors.T

    @cached_property
    def ceiling(self) -> float:
        """An upper bound on the eigenvalues: the largest sum of the diagonal over the two ends of an edge."""
        ends = np.repeat(self.diagonal, np.diff(self.graph.starts))
        return float((ends + self.diagonal[self.graph.neighbours]).max(initial=0.0))

    def bound(self, count: int) -> float:
        """An upper bound on the `count` lowest eigenvalues, by interlacing with the nodes of least degree."""
        nodes = np.argsort(self.diagonal, kind="stable")[:count]
        return min(float(abs(self.matrix[nodes][:, nodes]).sum(axis=1).max()), self.ceiling)


class LowPass:
    """The Chebyshev polynomial in a Laplacian that stays in [-1, 1] above `edge` and rises steadily below it.

    Its degree is the least that reaches `gain` at eigenvalue 0, but at most `max_degree`.
    """

    def __init__(self, laplacian: Laplacian, edge: float, gain: float, max_degree: int, dtype: type) -> None:
        top = max(laplacian.ceiling, 1.5 * edge)
        self.centre, self.radius = (top + edge) / 2, (top - edge) / 2
        growth = max(2 * float(np.arctanh(np.sqrt(edge / top))), 1e-12)
        self.degree = int(np.clip(np.ceil(np.arccosh(gain) / growth), 1, max_degree))
        matrix = laplacian.matrix
        is_diagonal = matrix.indices == np.repeat(np.arange(laplacian.n_nodes), np.diff(matrix.indptr))
        entries = ((self.centre * is_diagonal - matrix.data) * (2 / self.radius)).astype(dtype, copy=False)
        self._doubled = sparse.csr_array((entries, matrix.indices, matrix.indptr), shape=matrix.shape)

    def __call__(self, signals: Floats) -> Floats:
        """The filtered `signals` (n, k), by `degree` products with the sparse matrix."""
        matrix, previous = self._doubled, np.array(signals, dtype=self._doubled.dtype, order="C")
        current, arrays = matrix @ previous, (matrix.indptr, matrix.indices, matrix.data)
        current *= 0.5
        for _ in range(self.degree - 1):
            if matrix.dtype == np.float32:  # On the wide panels of single precision, SciPy takes 40% longer.
                _chebyshev_step(*arrays, current, previous)
            else:
                np.subtract(matrix @ current, previous, out=previous)
            previous, current = current, previous
        return current


@lean_vectorised
def _chebyshev_step(starts: Indices, columns: Indices, entries: Floats, current: Floats, previous: Floats) -> None:
    """previous <- matrix @ current - previous."""
    width = current.shape[1]
    for row in range(len(current)):
        for k in range(width):
            previous[row, k] = -previous[row, k]
        for place in range(starts[row], starts[row + 1]):
            entry, column = entries[place], np.uint32(columns[place])
            for k in range(width):
                previous[row, k] += entry * current[column, k]
