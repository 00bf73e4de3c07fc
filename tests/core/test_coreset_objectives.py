"""Sensitivities against their definitions, and coresets against costs computed here."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.linear_model import LinearRegression, LogisticRegression

from dppserve.coresets import CoresetProblem, CoresetSampler, accuracy, coreset

N_ITEMS = 1500


def blobs(seed=0, n_items=N_ITEMS, dimension=3):
    rng = np.random.default_rng(seed)
    centres = 4 * rng.normal(size=(5, dimension))
    return centres[rng.choice(5, n_items, p=[0.5, 0.3, 0.1, 0.07, 0.03])] + rng.normal(size=(n_items, dimension))


def case(objective):
    """Points, options, and the items' costs (n, 20) at random parameters."""
    rng, points = np.random.default_rng(1), blobs()
    if objective.endswith("regression"):
        truth = np.array([0.5, -0.3, 0.2])
        noisy = points @ truth + rng.logistic(size=N_ITEMS)
        predictions = points @ (truth[:, None] + 0.2 * rng.normal(size=(3, 20)))
        if objective == "linear_regression":
            return points, {"targets": noisy}, (noisy[:, None] - predictions) ** 2
        return points, {"targets": noisy > 0}, np.logaddexp(0, -np.sign(noisy)[:, None] * predictions)
    if objective == "uniform":
        return points, {}, np.exp(-cdist(points, points[:20], "sqeuclidean") / 20)
    distances = cdist(points, points[:80]).reshape(N_ITEMS, 20, 4).min(axis=2)
    return points, {"clusters": 4}, distances ** (2 if objective == "kmeans" else 1)


def estimates(sampler, costs, size=60, n_samples=400):
    return np.array([drawn.weights @ costs[drawn.indices] for drawn in sampler.sample(size, n_samples, rng=0)])


def sensitivities(points, **options):
    return CoresetSampler(CoresetProblem.of(points, **options)).sensitivities().values


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("objective", ["kmeans", "kmedians", "linear_regression", "logistic_regression", "uniform"])
def test_every_method_is_unbiased_and_projection_has_the_least_variance(objective, weighted):
    points, options, costs = case(objective)
    weights = np.random.default_rng(2).integers(0, 9, N_ITEMS) if weighted else None
    problem = CoresetProblem.of(points, objective=objective, weights=weights, **options)
    totals = costs.sum(axis=0) if weights is None else weights @ costs
    variances = {}
    for method in ("projection", "iid_sensitivity", "iid_uniform"):
        found = estimates(CoresetSampler(problem, method=method), costs) / totals
        assert (np.abs(found.mean(axis=0) - 1) < 4.5 * found.std(axis=0) / 20).all()
        variances[method] = found.var(axis=0)
    assert (variances["projection"] < variances["iid_sensitivity"]).all()
    assert 3 * variances["projection"].mean() < min(
        variances["iid_sensitivity"].mean(), variances["iid_uniform"].mean()
    )


def test_one_mean_sensitivities_are_the_largest_shares_of_the_cost():
    points, weights = blobs(n_items=40, dimension=2), np.arange(1.0, 41)
    found = sensitivities(points, weights=weights)
    assert found.sum() == pytest.approx(2)
    for item in range(0, 40, 8):

        def minus_share(centre, item=item):
            costs = weights * ((points - centre) ** 2).sum(axis=1)
            return -costs[item] / costs.sum()

        start = 2 * np.average(points, axis=0, weights=weights) - points[item]
        best = minimize(minus_share, start, method="Nelder-Mead", options={"fatol": 1e-14})
        assert found[item] == pytest.approx(-best.fun, rel=1e-6)


@pytest.mark.parametrize("intercept", [False, True])
def test_linear_regression_sensitivities_are_leverages_whatever_the_units(intercept):
    rng = np.random.default_rng(0)
    points, targets, weights = rng.normal(size=(70_000, 3)), rng.standard_t(3, 70_000), rng.random(70_000) + 0.1
    design = np.column_stack([points, targets, np.ones(70_000)][: 2 + intercept]) * np.sqrt(weights)[:, None]
    leverages = (np.linalg.qr(design)[0] ** 2).sum(axis=1)
    redundant = np.column_stack([points * [1e-150, 1, 1e150], points[:, 1], np.zeros(70_000)])
    options = {"objective": "linear_regression", "intercept": intercept, "weights": weights}
    np.testing.assert_allclose(sensitivities(redundant, targets=1e9 * targets, **options), leverages, rtol=1e-8)


@pytest.mark.parametrize("objective", ["kmeans", "kmedians"])
def test_a_small_distant_cluster_is_always_represented(objective):
    points = np.vstack([blobs(n_items=20_000), np.random.default_rng(0).normal(size=(6, 3)) + 300])
    sampler = CoresetSampler(CoresetProblem.of(points, objective=objective, clusters=6))
    assert all(drawn.indices[-1] >= 20_000 for drawn in sampler.sample(100, 50, rng=0))


def test_a_rare_class_is_always_represented():
    labels = np.arange(N_ITEMS) % 300 == 0
    sampler = CoresetSampler(CoresetProblem.of(blobs(), objective="logistic_regression", targets=labels))
    assert all(labels[drawn.indices].sum() >= 4 for drawn in sampler.sample(40, 50, rng=0))


def test_the_only_item_with_some_feature_is_favoured_by_logistic_regression():
    points = np.column_stack([blobs(n_items=50_000), np.arange(50_000) == 12_345])
    found = sensitivities(points, objective="logistic_regression", targets=np.arange(50_000) % 2)
    assert found[12_345] > 50 * np.median(found)


