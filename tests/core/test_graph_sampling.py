import itertools
import tracemalloc
from collections import Counter
from contextlib import suppress

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from dppserve.errors import BeyondLimitsError, InvalidInputError
from dppserve.graphs.band import Band
from dppserve.graphs.forest import Forest
from dppserve.graphs.graph import Graph
from dppserve.graphs.laplacian import Laplacian
from dppserve.graphs.reconstruction import reconstruct
from dppserve.graphs.walks import tune_rate
from dppserve.runtime.blocks import Workspace
from dppserve.runtime.cost import Budget
from dppserve.samplers.spectral import Ensemble
from tests import graphs
from tests.laws import assert_follows, enumerate_law, normalised

KINDS = ["combinatorial", "normalized"]
KITE = ([0, 0, 1, 2, 3, 5], [1, 2, 2, 3, 4, 6], [3.0, 0.5, 1.0, 7.0, 0.2, 2.0])


def eigenvectors(edges, kind="combinatorial"):
    return np.linalg.eigh(graphs.dense_laplacian(*edges, kind=kind))[1]


def test_loops_repeats_direction_and_zero_weights_follow_the_stated_rules():
    graph = Graph.of_edges([0, 1, 0, 2, 1, 3], [1, 0, 1, 2, 2, 0], [1, 2, 4, 9, 5, 0])
    expected = [[0, 7, 0, 0], [7, 0, 5, 0], [0, 5, 0, 0], [0, 0, 0, 0]]
    np.testing.assert_allclose(graph.adjacency().toarray() * graph.unit, expected)
    assert (graph.n_components, len(graph.notes)) == (2, 3)


