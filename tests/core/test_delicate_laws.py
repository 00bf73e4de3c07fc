"""Laws that 16 digits can hardly resolve, against long arithmetic: clustered points, steep weights and conditions."""

import warnings

import numpy as np
import pytest

from dppserve import DPP, Kernel, RankError
from dppserve.kernels.scores import log_quality_from_scores
from tests.long_laws import long_law

# On both sides of each count at which the route changes.
ITEM_COUNTS = (12, 15, 16, 22, 43, 45, 300, 1500, 1501, 2500, 2501, 4097)
KINDS = ("gaussian", "gaussian", "gaussian", "matern52", "matern32", "laplacian", "cosine")


def clustered(rng, count, dimension):
    """Up to three clusters, each from a tenth to a millionth as wide as the gaps between them, and a few loners."""
    centres, widths = rng.standard_normal((3, dimension)), 10 ** -rng.uniform(1, 6, 3)
    cluster = np.sort(rng.integers(rng.integers(1, 4), size=count))
    points = centres[cluster] + widths[cluster, None] * rng.standard_normal((count, dimension))
    loners = rng.integers(count // 2)
    points[count - loners :] = rng.standard_normal((loners, dimension))
    return points


def assert_right(law, points, log_quality, size, include, copies_of, n_samples=300):
    """`points` are the distinct items that matter. Item i of the law is a copy of `copies_of[i]`, or else -1."""
    samples, matter = law.sample(n_samples, rng=0), copies_of >= 0
    drawn = [copies_of[sample] for sample in samples]
    counts = np.bincount(copies_of[matter])
    kernel, merged = law.kernel, log_quality + np.log(counts) / 2
    right, logs = long_law(points, kernel.type, kernel.bandwidth, merged, size, include, drawn[:3])
    assert law.exact

    chances = law.inclusion_probabilities()
    np.testing.assert_allclose(np.bincount(copies_of[matter], chances[matter]), right, rtol=0, atol=1e-6)
    assert chances[~matter].sum() < 1e-9
    log_probabilities = law.log_probabilities(samples[:20])
    assert np.isfinite(log_probabilities).all()
    np.testing.assert_allclose(log_probabilities[:3], logs - [np.log(counts[s]).sum() for s in drawn[:3]], atol=1e-5)
    seen = np.bincount(np.concatenate(drawn), minlength=len(right))
    assert (np.abs(seen - n_samples * right) <= 5 * np.sqrt(n_samples * right * np.abs(1 - right)) + 3).all()


@pytest.mark.parametrize("seed", range(72))
def test_random_delicate_laws_match_long_arithmetic(seed):
    """The items beyond the first 22 are copies, or else are excluded, of quality 0 or too faint to matter."""
    rng, n_items, kind = np.random.default_rng(seed), ITEM_COUNTS[seed % 12], KINDS[seed % 7]
    count, dimension = min(n_items, 22), rng.choice([12, 40] if kind == "cosine" else [1, 2, 3])
    points, size = clustered(rng, count, dimension), rng.choice([None, 2, 5, 8])
    include = np.arange(rng.choice([0, 0, rng.integers(1, size or 6)]))
    copies_of = np.append(np.arange(count), rng.integers(len(include), count, n_items - count))
    copies_of[count:][rng.random(n_items - count) < rng.choice([0.3, 1])] = -1
    others = np.flatnonzero(copies_of < 0)
    features = points[copies_of]
    features[others] = rng.standard_normal((40, dimension))[others % 40]

    scores = np.where(np.arange(count) < rng.integers(6), 3.0, rng.random(count))[copies_of]
    diversity, as_scores = rng.choice([1, 0.5, 0.2, 0.1, 0.05]), rng.random() < 0.5
    log_quality = log_quality_from_scores(scores, diversity)
    if np.ptp(log_quality) > 60:
        log_quality, as_scores = log_quality * 60 / np.ptp(log_quality), False
    quality, way = np.exp(0 * log_quality if as_scores else log_quality), rng.choice(["exclude", "zero", "faint"])
    quality[others] = {"exclude": 1, "zero": 0, "faint": 1e-90}[way]
    kernel = Kernel(kind, None if kind == "cosine" or rng.random() < 0.7 else 1.0)
    dpp = DPP.of_features(features, kernel, quality=quality, scores=scores if as_scores else None, diversity=diversity)
    law = dpp.law(size, include=include, exclude=others if way == "exclude" else ())
    if kernel.bandwidth is not None and not law.exact:  # Even 32 digits are too few, and the law says so.
        with warnings.catch_warnings(action="error"), pytest.raises((RankError, UserWarning), match="ounding"):
            law.sample(rng=0)
        return
    assert_right(law, points, log_quality[:count], size, include, copies_of)


def towns(count):
    """Points over the globe, of which the first 30 lie within a degree of each other."""
    rng = np.random.default_rng(0)
    points = rng.uniform([-60, -180], [70, 180], (count, 2))
    points[:30] = rng.uniform([50, 4], [51, 5], (30, 2))
    return points


@pytest.mark.parametrize("bandwidth", [None, 60.0])
def test_exclude_and_quality_zero_give_the_law_of_the_items_left(bandwidth):
    points, kernel, allowed = towns(3000), Kernel(bandwidth=bandwidth), np.arange(3000) < 30
    excluding = DPP.of_features(points, kernel).law(12, exclude=np.flatnonzero(~allowed))
    weighing = DPP.of_features(points, kernel, quality=allowed).law(12)
    assert excluding.kernel == weighing.kernel
    for law in (excluding, weighing):
        assert_right(law, points[:30], np.zeros(30), 12, [], np.where(allowed, np.arange(3000), -1))
        assert law.subset_probabilities([[0, 31], [0]]) == pytest.approx([0, law.inclusion_probabilities([0, 31])[0]])


@pytest.mark.parametrize("count", [200, 5000])
def test_close_items_with_high_scores_are_all_drawn(count):
    points, scores = towns(count)[26:], np.random.default_rng(1).random(count - 26)
    points[:4], scores[:4] = points[0] + (points[:4] - points[0]) / 50, 10
    law = DPP.of_features(points, scores=scores).law(5)
    np.testing.assert_allclose(law.inclusion_probabilities([0, 1, 2, 3]), 1, atol=1e-9)
    assert all(sample[:4].tolist() == [0, 1, 2, 3] for sample in law.sample(20, rng=0))


@pytest.mark.parametrize("sizes", [{"size": 14}, {"expected_size": 14}, {}])
def test_including_close_items_keeps_the_bandwidth(sizes):
    dpp = DPP.of_features(towns(5000))
    law = dpp.law(**sizes, include=np.arange(9))
    assert law.kernel == dpp.law(**sizes).kernel and law.exact
    assert np.isfinite(law.log_probabilities(law.sample(20, rng=0))).all()
    assert all(set(range(9)) <= set(sample) for sample in law.sample_by_chain(2, rng=0).samples)


def test_a_default_bandwidth_is_narrowed_when_32_digits_are_too_few():
    points = towns(60)[24:]
    points[:6] = points[0] + (points[:6] - points[0]) * 1e-7
    dpp = DPP.of_features(points)
    law = dpp.law(8, include=np.arange(6))
    assert law.kernel.bandwidth < dpp.law(8).kernel.bandwidth
    assert_right(law, points, np.zeros(36), 8, np.arange(6), np.arange(36))


def test_a_flat_kernel_that_was_asked_for_is_resolved():
    points = np.array([0, 1, 2, 3.5, 5, 8, 9.0])[:, None]
    assert_right(DPP.of_features(points, Kernel("gaussian", 100)).law(5), points, np.zeros(7), 5, [], np.arange(7))


def test_a_law_that_rounding_moves_is_not_called_exact():
    line = np.append(np.arange(20) / 300, np.arange(20, 40))
    matrix = np.exp(-(np.subtract.outer(line, line) ** 2) / 2)
    law = DPP.of_matrix(matrix).law(4, include=[0, 1, 2])
    with pytest.warns(UserWarning, match="rounding may move"):
        law.sample(rng=0)
    assert not law.exact