def test_uniform_gives_equal_weights_and_own_sensitivities_set_the_probabilities():
    np.testing.assert_allclose(coreset(blobs(), 30, objective="uniform", rng=0).weights, 50)
    own = np.linspace(1, 3, N_ITEMS)
    drawn = coreset(blobs(), 30, sensitivities=own, rng=0)
    np.testing.assert_allclose(drawn.weights, own.sum() / (30 * own[drawn.indices]))


def test_coresets_of_shards_merge_without_bias():
    points, _, costs = case("kmeans")
    samplers = [CoresetSampler(CoresetProblem.of(shard)) for shard in np.split(points, 2)]
    found = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        first, second = (sampler.sample(60, rng=rng)[0] for sampler in samplers)
        rows = np.concatenate([first.indices, second.indices + N_ITEMS // 2])
        merged = coreset(points[rows], 40, weights=np.concatenate([first.weights, second.weights]), rng=rng)
        found.append(merged.weights @ costs[rows[merged.indices]] / costs.sum(axis=0))
    assert np.std(found, axis=0).max() < 0.15
    assert (np.abs(np.mean(found, axis=0) - 1) < 4.5 * np.std(found, axis=0) / np.sqrt(60)).all()


@pytest.mark.parametrize("objective", ["kmeans", "kmedians", "linear_regression", "logistic_regression"])
def test_reported_errors_are_of_the_size_seen_at_other_parameters(objective):
    points, options, costs = case(objective)
    sampler = CoresetSampler(CoresetProblem.of(points, objective=objective, **options))
    coresets = sampler.sample(60, 100, with_error=True, rng=0)
    seen = np.abs(estimates(sampler, costs, n_samples=100) / costs.sum(axis=0) - 1)
    assert 0.5 < np.mean([drawn.mean_error for drawn in coresets]) / seen.mean() < 2
    assert np.mean(seen <= np.array([[drawn.max_error] for drawn in coresets])) > 0.9


@pytest.mark.parametrize("method", ["projection", "iid_sensitivity"])
def test_target_error_chooses_a_size_that_meets_it_with_little_to_spare(method):
    points, options, costs = case("kmeans")
    sampler = CoresetSampler(CoresetProblem.of(points, **options), method=method)
    size = sampler.size_for(0.15)

    def share_within(size):
        return np.mean([drawn.max_error <= 0.15 for drawn in sampler.sample(size, 300, with_error=True, rng=1)])

    assert share_within(size) > 0.87 > share_within(size // 2)
    assert np.mean(np.abs(estimates(sampler, costs, size) / costs.sum(axis=0) - 1) <= 0.15) > 0.97


def test_the_search_closes_in_where_errors_fall_slowly_and_then_at_once(monkeypatch):
    sizes = []

    def error(loss, gauge, scheme, target):
        sizes.append(round(scheme.expected_counts.sum()))
        return 0.101 if sizes[-1] < 700 else 0.001

    monkeypatch.setattr(accuracy, "_pilot_error", error)
    assert 700 <= CoresetSampler(CoresetProblem.of(blobs())).size_for(0.1) <= 1.15 * 700
    assert len(sizes) < 15


def test_an_unreachable_target_gives_all_items_and_a_loose_one_few():
    points = blobs(n_items=200)
    assert len(coreset(points, target_error=1e-300).indices) == 200
    assert len(coreset(points, target_error=1e300).indices) == 1
    assert "No cost was named" in coreset(points, target_error=0.1, objective="uniform").notes[0]


def error_at_own_fit(objective, points, targets, drawn):
    """The relative error of a coreset's cost at the model that scikit-learn fits to it."""
    rows, weights = drawn.indices, drawn.weights
    if objective == "linear_regression":
        model = LinearRegression(fit_intercept=False).fit(points[rows], targets[rows], weights)
        costs = (model.predict(points) - targets) ** 2
    elif objective == "logistic_regression":
        model = LogisticRegression(C=1e6).fit(points[rows], targets[rows], weights)
        costs = np.logaddexp(0, np.where(targets, -1, 1) * model.decision_function(points))
    else:
        model = KMeans(20, random_state=0).fit(points[rows], sample_weight=weights)
        costs = model.transform(points).min(axis=1) ** (2 if objective == "kmeans" else 1)
    return abs(weights @ costs[rows] / costs.sum() - 1)


@pytest.mark.parametrize("objective", ["kmeans", "kmedians", "linear_regression", "logistic_regression"])
def test_errors_include_the_model_fitted_to_the_coreset(objective):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(N_ITEMS, 30))
    targets = points[:, 0] + rng.logistic(size=N_ITEMS)
    targets = targets > 0 if objective == "logistic_regression" else targets
    options = {"targets": targets} if objective.endswith("regression") else {"clusters": 20}
    sampler = CoresetSampler(CoresetProblem.of(points, objective=objective, **options))
    coresets = sampler.sample(150, 5, with_error=True, rng=0)
    seen = np.mean([error_at_own_fit(objective, points, targets, drawn) for drawn in coresets])
    assert 0.9 * seen < np.mean([drawn.max_error for drawn in coresets]) < 1.5 * seen
    sized = sampler.sample(sampler.size_for(0.15), 5, rng=0)
    assert np.median([error_at_own_fit(objective, points, targets, drawn) for drawn in sized]) < 0.15


def test_a_regression_that_fits_exactly_has_no_error_at_its_fit():
    points = blobs()
    drawn = coreset(points, 100, objective="linear_regression", targets=points @ [1, 2, 3], with_error=True, rng=0)
    assert drawn.max_error < 0.1
