"""What holds for every operation, found from their table."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from dppserve_service.base.settings import Settings
from dppserve_service.operations.table import JOB_SUBMISSIONS, OPERATIONS

EVERY_CALL = [*OPERATIONS, *JOB_SUBMISSIONS]
PLAIN_PATHS = [operation for operation in EVERY_CALL if "{" not in operation.path]
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("operation", PLAIN_PATHS, ids=lambda operation: operation.operation_id)
def test_every_example_runs_and_its_answer_fits_the_schema(client, operation):
    assert operation.examples
    for example in operation.examples:
        if "dataset" in example:
            stored = client.post("/v1/datasets", json={"features": [[0]], "ids": example["ids"]}).json()
            example = example | {"dataset": stored["id"]}
        reply = client.request(operation.method, operation.path, json=example)
        assert reply.status_code == operation.status, reply.text
        operation.answer_model.model_validate_json(reply.content)
        assert re.fullmatch(r"(\w+;dur=[\d.]+, )+total;dur=[\d.]+", reply.headers["server-timing"])


def test_the_warm_up_has_no_failing_step(server):
    assert "warm-up failed" not in server.log


def nodes(tree):
    if isinstance(tree, dict):
        yield tree
    for inner in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ():
        yield from nodes(inner)


def test_the_schema_is_flat_and_described(client):
    schema = client.get("/openapi.json").json()
    models = schema["components"]["schemas"]
    fields = {
        f"{model}.{name}": field for model in models for name, field in models[model].get("properties", {}).items()
    }
    assert [name for name in fields if "description" not in fields[name]] == []
    for node in nodes([fields, schema["paths"]]):
        assert not {"ge", "le", "gt", "lt", "prefixItems", "oneOf"} & set(node), node
        assert len([choice for choice in node.get("anyOf", []) if choice != {"type": "null"}]) <= 1, node
        if node.get("type") in ("integer", "number"):
            assert node.get("format") in ("int64", "double"), node
    calls = [call for path in schema["paths"].values() for call in path.values()]
    assert len({call["operationId"] for call in calls}) == len(calls)
    # Only operations get the limits on a JSON body.
    with_json = [call for call in calls if "application/json" in call.get("requestBody", {}).get("content", {})]
    assert {call["operationId"] for call in with_json} == {operation.operation_id for operation in EVERY_CALL}


def test_the_docs_load_nothing_from_elsewhere(client):
    page = client.get("/docs").text
    assert not re.search(r"https?://", page)
    assets = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert [client.get(asset).status_code for asset in assets] == [200] * 3


def test_the_docs_list_the_main_calls_first_in_groups(client):
    schema = client.get("/openapi.json?for_docs=true").json()
    groups = {path: call["tags"][0] for path, calls in schema["paths"].items() for call in calls.values()}
    assert next(iter(groups.items())) == ("/v1/rerank", schema["tags"][0]["name"])
    assert [path for path in groups if groups[path] == "The service"] == ["/healthz", "/readyz", "/v1/info"]


def test_unknown_paths_and_methods_are_problem_documents(client):
    assert client.post("/v1/nothing").json()["code"] == "not_found"
    reply = client.get("/v1/rerank")
    assert (reply.status_code, reply.json()["code"], reply.headers["allow"]) == (405, "method_not_allowed", "POST")


def test_the_default_limits_meet_the_contract(client):
    limits = client.get("/v1/info").json()["limits"]
    assert limits["max_body_bytes"] >= 64 << 20
    assert limits["max_samples"] >= 10_000
    assert limits["max_request_seconds"] >= 120


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "operations.md").read_text()
    assert [name for name in Settings.model_fields if f"| `{name}` |" not in page] == []


@pytest.mark.parametrize(
    ("flags", "words"), [(["--port", "eighty"], "port"), (["--data-dir", __file__], "data_dir")], ids=["port", "folder"]
)
def test_a_bad_setting_stops_the_start_with_one_line(flags, words):
    run = subprocess.run([sys.executable, "-m", "dppserve_service", "serve", *flags], capture_output=True, text=True)
    assert run.returncode == 1
    assert words in run.stderr
    assert len(run.stderr.splitlines()) == 1


def test_no_request_compiles_after_the_warm_up():
    run = subprocess.run([sys.executable, "-m", "tests.late_compiles"], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    found = json.loads(run.stdout)
    assert found["answered"] > 200
    assert found["late"] == {}
