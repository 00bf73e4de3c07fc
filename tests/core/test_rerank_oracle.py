"""The compiled pass against plain determinants, with all controls drawn at random together."""

import numpy as np
import pytest

from dppserve.kernels import Kernel, Similarity
from dppserve.reranking import Cap, rerank
from tests.rerank_oracle import greedy, similarity_matrix

KINDS = ["cosine", "linear", "gaussian", "laplacian", "matern32", "matern52", "polynomial", "jaccard", "matrix"]


def random_items(rng, kind, n):
    """Items with exact copies and zero vectors among them, as a `Similarity` and as the whole matrix."""
    dimension = int(rng.choice([2, 3] if kind == "polynomial" else [3, 5, 12]))
    x = rng.standard_normal((n, dimension))
    if kind == "jaccard":
        x = (rng.random((n, 8)) < 0.4).astype(float)
    if kind in ("cosine", "linear", "matrix") and rng.random() < 0.3:
        x = x[:, :2] @ rng.standard_normal((2, dimension))
    x = x.astype(np.float32) if rng.random() < 0.5 and kind not in ("linear", "matrix") else x
    for _ in range(rng.integers(0, 5)):
        x[rng.integers(n)] = x[rng.integers(n)]
    x[rng.random(n) < 0.04] = 0
    if kind == "matrix":
        matrix = similarity_matrix(x, "linear")
        return Similarity.of_matrix(matrix), matrix.copy()
    bandwidth = 1.5 if kind in ("gaussian", "laplacian", "matern32", "matern52") else None
    return Similarity.of_features(x, Kernel(kind, bandwidth)), similarity_matrix(x, kind, bandwidth)


def random_query(rng, kind):
    def sometimes(value, otherwise=None):
        return value if rng.random() < 0.5 else otherwise

    n, n_outside = int(rng.choice([3, 9, 22, 40])), int(rng.choice([0, 0, 2, 7]))
    similarity, matrix = random_items(rng, kind, n + n_outside)
    scores = rng.random(n) if rng.random() < 0.7 else rng.integers(0, 3, n).astype(float)
    scores[rng.random(n) < 0.03] = rng.choice([-1e9, 1e9]) * (n > 3)
    order = rng.permutation(n).tolist()
    include, exclude = sometimes(order[: min(2, n - 1)], []), sometimes(order[n - n // 4 :], [])
    shown = [*sometimes(rng.integers(-1, n, rng.integers(1, 9)).tolist(), []), *range(n + 1, n + n_outside)]
    missing = sometimes([item for item in range(n) if rng.random() < 0.15], [])
    similarity = similarity.take(np.where(np.isin(np.arange(n + n_outside), missing), -1, np.arange(n + n_outside)))
    matrix[missing] = matrix[:, missing] = 0
    matrix[missing, missing] = 1
    caps = []
    for _ in range(rng.choice([0, 0, 1, 2])):
        values = [set(rng.integers(0, 4, rng.choice([0, 1, 1, 1, 2])).tolist()) for _ in range(n + n_outside)]
        caps.append((values, int(rng.integers(1, 4)), sometimes(int(rng.integers(1, 6)))))
    controls = {
        "size": int(rng.integers(0, 16)),
        "diversity": float(rng.choice([0, 0.1, 0.5, 0.5, 0.9, 1])),
        "quality": sometimes(rng.random(n + n_outside) * (rng.random(n + n_outside) < 0.9)),
        "include": include + [n] * (n_outside > 0),
        "exclude": exclude,
        "shown": rng.permutation(shown).astype(int).tolist(),
        "window": sometimes(int(rng.integers(0, 7))),
    }
    return similarity, matrix, scores, controls, caps


@pytest.mark.parametrize("kind", KINDS)
def test_all_controls_together_match_determinants(kind):
    for seed in range(60):
        similarity, matrix, scores, controls, caps = random_query(
            np.random.default_rng([seed, KINDS.index(kind)]), kind
        )
        result = rerank(similarity, scores, caps=[Cap(*cap) for cap in caps], **controls)
        items, novelties = greedy(
            matrix, scores, caps=caps, missing=np.flatnonzero(similarity.form.rows < 0), **controls
        )
        assert result.indices.tolist() == items, seed
        np.testing.assert_allclose(result.novelty, novelties, rtol=1e-6, atol=1e-7 * matrix.max(), err_msg=str(seed))


@pytest.mark.parametrize("kind", KINDS)
def test_pages_continue_the_very_same_list(kind):
    for seed in range(150):
        rng = np.random.default_rng([seed, 1, KINDS.index(kind)])
        similarity, _, scores, controls, caps = random_query(rng, kind)
        controls["caps"] = [Cap(values, most, span or 4) for values, most, span in caps]
        whole = rerank(similarity, scores, **controls | {"size": 50})
        pages, novelties = [], []
        for _ in range(50):
            step = {"size": int(rng.integers(1, 6)), "shown": controls["shown"] + pages}
            page = rerank(similarity, scores, **controls | step)
            if not len(page.indices):
                break
            pages, novelties = pages + page.indices.tolist(), [*novelties, *page.novelty]
        assert pages == whole.indices.tolist(), seed
        np.testing.assert_allclose(novelties, whole.novelty, rtol=1e-6, atol=1e-7, err_msg=str(seed))


@pytest.mark.parametrize("window", [None, 5])
def test_many_blocks_of_unsorted_candidates_match_determinants(window):
    rng = np.random.default_rng(0)
    x, scores = rng.standard_normal((300, 40)), rng.random(300)
    for diversity in (0.5, 0.95, 1):
        expected = greedy(similarity_matrix(x, "cosine"), scores, 12, diversity, window=window)[0]
        assert rerank(x, scores, 12, diversity, window=window).indices.tolist() == expected


def test_a_window_does_not_drift_over_a_long_list():
    rng = np.random.default_rng(1)
    x, scores = rng.standard_normal((3000, 8)), rng.random(3000)
    result = rerank(x, scores, 2500, kernel=Kernel("cosine"), window=6)
    last = similarity_matrix(x[result.indices[-7:]], "cosine")
    assert result.novelty[-1] == pytest.approx(np.linalg.det(last) / np.linalg.det(last[:6, :6]), rel=1e-9)


@pytest.mark.parametrize("n", [31, 32, 33, 1023, 1024, 1025, 2100])
def test_the_ends_of_blocks_and_of_groups_of_blocks_are_reached(n):
    rng = np.random.default_rng(n)
    x, scores = rng.standard_normal((n, 20)).astype(np.float32), rng.random(n)
    scores[[0, n // 2, n - 2, n - 1]] += 0.5
    for diversity in (0, 0.5, 1):
        expected = greedy(similarity_matrix(x, "cosine"), scores, 6, diversity)[0]
        assert rerank(x, scores, 6, diversity, kernel=Kernel("cosine")).indices.tolist() == expected


def test_items_unlike_all_others_keep_their_order_under_the_screen():
    scores = np.random.default_rng(0).permutation(70).astype(float)
    assert rerank(np.eye(70, dtype=np.float32), scores, 70, 1).indices.tolist() == np.argsort(-scores).tolist()
