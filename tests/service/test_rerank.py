import base64

import numpy as np
import pytest

from dppserve import Blend, Cap, Quota, Slot
from dppserve_service.schemas.rerank import RerankAnswer, RerankBatchAnswer
from tests.rerank_oracle import Oracle, blended, greedy, similarity_matrix

N = 50
RNG = np.random.default_rng(11)
FEATURES = np.abs(RNG.standard_normal((N, 6))).astype(np.float32)
IDS = [f"sku-{row}" for row in range(N)]
QUALITY = RNG.uniform(0.5, 1, N)
BRANDS = RNG.choice(list("abcd"), N).tolist()
COLOURS = [RNG.choice(list("rgbyk"), RNG.integers(0, 3)).tolist() for _ in range(N)]
CATALOGUE = {"features": FEATURES.tolist(), "ids": IDS, "quality": QUALITY.tolist()}
CATALOGUE |= {"attributes": {"brand": BRANDS}, "tags": {"colour": COLOURS}}
ROWS = RNG.permutation(N).tolist()
HITS = {"candidates": [IDS[row] for row in ROWS[:30]], "scores": RNG.random(30).tolist()}
KERNELS = ["cosine", "linear", "gaussian", "laplacian", "matern32", "matern52", "polynomial", "jaccard"]


@pytest.fixture(scope="module")
def dataset(client):
    return client.post("/v1/datasets", json=CATALOGUE).json()["id"]


@pytest.fixture
def ask(client, dataset):
    def ask(**fields):
        reply = client.post("/v1/rerank", json={"dataset": dataset} | HITS | fields)
        assert reply.status_code == 200, reply.text
        return RerankAnswer.model_validate_json(reply.content)

    return ask


def ids_in(answer):
    return [result.id for result in answer.results]


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize("stored", [True, False])
def test_every_control_by_id_matches_determinants(ask, kind, stored):
    def named(positions):
        return [IDS[ROWS[position]] for position in positions]

    controls = {"include": [7, 30], "exclude": [2, 3, 45], "shown": [31, 4, 32]}
    answer = ask(
        **({} if stored else CATALOGUE | {"dataset": None}),
        **{name: named(positions) for name, positions in controls.items()},
        kernel={"type": kind},
        size=12,
        window=4,
        caps=[{"attribute": "brand", "max": 1, "window": 2}, {"attribute": "colour", "max": 3}],
    )
    rows = ROWS[:33]
    caps = [Cap([{BRANDS[row]} for row in rows], 1, 2), Cap([set(COLOURS[row]) for row in rows], 3)]
    matrix = similarity_matrix(FEATURES[rows], kind, answer.kernel.bandwidth)
    items, novelties = greedy(matrix, HITS["scores"], 12, 0.5, QUALITY[rows], window=4, caps=caps, **controls)
    assert [result.index for result in answer.results] == items
    assert ids_in(answer) == named(items)
    assert [result.score for result in answer.results] == [[*HITS["scores"], None][item] for item in items]
    assert [result.novelty for result in answer.results] == pytest.approx(novelties)
    assert answer.exact


@pytest.mark.parametrize("strategy", ["dpp", "coverage", "mmr"])
@pytest.mark.parametrize("temperature", [0, 0.3])
def test_every_rule_by_id_matches_the_oracle(ask, strategy, temperature):
    rows, sellers = ROWS[:32], [str(position % 3) for position in range(30)]
    controls = {"strategy": strategy, "size": 6, "max_similarity": 0.97}
    fields = controls | {
        "kernel": {"type": "cosine"},
        "candidate_attributes": {"seller": sellers},
        "slots": [{"id": IDS[rows[30]], "position": 2}],
        "shown": [IDS[rows[31]]],
        "caps": [{"attribute": "seller", "max": 1, "value": 0}, {"attribute": "brand", "max": 1, "soft": True}],
        "quotas": [{"attribute": "colour", "value": "k", "min": 2}],
        "blend": [{"attribute": "colour", "weight": 0.3}],
        "temperature": temperature,
    }
    answer, colours = ask(**fields, seed=7), [set(COLOURS[row]) for row in rows]
    oracle = Oracle(
        blended(similarity_matrix(FEATURES[rows], "cosine"), [Blend(colours, 0.3)]),
        np.array(HITS["scores"]),
        diversity=0.5,
        quality=QUALITY[rows],
        slots=[Slot(30, 2)],
        shown=[31],
        caps=[Cap([*map(set, sellers), set(), set()], 1, value="0"), Cap([{BRANDS[r]} for r in rows], 1, soft=True)],
        quotas=[Quota(colours, "k", 2)],
        **controls,
    )
    found = [result.index for result in answer.results]
    items, _, chances = oracle.fill(temperature, found)
    assert found == items
    assert [one.probability for one in answer.results] == (pytest.approx(chances, 1e-4) if temperature else [None] * 6)
    assert "slots holds" in answer.notes[0]
    fresh = ask(**fields)
    assert (fresh.seed is None) == (temperature == 0)
    assert ask(**fields, seed=fresh.seed) == fresh


