"""The Python client against real servers, in both its forms."""

import asyncio
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import httpx
import numpy as np
import pytest

import dppserve_client
from dppserve_client import (
    AccessError,
    AsyncClient,
    Client,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    ServiceError,
)
from tests.servers import Server
from tools.write_client_types import modules

POINTS = np.random.default_rng(0).normal(size=(30, 3))
LONG = {"size": 5, "method": "mcmc", "steps": 6 * 10**6, "seed": 1}


class Awaited:
    """An `AsyncClient` behind plain methods."""

    def __init__(self, runner, *arguments, **options):
        self._runner, self._client = runner, AsyncClient(*arguments, **options)

    def __getattr__(self, name):
        method = getattr(self._client, "aclose" if name == "close" else name)
        return lambda *arguments, **keywords: self._runner.run(method(*arguments, **keywords))


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """`connect(url)` gives a client and the list of replies that it gets."""
    with asyncio.Runner() as runner:
        opened = []

        def connect(url, **options):
            replies = []

            async def record(reply):
                replies.append(reply)

            if request.param == "sync":
                client = Client(url, trust_env=False, event_hooks={"response": [replies.append]}, **options)
            else:
                client = Awaited(runner, url, trust_env=False, event_hooks={"response": [record]}, **options)
            opened.append(client)
            return client, replies

        yield connect
        for client in opened:
            client.close()


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """A server with keys, little patience and one place for a job."""
    server = Server(
        tmp_path_factory.mktemp("strict"),
        api_keys="rw",
        read_only_keys="ro",
        max_request_seconds=0.5,  # Submitting a job syncs a file, which a busy disk makes slow.
        max_queued_jobs=1,
    )
    yield server
    server.close()


def test_importing_it_loads_no_numerical_or_server_code():
    code = "import sys, dppserve_client; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "httpx" in loaded
    assert not loaded & {"numba", "scipy", "pyarrow", "pydantic", "dppserve", "dppserve_service"}


def test_every_error_is_exported():
    assert {error.__name__ for error in ServiceError.__subclasses__()} < set(dppserve_client.__all__)


def test_calls_give_the_answers_of_the_api(server, connect):
    client, _ = connect(server.url)
    path = {"sources": np.arange(9), "targets": np.arange(1, 10)}
    scores = POINTS[:, 0].astype(np.float32)
    for method, route, arguments in [
        ("sample", "m-dpp/sample", {"size": np.int64(4), "seed": 2**63 - 1, "with_probabilities": True}),
        ("sample", "dpp/sample", {"expected_size": np.float32(2.1), "seed": 0}),
        ("rerank", "rerank", {"scores": scores, "include": np.array([3]), "ids": range(30), "diversity": 0}),
        ("rerank", "rerank", {"scores": list(scores), "kernel": {"type": "gaussian", "bandwidth": np.float64(2)}}),
        ("coreset", "coreset", {"size": 5, "seed": 1}),
        ("graph_sample", "graph/sample", {"graph": path, "size": 3, "seed": 1}),
    ]:
        data = None if "graph" in arguments else POINTS
        body = json.dumps({"features": data, **arguments}, default=lambda value: np.asarray(value).tolist())
        expected = server.client.post(f"/v1/{route}", content=body).raise_for_status().json()
        assert getattr(client, method)(data, **arguments) | {"cache": None} == expected | {"cache": None}


@pytest.mark.parametrize(
    ("values", "field"),
    [
        (POINTS.astype(np.float32), "features_base64"),
        (np.asfortranarray(POINTS.astype(">f4")), "features_base64"),
        (np.round(POINTS * 4) / 4, "features_base64"),
        (POINTS > 0, "features_base64"),
        (POINTS, "features"),
        (POINTS * 1e100, "features"),
        (np.array([[2**24 + 1, 0], [1, 2]]), "features"),
    ],
)
def test_features_go_as_float32_only_if_nothing_is_lost(server, connect, values, field):
    client, replies = connect(server.url)
    stored = client.post("/v1/datasets", values)
    assert field in json.loads(replies[0].request.content)
    assert stored["id"] == server.client.post("/v1/datasets", json={"features": (values + 0).tolist()}).json()["id"]


@pytest.mark.parametrize("arguments", [{"diversity": np.nan}, {"kernel": {"bandwidth": np.float32("inf")}}])
def test_a_number_that_json_lacks_is_not_read_as_unset(server, connect, arguments):
    with pytest.raises(ValueError, match="must be finite"):
        connect(server.url)[0].rerank(POINTS, **arguments)


