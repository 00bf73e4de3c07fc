"""Answers are written in short pieces, and count against the memory budget."""

import numpy as np
import pytest

from dppserve.errors import BeyondLimitsError
from dppserve.runtime.blocks import Workspace
from dppserve_service.operations.plan import dump, json_pieces
from dppserve_service.operations.table import OPERATIONS

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "value",
    [
        [{}, [], np.empty((0, 3)), np.empty((3, 0)), np.float32(0.1), None, 'a"b', (1, 2), np.array([np.nan, -np.inf])],
        RNG.random(300_000, np.float32),
        RNG.random((3, 100_000)).T,
        RNG.random(300_000) < 0.5,
        [{"ids": [f"item {n}" for n in range(200_000)], "indices": np.arange(200_000)}] * 2,
        [{"ids": ["é" * 300] * (n % 7)} for n in range(5000)],
    ],
    ids=["odd values", "long array", "strided rows", "booleans", "few long samples", "many samples"],
)
def test_pieces_are_short_and_join_to_the_same_json(value):
    pieces = json_pieces({"first": value, "last": 1})
    assert b"".join(pieces) == dump({"first": value, "last": 1})
    assert max(map(len, pieces)) < 1_000_000


def test_an_answer_past_the_budget_is_refused_while_it_is_written():
    with Workspace(bytes=10e6).active(), pytest.raises(BeyondLimitsError, match="The answer needs"):
        json_pieces({"ids": ["x" * 100_000] * 1_000_000})


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("m-dpp/sample", {"size": 2, "n_samples": 200}),
        ("dpp/sample", {"expected_size": 2, "n_samples": 200}),
        ("coreset", {"size": 10, "clusters": 2, "n_samples": 50}),
        ("rerank", {"size": 30}),
        ("rerank/batch", {"queries": [{"size": 5}] * 50}),
        ("select", {"size": 30}),
        ("deduplicate", {}),
        ("layout", {}),
    ],
)
def test_an_answer_is_priced_with_the_length_of_its_ids(context, path, fields):
    (operation,) = [each for each in OPERATIONS if each.path == f"/v1/{path}"]
    items = {"features": RNG.normal(size=(40, 3)).tolist(), "ids": [f"{n:x>100000}" for n in range(40)]}
    plan = operation.plan(context, operation.request_model.model_validate(items | fields))
    assert plan.cost.bytes > sum(map(len, json_pieces(plan.run()))) > 1_000_000
