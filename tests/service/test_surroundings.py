"""The server among signals, proxies and clients that misbehave."""

import gzip
import json
import os
import resource
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from dppserve_service.base.settings import Settings
from tests.playground import chromium
from tests.proxy import nginx
from tests.servers import Server, wait_until
from tests.service.stored import npy

HEAD = b"POST /v1/work HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
KEY = {"authorization": "Bearer key"}


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    settings = {"silence_seconds": 2, "keep_alive_seconds": 1, "max_body_bytes": 3_000_000}
    with closing(Server(tmp_path_factory.mktemp("probe"), module="tests.probe", **settings)) as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def fresh(server, method, path, **options):
    """A request on a connection of its own, which any worker may take."""
    return httpx.request(method, server.url + path, trust_env=False, verify=False, timeout=60, **options)


def test_connections_that_fall_silent_are_closed(probe):
    whole = HEAD % 2 + b"{}"
    with ExitStack() as opened:
        sent = [b"", whole[:20], whole[:-2], HEAD % 10**6 + b"{", whole, whole + whole[:20]]
        connections = [opened.enter_context(connect(probe)) for _ in sent]
        for connection, text in zip(connections, sent, strict=True):
            connection.sendall(text)
        statuses = [connection.makefile("rb").read()[9:12] for connection in connections]
    assert statuses == [b"", b"", b"", b"400", b"200", b"200"]


def test_a_slow_answer_and_a_slow_reader_keep_their_connection(probe):
    assert probe.client.post("/v1/work", json={"seconds": 1, "sleep": 4.5}).status_code == 200
    with probe.client.stream("POST", "/v1/work", json={"seconds": 1, "answer_bytes": 40_000_000}) as reply:
        received = sum(time.sleep(0.25) or len(piece) for piece in reply.iter_bytes(2_000_000))
    assert received > 40_000_000


def test_a_client_that_does_not_read_loses_its_answer_and_frees_the_memory(probe):
    body = json.dumps({"seconds": 1, "answer_bytes": 60_000_000}).encode()
    budget = probe.client.get("/v1/info").json()["limits"]["memory_budget_bytes"]
    with connect(probe) as connection:
        connection.sendall(HEAD % len(body) + body)
        connection.recv(1)
        assert probe.client.post("/v1/work", json={"seconds": 1, "bytes": budget}).status_code == 200
        wait_until(lambda: not any(each.raddr[1:] == connection.getsockname()[1:] for each in sockets_of(probe)))
        assert len(connection.makefile("rb").read()) < 60_000_000


def sockets_of(server):
    return psutil.Process(server.process.pid).net_connections()


def test_silent_connections_never_use_up_the_file_descriptors(start_server):
    server = start_server(module="tests.probe")
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (200, 200))
    with ExitStack() as opened:
        for _ in range(300):
            opened.enter_context(connect(server))
        assert fresh(server, "POST", "/v1/jobs/work", json={}).status_code == 202


def test_a_gzipped_body_is_read_within_the_limit(probe):
    def send(content, encoding="gzip"):
        return probe.client.post("/v1/work", content=content, headers={"content-encoding": encoding})

    packed = gzip.compress(json.dumps({"answer_bytes": 1000, "padding": "x" * 2_000_000}).encode())
    assert len(send(packed).json()["text"]) == len(probe.client.post("/v1/work", content=packed).json()["text"]) == 1
    assert "cut short" in send(packed[:-20]).json()["detail"]
    assert send(gzip.compress(b" " * 3_000_001)).json()["code"] == "too_large"
    assert (send(b"{}", "br").status_code, send(b"{}", "identity").status_code) == (415, 200)


def test_a_gzipped_upload_is_the_same_dataset(client):
    file, path = npy(np.arange(6.0).reshape(3, 2)), "/v1/datasets/upload?format=npy"
    packed = client.post(path, content=gzip.compress(file), headers={"content-encoding": "gzip"})
    assert packed.json()["id"] == client.post(path, content=file).json()["id"]
    zeros = gzip.compress(npy(np.zeros((100_000, 100))))
    assert "times its size" in client.post(path, content=zeros, headers={"content-encoding": "gzip"}).json()["detail"]


