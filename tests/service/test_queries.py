"""`filter`, `query` and `boosts`, each against the plainer request that it stands for."""

import numpy as np
import pytest

from tests.service.test_sampling import post

RNG = np.random.default_rng(0)
COUNT = 400
FEATURES = RNG.standard_normal((COUNT, 40)) + 0.3
IDS = [f"item-{row}" for row in range(COUNT)]
BRANDS = RNG.choice(["acme", "zenith", "öko", "ac"], COUNT).tolist()
GENRES = [RNG.choice(["a", "b", "c", "d"], RNG.integers(3), replace=False).tolist() for _ in IDS]
CATALOGUE = {"features": FEATURES, "ids": IDS, "attributes": {"brand": BRANDS}, "tags": {"genre": GENRES}}
FILTER = [{"attribute": "brand", "any_of": ["acme", "öko", "unheard of"]}, {"attribute": "genre", "none_of": ["a"]}]
PASSES = np.array(
    [brand in ("acme", "öko") and "a" not in genres for brand, genres in zip(BRANDS, GENRES, strict=True)]
)
VECTOR = RNG.standard_normal(40)
COSINES = FEATURES @ VECTOR / np.linalg.norm(FEATURES, axis=1) / np.linalg.norm(VECTOR)
CALLS = ["rerank", "m-dpp/sample", "inclusion-probabilities"]


@pytest.fixture(scope="module", params=["inline", "stored"])
def source(request, client):
    return CATALOGUE if request.param == "inline" else {"dataset": post(client, "datasets", 201, **CATALOGUE)["id"]}


def ask(client, path, **fields):
    """The indices that were chosen, or that have a chance, and with them their ids or those chances."""
    answer = post(client, path, size=6, **fields, **({"seed": 1} if "sample" in path else {}))
    if path == "rerank":
        return [item["index"] for item in answer["results"]], [item["id"] for item in answer["results"]]
    if "sample" in path:
        return answer["samples"][0]["indices"], answer["samples"][0]["ids"]
    chances = np.array(answer["probabilities"])
    return np.flatnonzero(chances).tolist(), chances[chances > 0].round(9).tolist()


def assert_alike(narrowed, plain, places):
    """`places` has the index that the narrowed request gives to each of the plain request's candidates."""
    expected = list(zip(np.asarray(places)[plain[0]].tolist(), plain[1], strict=True))
    found = list(zip(*narrowed, strict=True))
    assert (found if isinstance(plain[1][0], str) else sorted(found)) == (
        expected if isinstance(plain[1][0], str) else sorted(expected)
    )


def ids_at(rows):
    return [IDS[row] for row in rows]


@pytest.mark.parametrize("path", CALLS)
def test_a_filter_on_the_whole_source(client, source, path):
    rows, pinned = np.flatnonzero(PASSES), int(np.flatnonzero(~PASSES)[3])
    rules = {"include": [IDS[pinned], IDS[rows[5]]], "exclude": [IDS[rows[COSINES[rows].argmax()]]]}
    plain = ask(client, path, **source, **rules, candidates=ids_at(rows), scores=COSINES[rows])
    assert_alike(ask(client, path, **source, **rules, filter=FILTER, scores=COSINES), plain, [*rows, pinned])


@pytest.mark.parametrize("path", CALLS)
@pytest.mark.parametrize("count", [40, 300])
def test_a_filter_on_ranked_candidates(client, source, path, count):
    rows = np.random.default_rng(count).permutation(COUNT)[:count]
    places, pinned = np.flatnonzero(PASSES[rows]), int(np.flatnonzero(~PASSES[rows])[0])
    rules = {"score_type": "rank", "include": [IDS[rows[pinned]]]}
    plain = ask(client, path, **source, **rules, candidates=ids_at(rows[places]))
    sent = [*ids_at(rows), "gone", IDS[rows[places[0]]]]
    assert_alike(ask(client, path, **source, **rules, candidates=sent, filter=FILTER), plain, [*places, pinned])


@pytest.mark.parametrize("path", CALLS)
@pytest.mark.parametrize(
    ("fields", "count"), [({}, 200), ({"fetch": 30, "filter": FILTER}, 30), ({"fetch": 999}, COUNT)]
)
def test_a_query_takes_the_best_of_the_source(client, source, path, fields, count):
    rows = np.argsort(np.where(PASSES | ("filter" not in fields), -COSINES, 2))[:count]
    plain = ask(client, path, **source, candidates=ids_at(rows), scores=COSINES[rows])
    assert_alike(ask(client, path, **source, **fields, query=VECTOR * 1e200), plain, rows)


def test_a_query_scores_candidates_and_skips_those_without_a_vector(client, source):
    answer = post(client, "rerank", **source, candidates=["gone", *IDS[:20]], query=VECTOR, fetch=3, size=30)
    assert sorted(item["index"] for item in answer["results"]) == list(range(1, 21))
    assert [item["score"] for item in answer["results"]] == pytest.approx(
        [COSINES[item["index"] - 1] for item in answer["results"]]
    )
    assert "'gone', which the dataset lacks: skipped" in answer["notes"][0]


