import numpy as np
import pytest

from dppserve.errors import InvalidInputError
from dppserve.kernels import Kernel, Similarity
from dppserve.reranking import Cap, Labels, rerank
from dppserve.reranking.novelty import ROW_BYTES
from tests.rerank_oracle import greedy, similarity_matrix, z_scores

COSINE = Kernel("cosine")


def hits(seed=0, n=60, dimension=40):
    """Clustered embeddings, as search hits are, and their scores."""
    rng = np.random.default_rng(seed)
    centres = rng.standard_normal((6, dimension))
    features = centres[rng.integers(0, 6, n)] + 0.4 * rng.standard_normal((n, dimension))
    return features, features @ centres[0] + 5 * rng.standard_normal(n)


def order(*arguments, **controls):
    return rerank(*arguments, **controls).indices.tolist()


@pytest.mark.parametrize("seed", range(10))
def test_the_default_gives_the_list_that_pyversity_does(seed):
    pyversity = pytest.importorskip("pyversity")
    features, scores = hits(seed, n=200)
    assert order(features, scores, 20) == pyversity.diversify(features, scores, 20, strategy="dpp").indices.tolist()


@pytest.mark.parametrize(
    ("dtype", "exponents"), [(np.float32, [-135, -70, -42, 0, 46, 70, 117]), (np.float64, [-1060, -520, 0, 520, 1014])]
)
@pytest.mark.parametrize("window", [None, 3])
def test_cosine_ignores_each_rows_scale(dtype, exponents, window):
    features, scores = hits()
    features = np.round(features * 100)
    scales = 2.0 ** np.random.default_rng(0).choice(exponents, (len(features), 1))
    plain = rerank(features, scores, 30, 0.9, window=window)
    scaled = rerank((features * scales).astype(dtype), scores, 30, 0.9, window=window)
    assert scaled.indices.tolist() == plain.indices.tolist()
    np.testing.assert_allclose(scaled.novelty, plain.novelty, rtol=1e-9)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_linear_ignores_a_common_scale(scale):
    features, scores = hits()
    result = rerank(features * scale, scores, kernel=Kernel("linear"))
    assert result.indices.tolist() == order(features, scores, kernel=Kernel("linear"))
    assert np.isfinite(result.novelty).all()
    assert any("too large" in note for note in result.notes) == (scale > 1)


def test_differences_below_float32_rounding_decide_as_in_float64():
    rng = np.random.default_rng(0)
    features = (np.repeat(rng.standard_normal((8, 300)), 12, axis=0) + 3e-5 * rng.random((96, 300))).astype(np.float32)
    scores = rng.random(96)
    assert order(features, scores, 8, 1) == greedy(similarity_matrix(features, "cosine"), scores, 8, 1)[0]


def test_zero_vectors_come_last_by_score():
    features, scores = hits(n=12, dimension=3)
    features[[2, 7]], scores[[2, 7]] = 0, [100, 200]
    assert order(features, scores, 12, kernel=COSINE)[-2:] == [7, 2]
    assert order(features, scores, 2, 0, kernel=COSINE) == [7, 2]


@pytest.mark.parametrize("diversity", [1e-300, 1e-17])
def test_the_least_diversity_still_makes_copies_wait(diversity):
    features, scores = hits()
    best = np.argsort(-scores)
    features[best[1]] = features[best[0]]
    assert order(features, scores, 10, diversity) == [best[0], *best[2:11]]


