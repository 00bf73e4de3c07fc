import math
from fractions import Fraction

import numpy as np
import pytest

from dppserve.errors import InvalidInputError
from dppserve.kernels.scores import log_quality_from_scores, standardise


def plain(scores):
    return (scores - scores.mean()) / scores.std()


@pytest.mark.parametrize("n", [2, 3, 5, 8, 20, 200])
def test_ordinary_scores_are_one_band(n):
    rng = np.random.default_rng(n)
    for _ in range(50):
        stars = np.append(rng.integers(2, 6, n), 1.0)
        for scores in (rng.random(n), rng.standard_normal(n), rng.gamma(2, 3, n), stars):
            np.testing.assert_allclose(standardise(scores), plain(scores), atol=1e-12)


def test_near_copies_at_the_top_are_not_a_band():
    rng = np.random.default_rng(0)
    distances = np.concatenate([rng.uniform(0.001, 0.002, 10), rng.uniform(0.3, 0.6, 40)])
    np.testing.assert_allclose(standardise(-distances), plain(-distances))


BOOSTS = [lambda s: s + 100, lambda s: s * 1000, lambda s: s * 0 + 1e4, lambda s: s + 100 * (1 + np.arange(len(s)))]
MASKS = [
    lambda s: s * 0 - 3.4e38,
    lambda s: s * 0 - 1000,
    lambda s: s - 1e4,
    lambda s: -1e9 * s,
    lambda s: np.where(np.arange(len(s)) % 2, -1e4, -1e30),
]


@pytest.mark.parametrize("n", [5, 6, 9, 19, 100, 1000])
def test_boosts_and_masks_leave_the_other_z_scores_alone(n):
    rng = np.random.default_rng(n)
    for _ in range(200):
        n_boosted = rng.integers(0, n // 4 + 1)
        n_masked = rng.integers(0, n - max(3 * n_boosted, 2) - n_boosted + 1)
        bands = rng.permutation(np.repeat([1, -1, 0], [n_boosted, n_masked, n - n_boosted - n_masked]))
        scores = rng.permutation(np.linspace(0.5, 0.9, n))
        scores[bands > 0] = rng.choice(BOOSTS)(scores[bands > 0])
        scores[bands < 0] = rng.choice(MASKS)(scores[bands < 0])
        z = standardise(scores)
        np.testing.assert_allclose(z[bands == 0], plain(scores[bands == 0]), atol=1e-9, err_msg=str(scores))
        assert (z[bands != 0] * bands[bands != 0] > 1000).all()


@pytest.mark.parametrize("mask", [0, -1])
@pytest.mark.parametrize("n_masked", [1, 50, 500])
def test_a_mask_need_not_be_large(mask, n_masked):
    cosines = np.linspace(0.9, 0.7, 50)
    np.testing.assert_allclose(standardise(np.append(cosines, [mask] * n_masked))[:50], plain(cosines))


@pytest.mark.parametrize("scale", [2.0**-1060, 1e-300, 1e-10, 1e200, 2.0**1016])
def test_scale_does_not_matter(scale):
    scores = np.random.default_rng(0).integers(-100, 100, 60).astype(float)
    np.testing.assert_allclose(standardise(scores * scale), standardise(scores), atol=1e-12)


def test_a_large_offset_costs_no_precision():
    steps = np.random.default_rng(0).integers(0, 9, 30)
    mean = Fraction(int(steps.sum()), 30)
    deviation = math.sqrt(sum((int(step) - mean) ** 2 for step in steps) / 30)
    np.testing.assert_allclose(standardise(steps + 2.0**52), (steps - float(mean)) / deviation, atol=1e-12)


@pytest.mark.parametrize("value", [0.0, 0.1, 0.7, -1e308, 5e-324])
@pytest.mark.parametrize("n", [0, 1, 7, 333])
def test_equal_scores_give_zeros(value, n):
    assert standardise(np.full(n, value)).tolist() == [0.0] * n


def test_boosts_and_masks_beyond_the_range_of_floats_stay_finite_and_in_order():
    scores = np.concatenate([[-1.7e308, -1e200, -1e9], np.arange(100) * 1e-300, [1e250, 1.7e308]])
    z = standardise(scores)
    assert np.isfinite(z).all()
    assert (np.diff(z) > 0).all()
    np.testing.assert_allclose(z[3:-2], standardise(np.arange(100)))
    assert np.isfinite(log_quality_from_scores(scores, 5e-324)).all()


@pytest.mark.parametrize("value", [0, 0.7])
def test_masks_stand_out_when_all_others_are_equal(value):
    assert standardise([value] * 3 + [-1e9] * 2).tolist() == [0, 0, 0, -1e4, -1e4]


def test_log_quality_follows_the_formula():
    np.testing.assert_allclose(log_quality_from_scores([1, 3], 0.2), [-2, 2])
    assert not log_quality_from_scores([1, 3], 1).any()
    with pytest.raises(InvalidInputError, match="above 0"):
        log_quality_from_scores([1, 3], 0)
