"""`/v1/coreset` and `/v1/column-subset`."""

import numpy as np
import orjson
import pytest

from dppserve import estimate
from dppserve.coresets import ColumnSelector, coreset
from dppserve_service.base.settings import Settings
from dppserve_service.operations import coreset as coreset_operation
from dppserve_service.operations.context import open_context
from dppserve_service.schemas.coreset import (
    ColumnSubsetAnswer,
    ColumnSubsetRequest,
    CoresetAnswer,
    CoresetRequest,
    EstimateAnswer,
)
from tests.service.stored import store

POINTS = np.random.default_rng(0).normal(size=(150, 3))
FEATURES, TARGETS = POINTS.tolist(), (POINTS @ [1, 2, 3] + np.sin(np.arange(150))).tolist()
OPTIONS = [
    {},
    {"clusters": 4, "weights": list(range(150))},
    {"clusters": 4, "objective": "kmedians"},
    {"objective": "uniform"},
    {"objective": "linear_regression", "targets": TARGETS},
    {"objective": "linear_regression", "targets": TARGETS, "intercept": True},
    {"objective": "logistic_regression", "targets": [float(target > 0) for target in TARGETS]},
    {"sensitivities": list(range(1, 151))},
    {"sensitivities": list(range(150, 0, -1))},
    {"method": "m_dpp"},
    {"method": "iid_sensitivity"},
    {"method": "iid_uniform"},
]


def plain(answer):
    return orjson.loads(orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY))


def draw(context, **fields):
    return plain(coreset_operation.plan(context, CoresetRequest(**fields)).run())


@pytest.mark.parametrize("options", OPTIONS)
def test_the_answer_is_the_library_s_whatever_else_is_cached(client, options):
    ids = [f"item {row}" for row in range(150)]
    body = {"features": FEATURES, "ids": ids, "size": 12, "seed": 5, "with_error": True} | options
    answer = CoresetAnswer.model_validate(client.post("/v1/coreset", json=body).json())
    expected, [sample] = coreset(POINTS, 12, with_error=True, rng=5, **options), answer.samples
    assert (sample.indices, sample.ids) == (expected.indices.tolist(), [ids[row] for row in expected.indices])
    assert [*sample.weights, sample.max_error] == pytest.approx([*expected.weights, expected.max_error])
    assert answer.exact and answer.method == options.get("method", "projection")
    assert (answer.kernel is not None) == (answer.method == "m_dpp")


def test_every_cache_tier_gives_the_same_items(tmp_path, redis_server):
    def answers(folder, repeats):
        with open_context(Settings(data_dir=tmp_path / folder, redis_url=redis_server.url)) as context:
            dataset = store(context, features=FEATURES)
            for _ in range(repeats):
                bodies = [{"size": 12, "with_error": True} | options for options in OPTIONS] + [{"target_error": 0.3}]
                columns = coreset_operation.plan_column_subset(
                    context, ColumnSubsetRequest(dataset=dataset, size=2, seed=1)
                )
                yield [draw(context, dataset=dataset, seed=1, **body) for body in bodies] + [plain(columns.run())]

    rounds = [*answers("one", 2), *answers("one", 1), *answers("another", 1)]
    tiers = [{answer.pop("cache") for answer in one_round} for one_round in rounds]
    assert tiers == [{"computed"}, {"memory"}, {"disk"}, {"redis"}]
    assert all(one_round == rounds[0] for one_round in rounds)


def test_stored_target_columns(context):
    options = {"objective": "linear_regression", "size": 9, "seed": 2}
    inline = draw(context, features=FEATURES, targets=TARGETS, **options)["samples"]
    one = store(context, features=FEATURES, target_columns={"price": TARGETS})
    two = store(context, features=FEATURES, target_columns={"price": TARGETS, "age": TARGETS[::-1]})
    assert draw(context, dataset=one, **options)["samples"] == inline
    assert draw(context, dataset=two, target_column="price", **options)["samples"] == inline
    assert draw(context, dataset=two, target_column="age", **options)["samples"] != inline


def test_target_error_gives_the_size_and_the_errors(context):
    answer = draw(context, features=FEATURES, target_error=0.1, n_samples=100, seed=0, quality=[2.0] * 150)
    assert 5 < answer["size"] == len(answer["samples"][0]["indices"]) < 100
    assert np.mean([sample["max_error"] <= 0.1 for sample in answer["samples"]]) > 0.85
    assert answer["notes"] == ["The data's quality plays no part in this call."]


def test_a_cached_plan_is_priced_as_a_draw(context):
    request = CoresetRequest(dataset=store(context, features=FEATURES), size=12)
    first = coreset_operation.plan(context, request)
    first.run()
    assert coreset_operation.plan(context, request).cost.seconds < 1e-3 < first.cost.seconds