def test_the_largest_component_is_the_earliest_of_equals_and_keeps_its_numbers():
    graph = Graph.of_edges([6, 5, 1, 3], [4, 4, 2, 2], component="largest")
    assert graph.nodes.tolist() == [1, 2, 3]
    assert Band.of_graph(graph, 3).sample()[0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("scale", [1e-320, 1e-150, 1.7e308])
def test_the_scale_of_weights_changes_nothing(scale):
    plain, scaled = (Graph.of_edges(*graphs.grid(3, 4), np.full(17, weight)) for weight in (1, scale))
    for sampler in (Band.of_graph, Band.of_filtered_signals, Forest.of_graph):
        first, second = (np.concatenate(sampler(graph, 3).sample(20, rng=1)) for graph in (plain, scaled))
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("sampler", [Band.of_graph, Band.of_filtered_signals, Forest.of_graph])
@pytest.mark.parametrize(("size", "words"), [(1, "2 connected components.*largest"), (8, "only 7 nodes"), (0, "1 or")])
def test_impossible_sizes_are_refused(sampler, size, words):
    with pytest.raises(InvalidInputError, match=words):
        sampler(Graph.of_edges(*KITE), size)


@pytest.mark.parametrize("kind", KINDS)
def test_spectral_samples_follow_the_projection_dpp(kind):
    lowest = eigenvectors(KITE, kind)[:, :3]
    samples = Band.of_graph(Graph.of_edges(*KITE), 3, laplacian=kind).sample(30_000, rng=1)
    assert_follows(samples, enumerate_law(lowest @ lowest.T, 3))


def test_tied_eigenvectors_are_treated_alike():
    band, vectors = Band.of_graph(Graph.of_edges(*graphs.cycle(8)), 4), eigenvectors(graphs.cycle(8))
    law = Counter()
    for tied, subset in itertools.product([3, 4], itertools.combinations(range(8), 4)):
        law[subset] += np.linalg.det(vectors[np.ix_(subset, [0, 1, 2, tied])]) ** 2
    assert_follows(band.sample(30_000, rng=2), normalised(law))
    np.testing.assert_allclose(band.eigenvalues, 2 - 2 * np.cos(np.pi * np.array([0, 1, 1, 2, 2]) / 4), atol=1e-12)
    assert "without a tie are 3 and 5" in band.notes[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [2, 3, 5])
def test_forest_roots_follow_their_dpp_at_the_size_asked(size, kind):
    forest = Forest.of_graph(Graph.of_edges(*KITE), size, laplacian=kind)
    rate = max(forest.killing_rate, 1e-9)
    kernel = rate * np.linalg.inv(rate * np.eye(7) + graphs.dense_laplacian(*KITE, kind=kind))
    assert np.trace(kernel) == pytest.approx(size, abs=1e-5)
    np.testing.assert_allclose(Ensemble(forest.spectrum()).inclusion_probabilities(), np.diag(kernel), atol=1e-5)
    if (size, kind) != (2, "combinatorial"):  # That law is uniform, so no tilt of it is wrong.
        assert_follows(forest.sample(15_000, rng=3), graphs.marginal_law(kernel))


def test_a_forest_of_every_node():
    assert Forest.of_graph(Graph.of_edges(*KITE), 7).sample()[0].tolist() == list(range(7))


@pytest.mark.parametrize("size", [2, 40, 20_000])
def test_pilot_forests_tune_a_large_graph(size):
    forest = Forest.of_graph(Graph.of_edges(*graphs.grid(150, 150)), size)
    line = 2 - 2 * np.cos(np.pi * np.arange(150) / 150)
    expected = (forest.killing_rate / (forest.killing_rate + np.add.outer(line, line))).sum()
    assert expected == pytest.approx(size, rel=0.015, abs=0.2)
    assert "±" in forest.notes[0]


@pytest.mark.parametrize("weak", [1e-9, 1e-200])
def test_where_walks_are_trapped_a_small_graph_still_follows_the_law(weak):
    forest = Forest.of_graph(Graph.of_edges(*graphs.path(4), [1, weak, weak]), 2)
    # Nodes 0 and 1 act as one node that leaks twice as fast, and share its chances.
    leaks = forest.killing_rate / weak * np.diag([2, 1, 1])
    merged = np.linalg.solve(leaks + graphs.dense_laplacian(*graphs.path(3)), leaks)
    assert np.trace(merged) == pytest.approx(2, abs=1e-6)
    law = Counter()
    for subset, probability in graphs.marginal_law(merged).items():
        for twin in (0, 1):
            law[tuple(node + 1 if node else twin for node in subset)] += probability / 2
    assert_follows(forest.sample(60_000, rng=0), law)
    assert "same law" in forest.notes[-1]


@pytest.mark.parametrize("n", [3000, 30_000])
def test_trapped_walks_on_a_large_graph_are_refused(n):
    graph = Graph.of_edges(*graphs.path(n), np.resize([1, 1e-14], n - 1))
    with Workspace(seconds=20).active(), pytest.raises(BeyondLimitsError, match="spectral"):
        Forest.of_graph(graph, 10).sample()


def test_a_long_ring_is_tuned_exactly():
    forest = Forest.of_graph(Graph.of_edges(*graphs.cycle(60_000)), 10)
    values = 4 * np.sin(np.pi * np.arange(60_000) / 60_000) ** 2
    assert (forest.killing_rate / (forest.killing_rate + values)).sum() == pytest.approx(10, rel=1e-5)


def test_the_steps_of_a_forest_are_known_in_advance():
    edges = graphs.grid(6, 7)
    tuning = tune_rate(Laplacian(Graph.of_edges(*edges), "combinatorial"), 4, Budget())
    shifted = graphs.dense_laplacian(*edges) + tuning.rate * np.eye(42)
    assert tuning.steps == pytest.approx(np.diag(np.linalg.inv(shifted)) @ np.diag(shifted), rel=1e-2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("edges", "size"),
    [(graphs.grid(31, 17), 12), (graphs.random_graph(400, 2, 0), 9), (graphs.path(300), 5), (KITE, 3), (KITE, 7)],
)
def test_filtered_signals_come_close_to_the_lowest_eigenvectors(edges, size, kind):
    band = Band.of_filtered_signals(Graph.of_edges(*edges), size, laplacian=kind)
    vectors = band.spectrum.vectors
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(size), atol=1e-12)
    assert np.linalg.svd(eigenvectors(edges, kind)[:, :size].T @ vectors, compute_uv=False).min() > 0.999
    assert not band.exact


@pytest.mark.parametrize("edges", [graphs.star(200), graphs.complete(50), graphs.copies(graphs.path(2), 3)])
def test_filtered_signals_survive_a_spectrum_of_few_values(edges):
    [sample] = Band.of_filtered_signals(Graph.of_edges(*edges), 5).sample(rng=0)
    assert len(set(sample)) == 5


@pytest.mark.parametrize("sampler", [Band.of_filtered_signals, Forest.of_graph])
def test_memory_is_linear_in_the_graph(sampler):
    sampler(Graph.of_edges(*graphs.grid(5, 5)), 4).sample()
    graph = Graph.of_edges(*graphs.random_graph(25_000, 1, 0))
    tracemalloc.start()
    sampler(graph, 10).sample()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1200 * graph.n_nodes


