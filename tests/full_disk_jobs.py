"""Fills the small file system at the given path while jobs run: `python -m tests.full_disk_jobs FOLDER`."""

import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from tests.servers import Server, wait_until
from tests.service.jobs import finished, submit


def check(client, filler, marks):
    started, go = marks / "started", marks / "go"
    running = submit(client, "/v1/work", {"touch": str(started), "until": str(go), "reports": False})
    queued = submit(client, "/v1/work", {})
    wait_until(started.exists)
    started.unlink()
    with suppress(OSError):
        filler.write_bytes(bytes(4 << 20))
    assert client.post("/v1/jobs/work", json={}).json()["code"] == "storage_full"
    go.touch()
    time.sleep(1)
    assert client.get(f"/v1/jobs/{running}").json()["status"] == "running"
    assert client.delete(f"/v1/jobs/{queued}").status_code == 204
    filler.unlink()
    assert finished(client, running)["error"]["code"] == "storage_full"
    assert not started.exists()
    assert finished(client, submit(client, "/v1/work", {}))["status"] == "succeeded"


if __name__ == "__main__":
    small = Path(sys.argv[1])
    with (
        tempfile.TemporaryDirectory() as logs,
        closing(Server(logs, module="tests.probe", data_dir=small / "data")) as server,
    ):
        check(server.client, small / "filler", Path(logs))