def test_problems_are_typed_errors(server, connect):
    client, _ = connect(server.url)
    with pytest.raises(InvalidRequestError) as refused:
        client.sample(POINTS, size=4, kernel={"type": "linear"})
    assert (refused.value.status, refused.value.code) == (422, "size_above_rank")
    with pytest.raises(InvalidRequestError, match=r"scores\[1\]"):
        client.rerank(POINTS[:2], scores=np.array([1, np.nan]))
    with pytest.raises(NotFoundError, match="absent"):
        client.sample("absent", size=1)
    client.set_name("client-held", stored := client.upload(POINTS + 1)["id"])
    with pytest.raises(ConflictError):
        client.delete_dataset(stored)
    for disguised in ("../names/client-held", "client-held?", "..", ""):
        with pytest.raises(ServiceError):
            client.delete_dataset(disguised)
    assert client.names()["client-held"] == stored
    client.delete_name("client-held")
    client.delete_dataset(stored)
    assert stored not in [info["id"] for info in client.datasets()["datasets"]]


def columns_for(rng, n):
    words = np.array(["", " é ", "007", "NA", "a,b|c", "_"])
    return {
        "ids": [[f" {row}ü" for row in range(n)], np.arange(n), np.arange(n)[::-1], ["", *range(1, n)]][
            rng.integers(4)
        ],
        "quality": rng.random(n).astype(np.float32),
        "attributes": {"_": rng.choice(words, n), "b, ä": rng.choice(words, n).tolist()},
        "tags": {"t": [list(rng.choice(words[1:], size)) for size in rng.integers(3, size=n)]},
        "target_columns": {"y": -rng.integers(2, size=n).astype(float)},
    }


@pytest.mark.parametrize("seed", range(16))
def test_an_upload_stores_what_json_would_and_is_sent_once(server, connect, seed):
    rng = np.random.default_rng(seed)
    n, d = (7, 3) if seed % 2 else (300, 1000)
    values = rng.normal(size=(n, d)).round(2).astype(rng.choice(["<f8", ">f4", "<f2", "<i8"]), order="CF"[seed % 3 % 2])
    columns = {name: column for name, column in columns_for(rng, n).items() if seed > 1 and rng.random() < 0.6}
    client, replies = connect(server.url)
    expected = client.post("/v1/datasets", values, **columns)["id"]
    client.delete_dataset(expected)
    replies.clear()
    assert [client.upload(values, **columns)["id"] for _ in range(2)] == [expected] * 2
    assert [reply.status_code for reply in replies] == [404, 201, 200]


def test_large_uploads_are_binary_and_short_columns_are_refused(server, connect):
    client, replies = connect(server.url)
    values = np.random.default_rng().normal(size=(300, 1000))
    client.upload(values)
    client.upload(values, ids=range(1, 301))
    assert [reply.request.url.params["format"] for reply in replies[1::2]] == ["npy", "parquet"]
    with pytest.raises(ValueError, match="299 entries"):
        client.upload(values, ids=range(1, 300))
    with pytest.raises(InvalidRequestError, match="exactly one source"):
        client.upload(POINTS, kernel_matrix=np.eye(2))
    with pytest.raises(InvalidRequestError, match="exactly one source"):
        client.upload(POINTS[:2], texts=["a", "b"])


def test_files_are_uploaded_with_progress_and_a_known_npy_is_skipped(server, connect, tmp_path):
    heard = []
    client, replies = connect(server.url, progress=lambda *step: heard.append(step))
    np.save(path := tmp_path / "kernel.npy", np.diag(np.random.default_rng().random(4)))
    first, second = (client.upload_file(path, kind="kernel_matrix") for _ in range(2))
    assert (first["kind"], first) == ("kernel_matrix", second)
    assert [reply.status_code for reply in replies] == [404, 201, 200]
    assert heard == [("uploading", path.stat().st_size, path.stat().st_size)]
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InvalidRequestError, match="cut short"):
        client.upload_file(path)
    (path := tmp_path / "items.csv").write_text("sku,x\n007,1\n")
    assert client.sample(client.upload_file(path, id_column="sku")["id"], size=1)["samples"][0]["ids"] == ["007"]