@pytest.mark.parametrize("kind", KINDS)
def test_band_limited_signals_come_back_from_as_many_nodes(kind):
    edges = graphs.grid(29, 23)
    band = Band.of_graph(Graph.of_edges(*edges), 20, laplacian=kind)
    signal = eigenvectors(edges, kind)[:, :20] @ np.random.default_rng(0).standard_normal(20)
    for nodes in band.sample(20, rng=0):
        rebuilt = reconstruct(band, nodes, signal[nodes])
        assert rebuilt.exact
        assert np.linalg.norm(rebuilt.values - signal) < 1e-8 * np.linalg.norm(signal)


def test_noise_gain_predicts_the_error_and_falls_with_more_nodes():
    graph, rng = Graph.of_edges(*graphs.grid(13, 9)), np.random.default_rng(1)
    band, gains = Band.of_graph(graph, 8), []
    for size in (8, 16):
        [nodes] = Band.of_graph(graph, size).sample(rng=1)
        trials = [reconstruct(band, nodes, rng.standard_normal(size)) for _ in range(600)]
        gains.append(trials[0].noise_gain)
        assert np.sqrt(np.mean([trial.values**2 for trial in trials])) == pytest.approx(gains[-1], rel=0.08)
    assert gains[1] < min(1, gains[0])


def test_eigenvectors_tied_at_the_cut_are_used_last():
    band = Band.of_graph(Graph.of_edges(*graphs.cycle(12)), 4)
    angles = 2 * np.pi * np.arange(12) / 12
    below, tied = 1 + np.sin(angles + 1), np.cos(2 * angles + 2)
    few, enough = [0, 2, 5, 9], [0, 2, 5, 7, 9]
    np.testing.assert_allclose(reconstruct(band, few, below[few]).values, below, atol=1e-12)
    rebuilt = reconstruct(band, few, tied[few])
    np.testing.assert_allclose(rebuilt.values[few], tied[few], atol=1e-12)
    assert not rebuilt.exact
    np.testing.assert_allclose(reconstruct(band, enough, tied[enough]).values, tied, atol=1e-12)


def test_an_unmeasured_component_is_reported():
    rebuilt = reconstruct(Band.of_graph(Graph.of_edges(*KITE), 2), [0, 3], [1.0, 3.0])
    np.testing.assert_allclose(rebuilt.values, [2, 2, 2, 2, 2, 0, 0], atol=1e-12)
    assert not rebuilt.exact
    assert "1 of the band's 2 dimensions" in rebuilt.notes[0]


@pytest.mark.parametrize("sampler", [Band.of_graph, Band.of_filtered_signals])
@pytest.mark.parametrize("edges", [graphs.grid(40, 40), graphs.grid(12, 12, wrap=True), graphs.star(300)])
@pytest.mark.blas_threads
def test_seeds_repeat_on_tied_eigenvalues_whatever_the_threads(edges, sampler):
    drawn = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            drawn.append(sampler(Graph.of_edges(*edges), 7).sample(20, rng=5))
    np.testing.assert_array_equal(*drawn)


@pytest.mark.parametrize("sampler", [Band.of_graph, Forest.of_graph])
@pytest.mark.parametrize("edges", [graphs.grid(150, 150), graphs.random_graph(1500, 4, 0)])
def test_limits_refuse_a_graph_but_never_change_its_samples(edges, sampler):
    graph, answers = Graph.of_edges(*edges), []
    for seconds, n_bytes in [(3600, 8e9), (3, 6e7), (0.2, 2e7), (1e-4, 1e5)]:
        with Workspace(seconds=seconds, bytes=n_bytes).active(), suppress(BeyondLimitsError):
            law = sampler(graph, 10)
            answers.append([*law.sample(rng=0)[0], law.rate if sampler == Forest.of_graph else law.eigenvalues[-1]])
    assert 2 <= len(answers) < 4 and all(answer == answers[0] for answer in answers)


def test_a_large_noise_gain_is_noted():
    band = Band.of_graph(Graph.of_edges(*graphs.path(100)), 4)
    assert "noise_gain is" in reconstruct(band, [0, 10, 20, 30], np.ones(4)).notes[0]
    assert not reconstruct(band, [12, 37, 62, 87], np.ones(4)).notes
