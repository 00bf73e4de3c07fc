import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import numpy as np
import pytest
from threadpoolctl import threadpool_info

from dppserve_service.base import limits
from tests.servers import Server, wait_until

QUEUED = 'dppserve_queue_depth{lane="heavy"}'
BUDGET = 1_000_000_000


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    settings = {"max_heavy_queue": 2, "memory_budget_bytes": BUDGET, "max_body_bytes": 1_000_000}
    with closing(Server(tmp_path_factory.mktemp("probe"), module="tests.probe", **settings)) as server:
        yield server


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


@pytest.fixture
def pool(gate):
    with ThreadPoolExecutor(100) as pool:
        yield pool
        gate.touch()


def work(server, **fields):
    return server.client.post("/v1/work", content=json.dumps(fields, default=str))


def occupy(server, pool, gate):
    """Start heavy work that takes all the memory until `gate` exists."""
    started = gate.with_name("started")
    running = pool.submit(work, server, seconds=1, bytes=BUDGET, touch=started, until=gate)
    wait_until(started.exists)
    return running


def test_only_cheap_work_that_never_waits_runs_on_the_event_loop(probe):
    assert work(probe).json()["on_event_loop"]
    for fields in [{"seconds": 0.01}, {"bytes": BUDGET / 2}, {"waits": True}, {"padding": "x" * 300_000}]:
        assert not work(probe, **fields).json()["on_event_loop"]
    assert not probe.client.post("/v1/write").json()["on_event_loop"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"bytes": BUDGET + 1}, ["1,000,000,000", "memory_budget_bytes", "smaller probe"]),
        ({"seconds": 1e308}, ["300", "max_request_seconds", "job", "smaller probe"]),
        ({"n_samples": 100_001}, ["100,000", "max_samples"]),
    ],
)
def test_what_cannot_fit_is_refused_before_it_starts(probe, gate, fields, words):
    reply = work(probe, touch=gate, **fields)
    assert (reply.status_code, reply.json()["code"]) == (422, "needs_job" if "seconds" in fields else "beyond_limits")
    assert all(word in reply.json()["detail"] for word in words)
    assert not gate.exists()


@pytest.mark.parametrize("content", [b" " * 1_000_001, [b" " * 600_000] * 2], ids=["declared", "chunked"])
def test_a_body_past_the_limit_is_a_413(probe, content):
    reply = probe.client.post("/v1/work", content=content)
    assert reply.status_code == 413
    assert "max_body_bytes" in reply.json()["detail"]


def test_a_full_heavy_queue_is_a_429_and_quick_work_goes_on(probe, pool, gate):
    calls = [occupy(probe, pool, gate), *(pool.submit(work, probe, seconds=1, bytes=BUDGET) for _ in range(2))]
    wait_until(lambda: probe.metric(QUEUED) == 2)
    refused = work(probe, seconds=1)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert "max_heavy_queue" in refused.json()["detail"]
    assert [work(probe).status_code, work(probe, seconds=0.1).status_code] == [200, 200]
    gate.touch()
    assert [call.result().status_code for call in calls] == [200] * 3
    assert probe.metric('dppserve_refusals_total{code="overloaded"}') == 1


