"""`select`, against exhaustive search and distances computed apart."""

import tracemalloc
from itertools import combinations, product

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist
from sklearn.cluster import KMeans
from sklearn.preprocessing import PolynomialFeatures

from dppserve import InvalidInputError, Kernel, Similarity, Workspace
from dppserve.selection import representative, select, spread
from dppserve.selection.representative import greedy_medoids, swapped_medoids
from dppserve.selection.subset import Subset

GOALS = ["representative", "spread"]
KERNELS = ["cosine", "linear", "gaussian", "matern32", "laplacian", "jaccard", "polynomial"]
GRID = np.array(list(product([-1.0, 0.0, 1.0], repeat=5)))


def blobs(counts, dimension=3, apart=30, seed=0):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    centres = apart * rng.standard_normal((len(counts), dimension))
    return centres[labels] + rng.standard_normal((len(labels), dimension)), labels


@pytest.fixture
def small_limits(monkeypatch):
    """Sends a few hundred items down the routes of a few hundred thousand."""
    monkeypatch.setattr(representative, "CELL_ITEMS", 128)
    for name, value in {
        "MOST_NEW": 40,
        "MOST_JOINT": 60,
        "MOST_COORDINATES": 0,
        "SHORTLIST": 80,
        "CELL_ITEMS": 64,
    }.items():
        monkeypatch.setattr(spread, f"_{name}", value)


@pytest.mark.parametrize("size", [1, 2, 7])
def test_medoids_are_the_greedy_choice_and_then_no_swap_helps(size):
    rng = np.random.default_rng(size)
    table, ceilings = rng.random((40, 40), np.float32), 0.3 + rng.random(40, np.float32)

    def cost(chosen):
        return np.minimum(table[chosen].min(axis=0), ceilings).sum()

    wanted = []
    for _ in range(size):
        wanted.append(min(range(40), key=lambda item: cost([*wanted, item])))
    chosen, gains = greedy_medoids(table, ceilings, size)
    assert chosen.tolist() == wanted
    assert gains.sum() == pytest.approx(ceilings.sum() - cost(wanted), rel=1e-5)
    swapped = swapped_medoids(table, ceilings, np.arange(size))
    rivals = [cost([*np.delete(swapped, slot), item]) for slot in range(size) for item in range(40)]
    assert cost(swapped) <= min(rivals) + 1e-4


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_weights_and_distances_are_those_of_the_chosen_items(kernel):
    rng = np.random.default_rng(0)
    features, candidates, have = rng.random((300, 5)), rng.permutation(300)[:200], [3, 4, 5, 5]
    weights = rng.random(200)
    found = select(features, 12, have=have, weights=weights, candidates=candidates, kernel=Kernel(kernel), rng=0)
    centres = np.append(found.indices, have)
    if kernel in ("linear", "gaussian", "matern32"):
        distances = cdist(features[candidates], features[centres])
    else:
        distances = 1 - Similarity.of_features(features, Kernel(kernel)).correlations(candidates, centres)
    assert set(found.indices) <= set(candidates) - set(have)
    np.testing.assert_allclose(found.weights, np.bincount(distances.argmin(axis=1), weights)[:12])
    assert found.mean_distance == pytest.approx(np.average(distances.min(axis=1), weights=weights), rel=1e-4)
    assert found.mean_distance < 0.95 * found.uniform_mean_distance


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-200, 0), (1e200, 0), (1, 1e12)])
def test_every_cluster_gets_an_item_and_a_second_batch_goes_elsewhere(goal, scale, offset):
    features, labels = blobs([400, 100, 30, 5, 3, 1], apart=300)
    features = features * scale + offset
    kernel = Kernel("gaussian", 30 * scale)
    assert sorted(labels[select(features, 6, goal=goal, kernel=kernel, rng=0).indices]) == [0, 1, 2, 3, 4, 5]
    have = np.flatnonzero(labels < 2)[:50]
    assert sorted(labels[select(features, 4, goal=goal, have=have, kernel=kernel, rng=0).indices]) == [2, 3, 4, 5]


def test_clusters_far_apart_keep_their_inner_detail():
    near, labels = blobs([50] * 4, apart=100)
    chosen = select(np.vstack([near, near + 1e6]), 8, rng=0).indices
    assert sorted(np.append(labels, labels + 4)[chosen]) == list(range(8))


