"""The compiled pass against the plain oracle, with all controls drawn at random together."""

import numpy as np
import pytest

from dppserve.kernels import Kernel, Similarity
from dppserve.reranking import Blend, Cap, Quota, Slot, rerank
from tests.rerank_oracle import Oracle, blended, greedy, similarity_matrix

KINDS = ["cosine", "linear", "gaussian", "laplacian", "matern32", "matern52", "polynomial", "jaccard", "matrix"]
STRATEGIES = ["dpp", "coverage", "mmr"]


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


def random_query(rng, kind, *, plain=False):
    """(similarity, the oracle's matrix, scores, controls). A `plain` query has no rule about one answer alone."""

    def sometimes(value, otherwise=None, chance=0.5):
        return value if rng.random() < chance else otherwise

    def labels():
        return [set(rng.integers(0, 4, rng.choice([0, 1, 1, 1, 2])).tolist()) for _ in range(n + n_outside)]

    has_quotas = not plain and rng.random() < 0.4
    n, n_outside = int(rng.choice([3, 9, 12] if has_quotas else [3, 9, 22, 40])), int(rng.choice([0, 0, 2, 7]))
    similarity, matrix = random_items(rng, kind, n + n_outside)
    scores = rng.random(n) if rng.random() < 0.7 else rng.integers(0, 3, n).astype(float)
    scores[rng.permutation(n)[: sometimes(n // 9, 0)]] = rng.choice([-1e9, 1e9])
    order = rng.permutation(n).tolist()
    include, exclude = sometimes(order[: min(2, n - 1)], []), sometimes(order[n - n // 4 :], [])
    shown = [*sometimes(rng.integers(-1, n, rng.integers(1, 9)).tolist(), []), *range(n + 1, n + n_outside)]
    missing = sometimes([item for item in range(n) if rng.random() < 0.15], [])
    similarity = similarity.take(np.where(np.isin(np.arange(n + n_outside), missing), -1, np.arange(n + n_outside)))
    matrix[missing] = matrix[:, missing] = 0
    matrix[missing, missing] = 1
    caps = []
    for _ in range(rng.choice([0, 1, 1, 2])):
        span = None if has_quotas else sometimes(int(rng.integers(1, 6)), chance=1 if plain else 0.5)
        caps.append(Cap(labels(), int(rng.integers(1, 4)), span, sometimes(1, chance=0.3), rng.random() < 0.3))
    size = int(rng.integers(0, 7 if has_quotas else 16))
    slots = [Slot(*slot) for slot in zip(order[1:3], rng.permutation(min(n, 8)).tolist(), strict=False)]
    controls = {
        "size": size,
        "diversity": float(rng.choice([0, 0.1, 0.5, 0.5, 0.9, 1])),
        "quality": sometimes(rng.random(n + n_outside) * (rng.random(n + n_outside) < 0.9)),
        "boosts": sometimes(rng.choice([0, 0, 0, -1.5, 2], n), np.zeros(n), 0.3),
        "include": include + [n] * (n_outside > 0),
        "slots": [] if plain else sometimes(slots, []),
        "exclude": exclude,
        "shown": rng.permutation(shown).astype(int).tolist(),
        "window": sometimes(int(rng.integers(0, 7))),
        "max_similarity": sometimes(float(rng.uniform(0.5, 0.999)), chance=0.3),
        "caps": caps,
        "quotas": [Quota(labels(), 2, int(rng.integers(1, 4))) for _ in range(has_quotas * rng.integers(1, 3))],
        "blend": sometimes([Blend(labels(), 0.3), Blend(labels(), 0.25)], [], 0.3),
    }
    return similarity, blended(matrix, controls["blend"], missing), scores, controls


def oracle_of(similarity, matrix, scores, controls):
    controls = {name: value for name, value in controls.items() if name != "blend"}
    return Oracle(matrix, scores, missing=np.flatnonzero(similarity.form.rows < 0).tolist(), **controls)


def cases(strategy, count, **options):
    for seed in range(count):
        query = random_query(np.random.default_rng([seed, STRATEGIES.index(strategy)]), KINDS[seed % 9], **options)
        query[3]["strategy"] = strategy
        yield seed, *query


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_all_controls_together_match_the_oracle(strategy):
    for seed, similarity, matrix, scores, controls in cases(strategy, 450):
        result = rerank(similarity, scores, **controls)
        items, novelties, _ = oracle_of(similarity, matrix, scores, controls).fill()
        assert result.indices.tolist() == items, seed
        np.testing.assert_allclose(result.novelty, novelties, rtol=1e-6, atol=1e-7 * matrix.max(), err_msg=str(seed))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_drawn_lists_have_the_probabilities_of_the_oracle(strategy):
    for seed, similarity, matrix, scores, controls in cases(strategy, 200):
        result = rerank(similarity, scores, **controls, temperature=0.7, rng=seed)
        items, _, chances = oracle_of(similarity, matrix, scores, controls).fill(0.7, result.indices.tolist())
        assert result.indices.tolist() == items, seed
        np.testing.assert_allclose(result.probability, chances, rtol=1e-3, atol=1e-21, err_msg=str(seed))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_pages_continue_the_very_same_list(strategy):
    for seed, similarity, _, scores, controls in cases(strategy, 600, plain=True):
        whole, rng = rerank(similarity, scores, **controls | {"size": 50}), np.random.default_rng(seed)
        pages, novelties = [], []
        for _ in range(50):
            step = {"size": int(rng.integers(1, 6)), "shown": controls["shown"] + pages}
            page = rerank(similarity, scores, **controls | step)
            if not len(page.indices):
                break
            pages, novelties = pages + page.indices.tolist(), [*novelties, *page.novelty]
        assert pages == whole.indices.tolist(), seed
        np.testing.assert_allclose(novelties, whole.novelty, rtol=1e-6, atol=1e-7, err_msg=str(seed))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [20, 60, 260])
def test_coverage_matches_the_oracle_on_every_kind_of_score(n, dtype):
    rng, kinds = np.random.default_rng(n), set()
    for seed in range(8):
        centres = rng.standard_normal((8, 48))
        x = (centres[rng.integers(0, 8, n)] + 0.6 * rng.standard_normal((n, 48))).astype(dtype)
        scores = x @ centres[: 1 + seed % 3].sum(axis=0) if seed < 4 else rng.random(n)
        scores = scores if seed < 6 else rng.exponential(size=n) ** 1.5  # Far from the vectors, like BM25.
        blend = [Blend([{row % 3, 3 + row % 2} for row in range(n)], 0.1)] * (seed % 2)
        controls = {"strategy": "coverage", "window": 4 if seed % 3 == 2 else None, "shown": [3, 7][: seed % 4]}
        oracle = Oracle(blended(similarity_matrix(x, "cosine"), blend), scores, 12, 0.5, **controls)
        assert rerank(x, scores, 12, blend=blend, **controls).indices.tolist() == oracle.fill()[0]
        kinds.add("witnesses" if oracle.mean_weight else "company")
    assert kinds == {"witnesses"} | ({"company"} if n > 40 else set())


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


@pytest.mark.parametrize("n", [31, 32, 33, 1025])
def test_the_ends_of_blocks_are_reached(n):
    rng = np.random.default_rng(n)
    x, scores = rng.standard_normal((n, 20)).astype(np.float32), rng.random(n)
    scores[[0, n // 2, n - 2, n - 1]] += 0.5
    for diversity in (0, 0.5, 1):
        expected = greedy(similarity_matrix(x, "cosine"), scores, 6, diversity)[0]
        assert rerank(x, scores, 6, diversity, kernel=Kernel("cosine")).indices.tolist() == expected


def test_items_unlike_all_others_keep_their_order():
    scores = np.random.default_rng(0).permutation(70).astype(float)
    assert rerank(np.eye(70, dtype=np.float32), scores, 70, 1).indices.tolist() == np.argsort(-scores).tolist()
