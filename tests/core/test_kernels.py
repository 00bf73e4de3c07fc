from itertools import combinations_with_replacement

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise

import dppserve
from dppserve.errors import InvalidInputError, InvalidKernelError
from dppserve.kernels import Kernel, Similarity
from dppserve.kernels.approximations import fourier_features


def whole(similarity):
    items = np.arange(similarity.n_items)
    roots = np.exp(similarity.log_diagonal() / 2)
    return similarity.correlations(items, items) * roots * roots[:, None]


def polynomial(x):
    terms = [t for k in range(3) for t in combinations_with_replacement(range(x.shape[1]), k)]
    monomials = np.array([x[:, list(term)].prod(axis=1) for term in terms])
    return monomials.T @ monomials


REFERENCES = {
    Kernel("cosine"): pairwise.cosine_similarity,
    Kernel("linear"): pairwise.linear_kernel,
    Kernel("gaussian", 1.5): lambda x: pairwise.rbf_kernel(x, gamma=1 / (2 * 1.5**2)),
    Kernel("laplacian", 1.5): lambda x: pairwise.laplacian_kernel(x, gamma=1 / 1.5),
    Kernel("matern32", 1.5): Matern(1.5, nu=1.5),
    Kernel("matern52", 1.5): Matern(1.5, nu=2.5),
    Kernel("polynomial"): polynomial,
    Kernel("jaccard"): lambda x: np.minimum(x[:, None], x).sum(-1) / np.maximum(x[:, None], x).sum(-1),
}


@pytest.mark.parametrize("kernel", REFERENCES, ids=lambda kernel: kernel.type)
@pytest.mark.parametrize("shape", [(6, 3), (150, 30)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_kernels_follow_their_formulas(kernel, shape, dtype):
    features = np.random.default_rng(0).random(shape).astype(dtype)
    expected = REFERENCES[kernel](features.astype(float))
    np.testing.assert_allclose(whole(Similarity.of_features(features, kernel)), expected, rtol=1e-11)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
@pytest.mark.parametrize("kind", ["cosine", "gaussian"])
def test_scale_of_features_does_not_matter(scale, kind):
    features = np.random.default_rng(0).standard_normal((5, 3))
    scaled, plain = (whole(Similarity.of_features(features * s, Kernel(kind))) for s in (scale, 1))
    np.testing.assert_allclose(scaled, plain, rtol=1e-12)


def test_a_large_offset_does_not_cancel_distances():
    features = np.random.default_rng(0).integers(0, 9, (200, 20)).astype(float)
    expected = np.exp(-cdist(features, features, "sqeuclidean") / 200)
    np.testing.assert_allclose(whole(Similarity.of_features(features + 1.75e9, Kernel("gaussian", 10))), expected)


def test_defaults():
    features = np.random.default_rng(0).random((40, 32))
    features[1] = features[0]
    assert Kernel().resolved(features) == Kernel("cosine")
    assert Kernel().resolved(features[:, :31]).bandwidth == pytest.approx(np.median(pdist(features[:, :31])[1:]))
    assert Kernel().resolved(np.array([[1e308], *np.arange(8.0)[:, None]])).bandwidth == 3.5
    assert Kernel().resolved(np.ones((3, 2))).bandwidth == 1


def test_a_missing_item_is_unlike_every_other():
    similarity = Similarity.of_features([[1.0, 1.0], [2.0, 0.0]], Kernel("linear")).take(np.array([1, -1, -1]))
    np.testing.assert_allclose(whole(similarity), np.diag([4, 1, 1]))


def test_items_can_be_taken_by_a_list():
    similarity = Similarity.of_features([[1.0, 1.0], [2.0, 0.0]], Kernel("linear")).take([1, 0])
    np.testing.assert_allclose(whole(similarity), [[4, 2], [2, 2]])


@pytest.mark.parametrize("kind", ["gaussian", "laplacian", "matern32", "matern52"])
@pytest.mark.parametrize(("approximation", "rank"), [("fourier", 4001), ("nystrom", 60)])
def test_approximations_are_close_and_report_their_error(kind, approximation, rank):
    features = np.random.default_rng(0).random((120, 2))
    stand_in = Similarity.of_features(features, Kernel(kind, 0.7, approximation=approximation, rank=rank))
    error = np.sqrt(np.mean((whole(stand_in) - whole(Similarity.of_features(features, Kernel(kind, 0.7)))) ** 2))
    assert error < 0.03
    assert stand_in.error == pytest.approx(error, abs=1e-9)
    assert approximation in stand_in.notes[0]


@pytest.mark.parametrize(
    "rounded",
    [
        lambda m: m.round(3),
        lambda m: m.round(5),
        lambda m: m.astype(np.float16),
        lambda m: m.astype(np.float32),
        lambda m: m.astype(np.float32).astype(str).astype(float),
        lambda m: m.round(3).astype(np.float32),
        lambda m: np.char.mod("%.4g", m * 1e-7).astype(float) * 1,
    ],
)
@pytest.mark.parametrize("n", [30, 600])
def test_rounded_low_rank_matrices_are_repaired_with_a_note(rounded, n):
    matrix = rounded(pairwise.cosine_similarity(np.random.default_rng(1).standard_normal((n, 4))))
    similarity = Similarity.of_matrix(matrix)
    assert "eigenvalue" in similarity.notes[-1]
    np.testing.assert_allclose(whole(similarity), matrix, atol=3e-3 * matrix.max())
    assert 4 <= similarity.form.data.shape[1] <= 8


def test_a_sound_matrix_is_left_alone():
    features = np.random.default_rng(1).standard_normal((300, 4)) * np.logspace(-40, 40, 300)[:, None]
    features[7] = 0
    assert Similarity.of_matrix(features @ features.T).notes == ()


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        ([[1, 0.9, 0.1], [0.9, 1, 0.9], [0.1, 0.9, 1]], "eigenvalue"),
        ([[1, 1, 0], [1, 1, 1], [0, 1, 1]], "eigenvalue"),
        ([[0, 2], [2, 0]], "eigenvalue"),
        ([[1e-20, 0, 0], [0, 1e-20, 2e-20], [0, 2e-20, 1e-20]], "eigenvalue"),
        (np.eye(90) + 0.9 * np.eye(90, k=80), "row 0, column 80"),
    ],
)
def test_unsound_matrices_are_refused(matrix, cause):
    with pytest.raises(InvalidKernelError, match=cause):
        Similarity.of_matrix(matrix)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Kernel("cosine", bandwidth=1), "bandwidth"),
        (lambda: Kernel("gaussian", bandwidth=0), "bandwidth"),
        (lambda: Kernel(rank=5), "approximation"),
        (lambda: Similarity.of_features([[1, -1]], Kernel("jaccard")), "row 0, column 1"),
        (lambda: Similarity.of_features([[1e200]], Kernel("polynomial")), "overflows"),
        (lambda: Similarity.of_features([[1, 2], [3]]), "row 1"),
        (lambda: Similarity.of_features([[1, 2], [3, np.nan]]), "row 1, column 1"),
    ],
)
def test_bad_input_names_its_cause(build, cause):
    with pytest.raises(InvalidInputError, match=cause):
        build()


