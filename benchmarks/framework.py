"""What the service costs around the mathematics: starting, each request, and a second worker."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.harness import Connection, Table, duration, encode, race, serve, serve_peer, timed
from benchmarks.load import collect, met
from tests.servers import Server

README_REQUEST = {"features": [[0, 0], [0.01, 0], [1, 0], [0, 1], [1, 1]], "ids": list("abcde"), "size": 3}
HITS = "id,score,x,y\na,0.9,1,1\nb,0.8,1,1.1\nc,0.7,5,1\nd,0.6,3,6\ne,0.5,2,2\n"

empty = FastAPI()


class Nothing(BaseModel):
    seconds: float


@empty.post("/v1/work")
async def on_the_loop(body: Nothing) -> Nothing:
    return body


def run(data: Path) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=f"{name}/compiled"):
        folder = Path(name)
        rows = [*_starts(folder), *_commands(folder), *_empty_calls(folder), *_throughput()]
    yield Table(
        "Starting, and the cost of a request",
        "The first start has nothing compiled, and gets the README's request as soon as it listens. Commands are the "
        "median of 3. Throughput is 16 connections re-ranking 4,000 x 384 items, with the client on the same cores.",
        ["Measure", "Result", "Target"],
        rows,
    )


def _row(name: str, seconds: float, target: float) -> list[str]:
    return [name, duration(seconds), f"{target:g} s {met(seconds <= target)}"]


def _starts(folder: Path) -> Iterator[list[str]]:
    start = time.perf_counter()
    with closing(Server(folder, wait=False)) as server:
        server.wait_for("/healthz")
        server.client.post("/v1/m-dpp/sample", json=README_REQUEST).raise_for_status()
        yield _row("first start: the first answer", time.perf_counter() - start, 15)
        while server.client.get("/readyz").is_error:
            time.sleep(0.25)
        yield _row("first start: ready", time.perf_counter() - start, 50)
        server.stop()
        yield _row("later start: ready", timed(server.start), 3)


def _commands(folder: Path) -> Iterator[list[str]]:
    (hits := folder / "hits.csv").write_text(HITS)

    def median(*arguments: object) -> float:
        command = partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)
        return float(np.median([timed(command) for _ in range(3)]))

    yield _row("`dppserve rerank` on five rows", median("-m", "dppserve_service", "rerank", hits), 0.35)
    imports = "import gc, os; gc.disable(); import llvmlite.binding, pydantic.main, pyarrow.compute; os._exit(0)"
    yield ["of that, importing NumPy, Arrow, pydantic and LLVM", duration(median("-c", imports)), ""]


def _empty_calls(folder: Path) -> Iterator[list[str]]:
    with closing(Server(folder, module="tests.probe")) as probe, serve_peer("benchmarks.framework:empty") as peer:
        calls = [partial(each.send, "/v1/work", b'{"seconds": 0}') for each in (Connection(probe.port), peer.connect())]
        ours, theirs = race(*calls)
    yield ["round trip of a call that does nothing", duration(ours.median), ""]
    yield ["the same to an `async` FastAPI route", duration(theirs.median), ""]


def _throughput() -> Iterator[list[object]]:
    features = np.random.default_rng(0).normal(size=(4000, 384)).astype(np.float32)
    for workers in (1, 2):
        with serve("--workers", str(workers)) as server:
            fields = {"dataset": server.connect().upload(features), "scores": np.arange(4000) % 97}
            counts = [len(collect(server.port, ("/v1/rerank", encode(fields)), 2, 16)) for _ in range(2)]
        yield [f"re-ranks a second, with `workers` {workers}", counts[-1] // 2, ""]
