"""`filter`, `query` and `boosts` in the library, each against the plainer call that it stands for."""

import numpy as np
import pandas
import pytest

from dppserve import DPP, Cap, Filter, InvalidInputError, RankError, Similarity, encode, rerank
from dppserve.kernels import Labels, TableRow, best, cosine_ceilings, query_scores, rounded_blocks
from dppserve.runtime.arrays import frozen

RNG = np.random.default_rng(0)
FEATURES, VECTOR = RNG.standard_normal((300, 40)) + 0.3, RNG.standard_normal(40)
COSINES = FEATURES @ VECTOR / np.linalg.norm(FEATURES, axis=1) / np.linalg.norm(VECTOR)
GENRES = [set(RNG.choice(4, RNG.integers(3)).tolist()) for _ in FEATURES]
FILTER = [Filter(GENRES, any_of=[0, 1], none_of=[2])]
PASSES = np.array([bool(genres & {0, 1}) and 2 not in genres for genres in GENRES])


def test_cosines_hold_at_any_scale():
    scales = np.append([0, 1e-320, 1e-200, 1e200, 1e307], np.ones(295))[:, None]
    found = query_scores(frozen(FEATURES * scales), VECTOR * 1e-300)
    assert found[0] == 0 and found[1] == pytest.approx(COSINES[1], abs=1e-3)
    np.testing.assert_allclose(found[2:], COSINES[2:], atol=1e-14)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_rows_cosine_does_not_depend_on_its_place(dtype):
    features = frozen(FEATURES.astype(dtype))
    alone = np.array([query_scores(features, VECTOR, np.array([row]))[0] for row in range(23)])
    for count in range(24):
        assert query_scores(features[:count], VECTOR).tolist() == alone[:count].tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dimension", [1, 3, 33, 384, 5000])
def test_no_cosine_is_above_its_ceiling(dtype, dimension):
    rng, limits = np.random.default_rng(dimension), np.finfo(dtype)
    plain = rng.standard_normal((60, dimension))
    whole, spiked = rng.integers(-127, 128, plain.shape), plain * 1e3 ** (np.arange(dimension) == 0)
    whole[:, 0] = 127  # These rows round to themselves, which leaves only the error of float32.
    scales = np.array([0, limits.smallest_subnormal, limits.tiny, 1e-30, 1e30, limits.max / 8])[:, None]
    features = frozen(np.vstack([plain, whole, spiked, plain[:6] * scales]).astype(dtype))
    rounded = np.concatenate(list(rounded_blocks(features)))
    # The last query is the worst for the first row: it points along what rounding took from it.
    lost = plain[0] * 127 / np.abs(plain[0]).max()
    for query in [*plain[:5], *whole[:20], spiked[0] * 1e200, lost - np.rint(lost) + 1e-9]:
        gaps = cosine_ceilings(rounded, dimension, query) - query_scores(features, query)
        assert gaps.min() >= 0 and gaps[:120].max() < 0.025


def test_a_tables_row_finds_the_nearest_rows_and_not_those_in_its_direction():
    frame = pandas.DataFrame({"age": RNG.uniform(18, 80, 300), "pay": RNG.uniform(1e4, 9e4, 300)})
    encoded = encode(frame)
    for row in ({"age": 55, "pay": 6e4}, frame.mean().to_dict()):
        distances = np.linalg.norm(encoded.features - encoded.encode([row]), axis=1)
        np.testing.assert_allclose(
            query_scores(encoded.features, TableRow(encoded.encode([row])[0])), 1 / (1 + distances)
        )
        for query in (row, list(row.values())):
            assert rerank(frame, query=query, diversity=0).indices.tolist() == distances.argsort()[:10].tolist()


@pytest.mark.parametrize("count", [1, 7, 200, 5000, 9000])
def test_the_best_come_first_and_ties_in_order(count):
    scores = np.random.default_rng(count).integers(300, size=5000).astype(float)
    assert best(scores, count).tolist() == np.argsort(-scores, kind="stable")[:count].tolist()