@pytest.mark.parametrize("n", range(2, 14))
def test_the_default_bandwidth_is_the_median_of_the_non_zero_distances(n):
    points = np.random.default_rng(n).random((n, 2))
    points[: n // 2] = points[0]
    distances = np.linalg.norm(points[:, None] - points, axis=2)[np.triu_indices(n, 1)]
    assert Kernel().resolved(points).bandwidth == pytest.approx(np.median(distances[distances > 0]), rel=1e-14)


@pytest.mark.parametrize(
    "call",
    [
        lambda rows, kernel: dppserve.DPP.of_features(rows, kernel),
        lambda rows, kernel: dppserve.select(rows, 2, kernel=kernel),
        lambda rows, kernel: dppserve.rerank(rows, np.arange(4.0), 2, kernel=kernel),
        lambda rows, kernel: dppserve.coreset(rows, 2, method="m_dpp", kernel=kernel),
        Similarity.of_features,
    ],
)
def test_a_kernel_given_by_name_is_told_how_to_make_one(call):
    with pytest.raises(InvalidInputError, match=r'Kernel\("gaussian"\)'):
        call(np.eye(4), "gaussian")


def test_a_gaussian_block_keeps_its_digits_out_to_the_farthest_items_that_a_product_serves():
    points = np.pad(np.linspace(-4, 4, 401)[:, None], [(0, 0), (0, 19)])
    found = whole(Similarity.of_features(points, Kernel("gaussian", 1.0)))
    np.testing.assert_allclose(found, np.exp(-((points[:, :1] - points[:, 0]) ** 2) / 2), rtol=2e-14)


def test_a_pair_of_fourier_features_turns_evenly_along_a_line():
    features = fourier_features(np.linspace(0, -300, 5001)[:, None], Kernel("gaussian", 1.0, None, "fourier", 2))
    waves = features[:, 0] + 1j * features[:, 1]
    np.testing.assert_allclose(np.abs(waves), 1.0, rtol=1e-15)
    np.testing.assert_allclose(waves[1:] / waves[:-1], waves[1], rtol=1e-13)
    assert abs(waves[1] - 1) > 1e-3


def test_fourier_features_keep_the_digits_of_tiny_angles_of_either_sign():
    steps = np.array([0.0, 1.0, -1.0, 3.0, -3.0])
    sines = fourier_features(1e-20 * steps[:, None], Kernel("gaussian", 1.0, None, "fourier", 2))[:, 1]
    np.testing.assert_allclose(sines / sines[1], steps, rtol=1e-15)
