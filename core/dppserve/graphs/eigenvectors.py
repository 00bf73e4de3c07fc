"""The lowest eigenvectors of a Laplacian, with every copy of a repeated eigenvalue. This file chooses the route."""

from contextlib import suppress

import numpy as np

from dppserve.graphs.factor import Elimination, Factor, eliminate
from dppserve.graphs.graph import Graph
from dppserve.graphs.lanczos import (
    Transform,
    UnresolvedError,
    block_lanczos,
    count_within_cut,
    lanczos_cost,
    suits_lanczos,
)
from dppserve.graphs.laplacian import Laplacian, LowPass
from dppserve.runtime.arrays import Floats
from dppserve.runtime.cost import EIGH_SECONDS, SCALAR_SECONDS, SPARSE_SECONDS, Budget, Cost

# Meshes and road maps factorise within this many multiply-adds a node; social networks take far more.
_SPARSE_WORK_PER_NODE = 5e4
_SHIFTS_TRIED = 40
# Rounding may move the eigenvalue at the cut by this share of its size, or of the gap above it.
_ACCURACY = 5e-12
_EPSILON = float(np.finfo(np.float64).eps)


def eigenvectors_cost(n_nodes: int, size: int) -> Cost:
    """The least that `size` eigenvectors take. Fill and ties show later, and are announced then."""
    solving = lanczos_cost(n_nodes, size) if suits_lanczos(n_nodes, size) else dense_cost(n_nodes)
    return solving + Cost(2e-5 * n_nodes, 1000 * n_nodes)


def dense_cost(n_nodes: int) -> Cost:
    """Of finding every eigenvector."""
    return Cost(float(n_nodes) ** 3 * EIGH_SECONDS, 40.0 * n_nodes**2)


def lowest_eigenvectors(laplacian: Laplacian, size: int, budget: Budget) -> tuple[Floats, Floats]:
    """The `size` lowest eigenvalues and all tied with the last, ascending, and their orthonormal vectors (n, r).

    The null space is written down, one vector a component. The rest is exact to rounding at any spread of weights, or
    refused with `BeyondLimitsError`.
    """
    budget.require(f"Holding {size:,} eigenvectors", n_bytes=16.0 * laplacian.n_nodes * size)
    null_space = laplacian.null_space
    if size == len(null_space):
        return np.zeros(size), null_space.T
    values, vectors = _beyond_null_space(laplacian, size - len(null_space), budget)
    return np.concatenate([np.zeros(len(null_space)), values]), np.hstack([null_space.T, vectors.T])


def compile_solvers() -> None:
    """Compile the sparse solvers, which small graphs never reach."""
    lowest_eigenvectors(Laplacian(Graph.of_edges(range(199), range(1, 200)), "combinatorial"), 2, Budget())


def _beyond_null_space(laplacian: Laplacian, count: int, budget: Budget) -> tuple[Floats, Floats]:
    """Try the cheapest route for this graph; where it cannot resolve the cut, pay for sparse factors."""
    (n_null, n), elimination = laplacian.null_space.shape, None
    with suppress(UnresolvedError):
        if not suits_lanczos(n - n_null, count):
            return _by_dense_matrix(laplacian, count, budget)
        if (elimination := eliminate(laplacian.graph, budget, _SPARSE_WORK_PER_NODE * n)) is None:
            polynomial, dense_factors = _polynomial(laplacian, n_null + count), n**3 / 6 * SCALAR_SECONDS
            found = block_lanczos(laplacian, polynomial, count, budget, patience=dense_factors)
            return found or _by_dense_matrix(laplacian, count, budget)
    elimination = elimination or eliminate(laplacian.graph, budget)
    assert elimination is not None
    # Shift and invert, moving the shift towards the cut until the cut is resolved. The first shift is about where the
    # cut would be in a path of the weakest edges, which is the lowest that it can be.
    weakest = float(laplacian.graph.weights.min() / laplacian.masses[laplacian.degrees > 0].max())
    shift = max(weakest * (count / n) ** 2, 1e-40)
    for _ in range(_SHIFTS_TRIED):
        inverse = _inverse(laplacian, elimination, shift, budget)
        try:
            found = block_lanczos(laplacian, inverse, count, budget)
            return found or _by_dense_inverse(inverse, laplacian.null_space, count, budget)
        except UnresolvedError as unresolved:
            if (shift := unresolved.estimate / 30) < laplacian.least_shift:
                break
    raise budget.refusal("This graph's weights are too far apart to order its lowest eigenvalues in double precision")


