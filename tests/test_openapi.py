"""The committed schema. tests/service/test_contract.py checks that it is flat and that its fields are described."""

import json
import re
from pathlib import Path

from dppserve_service.cli import main
from tests.servers import wait_until

COMMITTED = (Path(__file__).parent.parent / "openapi.json").read_text()
SCHEMA = json.loads(COMMITTED)
CALLS = {
    call["operationId"]: call | {"method": method, "path": path}
    for path, methods in SCHEMA["paths"].items()
    for method, call in methods.items()
}


def test_it_is_the_schema_that_is_served(client, capsys):
    main(["openapi"])
    is_current = json.loads(capsys.readouterr().out) == SCHEMA == client.get("/openapi.json").json()
    assert is_current, "Run: make generate"


def test_operations_have_plain_ids_summaries_described_parameters_and_one_content_type():
    for name, call in CALLS.items():
        assert re.fullmatch(r"[a-z][A-Za-z]{2,31}", name)
        assert call["summary"], name
        assert [parameter["name"] for parameter in call.get("parameters", []) if not parameter.get("description")] == []
        for message in [call.get("requestBody", {}), *call["responses"].values()]:
            assert len(message.get("content", {})) <= 1, name


def send_example(client, name, **path_values):
    """Call an operation with nothing but what the schema shows a reader."""
    call = CALLS[name]
    shown = {"path": {}, "query": {}}
    for parameter in call.get("parameters", []):
        if parameter["required"] or "example" in parameter:
            shown[parameter["in"]][parameter["name"]] = parameter["example"]
    body = {}
    for media_type, content in call.get("requestBody", {}).get("content", {}).items():
        if media_type == "application/json":
            body = {"json": SCHEMA["components"]["schemas"][content["schema"]["$ref"].split("/")[-1]]["examples"][0]}
        else:
            body = {"content": content["example"]}
    reply = client.request(
        call["method"], call["path"].format(**shown["path"] | path_values), params=shown["query"], **body
    )
    assert str(reply.status_code) in call["responses"], (name, reply.text)
    return reply.json() if reply.content else None


def test_every_operation_has_an_example_that_runs(start_server):
    client, left = start_server().client, dict(CALLS)

    def send(name, **path_values):
        left.pop(name, None)
        return send_example(client, name, **path_values)

    staged = send("createDataset")["id"]
    client.put("/v1/names/staging", json={"dataset": staged})
    send("setName")
    for name in [name for name in CALLS if name.startswith("submit")]:
        job = send(name)["id"]
        wait_until(lambda job=job: send("getJob", id=job)["finished_at"], 100)
        assert send(f"get{name.removeprefix('submit')}Job", id=job)["status"] == "succeeded"
        send("deleteJob", id=job)
    for name in [name for name in left if not name.startswith("delete")]:
        send(name)
    send("deleteName")
    send("deleteDataset", id=send("uploadDataset")["id"])
    assert list(left) == []