def test_weights_draw_the_choice():
    features, labels = blobs([200, 200])
    chosen = select(features, 10, weights=np.where(labels, 1, 1e-4), rng=0).indices
    assert labels[chosen].sum() >= 9
    assert 7 in select(features, 3, weights=np.where(np.arange(400) == 7, 1e4, 1), rng=0).indices


@pytest.mark.parametrize("size", [10, 60])
def test_a_pool_in_cells_matches_k_means(small_limits, size):
    features, labels = blobs([500] * 5 + [4], dimension=8)
    found = select(features, size, rng=0)
    nearest = cdist(KMeans(size, random_state=0).fit(features).cluster_centers_, features).argmin(axis=1)
    assert found.mean_distance < 1.03 * cdist(features, features[nearest]).min(axis=1).mean()
    assert len(set(labels[found.indices])) == 6
    assert np.array_equal(select(features, size, rng=0).indices, found.indices)


@pytest.mark.parametrize("goal", GOALS)
@pytest.mark.parametrize("seed", range(14))
def test_any_size_is_met_and_copies_come_last(small_limits, goal, seed):
    rng = np.random.default_rng(seed)
    distinct = rng.random((rng.integers(2, 300), rng.integers(2, 6))).astype(rng.choice(["f4", "f8"]))
    labels = rng.integers(len(distinct), size=2 * len(distinct))
    have = rng.integers(len(labels), size=rng.choice([0, 3, len(labels) // 4]))
    weights = rng.choice([None, 1]) and np.exp(rng.normal(0, 10, len(labels)))
    n_new, n_left = len(set(labels) - set(labels[have])), len(labels) - len(set(have))
    for size in {1, 1 + n_new // 10, 1 + n_new // 2, max(1, n_new - 1), n_new + 1, n_left + 1}:
        arguments = {"have": have, "weights": weights, "kernel": Kernel(KERNELS[seed % 7])}
        chosen = select(distinct[labels], size, goal=goal, rng=0, **arguments).indices
        assert len(set(chosen) - set(have)) == len(chosen) == min(size, n_left)
        assert len(set(labels[chosen[:n_new]]) - set(labels[have])) == min(size, n_new)


@pytest.mark.parametrize("goal", GOALS)
def test_zero_vectors_and_items_of_no_weight_come_after_copies(goal):
    features = np.vstack([np.zeros(40), np.eye(40)[[0, 1, 2, 2]]])
    found = select(features, 9, goal=goal, weights=[1, 0, 1, 1, 1])
    assert (sorted(found.indices[:2]), found.indices[2:].tolist()) == ([2, 3], [4, 0, 1])
    assert "only 5 items" in found.notes[-1]
    assert len(select(np.zeros((3, 40)), 2, goal=goal).indices) == 2
    assert len(select(np.ones((3, 2)), 2, goal=goal, have=[0, 1, 2]).indices) == 0
    assert len(select(np.zeros((0, 2)), 2, goal=goal).indices) == 0


@pytest.mark.parametrize("seed", range(6))
def test_spread_is_the_most_probable_subset(seed):
    rng = np.random.default_rng(seed)
    features, weights, have = rng.standard_normal((14, 7)), rng.random(14) + 0.1, [0, 1][: seed % 3]
    matrix = (features @ features.T) * np.sqrt(np.outer(weights, weights))
    subsets = [[*have, *subset] for subset in combinations(range(len(have), 14), 4)]
    best = max(subsets, key=lambda subset: np.linalg.det(matrix[np.ix_(subset, subset)]))
    found = select(features, 4, goal="spread", have=have, weights=weights, kernel=Kernel("linear"), rng=0)
    assert sorted(found.indices) == best[len(have) :]
    found = select(Similarity.of_matrix(matrix), 4, goal="spread", have=have, rng=0)
    assert sorted(found.indices) == best[len(have) :]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kernel", ["cosine", "linear"])
@pytest.mark.parametrize(("noise", "scale"), [(1, 1), (1, 1e25), (1, 1e-25), (3e-4, 1)])
def test_no_one_swap_improves_a_spread(dtype, kernel, noise, scale):
    """With little noise, the last places are decided by gains that float32 cannot tell apart."""
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((450, 5)) @ rng.standard_normal((5, 24)) + noise * rng.standard_normal((450, 24))
    features, weights, have = (scale * rows).astype(dtype), 0.5 + rng.random(450), [3, 4]
    found = select(features, 10, goal="spread", have=have, weights=weights, kernel=Kernel(kernel)).indices
    rows = features.astype(np.float64) / scale
    rows /= np.linalg.norm(rows, axis=1, keepdims=True) if kernel == "cosine" else 1
    rows *= np.sqrt(weights)[:, None]
    for slot in range(10):
        basis = np.linalg.qr(rows[[*have, *np.delete(found, slot)]].T)[0]
        gains = np.square(rows - rows @ basis @ basis.T).sum(axis=1)
        assert gains[found[slot]] > (0.999 if noise == 1 else 0.98) * gains.max()


@pytest.mark.parametrize("size", [6, 20])
def test_any_swap_keeps_account_of_the_determinant_and_of_every_other_swap(size):
    rng, items = np.random.default_rng(0), np.arange(40)
    similarity = Similarity.of_features(features := rng.standard_normal((40, 8)), Kernel("linear"))
    subset = Subset(similarity, similarity.log_diagonal(), items, items[:0], size)

    def log_det(chosen):
        return 2 * np.log(np.linalg.svd(features[chosen], compute_uv=False)).sum()

    subset.prepare_swaps(40)
    for _ in range(30):
        before, others = log_det(subset.chosen), np.setdiff1d(items, subset.chosen)
        rises = [[log_det([*np.delete(subset.chosen, slot), item]) - before for item in others] for slot in range(size)]
        np.testing.assert_allclose(subset.promise[others], np.exp(rises).max(axis=0), rtol=1e-4)
        slot, place = int(rng.integers(size)), rng.integers(len(others))
        assert subset.swap(slot, int(others[place])) == pytest.approx(rises[slot][place], abs=1e-4)


def test_spread_beyond_the_rank_is_the_d_optimal_design():
    features = np.random.default_rng(0).standard_normal((13, 3))
    best = max(combinations(range(13), 6), key=lambda rows: np.linalg.det((part := features[list(rows)]).T @ part))
    assert tuple(sorted(select(features, 6, goal="spread", kernel=Kernel("linear"), rng=0).indices)) == best


def test_a_quadratic_design_is_as_good_in_any_units():
    def efficiency(factors):
        chosen = select(factors, 21, goal="spread", kernel=Kernel("polynomial"), rng=0).indices
        return abs(np.linalg.det(PolynomialFeatures(2).fit_transform(GRID[chosen]))) ** (2 / 21) / 21

    # 0.459 is the best that long searches find, and the greedy choice alone stays below 0.44.
    assert efficiency(GRID) > 0.99 * 0.459
    assert efficiency(GRID * [25, 0.01, 1, 1e4, 3] + [175, 1, 0, 1e5, 7]) > 0.99 * 0.459


@pytest.mark.parametrize("size", [30, 100])
def test_spread_fills_the_inside_too(small_limits, size):
    features = np.random.default_rng(0).random((1500, 2))
    chosen = features[select(features, size, goal="spread", rng=0).indices]
    assert cdist(features, chosen).min(axis=1).max() < 1.2 / np.sqrt(size)
    assert np.median(np.sort(cdist(chosen, chosen))[:, 1]) > 0.7 / np.sqrt(size)
    assert pdist(chosen).min() > 0.3 / np.sqrt(size)


def test_many_items_need_little_memory_and_can_be_cancelled():
    features, stages = np.random.default_rng(0).standard_normal((40_000, 8), np.float32), set()
    tracemalloc.start()
    with Workspace(report=lambda stage, done, total: stages.add(stage)).active():
        select(features, 50, rng=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 120e6
    assert {"assigning", "choosing", "centring"} <= stages

    def cancel(stage, done, total):
        if stage == "choosing":
            raise KeyboardInterrupt

    for goal in GOALS:
        with Workspace(report=cancel).active(), pytest.raises(KeyboardInterrupt):
            select(features, 50, goal=goal)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 0}, "whole number"),
        ({"size": 1.5}, "whole number"),
        ({"goal": "diverse"}, "representative or spread"),
        ({"have": [4]}, "have holds 4"),
        ({"weights": [1, 2]}, "weights has 2 numbers"),
        ({"weights": [1, 1, -1, 1]}, "row 2"),
        ({"weights": [0, 0, 0, 0]}, "all 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        select(np.eye(4), **{"size": 2} | arguments)