@pytest.mark.parametrize("path", CALLS)
def test_boosts_add_to_the_standardised_score(client, source, path):
    """At diversity δ, a quality q counts as 2 log q in re-ranking, and as 2δ / (1 - δ) log q in sampling."""
    boosts = [{"by": 1.5, "attribute": "genre", "value": "b"}, {"by": -2, "ids": [*IDS[:30], IDS[0], "gone"]}]
    lifts = 1.5 * np.array(["b" in genres for genres in GENRES]) - 2 * (np.arange(COUNT) < 30)
    fields = {"candidates": IDS[:60], "scores": COSINES[:60], "diversity": 0.5}
    weighted = ask(client, path, **CATALOGUE, **fields, quality=np.exp(lifts / 2))
    assert ask(client, path, **source, **fields, boosts=boosts) == weighted != ask(client, path, **source, **fields)


def test_a_changed_catalogue_is_filtered_and_searched_as_it_now_is(client):
    first = post(client, "datasets", 201, **CATALOGUE)["id"]
    assert client.put("/v1/names/queried", json={"dataset": first}).is_success
    fields = {"dataset": "queried", "query": VECTOR, "diversity": 0, "size": 3}
    before = [item["id"] for item in post(client, "rerank", **fields, filter=FILTER)["results"]]
    upsert = {"ids": ["new", before[1]], "features": [VECTOR, VECTOR], "attributes": {"brand": ["acme", "zenith"]}}
    post(client, "names/queried/changes", **upsert, tags={"genre": [[], []]}, remove=[before[0]])
    results = post(client, "rerank", **fields, filter=FILTER)["results"]
    assert [item["id"] for item in results[:2]] == ["new", before[2]] and results[0]["index"] == COUNT - 1
    assert {item["id"] for item in post(client, "rerank", **fields)["results"][:2]} == {"new", before[1]}


def test_a_large_catalogue_is_searched_exactly_though_rounding_cannot_tell_its_items_apart(client):
    rng = np.random.default_rng(1)
    features = (1 + rng.standard_normal((35_000, 64)) * rng.choice([1e-3, 1], (35_000, 1), p=[0.03, 0.97])).astype("f4")
    features[100:130], brands = features[7], rng.choice(["acme", "zenith"], len(features))
    stored = post(client, "datasets", 201, features=features, attributes={"brand": brands.tolist()})["id"]
    assert client.put("/v1/names/searched", json={"dataset": stored}).is_success

    def check(query):
        lengths = np.linalg.norm(features.astype(float), axis=1) * np.linalg.norm(query.astype(float))
        cosines = np.einsum("ij,j", features, query, dtype=float) / lengths
        for filter, passes in [([], True), ([{"attribute": "brand", "any_of": ["acme"]}], brands == "acme")]:
            expected = np.argsort(np.where(passes, -cosines, 2), kind="stable")[:20]
            fields = {"query": query.astype(float), "filter": filter, "fetch": 20, "size": 20, "diversity": 0}
            results = post(client, "rerank", dataset="searched", **fields)["results"]
            assert [item["index"] for item in results] == expected.tolist()
            assert [item["score"] for item in results] == pytest.approx(cosines[expected], abs=1e-12)

    queries = [1 + 0.1 * rng.standard_normal(64), features[7].copy(), rng.standard_normal(64)]
    for query in queries:
        check(query)
    upsert = {"ids": ["9"], "features": queries[2:], "attributes": {"brand": ["acme"]}}
    post(client, "names/searched/changes", **upsert, remove=["7"])
    features = features.astype(float)
    features[9], brands[9] = queries[2], "acme"
    features, brands = np.delete(features, 7, axis=0), np.delete(brands, 7)
    for query in queries:
        check(query)


def test_a_filter_that_nothing_passes_says_so(client, source):
    nothing = [{"attribute": "brand", "any_of": ["Acme"]}]
    answer = post(client, "rerank", **source, filter=nothing, query=VECTOR)
    assert answer["results"] == [] and "No item passes filter" in answer["notes"][0]
    assert "filter" in post(client, "m-dpp/sample", 422, **source, filter=nothing, size=1)["detail"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"filter": [{"attribute": "colour", "any_of": ["red"]}]}, "no attribute or tag 'colour'"),
        ({"filter": [{"attribute": "brand"}]}, "any_of, none_of or both"),
        ({"boosts": [{"by": 1, "attribute": "brand"}]}, "either ids, or attribute and value"),
        ({"boosts": [{"by": 1, "ids": [], "value": "acme"}]}, "either ids, or attribute and value"),
        ({"query": [1, 2]}, "query has 2 numbers, but each item has 40"),
        ({"query": np.zeros(40)}, "all zeros"),
        ({"query": VECTOR, "scores": COSINES}, "leave scores"),
        ({"query": VECTOR, "fetch": 1}, "fetch"),
        (
            {
                "query": [1, 0],
                "features": None,
                "ids": None,
                "attributes": None,
                "tags": None,
                "kernel_matrix": np.eye(2),
            },
            "matrix",
        ),
    ],
)
def test_refusals_name_their_cause(client, fields, cause):
    assert cause in post(client, "m-dpp/sample", 422, **CATALOGUE | fields, size=2)["detail"]
