"""Sampling and probabilities through a real server."""

import base64
import json

import numpy as np
import pytest

from dppserve_service.schemas.prepare import PrepareAnswer
from tests.laws import assert_follows, enumerate_law, marginal, marginals

RNG = np.random.default_rng(0)
FEATURES = RNG.standard_normal((12, 40)) + 1
UNITS = FEATURES / np.linalg.norm(FEATURES, axis=1)[:, None]
IDS = [f"item-{row}" for row in range(12)]
CATALOGUE = {"features": FEATURES.tolist(), "ids": IDS}
TALL = np.array([[1, 0, 0], [2, 1, 0], [0, 1, 1], [1, -1, 2], [0, 3, 1], [2, 2, -1.0]])
LINE = np.array([[0], [2], [3], [9], [14], [15], [30.0]])
WHOLE = TALL @ TALL.T + np.eye(6)


def post(client, path, status=200, **fields):
    body = json.dumps(fields, default=np.ndarray.tolist)
    reply = client.post(f"/v1/{path}", content=body, headers={"content-type": "application/json"})
    assert reply.status_code == status, reply.text
    return reply.json()


def store(client, features):
    fields = {"features_base64": base64.b64encode(features.astype(np.float32)).decode(), "dimension": features.shape[1]}
    return post(client, "datasets", 201, **fields)["id"]


@pytest.fixture(scope="module")
def catalogue(client):
    return post(client, "datasets", 201, **CATALOGUE)["id"]


def linear(features):
    return {"features": features, "kernel": {"type": "linear"}}


def gaussian(features, bandwidth):
    return {"features": features, "kernel": {"type": "gaussian", "bandwidth": bandwidth}}


HARD_INPUTS = {
    "tiny scale": ({"kernel_matrix": WHOLE * 1e-150}, WHOLE, 3),
    "huge scale": (linear(TALL * 1e75), TALL @ TALL.T, 2),
    "size equal to the rank": (linear(TALL), TALL @ TALL.T, 3),
    "size equal to the items": ({"kernel_matrix": WHOLE}, WHOLE, 6),
    "size zero": ({"kernel_matrix": WHOLE}, WHOLE, 0),
    "dependent column": (linear(TALL @ [[1, 0, 0, 1], [0, 1, 0, 1], [0, 0, 1, 0]]), TALL @ TALL.T, 3),
    "copies": (linear(TALL[[0, 0, 1, 1, 2, 3]]), (TALL @ TALL.T)[np.ix_([0, 0, 1, 1, 2, 3], [0, 0, 1, 1, 2, 3])], 2),
    "zero vector": (
        linear(TALL * [[1], [1], [0], [1], [1], [1]]),
        np.outer(k := [1, 1, 0, 1, 1, 1], k) * (TALL @ TALL.T),
        2,
    ),
    "all zero": ({"kernel_matrix": np.zeros((3, 3))}, np.zeros((3, 3)), None),
    "timestamps": (gaussian(LINE + 1.75e9, 5), np.exp(-((LINE - LINE.T) ** 2) / 50), 3),
    "tiny bandwidth": (gaussian(LINE, 1e-6), np.eye(7), 3),
    "certain item": ({"marginal_kernel": np.diag([1, 0.5, 0.2])}, np.diag([1e14, 1, 0.25]), 2),
}


@pytest.mark.parametrize("name", HARD_INPUTS)
def test_hard_inputs_give_the_right_probabilities_and_samples(client, name):
    fields, matrix, size = HARD_INPUTS[name]
    fields = fields if size is None else fields | {"size": size}
    right = marginals(enumerate_law(matrix, size), len(matrix))
    np.testing.assert_allclose(post(client, "inclusion-probabilities", **fields)["probabilities"], right, atol=1e-9)
    samples = post(client, "dpp/sample" if size is None else "m-dpp/sample", **fields, n_samples=2000, seed=1)[
        "samples"
    ]
    counts = np.bincount([index for sample in samples for index in sample["indices"]], minlength=len(right))
    assert (np.abs(counts - 2000 * right) <= 5 * np.sqrt(2000 * right * np.abs(1 - right)) + 1e-6).all()


