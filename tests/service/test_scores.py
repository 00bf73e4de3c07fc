"""Scores and ids as retrievers really send them, for re-ranking and sampling alike."""

import numpy as np
import pytest

RNG = np.random.default_rng(5)
TOPICS = RNG.standard_normal((5, 48))
FEATURES = np.repeat(TOPICS, 4, axis=0) + 0.3 * RNG.standard_normal((20, 48))
SCORES = np.linspace(0.9, 0.7, 20)


def post(client, path, status=200, **fields):
    fields = {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in fields.items()}
    reply = client.post(f"/v1/{path}", json={"features": FEATURES.tolist(), "size": 5} | fields)
    assert reply.status_code == status, reply.text
    return reply.json()


def page(client, **fields):
    return [result["id"] for result in post(client, "rerank", **fields)["results"]]


def chances(client, **fields):
    return np.array(post(client, "inclusion-probabilities", **fields)["probabilities"])


@pytest.mark.parametrize("on_missing", ["keep", "skip"])
@pytest.mark.parametrize(("score_type", "sign"), [("similarity", 1), ("distance", -1)])
def test_faiss_padding_changes_nothing(client, on_missing, score_type, sign):
    padded = {"candidates": [*range(20), -1, -1], "scores": sign * np.append(SCORES, [-3.4028235e38] * 2)}
    padded |= {"on_missing": on_missing, "score_type": score_type}
    assert page(client, **padded) == page(client, scores=SCORES)
    assert [int(id_) % 4 for id_ in page(client, **padded)[:4]] == [0] * 4
    assert chances(client, **padded) == pytest.approx([*chances(client, scores=SCORES), 0, 0], abs=1e-9)


def test_boosted_items_are_sampled_as_if_included(client):
    boosted = chances(client, scores=SCORES + 100 * (np.arange(20) >= 17))
    included = chances(client, candidates=list(range(17)), scores=SCORES[:17], include=[17, 18, 19])
    assert boosted == pytest.approx(included, abs=1e-7)


def test_copies_of_a_long_history_come_last(client):
    seen, new = RNG.standard_normal((40, 32)), RNG.standard_normal((10, 32))
    ids = [f"{kind}{n}" for kind, count in [("seen", 40), ("copy", 10), ("new", 10)] for n in range(count)]
    found = page(client, features=np.vstack([seen, seen[:10], new]), ids=ids, shown=ids[:40], size=20)
    assert [id_[:3] for id_ in found] == ["new"] * 10 + ["cop"] * 10


@pytest.mark.parametrize("diversity", [0.2, 0.5, 1])
@pytest.mark.parametrize("quality", [None, [0.01] * 200])
def test_missing_ids_are_drawn_about_as_often_as_if_known(client, diversity, quality):
    features = 2 + np.random.default_rng(0).standard_normal((200, 64))
    fields = {"features": features, "quality": quality, "scores": np.linspace(1, 0, 200), "diversity": diversity}
    unsynced = [f"new{row}" if row % 10 == 5 else row for row in range(200)]
    known = chances(client, **fields, size=10)[5::10].sum()
    assert chances(client, **fields, size=10, candidates=unsynced)[5::10].sum() == pytest.approx(known, rel=0.15)


def test_rank_takes_the_order_of_the_candidates(client):
    candidates, reciprocal = list(range(19, -1, -1)), 1 / np.arange(61, 81)
    by_rank = {"candidates": candidates, "score_type": "rank"}
    assert page(client, **by_rank) == page(client, candidates=candidates, scores=reciprocal)
    assert chances(client, **by_rank) == pytest.approx(chances(client, candidates=candidates, scores=reciprocal))
    assert "leave scores out" in post(client, "rerank", 422, **by_rank, scores=SCORES)["detail"]


@pytest.mark.parametrize("path", ["rerank", "m-dpp/sample"])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"scores": -SCORES}, "score_type to distance"),
        ({"scores": SCORES, "score_type": "distance"}, "leave score_type out"),
        ({"candidates": list(range(10))}, "score_type to rank"),
        ({"scores": SCORES, "exclude": [100, 3]}, "exclude holds '100', but no item"),
        ({"scores": -SCORES, "score_type": "distance"}, None),
        ({"candidates": list(range(10)), "score_type": "rank", "exclude": [15]}, None),
    ],
)
def test_likely_mistakes_get_a_note(client, path, fields, words):
    assert [words in note for note in post(client, path, **fields)["notes"]] == [True] * (words is not None)
