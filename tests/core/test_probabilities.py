"""Every probability against enumeration in 120-digit arithmetic."""

from itertools import combinations

import mpmath
import numpy as np
import pytest

from dppserve import DPP, Kernel
from dppserve.errors import ImpossibleConditionError, InvalidInputError, RankError
from dppserve.kernels.scores import standardise
from tests.laws import enumerate_law, marginal, marginals

TUTORIAL = [
    [1, 0.946, 0.681, 0.634, 0.611],
    [0.946, 1, 0.864, 0.825, 0.805],
    [0.681, 0.864, 1, 0.997, 0.993],
    [0.634, 0.825, 0.997, 1, 0.999],
    [0.611, 0.805, 0.993, 0.999, 1],
]


def exact_law(features, log_quality, size, include=(), exclude=()):
    """{subset: mpf} under the linear kernel. Determinants of similarities are exact, so dependence gives 0."""
    with mpmath.workdps(120):
        rows = mpmath.matrix(np.asarray(features, float).tolist())
        gram = rows * rows.T
        items, weights = [i for i in range(len(features)) if i not in exclude], {}
        for count in range(len(items) + 1) if size is None else [size]:
            for subset in combinations(items, count):
                if set(include) <= set(subset):
                    block = mpmath.matrix([[gram[i, j] for j in subset] for i in subset])
                    det = determinant(block, count)
                    dependent = det <= mpmath.fprod(gram[i, i] for i in subset) * mpmath.mpf(10) ** -100
                    weights[subset] = (
                        0 if dependent else det * mpmath.exp(2 * mpmath.fsum(log_quality[i] for i in subset))
                    )
        total = mpmath.fsum(weights.values())
        return {subset: weight / total for subset, weight in weights.items()} if total else None


def determinant(block, count):
    det = mpmath.mpf(1)
    for k in range(count):
        det *= block[k, k]
        if block[k, k] <= 0:
            return 0
        for i in range(k + 1, count):
            share = block[i, k] / block[k, k]
            for j in range(k + 1, count):
                block[i, j] -= share * block[k, j]
    return det


def assert_matches(law, exact, n_items, atol=1e-12):
    expected = [float(marginal(exact, [i])) for i in range(n_items)]
    np.testing.assert_allclose(law.inclusion_probabilities(), expected, rtol=1e-6, atol=atol)
    subsets = [(), *combinations(range(n_items), 2), *list(combinations(range(n_items), 3))[::4]]
    expected = [float(marginal(exact, subset)) for subset in subsets]
    np.testing.assert_allclose(law.subset_probabilities(subsets), expected, rtol=1e-6, atol=atol)
    logs = [float(mpmath.log(probability)) for probability in exact.values()]
    np.testing.assert_allclose(law.log_probabilities(list(exact)), logs, rtol=1e-9, atol=1e-6)


@pytest.mark.parametrize("seed", [*range(100), 353, 715, 971, 1217, 1456])
def test_random_laws_match_enumeration(seed):
    """Copies, zero vectors, dependent and graded columns, graded qualities and conditioning, all at once."""
    rng = np.random.default_rng(seed)
    features = rng.integers(-4, 5, (7, rng.choice([2, 4, 6, 9]))).astype(float)
    if rng.random() < 0.4:
        features[1] = 2 * features[0]
    if rng.random() < 0.2:
        features[2] = 0
    if rng.random() < 0.3:
        features[:, 1] = features[:, 0] - features[:, -1]
    as_matrix = rng.random() < 0.3
    if not as_matrix and rng.random() < 0.3:
        features[:, 0] *= 2.0 ** rng.choice([-40, 30])
    quality = 10 ** (rng.standard_normal(7) * rng.choice([0, 0.3, 2, 10, 60]))
    size = rng.choice([None, 2, 3])
    include, exclude = np.split(rng.permutation(7)[: rng.integers(4)], [rng.integers(3)])
    if as_matrix:
        dpp = DPP.of_matrix(features @ features.T, quality=quality)
    else:
        dpp = DPP.of_features(features, Kernel("linear"), quality=quality)
    exact = exact_law(features, np.log(quality), size, include, exclude)
    law = dpp.law(size, include=include, exclude=exclude)
    if exact is None:
        with pytest.raises((RankError, ImpossibleConditionError)):
            law.inclusion_probabilities()
    else:
        assert_matches(law, exact, 7)


