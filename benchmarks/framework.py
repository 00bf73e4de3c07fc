"""What the service costs around the mathematics: each request, telemetry, start-up and a second worker."""

import asyncio
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.harness import Connection, Table, duration, encode, race, serve, serve_peer
from benchmarks.load import collect, met
from tests.servers import Server

empty = FastAPI()


class Nothing(BaseModel):
    seconds: float


@empty.post("/async")
async def on_the_loop(body: Nothing) -> Nothing:
    return body


@empty.post("/def")
def in_a_thread(body: Nothing) -> Nothing:
    return body


def run(data: Path) -> Iterator[Table]:
    yield _empty_calls()
    telemetry = asyncio.run(_telemetry_seconds())
    starts, rates = [], []
    features = np.random.default_rng(0).normal(size=(4000, 384)).astype(np.float32)
    for workers in (1, 1, 1, 2):
        start = time.perf_counter()
        with serve("--workers", str(workers)) as server:
            starts.append(time.perf_counter() - start)
            if len(starts) >= 3:
                fields = {"dataset": server.connect().upload(features), "scores": np.arange(4000) % 97}
                collect(server.port, ("/v1/rerank", encode(fields)), 2, 16)
                rates.append(len(collect(server.port, ("/v1/rerank", encode(fields)), 2, 16)) // 2)
    ready = float(np.median(starts[:3]))
    yield Table(
        "Telemetry, start-up and workers",
        "Telemetry is the request id, `Server-Timing`, the latency histogram and the log line, timed in process. "
        "Start-up is from the command to `/readyz`, the median of 3. Throughput is 16 connections re-ranking 4,000 x "
        "384 items, with the client on the same cores.",
        ["Measure", "Result", "Target"],
        [
            ["telemetry for one request", duration(telemetry), f"50 µs {met(telemetry < 50e-6)}"],
            ["ready, with compiled code cached", duration(ready), f"3 s {met(ready < 3)}"],
            ["requests a second, 1 worker", rates[0], ""],
            ["requests a second, 2 workers", rates[1], ""],
        ],
    )


def _empty_calls() -> Table:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Server(folder, module="tests.probe")) as probe,
        serve_peer("benchmarks.framework:empty") as peer,
    ):
        ours, theirs = Connection(probe.port), peer.connect()
        calls = {
            "dppserve, on the event loop": lambda: ours.send("/v1/work", b'{"seconds": 0}'),
            "FastAPI, `async def`": lambda: theirs.send("/async", b'{"seconds": 0}'),
            "dppserve, in a thread": lambda: ours.send("/v1/work", b'{"seconds": 0.1}'),
            "FastAPI, `def`": lambda: theirs.send("/def", b'{"seconds": 0}'),
        }
        timings = race(*calls.values())
    return Table(
        "A call that does nothing",
        "Round trips on one connection. dppserve checks access and limits, and logs; FastAPI has no access log.",
        ["Server", "Median", "p99"],
        [[name, duration(timing.median), duration(timing.p99)] for name, timing in zip(calls, timings, strict=True)],
    )


async def _telemetry_seconds(count: int = 10_000) -> float:
    from dppserve_service.web.exchange import Exchange
    from dppserve_service.web.telemetry import Telemetry

    scope = {"method": "POST", "path": "/v1/rerank", "headers": [(b"host", b"localhost")]}
    standard_error = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            start = time.perf_counter()
            with closing(Telemetry(access_log=True)) as telemetry:
                for number in range(count):
                    exchange = Exchange(scope)
                    for stage in (b"parse", b"compute"):
                        exchange.finish_stage(stage)
                    exchange.header_lines(b"application/json", 2)
                    telemetry.record(exchange)
                    if not number % 200:
                        telemetry.catch_up()
            return (time.perf_counter() - start) / count
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