def test_attributes_of_the_request_follow_their_candidates_through_repeats_and_filters(ask):
    candidates, stock = [IDS[row] for row in (0, 0, 1, 2, 3, 4)], ["in", "out", "out", "in", "in", "in"]
    fields = {"candidates": candidates, "scores": [9, 9, 8, 3, 2, 1], "diversity": 0, "size": 2}
    fields |= {"candidate_attributes": {"stock": stock, "brand": [*"xxxxxy"]}}
    fields |= {"filter": [{"attribute": "stock", "any_of": ["in"]}]}
    assert ids_in(ask(**fields, quotas=[{"attribute": "brand", "value": "y", "min": 1}])) == [IDS[0], IDS[4]]


def test_a_list_without_scores_points_to_select(ask):
    assert "/v1/select" in ask(candidates=None, scores=None).notes[0]


def test_every_kind_of_source_gives_the_same_list(ask):
    matrix = similarity_matrix(FEATURES, "gaussian", 1.0)
    expected = [str(item) for item in greedy(matrix, QUALITY, 10, 0.5)[0]]
    common = {"dataset": None, "candidates": None, "scores": QUALITY.tolist()}
    packed = {"features_base64": base64.b64encode(FEATURES).decode(), "dimension": 6}
    assert ids_in(ask(**common, **packed, kernel={"bandwidth": 1})) == expected
    assert ids_in(ask(**common, kernel_matrix=matrix.tolist())) == expected
    assert ids_in(ask(**common, marginal_kernel=np.linalg.solve(matrix + np.eye(N), matrix).tolist())) == expected


@pytest.mark.parametrize("approximation", [None, "fourier", "nystrom"])
def test_pages_continue_after_a_history_outside_the_candidates(ask, approximation):
    kernel = {"approximation": approximation, "rank": approximation and 8}
    history = [IDS[row] for row in ROWS[40:]] + ["withdrawn"]
    whole, pages = ask(size=30, shown=history, kernel=kernel), []
    for _ in range(5):
        pages += ids_in(ask(size=6, shown=history + pages, kernel=kernel))
    assert pages == ids_in(whole)
    assert whole.exact == (approximation is None)


def test_without_candidates_or_scores_all_rows_compete(ask):
    answer = ask(candidates=None, scores=None, kernel={"type": "cosine"}, size=4, shown=["sku-3"], exclude=["sku-9"])
    expected = greedy(similarity_matrix(FEATURES, "cosine"), np.zeros(N), 4, 0.5, QUALITY, exclude=[9], shown=[3])[0]
    assert [(result.index, result.id, result.score) for result in answer.results] == [
        (row, IDS[row], None) for row in expected
    ]


def test_of_repeated_candidates_the_first_counts(ask):
    candidates, scores = HITS.values()
    repeated = ask(
        candidates=[candidates[0], *candidates], scores=[scores[0], 99, *scores[1:]], include=[IDS[ROWS[40]]]
    )
    plain = ask(include=[IDS[ROWS[40]]])
    assert ids_in(repeated) == ids_in(plain)
    assert [result.index for result in repeated.results] == [item.index + (item.index > 0) for item in plain.results]
    assert "repeats" in repeated.notes[0]