@pytest.mark.parametrize("size", [None, 3])
def test_tiny_probabilities_keep_their_digits(size):
    features, quality = np.random.default_rng(0).standard_normal((6, 6)), np.array([1, 1e15, 2, 1e-15, 0.5, 1e-40])
    law = DPP.of_features(features, Kernel("linear"), quality=quality).law(size)
    assert_matches(law, exact_law(features, np.log(quality), size), 6, atol=0)


@pytest.mark.parametrize("diversity", [1, 0.2, 0.01, 1e-4, 1e-12])
@pytest.mark.parametrize("size", [None, 3])
def test_scores_at_any_diversity(diversity, size):
    rng = np.random.default_rng(1)
    features, scores = rng.standard_normal((7, 5)), np.array([0.9, 0.5, 0.5, 0.5, 0.5, 0.2, 0.1])
    law = DPP.of_features(features, Kernel("linear"), scores=scores, diversity=diversity).law(size)
    assert_matches(law, exact_law(features, standardise(scores) * (1 - diversity) / (2 * diversity), size), 7)


@pytest.mark.parametrize("seed", range(40))
def test_scored_laws_match_the_full_decomposition(seed):
    rng = np.random.default_rng(seed)
    features, scores = rng.standard_normal((60, rng.choice([8, 40, 90]))) + 1, rng.exponential(size=60)
    features[rng.integers(60)] = features[np.argmax(scores)]
    scores[: rng.integers(3)] = scores.max() + 30
    kernel, diversity = Kernel(rng.choice(["cosine", "linear", "gaussian"])), rng.choice([0.05, 0.2, 0.7])
    quality = np.exp(np.minimum(standardise(scores) * (1 - diversity) / (2 * diversity), 700))
    sizes = {"size": 6} if seed % 3 else {"expected_size": 6}
    dpps = (
        DPP.of_features(features, kernel, scores=scores, diversity=diversity),
        DPP.of_features(features, kernel, quality=quality),
    )
    quick, full = (dpp.law(**sizes, include=[10, 11][: seed % 4]) for dpp in dpps)
    np.testing.assert_allclose(quick.inclusion_probabilities(), full.inclusion_probabilities(), rtol=1e-6, atol=1e-14)
    samples = full.sample(3, rng=0)
    np.testing.assert_allclose(quick.log_probabilities(samples), full.log_probabilities(samples), atol=1e-6)
    pairs = [sample[-2:] for sample in samples]
    np.testing.assert_allclose(quick.subset_probabilities(pairs), full.subset_probabilities(pairs), rtol=1e-6)


def test_boosts_and_masks_act_as_include_and_exclude():
    rng = np.random.default_rng(2)
    features, scores = rng.standard_normal((60, 40)), rng.random(60)
    scores[[3, 4, 5]] = 1e30, -1e9, -1e9
    wild = DPP.of_features(features, scores=scores).law(5).inclusion_probabilities()
    quality = np.exp(2 * np.where(np.abs(scores) > 1, 0, standardise(scores)))
    tame = DPP.of_features(features, quality=quality).law(5, include=[3], exclude=[4, 5]).inclusion_probabilities()
    np.testing.assert_allclose(wild, tame, rtol=1e-7, atol=1e-300)


@pytest.mark.parametrize("eigenvalues", [(1, 1, 1), (1, 0.7, 0.4, 0.1), (0.9, 0.5, 0.5, 0.2, 0.1)])
@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize(("include", "exclude"), [((), ()), ((0,), ()), ((), (1, 2)), ((3, 4), (5,))])
@pytest.mark.parametrize("quality", [None, (1, 2, 0.5, 3, 1, 0.1)])
def test_marginal_kernels(eigenvalues, size, include, exclude, quality):
    vectors = np.linalg.qr(np.random.default_rng(3).standard_normal((6, len(eigenvalues))))[0]
    kernel = (vectors * eigenvalues) @ vectors.T
    weights = {}
    for subset in enumerate_law(np.eye(6), size, include, exclude):
        chance = abs(np.linalg.det(kernel - np.diag([i not in subset for i in range(6)])))
        weights[subset] = (chance > 1e-13) * chance * np.prod(np.array(quality or [1] * 6)[list(subset)]) ** 2
    exact = {subset: weight / sum(weights.values()) for subset, weight in weights.items()}
    assert_matches(
        DPP.of_marginal_kernel(kernel, quality=quality).law(size, include=include, exclude=exclude), exact, 6
    )


