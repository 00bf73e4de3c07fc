"""The price at which the server takes on each request, against the time and memory that it then uses.

ROWS, an environment variable, is a regular expression that picks requests by their description.
"""

import json
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

from benchmarks.harness import Connection, Server, Table, duration, encode, serve, timed
from benchmarks.load import met, sampled
from benchmarks.survey import inputs
from benchmarks.survey.inputs import Fields

MOST_UNDERPRICED, LONGEST_HOLD = 3.0, 0.05
# Work below these is not told apart: it runs on the event loop, and reserves no memory.
LEAST_SECONDS, LEAST_BYTES = 0.002, 8e6

METHOD = """\
Made-up stored datasets, from 60 to 200,000 items, on one server with one thread. Each request is sent twice, so \
that the second finds the cache warm. The price is the answer's `X-Estimate`: the plan's, or a dearer step's that \
was announced before it ran. *Time* is the server's CPU time while it answers, less parsing, over its price, and \
*memory* the rise in its private resident memory over its price; prices count as at least 2 ms and 8 MB. Above 1, \
work was underpriced. Meanwhile another connection asks for `/healthz` every 2 ms."""


@dataclass(frozen=True)
class Request:
    call: str
    data: str
    fields: Fields

    def __str__(self) -> str:
        own = {
            name: f"[{len(value)}]" if hasattr(value, "__len__") and not isinstance(value, str | dict) else value
            for name, value in self.fields.items()
        }
        return f"{self.call} on {self.data}: {json.dumps(own, separators=(' ', '=')).replace(chr(34), '')[1:-1]}"


@dataclass(frozen=True)
class Outcome:
    request: str
    time_ratio: float
    memory_ratio: float
    hold: float


class _WithHeaders(Connection):
    def __init__(self, port: int) -> None:
        self.headers: dict[bytes, str] = {}
        super().__init__(port)

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value.decode()

    def number(self, header: bytes, name: str) -> float:
        found = re.search(rf"{name}=([\d.]+)", self.headers[header])
        assert found is not None, self.headers
        return float(found[1])


def run(data: Path) -> Iterator[Table]:
    rng, outcomes, refused = np.random.default_rng(0), defaultdict[str, list[Outcome]](list), 0
    with patch.dict(os.environ, DPPSERVE_THREADS="1"), serve() as server:
        stored: dict[str, str] = {}
        _measure(server, Request("m-dpp/sample", "", {"size": 2}), _store(server, "50 x 3"))  # A first call loads code.
        for request in _requests(rng):
            if not re.search(os.environ.get("ROWS", ""), str(request)):
                continue
            if request.data not in stored:
                stored[request.data] = _store(server, request.data)
            try:
                outcomes[request.call] += [_measure(server, request, stored[request.data]) for _ in range(2)]
            except RuntimeError as error:
                refused += 1
                print(request, error, file=sys.stderr)
    rows = [_row(call, found) for call, found in outcomes.items() if found]
    columns = [
        "Call",
        "Requests",
        "Time: median",
        "worst",
        "Memory: worst",
        "Longest `/healthz`",
        "Targets",
        "Worst request",
    ]
    yield Table("Price against use", f"{METHOD} {refused} requests were refused.", columns, rows)


def _row(call: str, outcomes: list[Outcome]) -> list[object]:
    times, memory = [each.time_ratio for each in outcomes], max(each.memory_ratio for each in outcomes)
    worst, hold = (
        max(outcomes, key=lambda each: max(each.time_ratio, each.memory_ratio)),
        max(each.hold for each in outcomes),
    )
    verdict = met(max(*times, memory) <= MOST_UNDERPRICED and hold <= LONGEST_HOLD)
    return [
        call,
        len(outcomes),
        float(np.median(times)),
        max(times),
        memory,
        duration(hold),
        verdict,
        worst.request.split(" on ", 1)[1],
    ]


def _store(server: Server, name: str) -> str:
    """`name` is "n x d" for features, or "kind n"."""
    rng, connection, (first, *_, last) = np.random.default_rng(list(name.encode())), server.connect(), name.split()
    if first == "graph":
        return connection.call("/v1/datasets", inputs.graph(int(last), rng))["id"]
    if first in ("kernel_matrix", "marginal_kernel"):
        return connection.upload(inputs.matrix("float64")(int(last), rng)["kernel_matrix"], f"&kind={first}")
    return connection.upload(inputs.features(int(last), positive=int(last) == 20)(int(first), rng)["features"])


