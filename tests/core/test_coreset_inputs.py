"""Awkward data gives exact weights or a clear refusal, and schemes depend on the problem alone."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from dppserve.coresets import CoresetProblem, CoresetSampler, coreset
from dppserve.coresets.ordering import CELL_ITEMS
from dppserve.errors import InvalidInputError, RankError
from dppserve.kernels import Kernel
from dppserve.runtime.blocks import Workspace

NORMAL = np.random.default_rng(0).normal(size=(120, 3))
AWKWARD = {
    "all equal": np.full((120, 3), 7.0),
    "all zero": np.zeros((120, 3)),
    "three distinct": NORMAL[np.arange(120) % 3],
    "constant columns": NORMAL * [1, 0, 0] + [0, 1e300, -3],
    "outliers": np.vstack([NORMAL[:117], 1e12 * NORMAL[117:]]),
    "one absurd outlier": np.vstack([NORMAL[:119], [1e308, -1e308, 0]]),
    "every scale": NORMAL * np.geomspace(1e-150, 1e150, 120)[:, None],
    "huge": NORMAL * 1e307,
    "tiny": NORMAL * 1e-290,
    "below any bandwidth": NORMAL * 1e-310,
    "timestamps": NORMAL + 1.7e12,
    "one column": NORMAL[:, :1],
    "wide": np.random.default_rng(1).normal(size=(120, 150)).astype(np.float32),
}
OBJECTIVES = {
    "one mean": {},
    "kmeans": {"clusters": 5},
    "kmedians": {"objective": "kmedians", "clusters": 10**12},
    "linear": {"objective": "linear_regression", "targets": NORMAL[:, 0]},
    "linear, no signal": {"objective": "linear_regression", "targets": np.zeros(120), "intercept": True},
    "logistic, separable": {"objective": "logistic_regression", "targets": NORMAL[:, 0] > 0},
    "logistic, one class": {"objective": "logistic_regression", "targets": np.ones(120)},
    "own": {"sensitivities": np.geomspace(1e-50, 1e50, 120)},
    "weighted": {"clusters": 2, "weights": np.r_[np.zeros(20), np.geomspace(1e-50, 1e50, 100)]},
}


def assert_exact(sampler, size, n_samples=300):
    """Weights are 1 / probability, and items are drawn as often as those probabilities say."""
    problem, probabilities = sampler.problem, sampler.scheme(size).expected_counts
    weights = problem.weights_of(np.arange(problem.n_items))
    assert ((probabilities > 0) == (weights > 0)).all()
    assert probabilities.max() <= 1 and probabilities.sum() == pytest.approx(size)
    coresets = sampler.sample(size, n_samples, rng=0)
    samples = np.array([drawn.indices for drawn in coresets])
    assert samples.shape == (n_samples, size) and (np.diff(samples) > 0).all()
    np.testing.assert_array_equal([drawn.weights for drawn in coresets], weights[samples] / probabilities[samples])
    expected = n_samples * probabilities
    deviations = np.abs(np.bincount(samples.ravel(), minlength=problem.n_items) - expected)
    assert (deviations <= 5 * np.sqrt(expected * (1 - probabilities)) + 4).all()
    measured = sampler.sample(size, 70, with_error=True, rng=0)  # More than share one pass over the data.
    assert all(0 <= drawn.mean_error <= drawn.max_error * (1 + 1e-12) < np.inf for drawn in measured)


@pytest.mark.parametrize("data", AWKWARD)
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_awkward_data_gives_exact_weights(data, objective):
    clusters = OBJECTIVES[objective].get("clusters", 1)
    points = AWKWARD[data][:: 4 if clusters > 120 else 1]
    assert_exact(CoresetSampler(CoresetProblem.of(points, **OBJECTIVES[objective])), 17)


@pytest.mark.parametrize("data", AWKWARD)
def test_m_dpp_on_awkward_data_gives_exact_weights_or_names_the_rank(data):
    sampler = CoresetSampler(CoresetProblem.of(AWKWARD[data]), method="m_dpp")
    if data in ("all equal", "all zero", "three distinct", "below any bandwidth"):
        with pytest.raises(RankError, match="rank"):
            sampler.sample(7)
    else:
        assert_exact(sampler, 7)


@pytest.mark.parametrize("size", [1, 2, 60, 119])
def test_every_size_below_n(size):
    assert_exact(CoresetSampler(CoresetProblem.of(NORMAL, clusters=3)), size)


@pytest.mark.parametrize("method", ["projection", "m_dpp", "iid_sensitivity", "iid_uniform"])
@pytest.mark.parametrize("size", [3, 4, 10**18])
def test_a_size_of_n_or_more_returns_each_item_once_with_a_note(method, size):
    drawn = coreset(NORMAL[:4], size, weights=[2, 0, 3, 1], method=method)
    assert (drawn.indices.tolist(), drawn.weights.tolist()) == ([0, 2, 3], [2, 3, 1])
    assert "covers all 3" in drawn.notes[0]


def test_fewer_distinct_points_than_clusters_keeps_every_one_of_them():
    points = NORMAL[np.repeat([0, 1, 2], [1000, 10, 1])]
    drawn = coreset(points, 12, clusters=5, rng=0)
    assert len(np.unique(points[drawn.indices], axis=0)) == 3
    assert "fewer distinct points (3)" in drawn.notes[0]


def test_outliers_are_taken_outright_and_leave_the_rest_well_spread():
    line = np.r_[np.arange(1000.0), 1e15, -1e15][:, None]
    drawn = coreset(line, 22, rng=0)
    assert drawn.indices[-2:].tolist() == [1000, 1001] and drawn.weights[-2:].tolist() == [1, 1]
    assert (drawn.indices[:-2] // 50).tolist() == list(range(20))


def test_chances_that_round_to_zero_are_noted():
    drawn = coreset(NORMAL[:4], 2, sensitivities=[1, 1e-30, 1e-30, 0.5])
    assert drawn.indices.tolist() == [0, 3] and "round to 0" in drawn.notes[0]


def test_rows_of_zeros_in_a_regression_can_still_be_drawn():
    points, targets = np.vstack([NORMAL, np.zeros((2, 3))]), np.r_[NORMAL[::-1, 0], 0, 0]
    scheme = CoresetSampler(CoresetProblem.of(points, objective="linear_regression", targets=targets)).scheme(10)
    assert scheme.expected_counts[-2:].min() > 0.01 and "(2)" in scheme.notes[0]


def test_many_items_are_ordered_cell_by_cell_with_the_same_result_on_threads():
    points = np.random.default_rng(0).random((3 * CELL_ITEMS, 2), np.float32)
    points[: CELL_ITEMS + 5000] = 0.5
    weights = np.r_[np.ones(len(points) - 10), np.zeros(10)]
    problem = CoresetProblem.of(points, clusters=3, weights=weights)
    sampler = CoresetSampler(problem)
    scheme = sampler.scheme(500)
    np.testing.assert_array_equal(np.sort(scheme.order), np.arange(len(points) - 10))
    values = np.sin(3 * points.sum(axis=1))
    found = np.array([drawn.weights @ values[drawn.indices] for drawn in sampler.sample(500, 200, rng=0)])
    independent = (weights * values**2)[:-10] @ (1 / scheme.expected_counts[:-10]) - (weights @ values) ** 2 / 500
    assert np.mean((found - weights @ values) ** 2) < independent / 30
    with ThreadPoolExecutor(2) as executor, Workspace(executor).active():
        np.testing.assert_array_equal(CoresetSampler(problem).scheme(500).order, scheme.order)


@pytest.mark.parametrize("objective", ["kmeans", "linear_regression", "logistic_regression"])
@pytest.mark.blas_threads
def test_the_scheme_depends_on_neither_blas_threads_nor_precision(objective):
    grid = np.indices((3,) * 7).reshape(7, -1).T.astype(np.float32)
    grid = np.vstack([grid, np.random.default_rng(0).normal(size=(9000, 7)).astype(np.float32)])
    options = {"clusters": 10} if objective == "kmeans" else {"targets": grid.sum(axis=1) > 7}
    orders = []
    for threads, points in [(1, grid), (2, grid.astype(np.float64))]:
        with threadpool_limits(threads):
            orders.append(CoresetSampler(CoresetProblem.of(points, objective=objective, **options)).scheme(50).order)
    np.testing.assert_array_equal(*orders)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 0}, "size is 0"),
        ({"size": 2.5}, "whole number"),
        ({"size": None}, "either size, or target_error"),
        ({"target_error": 0.1}, "either size, or target_error"),
        ({"size": None, "target_error": 0}, "above 0"),
        ({"size": None, "target_error": 0.1, "method": "m_dpp"}, "send a size"),
        ({"features": np.empty((0, 2))}, "at least one row"),
        ({"features": [[1.0], [np.nan]]}, "row 1"),
        ({"method": "greedy"}, "choose one of projection"),
        ({"objective": "svm"}, "choose one of kmeans"),
        ({"clusters": 0}, "clusters is 0"),
        ({"objective": "uniform", "clusters": 2}, "clusters goes with"),
        ({"objective": "linear_regression"}, "needs targets"),
        ({"targets": np.ones(120)}, "targets go with"),
        ({"intercept": True}, "intercept goes with"),
        ({"objective": "linear_regression", "targets": [1, 2]}, "targets has 2 numbers"),
        ({"objective": "logistic_regression", "targets": np.arange(120) % 3}, "two classes.*row 1"),
        ({"objective": "kmeans", "sensitivities": np.ones(120)}, "one or the other"),
        ({"sensitivities": np.arange(120)}, "sensitivities is 0 at row 0"),
        ({"weights": np.zeros(120)}, "all 0"),
        ({"weights": -np.ones(120)}, "0 or more"),
        ({"weights": np.full(120, 1e300)}, "outside"),
        ({"kernel": Kernel("gaussian")}, "kernel goes with method m_dpp"),
        ({"kernel": Kernel("cosine"), "method": "m_dpp"}, "fourier approximation does not apply"),
        ({"kernel": Kernel(approximation="nystrom"), "method": "m_dpp"}, "works on Fourier features"),
    ],
)
def test_unusable_input_is_refused_by_name(options, message):
    with pytest.raises(InvalidInputError, match=message):
        coreset(**{"features": NORMAL, "size": 5} | options)
