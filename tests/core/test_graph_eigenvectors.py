import mpmath
import numpy as np
import pytest

from dppserve.errors import BeyondLimitsError
from dppserve.graphs.eigenvectors import lowest_eigenvectors
from dppserve.graphs.factor import Factor, eliminate
from dppserve.graphs.graph import Graph
from dppserve.graphs.laplacian import Laplacian
from dppserve.runtime.cost import Budget
from tests import graphs

KINDS = ["combinatorial", "normalized"]


def solve(edges, size, kind="combinatorial", budget=None, n=None):
    laplacian = Laplacian(Graph.of_edges(*edges, n_nodes=n), kind)
    values, vectors = lowest_eigenvectors(laplacian, size, budget or Budget())
    return values * laplacian.unit, vectors


def assert_matches_dense(edges, size, kind, n=None):
    values, vectors = solve(edges, size, kind, n=n)
    all_values, all_vectors = np.linalg.eigh(graphs.dense_laplacian(*edges, n=n, kind=kind))
    kept = int((all_values <= all_values[size - 1] + 1e-11).sum())
    assert len(values) == kept
    np.testing.assert_allclose(values, all_values[:kept], rtol=1e-8, atol=1e-11)
    np.testing.assert_allclose(vectors @ vectors.T, all_vectors[:, :kept] @ all_vectors[:, :kept].T, atol=1e-8)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("edges", "size"),
    [
        pytest.param(graphs.path(500), 7, id="path"),
        pytest.param(graphs.cycle(500), 8, id="cycle"),
        pytest.param(graphs.grid(25, 25), 12, id="grid"),
        pytest.param(graphs.grid(9, 9, 9, wrap=True), 9, id="torus"),
        pytest.param(graphs.grid(*[2] * 10), 12, id="hypercube"),
        pytest.param(graphs.star(500), 2, id="star"),
        pytest.param(graphs.complete(400), 3, id="complete"),
        pytest.param(graphs.spider(20, 45), 3, id="tie of 19 at the cut"),
        pytest.param(graphs.spider(20, 45), 21, id="tie of 19 below the cut"),
        pytest.param(graphs.copies(graphs.path(30), 30), 31, id="equal components"),
        pytest.param(graphs.random_graph(900, 6, seed=1), 10, id="no separators"),
        pytest.param(graphs.grid(12, 12), 100, id="most eigenvectors"),
    ],
)
def test_every_copy_of_every_eigenvalue_is_found(edges, size, kind):
    assert_matches_dense(edges, size, kind)


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_with_loops_repeats_and_isolated_nodes(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(2, 40) if seed % 3 else rng.integers(350, 500))
    edges = (*rng.integers(n, size=(2, rng.integers(n, 3 * n))), None)
    if seed % 2:
        edges = (*edges[:2], rng.uniform(0.1, 5, len(edges[0])))
    size = min(n, Graph.of_edges(*edges, n_nodes=n).n_components + int(rng.integers(12)))
    assert_matches_dense(edges, size, KINDS[seed % 4 // 2], n)


def test_a_large_torus_has_its_known_multiplicities():
    values, vectors = solve(graphs.grid(100, 100, wrap=True), 14)
    line = 2 - 2 * np.cos(2 * np.pi * np.arange(100) / 100)
    np.testing.assert_allclose(values, np.sort(np.add.outer(line, line).ravel())[:21], rtol=1e-10)
    np.testing.assert_allclose(np.square(vectors).sum(axis=1), 21 / 10_000, rtol=1e-9)


def test_leaves_on_a_hub_of_a_graph_without_separators_are_all_found():
    sources, targets = graphs.random_graph(1500, 8, seed=2)
    edges = np.append(sources, np.zeros(14, int)), np.append(targets, 1500 + np.arange(14))
    assert eliminate(Graph.of_edges(*edges), Budget(), 5e4 * 1514) is None
    values, _ = solve(edges, 4)
    np.testing.assert_allclose(values[2:], np.ones(13), rtol=1e-11)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("orders", [8, 30, 120])
def test_weights_over_many_orders_match_high_precision(orders, kind):
    rng = np.random.default_rng(orders)
    n = 14
    sources, targets = np.append(np.arange(n - 1), [0, 5]), np.append(np.arange(1, n), [3, 9])
    weights = 10 ** rng.uniform(-orders / 2, orders / 2, len(sources))
    with mpmath.workdps(2 * orders + 40):
        matrix = mpmath.zeros(n)
        for i, j, weight in zip(sources.tolist(), targets.tolist(), weights.tolist(), strict=True):
            matrix[i, j] = matrix[j, i] = -weight
            matrix[i, i] += weight
            matrix[j, j] += weight
        if kind == "normalized":
            scaling = mpmath.diag([1 / mpmath.sqrt(matrix[i, i]) for i in range(n)])
            matrix = scaling * matrix * scaling
        right_values, right = (np.array(part.tolist(), float) for part in mpmath.eigsy(matrix))
    for size in range(2, 6):
        values, vectors = solve((sources, targets, weights), size, kind)
        kept = int((right_values <= right_values[size - 1] * (1 + 1e-9)).sum())
        np.testing.assert_allclose(vectors @ vectors.T, right[:, :kept] @ right[:, :kept].T, atol=1e-9)
        assert len(values) == kept


@pytest.mark.parametrize("weak", [1e-12, 1e-40, 1e-250])
def test_weak_links_in_a_large_graph_are_put_in_order(weak):
    sources, targets = graphs.path(2000)
    weights = np.ones(1999)
    weights[[499, 999, 1499]] = weak, weak * 1e-30, weak * 1e-15
    for size, parts in [(2, [1000, 1000]), (3, [1000, 500, 500]), (4, [500] * 4)]:
        _, vectors = solve((sources, targets, weights), size)
        np.testing.assert_allclose(np.square(vectors).sum(axis=1), np.repeat(1 / np.array(parts), parts), rtol=1e-6)
    values, _ = solve((sources, targets, weights), 9)
    np.testing.assert_allclose(values[8], 2 - 2 * np.cos(2 * np.pi / 500), rtol=1e-8)


def test_the_normalized_laplacian_does_not_care_how_light_a_component_is():
    edges = graphs.copies(graphs.path(300), 2)
    weights = np.repeat([1, 1e-280], 299)
    weights[100] = 1e-60
    _, vectors = solve((*edges, weights), 3, "normalized")
    np.testing.assert_allclose(np.square(vectors[[50, 200, 400]]).sum(axis=1), [1 / 100, 1 / 198, 1 / 299], rtol=1e-9)


def test_a_tie_too_large_to_hold_is_refused_with_its_size():
    with pytest.raises(BeyondLimitsError, match="all 50,000 must be found"):
        solve(graphs.star(50_000), 2, budget=Budget(120, 4e9))


@pytest.mark.parametrize("edges", [graphs.grid(15, 15), graphs.random_graph(200, 2, 3), graphs.complete(150)])
def test_factors_solve_the_shifted_system(edges):
    wheel = tuple(np.concatenate(pair) for pair in zip(edges, graphs.star(max(edges[1]) + 1), strict=True))
    graph = Graph.of_edges(*wheel)
    signals = np.random.default_rng(0).standard_normal((graph.n_nodes, 3))
    smoothed = Factor(Laplacian(graph, "normalized"), eliminate(graph, Budget()), 0.3).smooth(signals.T).T
    shifted = graphs.dense_laplacian(*wheel, kind="normalized") + 0.3 * np.eye(graph.n_nodes)
    np.testing.assert_allclose(shifted @ smoothed, 0.3 * signals, atol=1e-12)


def test_trees_eliminate_without_fill():
    assert len(eliminate(Graph.of_edges(*graphs.spider(300, 3)), Budget()).rows) == 900
