"""`deduplicate`, against the plain loop over a full matrix."""

import numpy as np
import pytest

from dppserve import InvalidInputError, Kernel, Similarity
from dppserve.selection import deduplicate, duplicates, screen


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(duplicates, "_BLOCK_ITEMS", 200)
    monkeypatch.setattr(duplicates, "_CHUNK_ITEMS", 64)
    monkeypatch.setattr(screen, "_SKETCHED_FROM", 0)


def with_copies(n_items, dimension, noise, seed=0):
    rng = np.random.default_rng(seed)
    originals = rng.standard_normal((n_items // 2, dimension))
    jitter = noise * rng.random((n_items, 1)) * rng.standard_normal((n_items, dimension))
    return originals[rng.integers(len(originals), size=n_items)] + jitter


def plain_loop(similarity, threshold, have, candidates):
    everything = np.arange(similarity.n_items)
    matrix, kept, dropped = similarity.correlations(everything, everything), sorted(have), []
    for item in (item for item in candidates if item not in have):
        if kept and matrix[item, kept].max() > threshold:
            dropped.append((item, kept[matrix[item, kept].argmax()], matrix[item, kept].max()))
        else:
            kept.append(item)
    return kept[len(have) :], dropped


@pytest.mark.parametrize(
    ("kernel", "dimension", "threshold"),
    [
        (Kernel("cosine"), 3, 0.99),
        (Kernel("cosine"), 100, 0.95),
        (Kernel("cosine"), 300, 0.5),
        (Kernel("linear"), 40, 0.95),
        (Kernel("gaussian", 0.2), 2, 0.95),
        (Kernel("gaussian", 8.0), 64, 0.95),
        (Kernel("matern52", 3.0), 10, 0.9),
        (Kernel("laplacian", 10.0), 10, 0.8),
        (Kernel("jaccard"), 10, 0.8),
        (Kernel("polynomial"), 10, 0.9),
        (Kernel("gaussian", 3.0, approximation="nystrom", rank=50), 10, 0.95),
    ],
    ids=str,
)
def test_the_answer_is_that_of_the_plain_loop(small_blocks, kernel, dimension, threshold):
    features, rng = with_copies(700, dimension, 0.5), np.random.default_rng(1)
    features = np.abs(features) if kernel.type == "jaccard" else features
    features[5], features[6] = 0, 1e20
    have, candidates = set(range(0, 700, 9)), rng.permutation(700)[:600]
    found = deduplicate(features, threshold, have=list(have), candidates=candidates, kernel=kernel)
    kept, dropped = plain_loop(Similarity.of_features(features, kernel), threshold, have, candidates)
    assert len(dropped) > 30
    assert found.indices.tolist() == kept
    np.testing.assert_allclose(np.column_stack([found.duplicates, found.duplicate_of, found.similarities]), dropped)
    assert found.recall is None


@pytest.mark.parametrize("dimension", [2, 200])
def test_pairs_a_hair_from_the_threshold_fall_on_the_right_side(small_blocks, dimension):
    rng = np.random.default_rng(0)
    firsts, steps = 1e4 * rng.standard_normal((2, 400, dimension))
    steps *= np.sqrt(-2 * np.log(0.95)) / np.linalg.norm(steps, axis=1, keepdims=True)
    is_inside = rng.random(400) < 0.5
    features = np.vstack([firsts, firsts + steps * np.where(is_inside, 1 - 1e-7, 1 + 1e-7)[:, None]])
    found = deduplicate(features, kernel=Kernel("gaussian", 1.0))
    assert found.duplicate_of.tolist() == np.flatnonzero(is_inside).tolist()


def test_a_threshold_of_1_drops_exact_copies_only():
    features = np.random.default_rng(0).standard_normal((200, 384), np.float32)
    found = deduplicate(np.vstack([features, features + np.float32(1e-4), features]), 1.0)
    assert found.duplicates.tolist() == list(range(400, 600))


def test_one_item_repeated_is_no_trouble():
    found = deduplicate(np.ones((20_000, 32)))
    assert (found.indices.tolist(), set(found.duplicate_of)) == ([0], {0})
    assert len(deduplicate(np.zeros((0, 3))).indices) == len(deduplicate([[1.0]], have=[0]).indices) == 0


def test_by_default_a_dense_table_loses_its_copies_and_few_of_its_neighbours():
    rng = np.random.default_rng(0)
    rows = rng.random((3000, 3))
    found = deduplicate(np.vstack([rows, rows[:500] + 1e-4 * rng.standard_normal((500, 3))]))
    assert set(range(3000, 3500)) <= set(found.duplicates)
    assert len(found.indices) > 2800
    assert "kernel.bandwidth" in found.notes[0]


def test_the_inexact_search_drops_only_copies_and_measures_its_recall(small_blocks, monkeypatch):
    features = with_copies(1500, 64, 0.4)
    n_duplicates = len(deduplicate(features).duplicates)
    assert len(deduplicate(features, exact=False).duplicates) > 0.98 * n_duplicates
    monkeypatch.setattr(duplicates, "_N_PROBES", 1)
    found = deduplicate(features, exact=False)
    assert found.recall < 0.95
    assert found.recall == pytest.approx(len(found.duplicates) / n_duplicates, abs=0.03)
    units = features / np.linalg.norm(features, axis=1, keepdims=True)
    assert (np.sum(units[found.duplicates] * units[found.duplicate_of], axis=1) > 0.95).all()
    assert set(found.duplicate_of) <= set(found.indices)


@pytest.mark.parametrize("threshold", [0, 1.5, np.nan])
def test_a_threshold_out_of_range_is_refused(threshold):
    with pytest.raises(InvalidInputError, match="max_similarity"):
        deduplicate(np.eye(3), threshold)