def test_a_catalogue_starts_empty_and_is_changed_on_conditions(server, connect):
    (client, _), name = connect(server.url), f"live-{time.time_ns()}"
    empty = client.upload(np.empty((0, 2)))["id"]
    client.set_name(name, empty, if_dataset="")
    first = client.change(name, np.eye(2), ids=["a", "b"], attributes={"aisle": ["x", "y"]}, if_dataset=empty)["id"]
    with pytest.raises(ConflictError):
        client.set_name(name, empty, if_dataset=empty)
    second = client.change(name, ids=["a"], attributes={"aisle": ["y"]})
    assert (second["parent"], client.rerank(name, scores=[1, 2], size=1)["dataset"]) == (first, second["id"])


def test_keys(strict, connect):
    for key, status in [(None, 401), ("wrong", 401), ("ro", 403)]:
        with pytest.raises(AccessError) as refused:
            connect(strict.url, api_key=key)[0].upload(POINTS * 3)
        assert refused.value.status == status
    assert connect(strict.url, api_key="rw\n")[0].upload(POINTS)["n_items"] == 30
    with pytest.raises(ValueError, match="API key") as unusable:
        connect(strict.url, api_key="secret\nword")
    assert "secret" not in str(unusable.value)


def test_work_too_long_for_a_request_becomes_a_job(server, strict, connect):
    client, replies = connect(strict.url, api_key="rw")
    assert client.sample(POINTS, **LONG)["samples"] == connect(server.url)[0].sample(POINTS, **LONG)["samples"]
    assert [reply.status_code for reply in replies[:3]] == [422, 202, 200]
    with pytest.raises(InvalidRequestError) as failed:
        client.wait(client.submit("/v1/m-dpp/sample", np.ones((5, 2)), size=2))
    assert failed.value.code == "size_above_rank"


def test_a_full_queue_is_tried_again_as_retry_after_asks(strict, connect):
    client, replies = connect(strict.url, api_key="rw")
    job = client.submit("/v1/m-dpp/sample", POINTS, **LONG | {"n_samples": 250})
    with pytest.raises(TimeoutError):
        client.wait(job, timeout=0.05)
    with pytest.raises(OverloadedError):
        connect(strict.url, api_key="rw", retry_seconds=0)[0].submit("/v1/m-dpp/sample", POINTS, size=2)

    def cancel_once_refused():
        while replies[-1].status_code != 429:
            time.sleep(0.01)
        strict.client.delete(f"/v1/jobs/{job}", headers={"Authorization": "Bearer rw"})

    with ThreadPoolExecutor() as threads:
        threads.submit(cancel_once_refused)
        start = time.monotonic()
        next_job = client.submit("/v1/m-dpp/sample", POINTS, size=2)
    assert time.monotonic() - start >= 1
    assert len(client.wait(next_job)["samples"][0]["ids"]) == 2
    with pytest.raises(ConflictError, match="cancelled"):
        client.wait(job)


def test_an_interruption_cancels_a_job_that_the_client_started_itself(strict, connect):
    def interrupt(*_):
        raise KeyboardInterrupt

    client, replies = connect(strict.url, api_key="rw", progress=interrupt)
    with pytest.raises(KeyboardInterrupt):
        client.sample(POINTS, **LONG | {"n_samples": 250})
    assert (replies[-1].request.method, replies[-1].status_code) == ("DELETE", 204)


def test_what_a_proxy_may_answer(monkeypatch):
    def ask(*replies):
        replies = (httpx.Response(status, headers={"Retry-After": asked}, text="<p>") for status, asked in replies)
        with Client(
            "http://127.0.0.1", retry_seconds=60, transport=httpx.MockTransport(lambda _: next(replies))
        ) as client:
            client.cancel("job")

    monkeypatch.setattr(time, "sleep", (pauses := []).append)
    ask((503, formatdate(time.time() + 20, usegmt=True)), (204, ""))
    assert any(18 < pause < 21 for pause in pauses)
    for reply in [(200, ""), (502, "1"), (503, "soon"), (429, "61")]:
        with pytest.raises(ServiceError, match="does not come from dppserve"):
            ask(reply)


def test_the_types_are_those_of_the_service():
    assert [path.name for path, text in modules().items() if path.read_text() != text] == [], "Run: make generate"


def test_booleans_count_as_0_and_1(server):
    with Client(server.url, trust_env=False) as client:
        scores = POINTS[:, 0] > 0
        assert client.rerank(POINTS, scores=scores) == client.rerank(POINTS, scores=scores.astype(float))
