"""What a user asks of each strategy and rule, checked without the oracle."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from langchain_core.vectorstores.utils import maximal_marginal_relevance
from scipy.stats import chisquare

from dppserve import Blend, Cap, InvalidInputError, Kernel, Quota, Slot, rerank
from dppserve.errors import BeyondLimitsError
from dppserve.runtime import Workspace
from tests.core.test_rerank import hits, order
from tests.rerank_oracle import similarity_matrix

STRATEGIES = ["dpp", "coverage", "mmr"]


def several_intents(seed, n=1000):
    """The items by falling cosine with a query about topics 0, 1 and 2, the last of which is the weakest."""
    rng = np.random.default_rng(seed)
    centres, topics = rng.standard_normal((25, 96)), np.arange(n) % 25
    features = centres[topics] + 0.5 * rng.standard_normal((n, 96))
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    scores = features @ ([1.3, 1.1, 0.9] @ centres[:3])
    best = np.argsort(-scores)
    return features[best], scores[best], topics[best]


def test_coverage_serves_nearly_every_intent_and_nothing_else():
    n_served = n_served_by_score = 0
    for features, scores, topics in map(several_intents, range(10)):
        found = set(topics[order(features, scores, strategy="coverage")].tolist())
        assert found <= {0, 1, 2}
        n_served, n_served_by_score = n_served + len(found), n_served_by_score + len(set(topics[:10]))
    assert n_served_by_score < 20 < 26 <= n_served


@pytest.mark.parametrize("seed", range(5))
def test_coverage_leads_with_a_lone_hit_whose_score_stands_far_out(seed):
    features, scores, _ = several_intents(seed)
    features, scores = features[:200].copy(), scores[:200].copy()
    features[150], scores[150] = np.random.default_rng(seed).standard_normal(96), scores.max() + 8 * scores.std()
    assert order(features, scores, strategy="coverage")[0] == 150


def keyword_hits(seed):
    """Scores like BM25's. The hits of topic 0 score high, and one of topic 1, the second item, higher still."""
    rng, topics = np.random.default_rng(seed), np.arange(200) % 25
    features = rng.standard_normal((25, 96))[topics] + 0.8 * rng.standard_normal((200, 96))
    scores = np.minimum(rng.exponential(size=200) + 3 * (topics == 0), 5)  # None stands far out.
    scores[1] = scores.max() + 0.2
    return features, scores, topics


def test_coverage_prefers_a_keyword_hit_whose_neighbours_score_high_too():
    firsts = [topics[order(x, scores, strategy="coverage")[0]] for x, scores, topics in map(keyword_hits, range(20))]
    assert firsts.count(0) >= 18


@pytest.mark.parametrize("n", [50, 200])
@pytest.mark.parametrize("n_lone", [1, 2])
def test_coverage_leads_with_lone_keyword_hits_whose_scores_stand_far_out(n, n_lone):
    for seed in range(10):
        features, scores, _ = (part[:n] for part in keyword_hits(seed))
        features[:n_lone] = np.random.default_rng(99).standard_normal((n_lone, 96))
        scores[:n_lone] = scores.max() + 6 * scores.std()
        assert set(order(features, scores, n_lone, strategy="coverage")) == set(range(n_lone)), seed