def test_killed_workers_are_replaced_and_leave_the_gauges(start_server, tmp_path):
    server = start_server(module="tests.probe", workers=2, memory_budget_bytes=10**9)
    queued = 'dppserve_queue_depth{lane="heavy"}'
    with ThreadPoolExecutor(3) as pool:
        for _ in range(3):
            pool.submit(
                fresh, server, "POST", "/v1/work", json={"seconds": 1, "bytes": 10**9, "until": str(tmp_path / "gate")}
            )
        wait_until(lambda: server.metric(queued) > 0, 60)
        killed = [
            child for child in psutil.Process(server.process.pid).children() if "spawn_main" in str(child.cmdline())
        ]
        for worker in killed:
            worker.kill()
        (tmp_path / "gate").touch()
    assert len(killed) == 2
    server.wait_for("/readyz")
    assert server.metric(queued) == 0
    assert all(f"Worker {worker.pid} ended with status -9" in server.log for worker in killed)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_draining_server_is_unready_but_serves_and_then_closes_its_port(start_server, tmp_path, workers):
    server = start_server(module="tests.probe", workers=workers, drain_seconds=3)
    started, gate = tmp_path / "started", tmp_path / "gate"

    def refuses():
        try:
            connect(server).close()
        except ConnectionError:
            return True

    with ThreadPoolExecutor(1) as pool:
        fields = {"seconds": 1, "touch": str(started), "until": str(gate)}
        running = pool.submit(fresh, server, "POST", "/v1/work", json=fields)
        try:
            wait_until(started.exists, 60)
            os.kill(server.process.pid, signal.SIGTERM)
            wait_until(lambda: "shutting down" in fresh(server, "GET", "/readyz").json().get("detail", ""))
            assert fresh(server, "GET", "/healthz").status_code == 200
            # Each worker hears the signal in its own time.
            wait_until(
                lambda: fresh(server, "POST", "/v1/work").raise_for_status().headers.get("connection") == "close"
            )
            wait_until(refuses)
        finally:
            gate.touch()
        assert running.result().status_code == 200
    server.process.wait(20)


def test_a_rolling_restart_behind_the_shipped_proxy_fails_no_request(start_server, tmp_path):
    replicas = [
        start_server(module="tests.probe", api_keys="key", allowed_hosts="dppserve", drain_seconds=1) for _ in range(2)
    ]
    blocks = (Path(__file__).parents[2] / "docker/nginx.conf").read_text()
    for number, replica in enumerate(replicas, 1):
        blocks = blocks.replace(f"replica-{number}:8000", f"127.0.0.1:{replica.port}")
    ended, seen = threading.Event(), set()

    def call_steadily():
        while not ended.wait(0.01):
            seen.add(proxy.post("/v1/work", json={}, headers=KEY).raise_for_status().json()["process"])

    with nginx(tmp_path, blocks=blocks) as proxy, ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call_steadily) for _ in range(3)]
        try:
            wait_until(lambda: len(seen) == 2)
            for replica in replicas:
                replica.stop()
                replica.start()
                wait_until(lambda pid=replica.process.pid: pid in seen)
        finally:
            ended.set()
        assert [caller.exception() for caller in callers] == [None] * 3


def test_the_docs_page_works_under_a_path_prefix(start_server, tmp_path):
    server = start_server(module="tests.probe", api_keys="key")
    with nginx(tmp_path, f"location /dpp/ {{ proxy_pass {server.url}/; }}") as proxy, chromium() as browser:
        page = browser.new_page()
        page.goto(str(proxy.base_url.join("/dpp/docs")))
        page.get_by_text("Whether the process lives").click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response(lambda reply: "healthz" in reply.url) as called:
            page.get_by_role("button", name="Execute").click()
        assert (called.value.url, called.value.status) == (str(proxy.base_url.join("/dpp/healthz")), 200)


def test_the_port_variable_that_kubernetes_injects_is_ignored(monkeypatch):
    monkeypatch.setenv("DPPSERVE_PORT", "tcp://10.96.0.7:80")
    assert Settings().port == 8000
