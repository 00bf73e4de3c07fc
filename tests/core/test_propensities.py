"""A scored slate's probabilities come from a tridiagonal form, and must equal those of the whole spectrum."""

import numpy as np
import pytest

from dppserve import DPP, Kernel
from dppserve.kernels.scores import log_quality_from_scores
from tests.laws import enumerate_law, marginals


@pytest.mark.parametrize("conditions", [{}, {"include": [2], "exclude": [0]}])
@pytest.mark.parametrize("dimension", [5, 40])
def test_against_enumeration(dimension, conditions):
    rng = np.random.default_rng(dimension)
    features, scores = rng.standard_normal((9, dimension)) + 0.5, rng.standard_normal(9)
    law = DPP.of_features(features, Kernel("linear"), scores=scores, diversity=0.4).law(3, **conditions)
    weighted = features * np.exp(log_quality_from_scores(scores, 0.4))[:, None]
    right = enumerate_law(weighted @ weighted.T, 3, **conditions)
    np.testing.assert_allclose(np.exp(law.log_probabilities(list(right))), list(right.values()), rtol=1e-9)
    np.testing.assert_allclose(law.inclusion_probabilities(np.arange(9)), marginals(right, 9), rtol=1e-9)
    assert law.log_probabilities([[1, 2]]) == -np.inf
    assert law.target.tridiagonal is not None and "ensemble" not in vars(law.target)


@pytest.mark.parametrize("seed", range(30))
def test_against_the_graded_spectrum_at_any_steepness(seed):
    """Copies among the best hits, and probabilities down to 1e-40, which must keep their digits on every route."""
    rng = np.random.default_rng(seed)
    n, dimension, size = rng.choice([30, 120]), rng.choice([20, 150]), rng.choice([1, 6, 15])
    features, scores = rng.standard_normal((n, dimension)) + rng.choice([0, 3]), np.sort(rng.gumbel(size=n))[::-1]
    features[1] = features[seed % 3]
    diversity, kernel = rng.choice([0.05, 0.1, 0.2, 0.7]), Kernel(rng.choice(["cosine", "linear", "laplacian"]))
    scored = DPP.of_features(features, kernel, scores=scores, diversity=diversity).law(size)
    graded = DPP.of_features(features, scored.kernel, quality=np.exp(log_quality_from_scores(scores, diversity))).law(
        size
    )
    samples, right = scored.sample(3, rng=seed), graded.inclusion_probabilities()
    np.testing.assert_allclose(scored.log_probabilities(samples), graded.log_probabilities(samples), atol=1e-7)
    np.testing.assert_allclose(scored.inclusion_probabilities(np.arange(n)), right, rtol=1e-6)
    np.testing.assert_allclose(scored.inclusion_probabilities(), right, rtol=1e-6)


def _embeddings(kind, rng):
    """400 x 300, which is wide enough for a reduction to stop early."""
    features = rng.standard_normal((400, 300)) * np.arange(1, 301) ** -0.5
    if kind == "alike":  # α is large, so that even faint items count.
        return 1 + 0.1 * features
    if kind == "copies":
        return features[rng.integers(40, size=400)]
    if kind == "unrelated":  # The Gram matrix is diagonal, and its largest entries come last.
        return np.eye(300)[::-1][np.arange(400) % 300]
    return features + features[0]


@pytest.mark.parametrize("diversity", [0.1, 0.2, 0.6])
@pytest.mark.parametrize("size", [3, 10, 25])
@pytest.mark.parametrize("kind", ["usual", "alike", "copies", "unrelated"])
def test_a_partial_reduction_keeps_eight_digits(kind, size, diversity):
    rng = np.random.default_rng(size)
    features, scores, items = _embeddings(kind, rng), np.sort(rng.normal(size=400))[::-1], np.arange(0, 400, 3)
    scored = DPP.of_features(features, scores=scores, diversity=diversity).law(size)
    graded = DPP.of_features(features, quality=np.exp(log_quality_from_scores(scores, diversity))).law(size)
    samples = graded.sample(3, rng=0)
    np.testing.assert_allclose(scored.log_probabilities(samples), graded.log_probabilities(samples), atol=1e-8, rtol=0)
    np.testing.assert_allclose(scored.inclusion_probabilities(items), graded.inclusion_probabilities(items), rtol=1e-8)
    if kind == "usual" and diversity < 0.5:
        assert scored.target.tridiagonal.reduction.steps < 150


def test_a_slate_of_hundreds():
    rng = np.random.default_rng(0)
    features, scores, items = rng.standard_normal((700, 600)), rng.normal(size=700), np.arange(0, 700, 7)
    scored = DPP.of_features(features, scores=scores, diversity=0.9).law(300)
    graded = DPP.of_features(features, quality=np.exp(log_quality_from_scores(scores, 0.9))).law(300)
    np.testing.assert_allclose(scored.inclusion_probabilities(items), graded.inclusion_probabilities(items), rtol=1e-10)
    assert scored.target.tridiagonal is not None