def test_a_marginal_kernel_refuses_what_it_never_draws():
    dpp = DPP.of_marginal_kernel([[1, 0, 0], [0, 1, 0], [0, 0, 0.5]])
    with pytest.raises(ImpossibleConditionError):
        dpp.sample(exclude=[0])
    with pytest.raises(InvalidInputError, match="every sample"):
        dpp.sample(1)
    with pytest.raises(InvalidInputError, match="eigenvalues in"):
        DPP.of_marginal_kernel([[2, 0], [0, 0.5]])


def test_the_tutorials_determinants():
    for (a, b, c), det in [((0.01, 0.70, 0.06), 0.51), ((0.95, 0.89, 0.97), 0.005)]:
        whole, empty = DPP.of_matrix([[1, a, b], [a, 1, c], [b, c, 1]]).law().log_probabilities([[0, 1, 2], []])
        assert np.exp(whole - empty) == pytest.approx(det, rel=0.06 if det < 0.01 else 0.01)


def test_the_tutorials_marginal_kernel():
    law = DPP.of_matrix(TUTORIAL).law()
    singles = law.inclusion_probabilities()
    pairs = law.subset_probabilities([[0, j] for j in range(1, 5)])
    first_row = [singles[0], *np.sqrt(singles[0] * singles[1:] - pairs)]
    np.testing.assert_allclose(first_row, [0.328, 0.246, 0.075, 0.053, 0.042], atol=1.5e-3)
    assert "eigenvalue" in next(iter(law.notes))


@pytest.mark.parametrize("scale", [1e-150, 1, 1e150])
@pytest.mark.parametrize("expected_size", [0, 0.3, 2, 4.5, 6])
def test_rescaling_to_an_expected_size(scale, expected_size):
    features = np.random.default_rng(4).standard_normal((6, 8))
    matrix = features @ features.T
    law = DPP.of_matrix(matrix * scale).law(expected_size=expected_size)
    assert law.inclusion_probabilities().sum() == pytest.approx(expected_size, abs=1e-10)
    if 0 < expected_size < 6:
        alpha = np.exp(np.subtract(*law.log_probabilities([[0], []]))) / matrix[0, 0]
        assert_matches(law, enumerate_law(alpha * matrix), 6)


def test_included_items_count_towards_an_expected_size():
    law = DPP.of_features(np.random.default_rng(5).random((30, 3))).law(expected_size=4, include=[1, 2], exclude=[3])
    assert law.inclusion_probabilities().sum() == pytest.approx(4)


def test_saddlepoint_is_the_dpp_of_that_expected_size_and_is_close():
    dpp = DPP.of_features(np.random.default_rng(6).standard_normal((200, 40)))
    approximate = dpp.law(15).inclusion_probabilities(saddlepoint=True)
    np.testing.assert_allclose(approximate, dpp.law(expected_size=15).inclusion_probabilities())
    assert 1e-7 < np.abs(approximate - dpp.law(15).inclusion_probabilities()).max() < 1e-2


@pytest.mark.parametrize(("kind", "size"), [("linear", 60), ("cosine", 60), ("laplacian", 125)])
def test_log_probabilities_of_large_and_of_many_subsets(kind, size):
    rng = np.random.default_rng(size)
    law = DPP.of_features(rng.standard_normal((130, 300)), Kernel(kind)).law()
    similarity, items = law.target.similarity, np.arange(130)
    roots = np.exp(similarity.log_diagonal() / 2)
    matrix = similarity.correlations(items, items) * roots * roots[:, None]
    subsets = [rng.choice(130, count, replace=False) for count in [size, *rng.integers(5, size=1200), size]]
    log_dets = np.array([np.linalg.slogdet(matrix[np.ix_(subset, subset)])[1] for subset in subsets])
    np.testing.assert_allclose(law.log_probabilities(subsets), log_dets - np.linalg.slogdet(matrix + np.eye(130))[1])


def test_large_sizes_neither_overflow_nor_underflow():
    """With weights 1 and 4, the number of heavy items is a noncentral hypergeometric variable."""
    from scipy.stats import nchypergeom_fisher

    heavy = nchypergeom_fisher(800, 400, 300, 4)
    law = DPP.of_matrix(np.diag(np.tile([1e-200, 4e-200], 400))).law(300)
    assert law.inclusion_probabilities()[1] == pytest.approx(heavy.mean() / 400, rel=1e-9)
    both = (heavy.var() + heavy.mean() ** 2 - heavy.mean()) / (400 * 399)
    assert law.subset_probabilities([[1, 3]])[0] == pytest.approx(both, rel=1e-7)
    counts = [np.count_nonzero(sample % 2) for sample in law.sample(20, rng=0)]
    assert abs(np.mean(counts) - heavy.mean()) < 4 * heavy.std() / np.sqrt(20)