def test_missing_candidates_are_kept_or_skipped_with_a_note(ask):
    hits = {"candidates": [*HITS["candidates"], "new"], "scores": [*HITS["scores"], 2]}
    kept, skipped = ask(**hits), ask(**hits, on_missing="skip")
    assert kept.results[0].model_dump(exclude_none=True) == {"index": 30, "id": "new", "score": 2, "novelty": 1}
    assert ids_in(skipped) == ids_in(ask(**hits, size=11))[1:]
    assert "'new'" in kept.notes[0]
    assert "skipped" in skipped.notes[0]
    assert ask(candidates=["new"], scores=[1], on_missing="skip").results == []
    assert ask(candidates=[], scores=[]).results == []


def test_min_relevance_returns_the_diversity_for_later_pages(ask):
    first = ask(min_relevance=0.9, with_metrics=True)
    assert 0 < first.diversity < 1
    assert first.metrics.reranked.relevance_kept >= 0.9
    assert first.metrics.score_order.relevance_kept == 1
    second = ask(diversity=first.diversity, shown=ids_in(first))
    assert ids_in(first) + ids_in(second) == ids_in(ask(diversity=first.diversity, size=20))


def test_numbers_as_large_as_the_schema_allows_are_fine(ask):
    most = 2**63 - 1
    answer = ask(size=most, window=most, caps=[{"attribute": "brand", "max": most, "window": most}])
    assert ids_in(answer) == ids_in(ask(size=30))


def test_a_batch_equals_its_single_calls(client, dataset, ask):
    queries = [{"size": 3}, {"diversity": 1, "shown": ["sku-1"]}, {"min_relevance": 0.9, "with_metrics": True}]
    reply = client.post("/v1/rerank/batch", json={"dataset": dataset, "queries": [HITS | one for one in queries]})
    batch = RerankBatchAnswer.model_validate_json(reply.content)
    singles = [ask(**one) for one in queries]
    assert [one.model_dump() for one in batch.lists] == [
        single.model_dump(include={"results", "diversity", "seed", "metrics", "notes"}) for single in singles
    ]
    assert batch.kernel == singles[0].kernel
    reply = client.post("/v1/rerank/batch", json={"dataset": dataset, "queries": [HITS, HITS | {"scores": [1]}]})
    assert (reply.status_code, "queries[1]" in reply.json()["detail"]) == (422, True)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"scores": [1, 2]}, "candidates has 30"),
        ({"candidates": None}, "the data has 50"),
        ({"candidates": ["x", "y"], "scores": None}, "none of the candidates"),
        ({"candidates": ["sku-1", "y"], "scores": None, "on_missing": "error"}, "'y'"),
        ({"shown": ["y"], "on_missing": "error"}, "shown holds 'y'"),
        ({"include": ["y"], "on_missing": "error"}, "include holds 'y'"),
        ({"include": ["sku-1"], "exclude": ["sku-1"]}, "both hold 'sku-1'"),
        ({"diversity": 0, "min_relevance": 0.9}, "not both"),
        ({"candidate_attributes": {"stock": ["in"]}}, "1 strings for 30 candidates"),
        ({"slots": [{"id": "sku-1", "position": 0}, {"id": "sku-1", "position": 1}]}, "an id twice"),
        ({"slots": [{"id": "sku-1", "position": 0}], "exclude": ["sku-1"]}, "slots and exclude"),
        ({"quotas": [{"attribute": "size", "value": "L", "min": 1}]}, "brand"),
        ({"diversity": 1.5}, "diversity"),
        ({"caps": [{"attribute": "size", "max": 1}]}, "brand"),
        ({"dataset": None, "graph": {"sources": [0], "targets": [1]}}, "graph"),
    ],
)
def test_refusals_name_their_cause(client, dataset, fields, words):
    reply = client.post("/v1/rerank", json={"dataset": dataset} | HITS | fields)
    assert reply.status_code == 422
    assert words in reply.json()["detail"]


def test_a_cap_on_many_tags_is_priced_by_them(client):
    def milliseconds(n_tags):
        tags = [[f"tag{(row + k) % 999}" for k in range(n_tags)] for row in range(2000)]
        stored = client.post("/v1/datasets", json={"features": np.ones((2000, 2)).tolist(), "tags": {"t": tags}}).json()
        reply = client.post("/v1/rerank", json={"dataset": stored["id"], "caps": [{"attribute": "t", "max": 1}]})
        return float(reply.headers["x-estimate"].split(",")[0].removeprefix("ms="))

    assert milliseconds(200) > milliseconds(1) + 15
