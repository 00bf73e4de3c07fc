"""The lowest eigenvectors of a Laplacian, with every copy of a repeated eigenvalue. This file chooses the route."""

from contextlib import suppress

import numpy as np

from dppserve.graphs.factor import Elimination, Factor, eliminate
from dppserve.graphs.graph import Graph
from dppserve.graphs.lanczos import (
    Inverse,
    Polynomial,
    UnresolvedError,
    block_lanczos,
    count_within_cut,
    lanczos_cost,
    require_resolved,
    suits_lanczos,
)
from dppserve.graphs.laplacian import Laplacian
from dppserve.runtime.arrays import Floats
from dppserve.runtime.cost import EIGH_SECONDS, SCALAR_SECONDS, Budget, Cost

# Meshes and road maps factorise within this many multiply-adds a node; social networks take far more.
_SPARSE_WORK_PER_NODE = 5e4
_SHIFTS_TRIED = 40
_LEAST_SHIFT = 1e-305


def eigenvectors_cost(n_nodes: int, size: int) -> Cost:
    """The least that `size` eigenvectors take. Fill and ties show later, and are announced then."""
    solving = lanczos_cost(n_nodes, size) if suits_lanczos(n_nodes, size) else dense_cost(n_nodes)
    return solving + Cost(2e-5 * n_nodes, 1000 * n_nodes)


def lowest_eigenvectors(laplacian: Laplacian, size: int, budget: Budget) -> tuple[Floats, Floats]:
    """The `size` lowest eigenvalues and all tied with the last, ascending, and their orthonormal vectors (n, r).

    The null space is written down, one vector a component. The rest is exact to rounding at any spread of weights, or
    refused with `BeyondLimitsError`.
    """
    n, n_components = laplacian.n_nodes, laplacian.graph.n_components
    budget.require(f"Holding {size:,} eigenvectors", n_bytes=16.0 * n * size)
    if size == n_components:
        return np.zeros(size), laplacian.null_space.toarray()
    values, vectors = _beyond_null_space(laplacian, size - n_components, budget)
    return np.concatenate([np.zeros(n_components), values]), np.hstack([laplacian.null_space.toarray(), vectors])


def _beyond_null_space(laplacian: Laplacian, count: int, budget: Budget) -> tuple[Floats, Floats]:
    """Try the cheapest route for this graph; where it cannot resolve the cut, pay for sparse factors."""
    graph, n = laplacian.graph, laplacian.n_nodes
    elimination = None
    with suppress(UnresolvedError):
        if not suits_lanczos(n - graph.n_components, count):
            return _by_dense_matrix(laplacian, count, budget)
        elimination = eliminate(graph, budget, _SPARSE_WORK_PER_NODE * n)
        if elimination is None:
            polynomial = Polynomial(laplacian, count + graph.n_components)
            dense_factors = n**3 / 6 * SCALAR_SECONDS
            found = block_lanczos(laplacian, polynomial, count, budget, patience=dense_factors)
            return found or _by_dense_matrix(laplacian, count, budget)
    elimination = elimination or eliminate(graph, budget)
    assert elimination is not None
    return _by_factors(laplacian, elimination, count, budget)


def _by_dense_matrix(laplacian: Laplacian, count: int, budget: Budget) -> tuple[Floats, Floats]:
    n_components = laplacian.graph.n_components
    _spend_on_dense(laplacian, budget)
    # The null space is lifted above the rest, so that it cannot mix with eigenvalues near 0.
    lift = 2 * laplacian.ceiling * (laplacian.null_space @ laplacian.null_space.T.toarray())
    values, vectors = np.linalg.eigh(laplacian.matrix + lift)
    values = values[:-n_components]
    require_resolved(values, count, np.finfo(np.float64).eps * laplacian.ceiling)
    kept = count_within_cut(values, count)
    return values[:kept], vectors[:, :kept]


def _by_factors(laplacian: Laplacian, elimination: Elimination, count: int, budget: Budget) -> tuple[Floats, Floats]:
    """Shift and invert, moving the shift towards the cut until the cut is resolved."""
    # A path of the weakest edges has about the lowest eigenvalues that such a graph can have.
    weakest = float(laplacian.graph.weights.min() / laplacian.masses[laplacian.degrees > 0].max())
    shift = max(weakest * (count / laplacian.n_nodes) ** 2, 1e-40)
    for _ in range(_SHIFTS_TRIED):
        inverse = Inverse(laplacian, elimination, shift, budget)
        try:
            return block_lanczos(laplacian, inverse, count, budget) or _by_dense_inverse(
                laplacian, inverse, count, budget
            )
        except UnresolvedError as unresolved:
            shift = unresolved.estimate / 30
        if shift < _LEAST_SHIFT * max(1.0, 1e-280 / laplacian.masses.min()):
            break
    raise budget.refusal("This graph's weights are too far apart to order its lowest eigenvalues in double precision")


def _by_dense_inverse(laplacian: Laplacian, inverse: Inverse, count: int, budget: Budget) -> tuple[Floats, Floats]:
    n, n_components = laplacian.n_nodes, laplacian.graph.n_components
    _spend_on_dense(laplacian, budget, n * inverse.seconds)
    matrix = laplacian.without_null_space(inverse(laplacian.without_null_space(np.eye(n))))
    gains, vectors = np.linalg.eigh(matrix)
    values = inverse.eigenvalues(gains[n_components:][::-1], count)
    kept = count_within_cut(values, count)
    return values[:kept], vectors[:, ::-1][:, :kept]


def _spend_on_dense(laplacian: Laplacian, budget: Budget, more_seconds: float = 0.0) -> None:
    cost = dense_cost(laplacian.n_nodes)
    what = f"So many eigenvectors are wanted or tied that all {laplacian.n_nodes:,} must be found, which"
    budget.spend(what, cost.seconds + more_seconds, cost.bytes)


def dense_cost(n_nodes: int) -> Cost:
    """Of finding every eigenvector."""
    return Cost(float(n_nodes) ** 3 * EIGH_SECONDS, 40.0 * n_nodes**2)


def compile_solvers() -> None:
    """Compile the sparse solvers, which small graphs never reach."""
    laplacian, signals = Laplacian(Graph.of_edges([0, 1], [1, 2]), "combinatorial"), np.eye(3)
    Polynomial(laplacian, 1)(signals)
    if elimination := eliminate(laplacian.graph, Budget()):
        Factor(laplacian, elimination, 1.0).smooth(signals)