def test_column_subset(client):
    body = {"features": FEATURES, "size": 2, "n_samples": 4, "seed": 3}
    answer = ColumnSubsetAnswer.model_validate(client.post("/v1/column-subset", json=body).json())
    expected = ColumnSelector.of(POINTS).sample(2, 4, rng=3)
    assert [sample.indices for sample in answer.samples] == [subset.indices.tolist() for subset in expected]
    assert [sample.error for sample in answer.samples] == pytest.approx([subset.error for subset in expected])
    assert answer.pca_error == pytest.approx(np.linalg.svd(POINTS, compute_uv=False)[2])


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("coreset", {"size": 0}, "size"),
        ("coreset", {"size": None}, "target_error"),
        ("coreset", {"features": []}, "at least one row"),
        ("coreset", {"features": None, "kernel_matrix": [[1]]}, "needs features"),
        ("coreset", {"objective": "linear_regression"}, "needs targets"),
        ("coreset", {"objective": "linear_regression", "target_column": "price"}, "no target column 'price'"),
        ("coreset", {"targets": TARGETS, "target_column": "price"}, "not both"),
        ("coreset", {"weights": []}, "weights has 0 numbers"),
        ("coreset", {"method": "m_dpp", "features": [[1], [1], [1]]}, "rank"),
        ("coreset", {"method": "m_dpp", "kernel": {"approximation": "fourier", "rank": 10**15}}, "limit"),
        ("column-subset", {"size": 10**18}, "rank of the features, 3"),
        ("column-subset", {"features": None, "graph": {"sources": [0], "targets": [1]}}, "needs features"),
    ],
)
def test_unusable_requests_are_refused_by_name(client, path, fields, cause):
    response = client.post(f"/v1/{path}", json={"features": FEATURES, "size": 2} | fields)
    assert response.status_code == 422 and cause in response.json()["detail"]


IDS, KINDS = [f"item {row}" for row in range(150)], [f"kind {row % 4}" for row in range(150)]
TABLE = {"features": FEATURES, "ids": IDS, "attributes": {"kind": KINDS}, "target_columns": {"mass": [*range(1, 151)]}}


def test_a_filter_candidates_and_exclusion_give_the_library_s_coreset(client):
    rows = [row for row in range(150) if row % 4 != 1][::-1]
    common = TABLE | {"size": 12, "seed": 4, "strata": "kind", "include": ["item 2"], "clusters": 2}
    masses = np.arange(1.0, 151)
    expected = coreset(POINTS, 12, clusters=2, strata=KINDS, candidates=rows, include=[2], weights=masses, rng=4)
    for fields in [
        {"filter": [{"attribute": "kind", "none_of": ["kind 1"]}], "weight_column": "mass"},
        {"exclude": [*IDS[1::4], "unknown"], "weights": masses.tolist()},
        {"candidates": [IDS[row] for row in rows], "weights": masses[rows].tolist()},
        {"candidates": [IDS[row] for row in rows], "weights": masses.tolist()},
        {"candidates": [*(IDS[row] for row in rows if row != 2), "item 0", "unknown"], "weight_column": "mass"},
    ]:
        [sample] = CoresetAnswer.model_validate(client.post("/v1/coreset", json=common | fields).json()).samples
        assert dict(zip(sample.ids, sample.weights, strict=True)) == pytest.approx(
            {IDS[row]: weight for row, weight in zip(expected.indices, expected.weights, strict=True)}
        )
        numbered = [*fields["candidates"], "item 2"] if "candidates" in fields else IDS
        assert [numbered[index] for index in sample.indices] == sample.ids and sample.indices == sorted(sample.indices)


def test_each_condition_has_its_own_cached_scheme(context):
    dataset = store(context, **TABLE)
    conditions = [{}, {"strata": "kind"}, {"include": IDS[:2]}, {"exclude": IDS[:2]}, {"candidates": IDS[:99]}]
    conditions += [{"weight_column": "mass"}, {"sensitivity_column": "mass"}]
    first, again = ([draw(context, dataset=dataset, size=9, seed=0, **one) for one in conditions] for _ in range(2))
    assert [answer["cache"] for answer in first + again] == ["computed"] * 7 + ["memory"] * 7
    assert [answer["samples"] for answer in first] == [answer["samples"] for answer in again]


def test_an_estimate_is_the_library_s(client):
    drawn = coreset(POINTS, 30, objective="uniform", strata=KINDS, rng=0)
    rows, values = drawn.indices[::-1], np.array(TARGETS)[drawn.indices[::-1]]
    body = {"sample": [IDS[row] for row in rows], "weights": [5] * 30, "values": values.tolist(), "confidence": 0.9}
    answer = EstimateAnswer.model_validate(client.post("/v1/estimate", json=TABLE | body | {"strata": "kind"}).json())
    expected = estimate(POINTS, rows, [5] * 30, values, strata=KINDS, confidence=0.9)
    assert (answer.total, answer.low, answer.high) == pytest.approx((5 * values.sum(), expected.low, expected.high))


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("coreset", {"strata": "colour"}, "attributes: ['kind']"),
        ("coreset", {"include": ["x"]}, "include holds 'x'"),
        ("coreset", {"include": IDS[:1], "exclude": IDS[:1]}, "both hold 'item 0'"),
        ("coreset", {"candidates": IDS[:9], "weights": [1, 2]}, "150 items and 9 candidates"),
        ("coreset", {"weights": TARGETS, "weight_column": "mass"}, "not both"),
        ("estimate", {"sample": ["x", *IDS[:2]]}, "sample holds 'x'"),
        ("estimate", {"sample": IDS[:1] * 3}, "repeats"),
        ("estimate", {"values": [1]}, "3 weights and 1 values"),
    ],
)
def test_unusable_surveys_are_refused_by_name(client, path, fields, cause):
    own = {"size": 5} if path == "coreset" else {"sample": IDS[:3], "weights": [50] * 3, "values": [1, 2, 4]}
    response = client.post(f"/v1/{path}", json=TABLE | own | fields)
    assert response.status_code == 422 and cause in response.json()["detail"]
