"""Each route to a spectrum against the dense eigendecomposition."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from dppserve import DPP, Kernel
from dppserve.errors import BeyondLimitsError
from dppserve.kernels import Similarity
from dppserve.runtime.blocks import Workspace
from dppserve.spectra import decompose


def assert_is_spectrum_of(spectrum, matrix, tolerance=1e-10):
    vectors = spectrum.vectors
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(spectrum.rank), atol=1e-6)
    rebuilt = (vectors * np.exp(spectrum.log_values)) @ vectors.T
    assert np.abs(rebuilt - matrix).max() < tolerance * np.abs(matrix).max()


@pytest.mark.parametrize("weakest", [1, 1e-6, 1e-9, 0])
def test_tall_features_of_any_condition(weakest):
    rng = np.random.default_rng(0)
    features = (rng.standard_normal((300, 20)) * [*[1] * 19, weakest]) @ rng.standard_normal((20, 20))
    spectrum = decompose(Similarity.of_features(features, Kernel("linear")))
    assert spectrum.rank == (20 if weakest else 19)
    assert_is_spectrum_of(spectrum, features @ features.T)


@pytest.mark.parametrize("spread", [0, 1, 4])
@pytest.mark.parametrize(("n", "dimension"), [(200, 2), (200, 10), (1600, 1)])
def test_gaussian_kernels_dense_and_through_landmarks(n, dimension, spread):
    rng = np.random.default_rng(1)
    points, log_quality = rng.standard_normal((n, dimension)), spread * rng.standard_normal(n)
    points[-1] = 30  # an outlier that a sample of the rows is likely to miss
    matrix = np.exp(log_quality + log_quality[:, None] - cdist(points, points, "sqeuclidean") / 8)
    assert_is_spectrum_of(decompose(Similarity.of_features(points, Kernel("gaussian", 2)), log_quality), matrix)


@pytest.mark.parametrize("kernel", [Kernel("linear"), Kernel("gaussian", 1), Kernel("polynomial")])
def test_missing_items_are_their_own_eigenvectors(kernel):
    similarity = Similarity.of_features(np.random.default_rng(2).random((9, 2)), kernel).take(np.arange(-1, 9))
    items, roots = np.arange(10), np.exp(similarity.log_diagonal() / 2 + 0.1 * np.arange(10))
    assert_is_spectrum_of(
        decompose(similarity, 0.1 * items), similarity.correlations(items, items) * roots * roots[:, None]
    )


@pytest.mark.parametrize("kernel", [Kernel("cosine"), Kernel("gaussian", 1)])
def test_many_items_never_form_their_matrix(kernel):
    dpp = DPP.of_features(np.random.default_rng(3).random((30_000, 2)), kernel)
    dpp.law(2).inclusion_probabilities([0])  # compiles
    tracemalloc.start()
    spectrum = decompose(dpp.law(2).target.similarity)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 * 30_000 * spectrum.rank + 30e6


def test_a_decomposition_beyond_the_limits_names_the_ways_out():
    dpp = DPP.of_features(np.random.default_rng(4).standard_normal((30_000, 10)))
    with Workspace(seconds=120).active(), pytest.raises(BeyondLimitsError, match=r"nystrom.*mcmc"):
        dpp.law(5).inclusion_probabilities()
