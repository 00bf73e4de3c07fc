"""The items that a seed gives on every route, so that no change moves them unnoticed.

After a deliberate change, `pytest tests/service/test_pinned_answers.py --repin` writes the new answers down.
"""

import json
from pathlib import Path

import numpy as np
import pytest

PINS = Path(__file__).parents[1] / "fixtures" / "pinned_answers.json"


def rows(n, d):
    return {"features": np.random.default_rng([n, d]).standard_normal((n, d)).round(3).tolist()}


def scores(n):
    return {"scores": np.random.default_rng(n).random(n).round(6).tolist()}


def ring(n):
    weights = 1 + np.random.default_rng(n).random(n).round(3)
    return {"graph": {"sources": list(range(n)), "targets": [*range(1, n), 0], "weights": weights.tolist()}}


NARROW = {"kernel": {"type": "laplacian", "bandwidth": 1}}
TWO_AND_ONE = {"include": ["3", "4"], "exclude": ["5"]}
CASES = {
    "features": ("m-dpp/sample", rows(300, 40) | {"size": 6}),
    "many items a sample": ("m-dpp/sample", rows(400, 160) | {"size": 130}),
    "gaussian": ("m-dpp/sample", rows(200, 3) | {"size": 6}),
    "any size": ("dpp/sample", rows(100, 3)),
    "expected size": ("dpp/sample", rows(100, 3) | {"expected_size": 5}),
    "marginal kernel": ("dpp/sample", {"marginal_kernel": (np.eye(12) / 3 + 0.04).tolist()}),
    "kernel matrix": ("m-dpp/sample", {"kernel_matrix": (np.eye(12) + 0.5).tolist(), "size": 4}),
    "conditioned": ("m-dpp/sample", rows(300, 40) | TWO_AND_ONE | {"size": 6}),
    "most excluded": ("m-dpp/sample", rows(300, 40) | {"size": 6, "exclude": list(map(str, range(250)))}),
    "steep scores": ("m-dpp/sample", rows(300, 40) | scores(300) | {"size": 6, "diversity": 0.05}),
    "flat scores": ("m-dpp/sample", rows(40, 8) | scores(40) | {"size": 6, "diversity": 0.9}),
    "candidates": ("m-dpp/sample", rows(300, 3) | {"size": 6, "candidates": list(map(str, range(50)))}),
    "large narrow kernel": ("m-dpp/sample", rows(4000, 8) | NARROW | {"size": 5}),
    "large smooth kernel": ("m-dpp/sample", rows(4000, 2) | {"size": 30}),
    "fourier": ("m-dpp/sample", rows(200, 3) | {"size": 5, "kernel": {"approximation": "fourier", "rank": 40}}),
    "nystrom": ("m-dpp/sample", rows(200, 3) | {"size": 5, "kernel": {"approximation": "nystrom", "rank": 40}}),
    "swap chain": ("m-dpp/sample", rows(100, 3) | {"size": 5, "method": "mcmc"}),
    "gibbs chain": ("m-dpp/sample", rows(100, 3) | {"size": 5, "method": "mcmc", "chain": "gibbs"}),
    "add-delete chain": ("dpp/sample", rows(100, 3) | {"method": "mcmc"}),
    "coreset": ("coreset", rows(600, 4) | {"size": 10, "clusters": 3}),
    "regression coreset": (
        "coreset",
        rows(600, 4) | {"size": 10, "objective": "linear_regression", "targets": [*range(600)]},
    ),
    "m-dpp coreset": ("coreset", rows(600, 4) | {"size": 10, "method": "m_dpp"}),
    "independent coreset": ("coreset", rows(600, 4) | {"size": 10, "method": "iid_sensitivity"}),
    "columns": ("column-subset", rows(60, 12) | {"size": 4}),
    "graph band": ("graph/sample", ring(80) | {"size": 5}),
    "graph polynomial": ("graph/sample", ring(80) | {"size": 5, "method": "polynomial"}),
    "graph forest": ("graph/sample", ring(80) | {"size": 5, "method": "forest"}),
}
LISTS = {
    "list": rows(300, 40) | scores(300),
    "gaussian list": rows(300, 3) | scores(300) | {"diversity": 0.8},
    "second page": rows(300, 40) | scores(300) | TWO_AND_ONE | {"shown": list(map(str, range(20, 40))), "window": 8},
}


@pytest.fixture
def check_pin(request):
    def check(name, method, indices):
        pins, found = json.loads(PINS.read_text()), f"{method}: {' '.join(map(str, indices))}"
        if request.config.getoption("--repin"):
            pins[name] = found
            PINS.write_text(json.dumps(pins, indent=1) + "\n")
        assert found == pins[name]

    return check


@pytest.mark.parametrize("name", CASES)
def test_a_seed_gives_the_pinned_items(client, check_pin, name):
    call, body = CASES[name]
    answer = client.post(f"/v1/{call}", json=body | {"seed": 7}).raise_for_status().json()
    check_pin(name, answer["method"], answer["samples"][0]["indices"])


@pytest.mark.parametrize("name", LISTS)
def test_re_ranking_gives_the_pinned_list(client, check_pin, name):
    answer = client.post("/v1/rerank", json=LISTS[name]).raise_for_status().json()
    check_pin(name, answer["method"], [result["index"] for result in answer["results"]])
