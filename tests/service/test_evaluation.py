"""`/v1/rerank/evaluate` judges the lists that `/v1/rerank` gives."""

import numpy as np
import pytest

from tests.service.test_queries import BRANDS, CATALOGUE, COSINES, FILTER, IDS, VECTOR
from tests.service.test_sampling import post

JUDGMENTS = [{"id": id_, "gain": row % 4, "intents": [BRANDS[row]]} for row, id_ in enumerate(IDS)]


@pytest.mark.parametrize(
    "query",
    [
        {"candidates": [*IDS[:50], "gone"], "scores": [*COSINES[:50], 0.1], "exclude": [IDS[3]], "include": [IDS[99]]},
        {"candidates": IDS[:50], "score_type": "rank", "boosts": [{"by": 1, "attribute": "brand", "value": "ac"}]},
        {"candidates": IDS[:50], "scores": COSINES[:50], "score_type": "distance"},
        {"query": VECTOR, "filter": FILTER, "fetch": 40},
    ],
)
def test_the_figures_are_those_of_the_lists_that_rerank_gives(client, query):
    queries = [query | {"judgments": [*JUDGMENTS, {"id": "typo", "gain": 0}]}]
    answer = post(client, "rerank/evaluate", **CATALOGUE, queries=queries, size=6, diversities=[0.4])
    assert [setting["strategy"] for setting in answer["settings"]] == ["dpp", "coverage", "mmr"]
    assert any("queries[0], judgments holds 'typo'" in note for note in answer["notes"])
    discounts = 1 / np.log2(np.arange(2, 8))
    for setting in [answer["score_order"], *answer["settings"]]:
        chosen = {name: setting[name] for name in ("strategy", "diversity")}
        results = post(client, "rerank", **CATALOGUE, **query, **chosen, size=6)["results"]
        gains = [IDS.index(item["id"]) % 4 if item["id"] in IDS else 0 for item in results]
        assert setting["ndcg"]["mean"] == pytest.approx(gains @ discounts / (3 * discounts.sum()))


def test_a_refusal_names_its_query(client):
    good = {"scores": COSINES, "judgments": JUDGMENTS[:9]}
    for bad, cause in [({"scores": [1]}, "scores has 1"), ({"judgments": JUDGMENTS[:2] * 2}, "judgments repeats")]:
        detail = post(client, "rerank/evaluate", 422, **CATALOGUE, queries=[good, good | bad])["detail"]
        assert f"In queries[1], {cause}" in detail