@pytest.mark.parametrize("n", [2, 3, 4, 5, 8, 12, 20, 40])
def test_coverage_leads_a_short_list_with_a_good_hit_though_the_poor_ones_are_alike(n):
    for seed in range(30):
        rng, n_good = np.random.default_rng(seed), 1 + seed % (n // 2)
        query, elsewhere = rng.standard_normal((2, 96))
        features = np.where(np.arange(n)[:, None] < n_good, query, elsewhere)
        features += np.where(np.arange(n)[:, None] < n_good, 1, 0.5) * rng.standard_normal((n, 96))
        scores = features @ query / np.linalg.norm(features, axis=1)
        assert order(features, scores, 1, strategy="coverage")[0] < n_good, seed


@pytest.mark.parametrize("seed", range(5))
def test_coverage_ignores_the_scale_of_scores_and_the_depth_of_the_fetch(seed):
    features, scores, _ = several_intents(seed)
    page = order(features[:200], scores[:200], 20, strategy="coverage")
    assert order(features, scores, 20, strategy="coverage") == page
    assert order(features, 1e-6 * scores + 3, 20, strategy="coverage") == page
    assert order(features, 1 - 1e9 * scores, 20, strategy="coverage", score_type="distance") == page


@pytest.mark.parametrize("diversity", [0, 0.2, 0.5, 0.9, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mmr_gives_the_list_that_langchain_does(diversity, dtype):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        features, query = (hits(seed)[0] * rng.uniform(0.5, 2, (60, 1))).astype(dtype), rng.standard_normal(40)
        expected = maximal_marginal_relevance(query, features.tolist(), 1 - diversity, 12)
        assert order(features, None, 12, diversity, strategy="mmr", query=query) == expected


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ordered_slates_come_as_often_as_their_probabilities_say(strategy):
    features, scores = hits(n=7)
    rules = {"caps": [Cap([0, 0, 1, 1, 2, 2, 3], 1)], "quotas": [Quota("aaababa", "b", 1)], "slots": [Slot(6, 1)]}
    temperature, counts, chances = {"dpp": 1, "coverage": 4, "mmr": 15}[strategy], Counter(), {}
    for seed in range(1500):
        drawn = rerank(features, scores, 3, strategy=strategy, temperature=temperature, rng=seed, **rules)
        counts[tuple(drawn.indices)] += 1
        chances[tuple(drawn.indices)] = drawn.probability.prod()
    observed, expected = np.array(list(counts.values())), np.array(list(chances.values()))
    assert (len(expected), expected.sum()) == (14, pytest.approx(1))
    assert chisquare(observed, 1500 * expected).pvalue > 1e-3
    assert chisquare(observed, 1500 * expected**0.6 / (expected**0.6).sum()).pvalue < 1e-3


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_quotas_hold_beside_caps_with_windows_slots_and_a_limit_on_similarity(strategy):
    for seed in range(40):
        (features, scores), rng = hits(seed, n=120), np.random.default_rng(seed)
        brands, is_new = rng.integers(0, 5, 120), scores < np.quantile(scores, 0.3)
        rules = {"caps": [Cap(brands, 1, 3), Cap(is_new, 1, 2, True)], "quotas": [Quota(is_new, True, 4)]}
        result = rerank(features, scores, 10, strategy=strategy, slots=[Slot(0, 4)], max_similarity=0.9, **rules)
        page = result.indices
        assert (len(page), page[4], result.notes) == (10, 0, ())
        assert is_new[page].sum() >= 4
        assert not (is_new[page[1:]] & is_new[page[:-1]]).any()
        assert all(len(set(brands[page[start : start + 3]])) == 3 for start in range(8))
        assert np.triu(similarity_matrix(features[page], "cosine"), 1).max() <= 0.9


def test_a_quota_keeps_room_under_a_cap_for_the_only_item_that_can_meet_it():
    rules = {"caps": [Cap("aabca", 1)], "quotas": [Quota("xxxxy", "y", 1)]}
    assert order(np.eye(5), [5, 4, 3, 2, 1], 3, **rules) == [2, 3, 4]


def test_one_item_can_meet_two_quotas():
    tags = [{"new"}, {"sale"}, set(), {"new", "sale"}]
    assert order(np.eye(4), [4, 3, 5, 1], 2, quotas=[Quota(tags, "new", 1), Quota(tags, "sale", 1)]) == [2, 3]


def test_blended_labels_spread_a_page_over_them():
    labels = np.arange(40) // 10
    assert labels[order(np.eye(40), -np.arange(40), 4, 0.8, blend=[Blend(labels, 0.9)])].tolist() != [0] * 4
    assert labels[order(np.eye(40), -np.arange(40), 4, blend=[Blend(labels, 1)])].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("controls", "expected", "words"),
    [
        ({"caps": [Cap("aaaab", 1, soft=True)]}, [0, 4, 1], "caps[0] is soft, and gave way for 1"),
        ({"quotas": [Quota("aaaab", "b", 2)]}, [0, 1, 4], "quotas[0] gave way: the list is 1 short of 2 with 'b'"),
        ({"quotas": [Quota("aabbb", "b", 2), Quota("aabbb", "a", 2)]}, [0, 2, 3], "quotas[1] gave way"),
        ({"max_similarity": -0.5}, [0], "max_similarity allows only 1"),
        ({"max_similarity": -0.5, "slots": [Slot(4, 2)]}, [4], "moved up"),
        ({"max_similarity": -0.5, "include": [3, 4]}, [3, 4], "placed all the same"),
        ({"slots": [Slot(0, 3)]}, [1, 2, 3], "the last is 2"),
        ({"slots": [Slot(4, 1)], "shown": [4]}, [0, 1, 2], "in slots are in shown too"),
        ({"scores": None}, [0, 1, 2], "use select"),
    ],
)
def test_a_rule_that_gives_way_is_named(controls, expected, words):
    result = rerank(np.eye(5), **{"scores": [5, 4, 3, 2, 1], "size": 3, "kernel": Kernel("cosine")} | controls)
    assert result.indices.tolist() == expected
    assert any(words in note for note in result.notes), result.notes


@pytest.mark.parametrize(
    ("controls", "words"),
    [
        ({"strategy": "best"}, "dpp, coverage or mmr"),
        ({"slots": [Slot(1, 0), Slot(2, 0)]}, "each position once"),
        ({"slots": [Slot(1, 0), Slot(1, 1)]}, "each item"),
        ({"slots": [Slot(1, 0.5)]}, "whole numbers"),
        ({"slots": [Slot(60, 0)]}, "slots holds 60"),
        ({"slots": [Slot(1, 0)], "exclude": [1]}, "slots and exclude"),
        ({"blend": [Blend(range(60), 0.6)] * 2}, "at most 1 in all"),
        ({"quotas": [Quota(range(60), None, 1)]}, "needs a value"),
        ({"max_similarity": 2}, "from -1 to 1"),
        ({"temperature": np.nan}, "temperature"),
        ({"temperature": 1, "min_relevance": 0.9}, "not both"),
    ],
)
def test_bad_rules_are_refused_by_name(controls, words):
    with pytest.raises(InvalidInputError, match=words):
        rerank(*hits(), **controls)


def test_a_long_search_for_the_quotas_is_announced_and_a_short_one_is_not():
    rng = np.random.default_rng(0)
    features, scores, brands = rng.standard_normal((300, 40)), rng.random(300), rng.integers(0, 5, 300).tolist()
    rules = {"caps": [Cap(brands, 1)], "quotas": [Quota(rng.integers(0, 2, 300).tolist(), 1, 6)]}
    with Workspace(seconds=1e-4).active():
        assert len(rerank(features, scores, quotas=rules["quotas"]).indices) == 10
        with pytest.raises(BeyondLimitsError, match="Meeting the quotas"):
            rerank(features, scores, **rules)
    assert "quotas[0] gave way: the list is 1 short" in " ".join(rerank(features, scores, **rules).notes)


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_items_whose_labels_are_gaps_share_no_value(dtype):
    brands = pd.Series([None, None, None, "acme", "acme", "orbit"], dtype=dtype).where([False, *[True] * 5])
    page = rerank(np.eye(6), np.arange(6, 0, -1), 6, 0, caps=[Cap(brands, 1)])
    assert page.indices.tolist() == [0, 1, 2, 3, 5]


@pytest.mark.parametrize(
    "rule", [{"caps": [Cap("abc", 1.5)]}, {"caps": [Cap("abc", 1, 0.5)]}, {"quotas": [Quota("abc", "a", 0.4)]}]
)
def test_a_share_is_not_taken_for_a_count(rule):
    with pytest.raises(InvalidInputError, match="0 or more items"):
        rerank(np.eye(3), [3, 2, 1], **rule)


def test_a_frames_column_of_vectors_serves_as_features():
    vectors = np.random.default_rng(0).standard_normal((20, 40), np.float32)
    scores = np.arange(20, 0, -1)
    assert rerank(pd.Series(list(vectors)), scores).novelty.tolist() == rerank(vectors, scores).novelty.tolist()
    with pytest.raises(InvalidInputError, match="39 numbers in row 1"):
        rerank(pd.Series([vectors[0], vectors[1, 1:]]), [2, 1])