@pytest.mark.parametrize("conditions", [{}, {"include": ["item-9"], "exclude": ["item-2", "item-11"]}])
def test_scored_slates_follow_their_logged_propensities(client, catalogue, conditions):
    rows, scores = [5, 2, 9, 0, 7, 3, 8], np.array([3.0, 9, 4, 1, 6, 2, 5])
    fields = {"dataset": catalogue, "candidates": [IDS[row] for row in rows], "scores": scores, "size": 3}
    fields |= {"diversity": 0.6, **conditions}
    weighted = UNITS[rows] * np.exp((scores - scores.mean()) / scores.std() / 3)[:, None]
    law = enumerate_law(weighted @ weighted.T, 3, *([[2], [1]] if conditions else []))

    answer, *more = (post(client, "m-dpp/sample", **fields, n_samples=10_000, seed=seed) for seed in range(2, 6))
    assert_follows([sample["indices"] for part in [answer, *more] for sample in part["samples"]], law)
    logged = post(client, "m-dpp/sample", **fields, n_samples=20, seed=2, with_probabilities=True)["samples"]
    for sample, plain in zip(logged, answer["samples"], strict=False):
        indices = sample["indices"]
        assert indices == plain["indices"] == sorted(indices, key=lambda index: -scores[index])
        assert sample["ids"] == [IDS[rows[index]] for index in indices]
        assert sample["log_probability"] == pytest.approx(np.log(law[tuple(sorted(indices))]))
        assert sample["inclusion_probabilities"] == pytest.approx(marginals(law, 7)[indices])

    subsets = [["item-5", "item-9"], ["item-5", "item-9", "item-7"], ["item-1"]]
    chances = post(client, "inclusion-probabilities", **fields, subsets=subsets)["probabilities"]
    assert chances == pytest.approx([marginal(law, [0, 2]), law[0, 2, 4], 0])
    logs = post(client, "log-probability", **fields, subsets=subsets)["log_probabilities"]
    assert logs == [None, pytest.approx(np.log(law[0, 2, 4])), None]


def test_repeated_and_missing_candidates(client, catalogue):
    fields = {"dataset": catalogue, "candidates": ["item-1", "item-1", "gone", "item-2", "item-3"], "size": 2}
    matrix = np.diag([0.0, 0, np.mean(1 - (UNITS[2:4] @ UNITS[1]) ** 2), 0, 0])  # The others' novelty beside item-1.
    matrix[np.ix_([0, 3, 4], [0, 3, 4])] = UNITS[1:4] @ UNITS[1:4].T
    kept = post(client, "inclusion-probabilities", **fields)
    assert kept["probabilities"] == pytest.approx(marginals(enumerate_law(matrix, 2), 5))
    assert len(kept["notes"]) == 3
    skipped = post(client, "inclusion-probabilities", **fields, on_missing="skip")["probabilities"]
    assert skipped == pytest.approx(marginals(enumerate_law(matrix, 2, exclude=[2]), 5))
    assert "gone" in post(client, "m-dpp/sample", 422, **fields, on_missing="error")["detail"]


@pytest.mark.parametrize("path", ["m-dpp/sample", "rerank"])
def test_an_included_id_that_the_dataset_lacks_follows_on_missing(client, catalogue, path):
    fields = {"dataset": catalogue, "candidates": IDS[:4], "scores": [4, 3, 2, 1], "include": ["new"], "size": 2}

    def chosen(answer):
        assert any("'new', which the dataset lacks" in note for note in answer["notes"])
        if path == "rerank":
            return {item["id"]: item["index"] for item in answer["results"]}
        return dict(zip(answer["samples"][0]["ids"], answer["samples"][0]["indices"], strict=True))

    assert chosen(post(client, path, **fields))["new"] == 4
    assert "new" not in chosen(post(client, path, **fields, on_missing="skip"))
    assert "'new'" in post(client, path, 422, **fields, on_missing="error")["detail"]


