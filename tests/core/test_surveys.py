"""Coresets with strata and conditions, and the estimates made from them."""

import numpy as np
import pytest

from dppserve import CoresetProblem, CoresetSampler, Filter, InvalidInputError, coreset, estimate
from dppserve.coresets.ordering import CELL_ITEMS

POINTS = np.random.default_rng(0).random((3000, 2))
METHODS = ["projection", "m_dpp", "iid_sensitivity", "iid_uniform"]


def assert_unbiased(sampler, size, n_draws=2000):
    """Each item is drawn as often as its weight says. Returns the draws."""
    problem, chances = sampler.problem, sampler.scheme(size).expected_counts
    coresets = sampler.sample(size, n_draws, rng=0)
    samples = np.searchsorted(problem.rows_of(np.arange(problem.n_items)), [drawn.indices for drawn in coresets])
    assert samples.shape == (n_draws, size) and chances.sum() == pytest.approx(size)
    assert ((chances > 0) == (problem.weights_of(np.arange(problem.n_items)) > 0)).all()
    np.testing.assert_allclose([drawn.weights for drawn in coresets], problem.weights_of(samples) / chances[samples])
    counts, expected = np.bincount(samples.ravel(), minlength=problem.n_items), n_draws * chances
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 3).all()
    return samples


def assert_within_rounding(sampler, size, labels, samples):
    expected = np.bincount(labels, sampler.scheme(size).expected_counts)
    counts = np.array([np.bincount(labels[sample], minlength=len(expected)) for sample in samples])
    assert (np.abs(counts - expected) < 1 - 1e-7).all() and (np.diff(samples) > 0).all()


@pytest.mark.parametrize("seed", range(24))
def test_strata_are_within_rounding_in_every_draw_and_weights_stay_unbiased(seed):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(8, 120))
    labels = (rng.random(n) ** 2 * [1, 3, 12, 1000][seed % 4]).astype(int)
    options = [
        {"objective": "uniform"},
        {"clusters": 3, "include": [0, 5]},
        {"sensitivities": rng.lognormal(sigma=3, size=n), "weights": np.append(0, rng.random(n - 1))},
    ][seed % 3]
    sampler, size = CoresetSampler(CoresetProblem.of(POINTS[:n], strata=labels, **options)), int(rng.integers(3, n - 1))
    assert_within_rounding(sampler, size, labels, assert_unbiased(sampler, size, 600 if seed > 5 else 6000))


def test_whole_expected_counts_are_met_exactly_whatever_the_labels_are_called():
    labels = np.arange(3000) % 10
    drawn = coreset(POINTS, 30, objective="uniform", strata=labels, rng=0)
    assert np.bincount(labels[drawn.indices]).tolist() == [3] * 10
    named = np.array([None, *"zyxwvuts", 1.5], object)[labels]
    assert coreset(POINTS, 30, objective="uniform", strata=named, rng=0).indices.tolist() == drawn.indices.tolist()


@pytest.mark.parametrize("n", [3000, CELL_ITEMS + 5000])
def test_strata_keep_the_spread_within_each_stratum(n):
    rng = np.random.default_rng(1)
    points, labels = rng.random((n, 2)), rng.integers(3, size=n)
    sampler = CoresetSampler(CoresetProblem.of(points, objective="uniform", strata=labels))
    samples = np.array([drawn.indices for drawn in sampler.sample(200, 200, rng=0)])
    assert_within_rounding(sampler, 200, labels, samples)
    assert points[samples, 0].mean(axis=1).var() < points[:, 0].var() / 200 / 20


@pytest.mark.parametrize("method", METHODS)
def test_included_items_come_with_their_own_weight_and_excluded_ones_never(method):
    weights = np.arange(1.0, 41)
    problem = CoresetProblem.of(POINTS[:40], weights=weights, include=[7, 3, 7], exclude=[0, 9])
    sampler = CoresetSampler(problem, method=method)
    assert_unbiased(sampler, 8)
    for drawn in sampler.sample(8, 20, with_error=True, rng=0):
        assert drawn.weights[np.isin(drawn.indices, [3, 7])].tolist() == [4, 8]
        assert not np.isin(drawn.indices, [0, 9]).any()


@pytest.mark.parametrize("objective", ["kmeans", "linear_regression", "logistic_regression"])
def test_candidates_exclusion_and_a_smaller_table_give_one_answer(objective):
    rows, points = np.arange(5, 900, 3), np.vstack([np.full((1, 2), 1e30), POINTS[:900]])
    columns = {"weights": POINTS[:901, 0], "strata": np.arange(901) % 4}
    columns |= {} if objective == "kmeans" else {"targets": POINTS[-901:, 1] > 0.5}

    def draw(features, kept=slice(None), **options):
        own = {name: column[kept] for name, column in columns.items()}
        drawn = coreset(features, 20, objective=objective, with_error=True, rng=0, **own, **options)
        return drawn.indices, (*drawn.weights, drawn.max_error)

    positions, numbers = draw(points[rows], rows)
    for indices, same in [
        draw(points, candidates=rows),
        draw(points, filter=[Filter(range(901), any_of=rows)]),
        draw(points, rows[::-1], candidates=rows[::-1]),
        draw(points, exclude=np.delete(np.arange(901), rows)),
    ]:
        assert (indices.tolist(), same) == (rows[positions].tolist(), numbers)