@pytest.mark.parametrize("n", [5, 8, 19, 100])
@pytest.mark.parametrize("diversity", [0.5, 1])
def test_boosts_and_masks_leave_the_rest_as_pinning_and_removing_would(n, diversity):
    features, scores = hits(n=n, dimension=6)
    for n_boosted, n_masked in [(1, 0), (n // 4, 0), (0, n - 3), (n // 4, n // 4)]:
        n_rest = n - n_boosted - n_masked
        changed = scores + np.repeat([0, 1e5, -1e9], [n_rest, n_boosted, n_masked])
        found = order(features, changed, n, diversity, kernel=COSINE)[: n - n_masked]
        pinned = order(
            features[: n - n_masked], scores[:n_rest], n, diversity, kernel=COSINE, include=found[:n_boosted]
        )
        assert found == pinned


def test_missing_items_keep_their_places_and_their_share():
    features, scores = hits(n=200)
    ranked = np.argsort(-scores)
    positions = np.arange(200)
    positions[ranked[5::10]] = -1
    page = rerank(Similarity.of_features(features).take(positions), scores, 30).indices
    assert np.flatnonzero(positions[page] < 0).tolist() == [5, 15, 25]
    assert page[[5, 15, 25]].tolist() == ranked[[5, 15, 25]].tolist()


@pytest.mark.parametrize("n_shown", [0, 20, 100])
def test_copies_come_after_everything_else_in_any_round(n_shown):
    originals = np.random.default_rng(0).standard_normal((150, 16))
    features, scores = np.vstack([originals, 2 * originals]), np.tile(np.linspace(1, 0, 150), 2)
    found = rerank(features, scores, 300, kernel=COSINE, shown=range(n_shown)).indices
    assert sorted(found[: 150 - n_shown] % 150) == list(range(n_shown, 150))


@pytest.mark.parametrize("size", [5, 10, 20])
def test_min_relevance_counts_the_few_high_scores_of_a_cross_encoder(size):
    features, _ = hits(n=500)
    rng = np.random.default_rng(0)
    features[:10] = features[0] + 0.02 * rng.standard_normal((10, 40))
    scores = np.concatenate([rng.uniform(0.88, 0.92, 10), rng.uniform(0, 0.001, 490)])
    result = rerank(features, scores, size, min_relevance=0.95, with_metrics=True)
    kept = scores[result.indices].sum() / np.sort(scores)[-size:].sum()
    assert 0.95 <= result.metrics.reranked.relevance_kept <= kept + 1e-4


def test_distances_and_ranks_are_scores_too():
    features, scores = hits()
    assert order(features, 7 - scores, score_type="distance") == order(features, scores)
    assert order(features, None, score_type="rank") == order(features, 1 / np.arange(61, 121))


def test_a_long_history_keeps_its_latest_items():
    features = np.random.default_rng(0).standard_normal((21, 4))
    features[0] = features[-1] + 1e-2
    result = rerank(features, [3, 2.9, 1], 1, kernel=COSINE, shown=range(3, 21))
    assert "4 new round" in result.notes[0]
    assert result.indices.tolist() == order(features[[0, 1, 2, 19, 20]], [3, 2.9, 1], 1, kernel=COSINE, shown=[3, 4])
    assert result.indices.tolist() != [0]


def test_items_beyond_the_memory_for_rows_are_measured_afresh():
    rng = np.random.default_rng(0)
    n, size = ROW_BYTES // (8 * 400) + 20_000, 400
    features, scores, kernel = rng.standard_normal((n, 3)), rng.random(n), Kernel("gaussian", 2.0)
    cap = Cap(np.zeros(n, int).tolist(), 8)
    assert order(features, scores, size, 1, kernel=kernel, caps=[cap]) == order(features, scores, 8, 1, kernel=kernel)


@pytest.mark.parametrize("share", [0, 0.7, 0.9, 0.99, 1])
def test_min_relevance_takes_the_largest_diversity_that_keeps_the_share(share):
    features, scores = hits(3)
    scores[[4, 9]] = -1e9, 1e9
    main = z_scores(scores)[1] == 0
    worth = np.where(main, scores - scores[main].min(), 0)
    controls = {"exclude": [int(np.argsort(scores)[-2])], "caps": [Cap(np.arange(60) % 5, 3)]}
    lists = [order(features, scores, 10, step / 20, **controls) for step in range(21)]
    step = max(step for step in range(21) if worth[lists[step]].sum() >= (share - 1e-12) * worth[lists[0]].sum())
    result = rerank(features, scores, min_relevance=share, **controls)
    assert (result.diversity, result.indices.tolist()) == (step / 20, lists[step])


@pytest.mark.parametrize("size", [2, 10, 300])
def test_metrics_describe_both_lists(size):
    features, scores = hits(n=400)
    result = rerank(features, scores, size, with_metrics=True)
    plain = np.argsort(-scores)[:size]
    for items, metrics in [(result.indices, result.metrics.reranked), (plain, result.metrics.score_order)]:
        distances = 1 - similarity_matrix(features[items], "cosine")[np.triu_indices(size, 1)]
        kept = (scores[items] - scores.min()).sum() / (scores[plain] - scores.min()).sum()
        found = [metrics.mean_distance, metrics.least_distance, metrics.relevance_kept]
        assert found == pytest.approx([distances.mean(), distances.min(), kept])


@pytest.mark.parametrize(
    ("controls", "length", "words"),
    [
        ({"caps": [Cap(["a"] * 60, 2)]}, 2, "caps allow only 2"),
        ({"caps": [Cap([["a", "a"]] * 60, 2)], "include": [0, 1, 2]}, 3, "break a cap"),
        ({"include": [5, 6], "shown": [5]}, 10, "not returned again"),
        ({"include": range(12)}, 10, "last 2 are left out"),
        ({"size": 50}, 50, "new round"),
        ({"scores": np.arange(60)}, 10, "set score_type to distance"),
        ({"scores": -np.arange(60), "score_type": "distance"}, 10, "leave score_type out"),
    ],
)
def test_nothing_is_dropped_in_silence(controls, length, words):
    result = rerank(**dict(zip(("features", "scores"), hits(), strict=True)) | controls)
    assert len(result.indices) == length
    assert any(words in note for note in result.notes)


def test_an_ordinary_list_has_no_notes():
    assert rerank(*hits(n=8), caps=[Cap(range(8), 1)], exclude=[1], shown=[2]).notes == ()


@pytest.mark.parametrize(
    ("controls", "words"),
    [
        ({"features": np.where(np.arange(2400).reshape(60, 40) == 2399, np.nan, 1)}, "row 59, column 39"),
        ({"scores": [np.inf] * 60}, "finite"),
        ({"scores": [1.0] * 59}, "59 numbers"),
        ({"scores": [1.0] * 61}, "61 numbers"),
        ({"score_type": "rank"}, "leave scores out"),
        ({"scores": None, "score_type": "distance"}, "needs scores"),
        ({"score_type": "cost"}, "similarity, distance or rank"),
        ({"size": -1}, "size"),
        ({"size": 2.5}, "size"),
        ({"diversity": np.nan}, "diversity"),
        ({"diversity": 0, "min_relevance": 0.5}, "not both"),
        ({"window": -1}, "window"),
        ({"include": [60]}, "include holds 60"),
        ({"shown": [-2]}, "shown holds -2"),
        ({"include": [1], "exclude": [1]}, "both hold 1"),
        ({"quality": [-1] * 60}, "quality"),
        ({"caps": [Cap(Labels(np.arange(61), np.arange(9)), 1)]}, "offsets holds 10"),
        ({"caps": [Cap(["a"], 1)]}, "labels for 1 items"),
        ({"caps": [Cap(["a"] * 60, 1, 0)]}, "window of 1 or more"),
    ],
)
def test_bad_input_is_refused_by_name(controls, words):
    features, scores = hits()
    with pytest.raises(InvalidInputError, match=words):
        rerank(**{"features": features, "scores": scores} | controls)