def test_labels_of_some_items():
    taken = Labels.of(GENRES).take(np.array([5, 0, 5, 17]))
    for genre in range(5):
        assert taken.having([genre]).tolist() == [genre in GENRES[row] for row in (5, 0, 5, 17)]


def test_a_law_on_the_best_matching_items():
    boosts, pinned = np.arange(300) % 2.0, np.flatnonzero(~PASSES)[0]
    rows = np.argsort(np.where(PASSES, -COSINES, 2))[:40]
    z = (COSINES[rows] - COSINES[rows].mean()) / COSINES[rows].std() + boosts[rows]
    plain = DPP.of_features(FEATURES[[*rows, pinned]], quality=np.exp(2 * np.append(z, 0)))
    expected = np.zeros(300)
    expected[[*rows, pinned]] = plain.law(5, include=[40], exclude=[0]).inclusion_probabilities()
    dpp = DPP.of_features(FEATURES, query=VECTOR, fetch=40, filter=FILTER, boosts=boosts)
    law = dpp.law(5, include=[pinned], exclude=[rows[0]])
    np.testing.assert_allclose(law.inclusion_probabilities(), expected, atol=1e-9)
    assert expected[np.concatenate(law.sample(20, rng=0))].all()
    with pytest.raises(RankError, match="only 40 items"):
        dpp.sample(41)


def test_re_ranking_the_best_matching_items():
    boosts, quality, (pinned, shown) = np.arange(300) % 2.0, 1 + np.arange(300) % 3, np.flatnonzero(~PASSES)[:2]
    rows = np.argsort(np.where(PASSES, -COSINES, 2))[:40]
    items = np.array([*rows, pinned, shown])
    caps, controls = [Cap([GENRES[item] for item in items], 5)], {"include": [40], "shown": [41, -1, 1], "exclude": [0]}
    plain = rerank(FEATURES[items], COSINES[rows], boosts=boosts[rows], quality=quality[items], caps=caps, **controls)
    controls = {"include": [pinned], "shown": [shown, -1, rows[1]], "exclude": [rows[0], 299], "caps": [Cap(GENRES, 5)]}
    found = rerank(FEATURES, query=VECTOR, fetch=40, filter=FILTER, boosts=boosts, quality=quality, **controls)
    assert found.indices.tolist() == items[plain.indices].tolist() and len(found.indices) > 5


def test_re_ranking_counts_ranks_after_the_filter():
    found = rerank(Similarity.of_features(FEATURES), score_type="rank", filter=FILTER).indices
    assert found.tolist() == np.flatnonzero(PASSES)[rerank(FEATURES[PASSES], score_type="rank").indices].tolist()


def test_a_filter_on_a_matrix_ranks_the_items_that_pass():
    matrix = FEATURES @ FEATURES.T
    narrowed = DPP.of_matrix(matrix, filter=FILTER, score_type="rank").law(4).inclusion_probabilities()
    plain = DPP.of_matrix(matrix[PASSES][:, PASSES], score_type="rank").law(4).inclusion_probabilities()
    np.testing.assert_allclose(narrowed[PASSES], plain, atol=1e-9)


@pytest.mark.parametrize(
    ("features", "fields", "cause"),
    [
        (np.where(np.arange(300)[:, None] == 7, np.nan, FEATURES), {"query": VECTOR}, "nan at row 7"),
        (FEATURES, {"query": VECTOR, "fetch": 0}, "fetch"),
        (FEATURES, {"filter": [Filter(GENRES[1:], [0])]}, "labels for 299 items"),
        (FEATURES, {"filter": [Filter(["a"] * 300, "a")]}, "not one string"),
        (FEATURES, {"boosts": [1.0]}, "boosts has 1 numbers"),
    ],
)
def test_refusals_name_their_cause(features, fields, cause):
    with pytest.raises(InvalidInputError, match=cause):
        DPP.of_features(features, **fields)