def _measure(server: Server, request: Request, dataset: str) -> Outcome:
    process, probe, connection = psutil.Process(server.process.pid), server.connect(), _WithHeaders(server.port)

    def private_bytes() -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    path = f"/v1/{request.call.format(id=dataset)}"
    body = encode(request.fields | ({} if "{id}" in request.call else {"dataset": dataset}))
    cpu_clock = ~process.pid << 3 | 2  # What clock_getcpuclockid gives on Linux.
    before, start = private_bytes(), time.clock_gettime(cpu_clock)
    with sampled(lambda: (private_bytes(), timed(lambda: probe.send("/healthz", method="GET"))), 0.002) as seen:
        elapsed = timed(lambda: connection.send(path, body))
    seconds = (
        min(time.clock_gettime(cpu_clock) - start, elapsed) - connection.number(b"server-timing", "parse;dur") / 1e3
    )
    priced, (levels, holds) = connection.number(b"x-estimate", "ms") / 1e3, zip((before, 0.0), *seen, strict=True)
    used, reserved = max(levels) - before, connection.number(b"x-estimate", "bytes")
    outcome = Outcome(
        str(request), max(seconds, 0.0) / max(priced, LEAST_SECONDS), used / max(reserved, LEAST_BYTES), max(holds)
    )
    print(
        f"{outcome.time_ratio:5.2f} {outcome.memory_ratio:5.2f} {duration(seconds):>8} for {duration(priced):>8}, "
        f"{used / 1e6:4.0f} MB for {reserved / 1e6:4.0f}, held {duration(outcome.hold):>8}  {request}",
        file=sys.stderr,
    )
    return outcome


def _requests(rng: np.random.Generator) -> Iterator[Request]:
    for make in (_laws, _conditioned_laws, _scored_laws, _lists, _summaries, _graphs):
        yield from make(rng)


def _n_items(data: str) -> int:
    return next(int(word) for word in data.split() if word.isdigit())


