"""`select` and `deduplicate` over HTTP."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dppserve import DPP, Filter, Kernel, deduplicate, rerank, select
from tests.service.jobs import finished, submit

RNG = np.random.default_rng(0)
FEATURES = RNG.standard_normal((120, 4))[RNG.integers(90, size=150)].round(3)
IDS = [f"item-{row}" for row in range(150)]
SIDES = ["left", "right", "right"] * 50
WEIGHTS = RNG.random(150).round(3)
DATA = {"features": FEATURES.tolist(), "ids": IDS, "attributes": {"side": SIDES}}
RIGHT = [{"attribute": "side", "any_of": ["right"]}]


def ask(client, call, **fields):
    return client.post(f"/v1/{call}", json=DATA | fields).raise_for_status().json()


@pytest.mark.parametrize("goal", ["representative", "spread"])
def test_select_is_the_librarys_with_indices_in_what_was_sent(client, goal):
    rows = [*range(100, 20, -1), 50]
    sent, weights = ["gone", *(IDS[row] for row in rows)], WEIGHTS[: len(rows) + 1]
    fields = {"size": 7, "goal": goal, "seed": 3, "filter": RIGHT, "have": ["item-1", "item-1", "item-41", "lost"]}
    answer = ask(client, "select", candidates=sent, weights=weights.tolist(), **fields)
    right = [Filter(SIDES, ["right"])]
    wanted = select(FEATURES, 7, goal=goal, have=[1, 41], weights=weights[1:], candidates=rows, filter=right, rng=3)
    assert answer["ids"] == [IDS[row] for row in wanted.indices] == [sent[index] for index in answer["indices"]]
    assert answer.get("mean_distance") == wanted.mean_distance
    assert answer["kernel"]["bandwidth"] == wanted.kernel.bandwidth
    assert "'lost'" in answer["notes"][-1]

    by_column = ask(client, "select", target_columns={"doubt": WEIGHTS.tolist()}, weight_column="doubt", **fields)
    assert by_column["indices"] == ask(client, "select", weights=WEIGHTS.tolist(), **fields)["indices"]
    assert {SIDES[row] for row in by_column["indices"]} == {"right"}


def test_spread_follows_the_quality(client):
    answer = ask(client, "select", size=3, goal="spread", quality=[1.0] * 149 + [1e4])
    assert "item-149" in answer["ids"]


def test_deduplicate_is_the_librarys_also_as_a_job(client):
    fields = {"candidates": IDS[::-1], "have": IDS[:10], "max_similarity": 0.99}
    answer = ask(client, "deduplicate", **fields)
    wanted = deduplicate(FEATURES, 0.99, have=range(10), candidates=range(149, -1, -1))
    assert answer["ids"] == [IDS[row] for row in wanted.indices]
    assert answer["indices"] == (149 - wanted.indices).tolist()
    pairs = [(IDS[row], IDS[kept]) for row, kept in zip(wanted.duplicates, wanted.duplicate_of, strict=True)]
    assert [(found["id"], found["duplicate_of"]) for found in answer["duplicates"]] == pairs != []
    assert (answer["exact"], answer["recall"]) == (True, None)
    assert finished(client, submit(client, "/v1/deduplicate", DATA | fields))["result"] == answer
    inexact = ask(client, "deduplicate", exact=False, **fields)
    assert (inexact["exact"], inexact["recall"], inexact["ids"]) == (False, 1, answer["ids"])


@pytest.mark.parametrize("call", ["select", "deduplicate"])
def test_no_item_left_gives_an_empty_answer(client, call):
    size = {"size": 2} if call == "select" else {}
    assert ask(client, call, filter=[{"attribute": "side", "any_of": ["up"]}], **size)["ids"] == []
    assert ask(client, call, have=IDS, **size)["ids"] == []


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weights": [1, 2]}, "150 items"),
        ({"weights": [1, 2], "candidates": ["item-0"]}, "1 candidates"),
        ({"weights": [0] * 150}, "all 0"),
        ({"weight_column": "doubt"}, "doubt"),
    ],
)
def test_bad_weights_are_named(client, fields, message):
    answer = client.post("/v1/select", json=DATA | {"size": 2} | fields)
    assert answer.status_code == 422
    assert message in answer.json()["detail"]


def test_rows_of_a_table_are_no_copies_for_sharing_a_category(client):
    table = pa.table({"town": [f"town {row % 50}" for row in range(500)], "age": RNG.permutation(500) / 7 + 20})
    table = table.append_column("income", pa.array(RNG.lognormal(10, 1, 500)))
    file = io.BytesIO()
    pq.write_table(table, file)
    dataset = client.post("/v1/datasets/upload?format=parquet", content=file.getvalue()).json()
    assert dataset["dimension"] > 32
    answer = client.post("/v1/deduplicate", json={"dataset": dataset["id"]}).json()
    assert len(answer["indices"]) > 450
    assert answer["indices"] == deduplicate(table).indices.tolist()
    for path in ("/v1/rerank", "/v1/m-dpp/sample"):
        assert client.post(path, json={"dataset": dataset["id"], "size": 3}).json()["kernel"]["type"] == "gaussian"
    assert DPP.of_features(table).law(3).kernel.type == "gaussian"
    scores = np.arange(500.0)
    assert rerank(table, scores).novelty.tolist() == rerank(table, scores, kernel=Kernel("gaussian")).novelty.tolist()
