"""Judged queries: each figure against its definition, and the verdict against chance."""

import math
from collections import Counter

import numpy as np
import pytest

from dppserve import InvalidInputError, JudgedQuery, Judgment, evaluate, rerank


def ambiguous_query(rng, *, by_chance=False):
    """Four intents, of which the first has the best scores. With `by_chance` the judgments are shuffled."""
    intents = np.sort(rng.integers(4, size=30))
    features = np.eye(32)[intents] + 0.05 * rng.standard_normal((30, 32))
    judged = rng.permutation(intents) if by_chance else intents
    judgments = [Judgment(item, int(rng.integers(3)), [intent]) for item, intent in enumerate(judged[:25].tolist())]
    return JudgedQuery(features, np.linspace(1, 0, 30), [*judgments, Judgment(None, 3, ["lost", 0])])


def by_definition(query, chosen, size):
    of_item = {judgment.item: judgment for judgment in query.judgments}
    listed = [of_item.get(item, Judgment(item, 0)) for item in chosen.tolist()]

    def dcg(gains):
        return sum(gain / math.log2(place + 2) for place, gain in enumerate(gains))

    def worth(judgment, before):
        seen = Counter(intent for earlier in before if earlier.gain for intent in earlier.intents)
        return sum(0.5 ** seen[intent] for intent in judgment.intents if judgment.gain)

    def alpha_dcg(order):
        return dcg([worth(judgment, order[:place]) for place, judgment in enumerate(order)])

    def intents(judgments):
        return {intent for judgment in judgments if judgment.gain for intent in judgment.intents}

    ideal = []
    for _ in range(size):
        ideal.append(max((j for j in query.judgments if j not in ideal), key=lambda j: worth(j, ideal)))
    units = query.features[chosen] / np.linalg.norm(query.features[chosen], axis=1)[:, None]
    return (
        dcg([j.gain for j in listed]) / dcg(sorted((j.gain for j in query.judgments), reverse=True)[:size]),
        alpha_dcg(listed) / alpha_dcg(ideal),
        len(intents(listed)) / len(intents(query.judgments)),
        (1 - units @ units.T)[np.triu_indices(size, 1)].mean(),
    )


def test_each_figure_follows_its_definition():
    rng = np.random.default_rng(0)
    queries = [ambiguous_query(rng) for _ in range(6)]
    found = evaluate([*queries, JudgedQuery(np.eye(2), [1, 0], [Judgment(0, 0)])], 5, diversities=[0.3, 0.8])
    assert found.n_queries == 6 and "1 of the queries" in found.notes[0] and len(found.settings) == 6
    plain = np.array([by_definition(query, np.arange(5), 5) for query in queries])
    for setting in [found.score_order, *found.settings]:
        lists = [rerank(q.features, q.scores, 5, setting.diversity, strategy=setting.strategy).indices for q in queries]
        values = np.array([by_definition(query, chosen, 5) for query, chosen in zip(queries, lists, strict=True)])
        figures = setting.ndcg, setting.alpha_ndcg, setting.intent_recall, setting.mean_distance
        expected = [values.mean(axis=0), (values - plain).mean(axis=0), (values - plain).std(axis=0, ddof=1) / 6**0.5]
        actual = [(figure.mean, figure.difference, figure.standard_error) for figure in figures]
        np.testing.assert_allclose(actual, np.transpose(expected), atol=1e-12)


def test_a_real_gain_is_conclusive():
    rng = np.random.default_rng(1)
    found = evaluate([ambiguous_query(rng) for _ in range(30)], 5)
    assert found.conclusive and found.metric == "alpha_ndcg" and found.recommended.diversity > 0
    assert found.recommended.alpha_ndcg.mean == max(setting.alpha_ndcg.mean for setting in found.settings)


def test_the_best_of_many_settings_is_seldom_conclusive_by_chance():
    """Here every item is equally likely to be judged in any way, so no setting is better than another."""
    rng = np.random.default_rng(2)

    def query():
        features, scores, judgments, _ = vars(ambiguous_query(rng, by_chance=True)).values()
        places = rng.permutation(30).tolist()
        return JudgedQuery(features, scores, [j._replace(item=places[j.item]) for j in judgments[:-1]])

    trials = [evaluate([query() for _ in range(12)], 5) for _ in range(40)]
    assert sum(trial.conclusive for trial in trials) <= 5
    assert sum(trial.recommended.diversity > 0 for trial in trials) > 20
    assert all("score order" in trial.notes[-1] for trial in trials if not trial.conclusive)


def test_without_intents_ndcg_decides():
    found = evaluate([JudgedQuery(np.eye(32)[[0, 0, 1]], [3, 2, 1], [Judgment(0, 2), Judgment(1, 1)])], 2)
    assert found.metric == "ndcg" and found.recommended == found.score_order and not found.conclusive
    assert found.score_order.alpha_ndcg is None and found.score_order.ndcg.standard_error is None


@pytest.mark.parametrize(
    ("judgments", "cause"),
    [
        ([Judgment(0, 0)], "No query has a judgment"),
        ([Judgment(0, -1)], r"queries\[0\].*0 or more"),
        ([Judgment(5, 1)], "judgments holds 5"),
        ([Judgment(0, 1), Judgment(0, 2)], "twice"),
    ],
)
def test_refusals_name_their_cause(judgments, cause):
    with pytest.raises(InvalidInputError, match=cause):
        evaluate([JudgedQuery(np.eye(2), [1, 0], judgments)])
