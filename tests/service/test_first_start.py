"""A server and a command that find nothing compiled."""

import subprocess
import sys

import psutil
import pytest

from tests.servers import wait_until


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "compiled"))


def test_a_request_is_answered_while_helpers_compile_the_rest_and_they_end_with_the_server(start_server):
    server = start_server(wait=False)
    server.wait_for("/healthz")
    reply = server.client.post("/v1/m-dpp/sample", json={"features": [[0, 0], [0, 0], [1, 0]], "size": 2})
    assert "2" in reply.json()["samples"][0]["ids"]
    assert server.client.get("/readyz").status_code == 503
    assert "Compiling" in server.log
    helpers = psutil.Process(server.process.pid).children()
    assert helpers
    server.process.kill()
    wait_until(lambda: not any(map(is_running, helpers)), 60)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_command_says_that_it_compiles_even_with_no_terminal(tmp_path):
    (hits := tmp_path / "hits.csv").write_text("id,score,x,y\na,0.9,1,1\nb,0.8,1,2\nc,0.7,5,1\n")
    command = [sys.executable, "-m", "dppserve_service", "rerank", hits]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        said = any("compiling" in line for line in process.stderr)
        process.kill()
    assert said