def _ids(data: str, count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(_n_items(data), count, replace=False)


def _hits(data: str, count: int, rng: np.random.Generator) -> Fields:
    return {"candidates": _ids(data, count, rng)} | inputs.scores(count, rng)


def _kernel(name: str, **settings: object) -> Fields:
    return {"kernel": {"type": name, **settings}}


def _laws(rng: np.random.Generator) -> Iterator[Request]:
    ten = {"size": 10}
    for data in (
        "60 x 3",
        "900 x 8",
        "3000 x 8",
        "20000 x 8",
        "20000 x 2",
        "4000 x 384",
        "200000 x 64",
        "kernel_matrix 1200",
    ):
        yield Request("m-dpp/sample", data, ten)
        yield Request("m-dpp/sample", data, {"size": 25, "n_samples": 40})
        yield Request("dpp/sample", data, {"expected_size": 10})
        yield Request("m-dpp/sample", data, ten | {"method": "mcmc", "n_samples": 5})
    for data in (
        "60 x 3",
        "900 x 8",
        "20000 x 2",
        "4000 x 384",
        "200000 x 64",
        "kernel_matrix 1200",
        "marginal_kernel 600",
    ):
        yield Request("inclusion-probabilities", data, ten)
        yield Request("inclusion-probabilities", data, ten | inputs.subsets(4)(_n_items(data), rng))
        yield Request("log-probability", data, ten | inputs.subsets(10)(_n_items(data), rng))
        yield Request("dpp/sample", data, {"with_probabilities": True})
    for name in ("laplacian", "matern32", "jaccard", "polynomial", "linear"):
        yield Request("m-dpp/sample", "1000 x 20", ten | _kernel(name))
        yield Request("datasets/{id}/prepare", "1000 x 20", _kernel(name))
    for name in ("fourier", "nystrom"):
        yield Request("m-dpp/sample", "20000 x 8", ten | _kernel("gaussian", approximation=name))
    yield Request("inclusion-probabilities", "2200 x 10", ten | _kernel("laplacian"))
    yield Request("m-dpp/sample", "700 x 384", ten | _kernel("laplacian"))
    yield Request("m-dpp/sample", "700 x 384", ten | _kernel("gaussian", bandwidth=0.7))
    yield Request("dpp/sample", "5000 x 1536", {})
    yield Request("m-dpp/sample", "5000 x 1536", {"size": 400, "with_probabilities": True})
    yield Request("m-dpp/sample", "4000 x 384", ten | {"n_samples": 5000, "with_probabilities": True})
    yield Request("m-dpp/sample", "4000 x 384", {"size": 40, "method": "mcmc", "chain": "gibbs"})
    yield Request("inclusion-probabilities", "4000 x 384", {"size": 60} | inputs.subsets(20)(4000, rng))


def _conditioned_laws(rng: np.random.Generator) -> Iterator[Request]:
    for data, (name, share) in product(
        ("900 x 8", "4000 x 384", "20000 x 96"),
        (("include", 0), ("exclude", 0.02), ("exclude", 0.4), ("exclude", 0.75)),
    ):
        condition = {name: _ids(data, int(share * _n_items(data)) or 4, rng)}
        yield Request("m-dpp/sample", data, {"size": 10} | condition)
        yield Request("dpp/sample", data, {"expected_size": 10} | condition)
        yield Request("inclusion-probabilities", data, {"size": 10} | condition)


def _scored_laws(rng: np.random.Generator) -> Iterator[Request]:
    for count, diversity in product((25, 500, 1000, 4000), (0.05, 0.2, 0.5, 0.9)):
        hits = _hits("4000 x 384", count, rng) | {"diversity": diversity, "size": 10}
        yield Request("m-dpp/sample", "4000 x 384", hits)
        yield Request("m-dpp/sample", "4000 x 384", hits | {"with_probabilities": True})
    for diversity in (0.05, 0.5):
        hits = _hits("4000 x 384", 1000, rng) | {"diversity": diversity, "size": 10}
        yield Request("inclusion-probabilities", "4000 x 384", hits)
    for data in ("3000 x 8", "20000 x 96"):
        yield Request("dpp/sample", data, _hits(data, 800, rng))
        yield Request("log-probability", data, _hits(data, 800, rng) | {"subsets": [[]]})
        yield Request("m-dpp/sample", data, {"size": 10, "candidates": _ids(data, 800, rng)})
        yield Request("m-dpp/sample", data, {"size": 10} | inputs.scores(_n_items(data), rng))


def _lists(rng: np.random.Generator) -> Iterator[Request]:
    for data, count in (("3000 x 8", 3000), ("4000 x 384", 100), ("4000 x 384", 4000), ("5000 x 1536", 1000)):
        hits = _hits(data, count, rng)
        for own in (
            {},
            {"size": 100, "diversity": 0.9},
            {"min_relevance": 0.9},
            {"strategy": "coverage"},
            {"strategy": "coverage", "boosts": [{"by": 0.5, "ids": hits["candidates"]}]},
            {"strategy": "coverage", "temperature": 5, "window": 5},
            {"temperature": 0.2, "max_similarity": 0.5},
            {"strategy": "mmr"},
            {"shown": _ids(data, 500, rng)},
        ):
            yield Request("rerank", data, hits | {"size": 10} | own)
    yield Request("rerank", "200000 x 64", {"size": 10} | inputs.query_vector(64)(0, rng))
    yield Request("rerank/evaluate", "4000 x 384", inputs.judged_queries(4000, rng))
    yield Request("rerank/batch", "4000 x 384", inputs.queries(4000, rng))
    yield Request("kernel/fit", "3000 x 8", inputs.slates(3000, rng))
    yield Request("kernel/fit", "4000 x 384", inputs.slates(1000, rng))


def _summaries(rng: np.random.Generator) -> Iterator[Request]:
    for data in ("3000 x 8", "4000 x 384", "200000 x 64"):
        for own in ({"clusters": 10}, {"clusters": 10, "with_error": True}, {"method": "m_dpp"}):
            yield Request("coreset", data, {"size": 100} | own)
        for goal, size in product(("representative", "spread"), (20, 150)):
            yield Request("select", data, {"size": size, "goal": goal})
        yield Request("estimate", data, inputs.measured_sample(_n_items(data), rng))
        yield Request("column-subset", data, {"size": 5})
        yield Request("layout", data, {})
    for data in ("3000 x 8", "4000 x 384", "20000 x 96"):
        yield Request("deduplicate", data, {})
    yield Request("coreset", "20000 x 8", {"size": 300, "objective": "linear_regression"} | inputs.targets(20_000, rng))
    yield Request(
        "coreset", "20000 x 8", {"size": 300, "objective": "logistic_regression"} | inputs.targets(20_000, rng)
    )


def _graphs(rng: np.random.Generator) -> Iterator[Request]:
    for data in ("graph 500", "graph 10000"):
        for method in ("spectral", "polynomial", "forest"):
            yield Request("graph/sample", data, {"size": 25, "method": method})
        yield Request("graph/reconstruct", data, {"bandwidth": 40} | inputs.measurements(_n_items(data), rng))
        yield Request("layout", data, {})