def test_target_error_counts_included_items():
    drawn = coreset(POINTS, target_error=0.02, include=range(200), rng=0)
    assert 200 < len(drawn.indices) < 400 and drawn.indices[199] == 199 and drawn.max_error < 0.04


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"include": [1], "exclude": [1]}, "include holds row 1, which is excluded"),
        ({"include": [1], "candidates": [2, 3]}, "not a candidate"),
        ({"include": [0], "weights": range(9)}, "weight is 0"),
        ({"include": [0, 1, 2]}, "leaves none"),
        ({"exclude": range(9)}, "No item is left"),
        ({"candidates": [9]}, "candidates holds 9"),
        ({"candidates": [4, 5], "weights": [1, 2, 3]}, "9 items and 2 candidates"),
        ({"candidates": [4, 5], "sensitivities": [1, 0]}, "0 at row 5"),
        ({"strata": "abc"}, "flat list"),
        ({"strata": range(9), "method": "iid_uniform"}, "method projection"),
    ],
)
def test_unusable_conditions_are_refused_by_name(options, words):
    with pytest.raises(InvalidInputError, match=words):
        coreset(POINTS[:9], 3, **options)


NOISE = np.random.default_rng(1).normal(size=3000)
GROUPS = np.arange(3000) % 5


@pytest.mark.parametrize(
    ("values", "size", "options"),
    [
        (10 * POINTS[:, 0] + NOISE, 100, {"objective": "uniform"}),
        (NOISE + 2 * POINTS[:, 0] > 0, 100, {"objective": "uniform"}),
        (NOISE + 50 * GROUPS, 100, {"objective": "uniform", "strata": GROUPS}),
        (1e6 + NOISE, 100, {"clusters": 3, "include": range(20)}),
        (NOISE, 100, {"objective": "uniform", "weights": POINTS[:, 1] / 1000}),
        (NOISE[:150], 100, {"objective": "uniform", "candidates": range(150)}),
    ],
)
def test_intervals_cover_the_mean_and_are_not_much_wider_than_they_must_be(values, size, options):
    found = [
        estimate(POINTS, drawn.indices, drawn.weights, values[drawn.indices], strata=options.get("strata"))
        for drawn in CoresetSampler(CoresetProblem.of(POINTS, **options)).sample(size, 1000, rng=0)
    ]
    means, lows, highs = np.array([(one.mean, one.low, one.high) for one in found]).T
    truth = np.average(values, weights=options.get("weights"))
    assert 0.92 < np.mean((lows <= truth) & (truth <= highs)) < 0.98
    assert np.mean(highs - lows) < 1.3 * 3.92 * means.std()


@pytest.mark.parametrize("sign", [1, -1])
def test_intervals_cover_the_mean_of_heavy_tailed_values(sign):
    values = sign * np.exp(1.7 * NOISE)
    coresets = CoresetSampler(CoresetProblem.of(POINTS, objective="uniform")).sample(100, 600, rng=0)
    found = [estimate(POINTS, drawn.indices, drawn.weights, values[drawn.indices]) for drawn in coresets]
    assert 0.93 < np.mean([one.low < values.mean() < one.high for one in found]) < 0.99
    assert np.mean([abs(one.mean - values.mean()) < 2 * one.standard_error for one in found]) < 0.88


def test_a_sample_too_large_to_compare_in_full_still_finds_near_items():
    points = np.random.default_rng(2).random((5000, 2))
    values = 100 * points[:, 0] + np.resize(NOISE, 5000)
    found = estimate(points, range(5000), np.full(5000, 1e6), values)
    assert found.standard_error == pytest.approx(5000**-0.5, rel=0.3)


def test_a_remote_first_item_does_not_hide_the_others_neighbours():
    points = np.vstack([[[3e4, 0]], POINTS[:999] * [1, 0]])
    found = estimate(points, range(1000), np.full(1000, 1e6), np.append(5, 10 * points[1:, 0]))
    assert found.standard_error < 0.2 * np.std(10 * points[1:, 0]) / 1000**0.5


def test_a_census_has_no_error_and_a_unanimous_sample_still_has_an_interval():
    census = estimate(POINTS[:4], range(4), [1] * 4, [1, 2, 3, 6])
    assert (census.total, census.mean, census.standard_error, census.low, census.high) == (12, 3, 0, 3, 3)
    perfect = estimate(POINTS, range(100), [30] * 100, np.ones(100))
    assert (perfect.low, perfect.high) == pytest.approx((0.963, 1), abs=2e-3)
    assert "skewed" in estimate(POINTS, range(100), [30] * 100, np.exp(2 * NOISE[:100])).notes[0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"sample": [0, 0, 1]}, "repeats"),
        ({"weights": [0, 2, 2]}, "above 0"),
        ({"weights": [1, 2, 2]}, "3 or more"),
        ({"values": [1, 2]}, "values has 2"),
        ({"values": [1, np.nan, 2]}, "row 1"),
        ({"values": [1e308] * 3}, "overflows"),
        ({"confidence": 95}, "such as 0.95"),
        ({"strata": [1, 2]}, "strata has 2"),
    ],
)
def test_unusable_measurements_are_refused_by_name(changes, words):
    with pytest.raises(InvalidInputError, match=words):
        estimate(POINTS, **{"sample": [0, 1, 2], "weights": [2, 2, 2], "values": [1, 2, 4]} | changes)


def test_the_interval_holds_along_a_narrow_direction_of_the_features():
    points = POINTS * [6, 1]
    coresets = CoresetSampler(CoresetProblem.of(points, objective="uniform")).sample(200, 200, rng=0)
    found = [estimate(points, drawn.indices, drawn.weights, points[drawn.indices, 1]) for drawn in coresets]
    assert np.mean([one.low < points[:, 1].mean() < one.high for one in found]) > 0.92
