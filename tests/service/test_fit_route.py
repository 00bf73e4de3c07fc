import numpy as np
import pytest

from dppserve_service.schemas.learning import FitAnswer
from tests.slates import BANDWIDTH, DIVERSITY, simulate


def observed(slates):
    return [
        {"chosen": rows[chosen].tolist(), "candidates": rows.tolist(), "scores": scores.tolist()}
        for chosen, rows, scores in slates
    ]


def fit(client, **fields):
    reply = client.post("/v1/kernel/fit", json=fields)
    assert reply.status_code == 200, reply.text
    FitAnswer.model_validate(reply.json())
    return reply.json()


def test_known_parameters_come_back_and_pass_on_to_sampling_and_reranking(client):
    points, traits, slates = simulate(500)
    data, observations = {"features": points.tolist()}, observed(slates)
    answer = fit(client, **data, observations=observations, quality_features=traits.tolist(), seed=0)
    assert answer["kernel"]["bandwidth"] == pytest.approx(BANDWIDTH, rel=0.1)
    assert answer["diversity"] == pytest.approx(DIVERSITY, abs=0.03)
    assert answer["held_out_log_likelihood"] > answer["default_held_out_log_likelihood"]

    query = {name: observations[0][name] for name in ("candidates", "scores")}
    query |= data | {name: answer[name] for name in ("kernel", "diversity", "quality")}
    assert len(client.post("/v1/rerank", json=query | {"size": 3}).json()["results"]) == 3
    assert client.post("/v1/dpp/sample", json=query).json()["kernel"] == answer["kernel"]


@pytest.mark.parametrize("likelihood", ["dpp", "m_dpp"])
def test_the_likelihood_is_that_of_the_law_which_sampling_follows(client, likelihood):
    points, _, slates = simulate(20)
    data = {"features": points.tolist(), "quality": np.linspace(0.5, 2, 200).tolist(), "on_missing": "skip"}
    observations = [seen for seen in observed(slates) if seen["chosen"]]
    observations[0]["candidates"].append("withdrawn")
    observations[0]["scores"].append(105.0)
    answer = fit(client, **data, observations=observations, likelihood=likelihood)
    assert "observations[0]" in answer["notes"][0]
    data |= {name: answer[name] for name in ("kernel", "diversity", "quality")}
    logs = []
    for seen in observations:
        size = len(seen["chosen"]) if likelihood == "m_dpp" else None
        asked = {"candidates": seen["candidates"], "scores": seen["scores"], "subsets": [seen["chosen"]], "size": size}
        logs += client.post("/v1/log-probability", json=data | asked).json()["log_probabilities"]
    assert answer["log_likelihood"] == pytest.approx(np.mean(logs), abs=1e-6)


def test_a_kernel_matrix_gets_a_scale(client):
    observations = [{"chosen": chosen} for chosen in ([0], [1], [0, 1], [0, 1], [0, 1])]
    answer = fit(client, kernel_matrix=[[1, 0], [0, 1]], observations=observations)
    assert answer["quality"] == pytest.approx([2, 2], rel=1e-2)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"observations": [{"chosen": []}, {"chosen": ["9"]}]}, "observations[1], chosen holds '9'"),
        ({"observations": [{"chosen": ["1"], "candidates": ["0"]}]}, "candidates lacks"),
        ({"observations": [{"chosen": ["1"], "scores": [1]}]}, "scores has 1"),
        ({"observations": [{"chosen": [], "candidates": []}]}, "nothing to fit"),
        ({"quality_features": [[1], [2, 3], [4]]}, "quality_features"),
        ({"kernel": {"approximation": "nystrom"}}, "approximation"),
        ({"features": None, "graph": {"sources": [0], "targets": [1]}}, "kind graph"),
        ({"features": [[0.0]] * 50_000}, "candidates"),
    ],
)
def test_refusals_name_their_cause(client, fields, words):
    reply = client.post(
        "/v1/kernel/fit", json={"features": [[0], [1], [3]], "observations": [{"chosen": [0]}]} | fields
    )
    assert reply.status_code == 422, reply.text
    assert words in reply.json()["detail"]