def _inverse(laplacian: Laplacian, elimination: Elimination, shift: float, budget: Budget) -> Transform:
    """shift / (λ + shift), by sparse factors. It resolves eigenvalues near the shift, however small they are."""

    def eigenvalues(gains: Floats, count: int) -> Floats:
        # The null space has gain 1, and projecting it out before and after still leaves about ε² of it.
        noise = _EPSILON * max(float(gains[0]), 100 * _EPSILON)
        gains = np.maximum(gains, noise)
        values = shift * (1 / gains - 1)
        cut, above = float(gains[count - 1]), float(gains[count]) if count < len(gains) else 0.0
        if noise > _ACCURACY * max(cut * (1 - cut), cut - above):
            raise UnresolvedError(max(float(values[count - 1]), shift * _EPSILON))
        return values

    fill = len(elimination.rows)
    budget.spend("Factorising this graph's Laplacian", elimination.work * SCALAR_SECONDS, 12 * fill)
    seconds = 2 * (fill + 8 * laplacian.n_nodes) * SPARSE_SECONDS
    return Transform(Factor(laplacian, elimination, shift).smooth, eigenvalues, seconds)


def _polynomial(laplacian: Laplacian, size: int) -> Transform:
    """A low-pass polynomial, for graphs whose factors would be dense. Its error is 1e-16 of the top eigenvalue."""
    low_pass = LowPass(laplacian, 1.1 * laplacian.bound(size + 1), gain=300.0, max_degree=200, dtype=np.float64)

    def eigenvalues(gains: Floats, count: int) -> Floats:
        # Unconverged estimates can have gains below 1, where the polynomial has no inverse. A line keeps their order.
        heights = np.cosh(np.arccosh(np.maximum(gains, 1)) / low_pass.degree) + np.minimum(gains - 1, 0)
        return _resolved(low_pass.centre - low_pass.radius * heights, count, laplacian)

    seconds = low_pass.degree * laplacian.matrix.nnz * SPARSE_SECONDS
    return Transform(lambda signals: low_pass(signals.T).T.copy(), eigenvalues, seconds)


def _resolved(values: Floats, count: int, laplacian: Laplacian) -> Floats:
    """The ascending `values`, if an error of ε times the top eigenvalue is harmless to a cut after `count` of them."""
    cut, noise = float(values[count - 1]), _EPSILON * laplacian.ceiling
    if count < len(values) and noise > _ACCURACY * max(cut, float(values[count]) - cut):
        raise UnresolvedError(max(cut, noise))
    return values


def _by_dense_matrix(laplacian: Laplacian, count: int, budget: Budget) -> tuple[Floats, Floats]:
    _spend_on_dense(laplacian.n_nodes, budget)
    null_space = laplacian.null_space
    # The null space is lifted above the rest, so that it cannot mix with eigenvalues near 0.
    values, vectors = np.linalg.eigh(laplacian.matrix + (2 * laplacian.ceiling * null_space.T) @ null_space)
    kept = count_within_cut(_resolved(values[: -len(null_space)], count, laplacian), count)
    return values[:kept], vectors.T[:kept]


def _by_dense_inverse(inverse: Transform, null_space: Floats, count: int, budget: Budget) -> tuple[Floats, Floats]:
    n_null, n = null_space.shape
    _spend_on_dense(n, budget, n * inverse.seconds)
    matrix = inverse.apply(np.eye(n) - null_space.T @ null_space)
    gains, vectors = np.linalg.eigh((matrix - matrix @ null_space.T @ null_space).T)
    values = inverse.eigenvalues(gains[n_null:][::-1], count)
    kept = count_within_cut(values, count)
    return values[:kept], vectors.T[::-1][:kept]


def _spend_on_dense(n_nodes: int, budget: Budget, more_seconds: float = 0.0) -> None:
    what = f"So many eigenvectors are wanted or tied that all {n_nodes:,} must be found, which"
    budget.spend(what, dense_cost(n_nodes).seconds + more_seconds, dense_cost(n_nodes).bytes)
