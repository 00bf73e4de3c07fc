"""Mixed load on ever new data. It lasts SOAK_SECONDS, an environment variable: 600 by default."""

import itertools
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pybase64

from benchmarks.harness import Table, encode
from benchmarks.load import Request, drive, met, resident_megabytes, sampled
from tests.servers import Server

MEMORY_CACHE = 64_000_000
DISK_CACHE = 128_000_000
MEMORY_BUDGET = 256_000_000
PERIODS = 5


def run(data: Path) -> Iterator[Table]:
    seconds = float(os.environ.get("SOAK_SECONDS", 600))
    budgets = {"memory_cache_bytes": MEMORY_CACHE, "disk_cache_bytes": DISK_CACHE, "memory_budget_bytes": MEMORY_BUDGET}
    with tempfile.TemporaryDirectory() as folder, closing(Server(folder, **budgets)) as server:
        rng = np.random.default_rng(0)
        stored = server.client.post("/v1/datasets", json={"features": rng.normal(size=(2000, 64)).tolist()})
        server.client.put("/v1/names/catalog", json={"dataset": stored.json()["id"]}).raise_for_status()
        process = psutil.Process(server.process.pid)
        idle, requests, rows = resident_megabytes(process.pid), _requests(rng), []

        def usage() -> tuple[float, ...]:
            cache = _megabytes(server.data_dir / "cache")
            return resident_megabytes(process.pid), cache, _megabytes(server.data_dir / "datasets"), process.num_fds()

        for period in range(1, PERIODS + 1):
            statuses: Counter[int] = Counter()
            with sampled(usage, 0.5) as samples:
                count = statuses.update
                drive(server.port, requests.__next__, lambda reply, c=count: c([reply.status]), seconds / PERIODS, 6)
            memory, cache, datasets, files = np.max(samples, axis=0).tolist()
            faults = sum(statuses[status] for status in statuses if not 200 <= status < 500)
            within = memory - idle <= (MEMORY_CACHE + MEMORY_BUDGET) / 1e6 and cache <= DISK_CACHE / 1e6 and not faults
            counts = [statuses[200] + statuses[201], statuses[422], faults]
            rows.append([round(period * seconds / PERIODS), *counts, memory, cache, datasets, int(files), met(within)])
    yield Table(
        f"{seconds:g} seconds of mixed load",
        "6 clients send new inline data of varying size to every kind of call, with catalogue changes, re-ranking by "
        f"id and one bad request in ten. Budgets: {MEMORY_CACHE / 1e6:g} MB of memory cache, {MEMORY_BUDGET / 1e6:g} "
        f"MB for work and {DISK_CACHE / 1e6:g} MB of disk cache; the idle process takes {idle:.0f} MB. Sizes are each "
        "period's peak. Target: within the budgets, and no 5xx.",
        ["Until (s)", "2xx", "422", "5xx", "Memory MB", "Disk cache MB", "Datasets MB", "Open files", "Target"],
        rows,
    )


def _requests(rng: np.random.Generator) -> Iterator[Request]:
    def packed(n_items: int) -> dict[str, object]:
        return {"features_base64": pybase64.b64encode_as_string(rng.random((n_items, 64), np.float32)), "dimension": 64}

    for n_items in (int(rng.integers(100, 5000)) for _ in itertools.count()):
        ids, ring = list(map(str, rng.choice(2000, 100, replace=False))), np.arange(n_items // 10)
        graph = {"sources": ring, "targets": np.roll(ring, 1), "weights": rng.random(len(ring)) + 0.1}
        for path, fields in [
            ("/v1/m-dpp/sample", {**packed(n_items), "size": 10}),
            ("/v1/dpp/sample", {"features": rng.normal(size=(n_items // 20, 3)), "expected_size": 3}),
            ("/v1/inclusion-probabilities", {"features": rng.normal(size=(n_items // 5, 40)), "size": 5}),
            ("/v1/rerank", {**packed(200), "scores": rng.random(200)}),
            ("/v1/coreset", {**packed(n_items), "size": 20}),
            ("/v1/graph/sample", {"graph": graph, "size": 5}),
            ("/v1/names/catalog/changes", {**packed(5), "ids": ids[:5]}),
            ("/v1/rerank", {"dataset": "catalog", "candidates": ids, "scores": rng.random(100)}),
            ("/v1/m-dpp/sample", {"dataset": "catalog", "size": 10}),
            ("/v1/m-dpp/sample", {**packed(n_items), "size": 65, "kernel": {"type": "cosine"}}),  # Above the rank.
        ]:
            yield path, encode(fields)


def _megabytes(folder: Path) -> float:
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                status = Path(parent, name).stat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values()) / 1e6