def test_the_same_seed_gives_the_same_items_from_every_tier_and_form(start_server, redis_server):
    features = RNG.standard_normal((300, 2)).astype(np.float32)
    first, second = start_server(redis_url=redis_server.url), start_server(redis_url=redis_server.url)

    def draw(server, **source):
        answer = post(server.client, "m-dpp/sample", **source, size=30, n_samples=5, seed=2**63 - 1)
        return answer["cache"], answer["samples"], answer["kernel"]

    answers = [draw(first, features=features)]
    stored = post(first.client, "datasets", 201, features=features)["id"]
    answers.append(draw(first, dataset=stored))
    first.stop()
    answers.append(draw(second, features_base64=base64.b64encode(features).decode(), dimension=2))
    first.start()
    answers.append(draw(first, dataset=stored))
    assert [answer[0] for answer in answers] == ["computed", "memory", "redis", "disk"]
    assert all(answer[1:] == answers[0][1:] for answer in answers)


def test_a_chosen_seed_is_returned_and_repeats(client, catalogue):
    answer = post(client, "dpp/sample", dataset=catalogue, expected_size=4, n_samples=5)
    assert 0 <= answer["seed"] < 2**53
    again = post(client, "dpp/sample", dataset=catalogue, expected_size=4, n_samples=5, seed=answer["seed"])
    assert again["samples"] == answer["samples"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("m-dpp/sample", {"method": "mcmc"}),
        ("m-dpp/sample", {"kernel": {"approximation": "nystrom", "rank": 6}}),
        ("inclusion-probabilities", {"kernel": {"type": "gaussian", "approximation": "fourier", "rank": 6}}),
        ("inclusion-probabilities", {"method": "saddlepoint"}),
    ],
)
def test_approximations_say_so(client, catalogue, path, fields):
    for _ in range(2):  # computed, then cached
        answer = post(client, path, dataset=catalogue, size=3, **fields)
        assert answer["exact"] is False
        assert "kernel" not in fields or "error" in answer["notes"][0]


def test_a_kernel_too_large_to_decompose_is_still_sampled_exactly(client):
    stored = store(client, RNG.standard_normal((40_000, 10)))
    answers = [post(client, "m-dpp/sample", dataset=stored, size=10, seed=3) for _ in range(2)]
    assert [(a["method"], a["exact"], a["cache"]) for a in answers] == [
        ("intermediate", True, tier) for tier in ("computed", "memory")
    ]
    assert answers[0]["samples"] == answers[1]["samples"]
    assert "nystrom" in post(client, "inclusion-probabilities", 422, dataset=stored, size=10)["detail"]
    assert post(client, f"datasets/{stored}/prepare", size=10)["rank"] is None