@pytest.mark.parametrize("unit", [1, 2.0**30])
def test_a_timestamp_column_does_not_hide_the_others(unit):
    features = np.column_stack([unit * (1.75e9 + 60 * np.arange(7)), np.random.default_rng(7).random((7, 2))])
    assert_matches(DPP.of_features(features, Kernel("linear")).law(3), exact_law(features, np.zeros(7), 3), 7)


@pytest.mark.parametrize("kind", ["gaussian", "laplacian", "matern32", "matern52", "jaccard", "polynomial", "cosine"])
def test_every_kernel_gives_the_law_of_its_matrix(kind):
    features, quality = np.random.default_rng(8).random((7, 4)), np.linspace(0.5, 3, 7)
    law = DPP.of_features(features, Kernel(kind), quality=quality).law(3)
    similarity, items = law.target.similarity, np.arange(7)
    weights = quality * np.exp(similarity.log_diagonal() / 2)
    exact = enumerate_law(similarity.correlations(items, items) * weights * weights[:, None], 3)
    np.testing.assert_allclose(law.inclusion_probabilities(), marginals(exact, 7), rtol=1e-9)


@pytest.mark.parametrize("scale", [2.0**-1070, 2.0**1021])
def test_cosine_ignores_the_length_of_a_row_at_the_ends_of_the_float_range(scale):
    features = np.random.default_rng(9).integers(4, 8, (7, 4)).astype(float)
    expected = DPP.of_features(features, Kernel("cosine")).law(3).inclusion_probabilities()
    features[0] *= scale
    np.testing.assert_allclose(DPP.of_features(features, Kernel("cosine")).law(3).inclusion_probabilities(), expected)


def test_a_kernel_too_flat_to_resolve_is_refused():
    points = np.array([0, 1, 2, 3.5, 5, 8, 9.0])[:, None]
    for bandwidth, size in [(1e5, 5), (1e9, 3)]:
        with pytest.raises(RankError, match="bandwidth"):
            DPP.of_features(points, Kernel("gaussian", bandwidth)).sample(size)


def test_the_default_bandwidth_is_halved_until_the_size_fits():
    points = np.repeat(np.linspace(0, 1, 60), 2)[:, None]
    dpp = DPP.of_features(points)
    halvings = [np.log2(dpp.law().kernel.bandwidth / dpp.law(size).kernel.bandwidth) for size in (2, 20, 60)]
    assert halvings == sorted(np.round(halvings)) and halvings[0] == 0 < halvings[1]
    assert dpp.law(20).target.whole_spectrum.rank >= 40
    np.testing.assert_allclose(dpp.law(60).inclusion_probabilities(), 0.5, rtol=1e-5)
    with pytest.raises(RankError, match="rank of 60"):
        dpp.sample(61)


@pytest.mark.parametrize(
    ("columns", "rank", "sizes"), [(32, 32, {"size": 50}), (40, 20, {"size": 25}), (40, 20, {"expected_size": 25})]
)
def test_auto_leaves_cosine_for_a_size_above_its_rank(columns, rank, sizes):
    rng = np.random.default_rng(10)
    features = rng.standard_normal((200, rank)) @ rng.standard_normal((rank, columns))
    asked = DPP.of_features(features, Kernel("gaussian")).law(**sizes)
    drawing, reading = (DPP.of_features(features).law(**sizes) for _ in range(2))
    assert drawing.sample(rng=1)[0].tolist() == asked.sample(rng=1)[0].tolist()
    np.testing.assert_array_equal(reading.inclusion_probabilities(), asked.inclusion_probabilities())
    assert drawing.kernel == reading.kernel == asked.kernel and "gaussian kernel was used" in drawing.notes[0]
    assert DPP.of_features(features).law(rank).ensemble.spectrum.rank == rank
    with pytest.raises(RankError, match=f"rank of {rank}"):
        DPP.of_features(features, Kernel("cosine")).law(**sizes).sample()


def test_a_law_is_not_exact_once_it_has_drawn_a_sample_of_probability_zero():
    law = DPP.of_features([[0.0], [0.0], [1.0]]).law(2)
    assert np.isfinite(law.propensities(law.sample(5, rng=0))[0]).all() and law.exact
    assert law.propensities([np.array([0, 1])])[0] == [-np.inf] and not law.exact
