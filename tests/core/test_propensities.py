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