def test_queued_work_is_dropped_when_its_client_has_gone(probe, pool, gate):
    running, ran = occupy(probe, pool, gate), gate.with_name("ran")
    body = json.dumps({"seconds": 1, "bytes": BUDGET, "touch": str(ran)})
    with socket.create_connection(("127.0.0.1", probe.port)) as leaver:
        leaver.sendall(
            f"POST /v1/work HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: probe.metric(QUEUED) == 1)
    wait_until(lambda: probe.metric(QUEUED) == 0)
    gate.touch()
    assert running.result().status_code == work(probe, seconds=1, bytes=BUDGET).status_code == 200
    assert not ran.exists()


@pytest.mark.parametrize(
    ("fields", "thread", "starts"),
    [
        ({"finds_seconds": 0.01}, "quick", 2),
        ({"finds_seconds": 1}, "heavy", 2),
        ({"finds_bytes": BUDGET / 2}, "quick", 2),
        ({"seconds": 0.1, "finds_bytes": BUDGET / 2}, "quick", 1),
        ({"seconds": 0.1, "finds_seconds": 1}, "heavy", 2),
    ],
)
def test_work_that_is_dearer_than_priced_moves_lane(probe, fields, thread, starts):
    answer = work(probe, **fields).json()
    assert (answer["thread"], answer["starts"]) == (thread, starts)


def test_overdue_work_leaves_the_quick_lane_unannounced(probe, pool, gate):
    started = gate.with_name("started")
    running = pool.submit(work, probe, seconds=0.1, touch=started, until=gate)
    wait_until(started.exists)
    started.unlink()
    wait_until(started.exists)
    gate.touch()
    assert running.result().json()["thread"] == "heavy"


def test_a_write_is_never_started_twice(probe):
    assert probe.client.post("/v1/write", json={"finds_seconds": 1, "finds_bytes": BUDGET}).json()["starts"] == 1


def test_waiting_for_storage_takes_no_thread_from_computing(probe, pool, gate):
    marks = [gate.with_name(f"started-{number}") for number in range(8)]
    bodies = [{"touch": str(mark), "until": str(gate), "padding": "x" * 50_000 * n} for n, mark in enumerate(marks)]
    writes = []
    for mark, body in zip(marks, bodies, strict=True):
        writes.append(pool.submit(probe.client.post, "/v1/write", json=body))
        wait_until(mark.exists)
    assert [work(probe, seconds=seconds, stores=True).json()["thread"] for seconds in (0.1, 1)] == ["quick", "heavy"]
    gate.touch()
    assert {write.result().json()["thread"] for write in writes} == {"storage"}


def test_an_answer_gives_the_estimate_that_it_ran_under(probe):
    assert work(probe, seconds=0.1, finds_bytes=9e6).headers["x-estimate"] == "ms=100.000, bytes=9000000"


@pytest.mark.parametrize(("prefix", "seed"), [("/v1", 0), ("/v1/jobs", 1)])
def test_a_decomposition_holds_neither_a_warm_sample_nor_healthz(client, pool, prefix, seed):
    rng = np.random.default_rng(seed)
    warm = {"dataset": client.post("/v1/datasets", json={"features": rng.random((300, 8)).tolist()}).json()["id"]}
    client.post("/v1/m-dpp/sample", json=warm | {"size": 3})
    cold = {"features": rng.random((1800, 10)).tolist(), "kernel": {"type": "laplacian"}, "size": 5}

    def decompose():
        answer = client.post(f"{prefix}/inclusion-probabilities", json=cold).raise_for_status().json()
        if prefix == "/v1/jobs":
            wait_until(lambda: client.get(f"/v1/jobs/{answer['id']}").json()["result"], 300)

    decomposing, times = pool.submit(decompose), [time.monotonic()]
    while not decomposing.done():
        client.post("/v1/m-dpp/sample", json=warm | {"size": 3}).raise_for_status()
        client.get("/healthz").raise_for_status()
        time.sleep(0.01)
        times.append(time.monotonic())
    decomposing.result()
    assert np.diff(times).max() < (times[-1] - times[0]) / 3


def test_work_that_finds_it_needs_more_memory_waits_for_it_or_is_refused(probe, pool, gate):
    running, growing = occupy(probe, pool, gate), pool.submit(work, probe, seconds=0.1, finds_bytes=BUDGET / 2)
    job = probe.client.post("/v1/jobs/work", json={"finds_bytes": BUDGET / 2}).json()["id"]
    wait_until(lambda: probe.metric(QUEUED) == 1)
    wait_until(lambda: "waiting for memory" in probe.client.get(f"/v1/jobs/{job}").text)
    gate.touch()
    assert (running.result().status_code, growing.result().json()["starts"]) == (200, 2)
    assert wait_until(lambda: probe.client.get(f"/v1/jobs/{job}").json()["result"])["starts"] == 2
    assert work(probe, finds_bytes=2 * BUDGET).json()["code"] == "beyond_limits"


def test_growing_work_does_not_deadlock_with_one_that_waits_for_its_result(probe, pool, gate):
    started = gate.with_name("started")
    fields = {"seconds": 1, "bytes": BUDGET / 2, "finds_bytes": BUDGET, "shared": "key", "until": gate}
    calls = [pool.submit(work, probe, touch=started, **fields) for _ in range(3)]
    wait_until(lambda: started.exists() and probe.metric(QUEUED) == 1)
    gate.touch()
    assert [call.result(30).status_code for call in calls] == [200] * 3


def test_an_answer_counts_against_the_budget_until_it_is_read(probe, pool):
    body = json.dumps({"seconds": 0.1, "answer_bytes": 30_000_000})
    with closing(http.client.HTTPConnection("127.0.0.1", probe.port)) as slow:
        slow.request("POST", "/v1/work", body)
        reply = slow.getresponse()
        large = pool.submit(work, probe, seconds=1, bytes=BUDGET)
        wait_until(lambda: probe.metric(QUEUED) == 1)
        assert json.load(reply)["text"] == ["x" * 997] * 30_000
    assert large.result().status_code == 200


def test_a_fault_is_logged_with_its_request_and_not_shown(probe):
    reply = work(probe, fails=True, seconds=1)
    assert (reply.status_code, reply.json()["code"]) == (500, "internal_error")
    assert "inner detail" not in reply.text
    line = json.loads(next(line for line in probe.log.splitlines() if "inner detail" in line))
    assert line["request_id"] == reply.headers["x-request-id"]


def test_deadlines_and_bounded_waits(start_server, pool, gate):
    server = start_server(module="tests.probe", max_request_seconds=1, max_quick_wait_seconds=0.1)
    # Work that reports its progress must give its thread back.
    for stopped in pool.map(lambda _: work(server, seconds=0.5, until=gate), range(2)):
        assert (stopped.status_code, stopped.json()["code"]) == (422, "deadline_exceeded")
    assert work(server, seconds=0.5).status_code == 200
    assert work(server, seconds=0.5, until=gate, reports=False).json()["code"] == "deadline_exceeded"
    replies = pool.map(lambda _: work(server, sleep=0.3, seconds=0.1), range(limits.cores() * 3 + 3))
    assert {reply.status_code for reply in replies} == {200, 429}
    gate.touch()


def test_sigterm_lets_running_and_queued_requests_finish(start_server, pool, gate):
    server = start_server(module="tests.probe", memory_budget_bytes=BUDGET)
    calls = [occupy(server, pool, gate), pool.submit(work, server, seconds=1, bytes=BUDGET)]
    wait_until(lambda: server.metric(QUEUED) == 1)
    server.process.terminate()
    wait_until(lambda: "Waiting for connections" in server.log)
    with pytest.raises(httpx.TransportError):
        httpx.get(f"{server.url}/healthz", trust_env=False)
    gate.touch()
    assert [call.result().status_code for call in calls] == [200, 200]
    server.process.wait(20)


@pytest.mark.blas_threads
def test_only_heavy_work_uses_more_than_one_blas_thread(probe):
    usual = max(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")
    counts = [max(work(probe, waits=True, seconds=seconds).json()["blas_threads"]) for seconds in (0.01, 1, 0.01)]
    assert counts == [1, min(usual, limits.cores()), 1]


@pytest.mark.blas_threads
def test_workers_share_cores_memory_and_metrics(start_server):
    server = start_server(module="tests.probe", workers=2)
    answers = []

    def both_answered():
        answers.append(
            httpx.post(
                f"{server.url}/v1/work", json={"waits": True, "seconds": 1}, trust_env=False, verify=False
            ).json()
        )
        return len({answer["process"] for answer in answers}) == 2

    wait_until(both_answered, 120)
    assert max(max(answer["blas_threads"]) for answer in answers) <= max(1, limits.cores() // 2)
    assert server.client.get("/v1/info").json()["limits"]["memory_budget_bytes"] == limits.memory_bytes() // 4
    counted = 'dppserve_request_seconds_count{method="POST",route="/v1/work",status="200"}'
    wait_until(lambda: server.metric(counted) == len(answers))


def test_a_small_request_is_answered_alike_however_it_arrives(probe):
    def answer(*parts):
        with socket.create_connection(("127.0.0.1", probe.port), timeout=60) as connection:
            for part in parts:
                connection.sendall(part)
                time.sleep(0.02)
            reply = http.client.HTTPResponse(connection)
            reply.begin()
            return reply.status, set(reply.headers), json.load(reply)["text"]

    head, body = b"POST /v1/work HTTP/1.1\r\nhost: localhost\r\n", b'{"answer_bytes": 2000}'
    whole = head + b"content-length: %d\r\n\r\n%b" % (len(body), body)
    chunked = head + b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    assert answer(whole) == answer(whole[:9], whole[9:-22], whole[-22:-5], whole[-5:]) == answer(chunked)
    assert answer(whole)[::2] == (200, ["x" * 997] * 2)


@pytest.mark.parametrize("version", ["1.1", "1.0"])
def test_pipelined_answers_come_whole_and_in_order(probe, version):
    def request(number, body, extra=""):
        head = f"POST /v1/work HTTP/{version}\r\nx-request-id: {number}\r\ncontent-length: {len(body)}\r\n{extra}"
        return f"{head}\r\n{body}".encode()

    requests = [
        request(0, '{"seconds": 0.1}'),
        request(1, "{"),
        request(2, "{}"),
        request(3, "{}", "connection: close\r\n"),
    ]
    # HTTP/1.0 has one answer to a connection, and a server with no key takes it for a proxy.
    statuses = [b"200", b"422", b"200", b"200"] if version == "1.1" else [b"403"]
    with socket.create_connection(("127.0.0.1", probe.port), timeout=60) as connection:
        connection.sendall(b"".join(requests[: len(statuses)]))
        stream = connection.makefile("rb")
        for number, status in enumerate(statuses):
            assert stream.readline().split()[1] == status
            headers = http.client.parse_headers(stream)
            assert (headers["x-request-id"], "date" in headers) == (str(number), True)
            assert json.loads(stream.read(int(headers["content-length"])))
        assert stream.read() == b""