def test_prepare_gives_the_spectrum_and_warms_the_cache(client):
    stored = post(client, "datasets", 201, kernel_matrix=WHOLE * 3)["id"]
    answer = PrepareAnswer.model_validate(post(client, f"datasets/{stored}/prepare"))
    assert (answer.rank, answer.cache) == (6, "computed")
    assert answer.spectrum == pytest.approx(np.linalg.eigvalsh(WHOLE * 3)[::-1])
    assert post(client, "m-dpp/sample", dataset=stored, size=2)["cache"] == "memory"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (linear(TALL) | {"size": 4}, "rank of 3"),
        (gaussian(np.ones((5, 2)), 1) | {"size": 2}, "rank of 1"),
        ({"kernel_matrix": WHOLE, "size": 7}, "only 6 items"),
        ({"kernel_matrix": WHOLE, "size": -1}, "size"),
        ({"kernel_matrix": np.diag([1, np.nan]), "size": 1}, "finite"),
        ({"kernel_matrix": np.triu(WHOLE), "size": 1}, "symmetric"),
        ({"kernel_matrix": WHOLE - 3 * np.eye(6), "size": 1}, "eigenvalue"),
        ({"kernel_matrix": WHOLE, "kernel": {"type": "cosine"}, "size": 1}, "applies to features"),
        (CATALOGUE | {"size": 1, "include": IDS[:2]}, "count towards"),
        (CATALOGUE | {"size": 1, "scores": np.arange(12), "diversity": 0}, "above 0"),
        (CATALOGUE | {"size": 1, "steps": 5}, "mcmc"),
        (linear(TALL[[0, 0, 1]]) | {"size": 2, "include": [0, 1]}, "cannot be in one sample"),
        ({"graph": {"sources": [0], "targets": [1]}, "size": 1}, "/v1/graph/sample"),
        ({"features": [], "size": 1}, "only 0 items"),
    ],
)
def test_refusals_name_their_cause(client, fields, cause):
    assert cause in post(client, "m-dpp/sample", 422, **fields)["detail"]


@pytest.mark.parametrize("allowed", [30, 400])
def test_exclude_and_quality_zero_and_candidates_agree(client, allowed):
    rng = np.random.default_rng(3)
    points = np.vstack([rng.random((allowed, 2)), rng.uniform(-100, 100, (600 - allowed, 2))])
    order = rng.permutation(allowed)
    ways = {"exclude": list(range(allowed, 600))}, {"quality": np.arange(600.0) < allowed}, {"candidates": order}
    excluding, weighing, narrowing = (
        post(client, "inclusion-probabilities", features=points, size=25, **{name: np.asarray(sent, int)})
        for way in ways
        for name, sent in way.items()
    )
    assert excluding["kernel"] == weighing["kernel"] == narrowing["kernel"]
    assert excluding["exact"] and weighing["exact"] and narrowing["exact"]
    assert excluding["probabilities"] == pytest.approx(weighing["probabilities"], abs=1e-6)
    assert np.array(excluding["probabilities"])[order] == pytest.approx(narrowing["probabilities"], abs=1e-6)


def test_slates_with_close_included_items_have_their_probabilities(client):
    rng = np.random.default_rng(4)
    points = np.vstack([rng.random((9, 2)), rng.uniform(-100, 100, (2000, 2))])
    fields = {"features": points, "size": 15, "include": list(range(9)), "with_probabilities": True}
    for _ in range(2):  # priced from cold, and then from what the first left behind
        answer = post(client, "m-dpp/sample", **fields, n_samples=50)
        assert answer["exact"] and all(sample["log_probability"] is not None for sample in answer["samples"])


def test_prepare_with_a_size_warms_a_route_that_needs_no_spectrum(client):
    stored = store(client, np.random.default_rng(1).standard_normal((400, 8)))
    assert post(client, f"datasets/{stored}/prepare", size=6)["rank"] == 400
    answer = post(client, "m-dpp/sample", dataset=stored, size=6, with_probabilities=True)
    assert (answer["method"], answer["cache"]) == ("cholesky", "memory")


def test_only_draws_of_under_two_milliseconds_are_priced_for_the_event_loop(client):
    rng = np.random.default_rng(2)
    stored = store(client, rng.standard_normal((4000, 384)))

    def milliseconds(path, **fields):
        reply = client.post(f"/v1/{path}/sample", json={"dataset": stored, **fields}).raise_for_status()
        return float(reply.headers["x-estimate"].split(",")[0].removeprefix("ms="))

    assert milliseconds("m-dpp", size=10) > 50
    assert milliseconds("m-dpp", size=10) < 2
    assert milliseconds("m-dpp", size=10, scores=rng.gumbel(size=4000).tolist()) < 2
    assert milliseconds("dpp") > 2
    assert milliseconds("m-dpp", size=10, exclude=list(range(3000))) > 2
