"""What a Dask cluster gains. Needs Linux and two cores."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import Server, Table, duration, serve, timed
from tests.cluster import DaskCluster

CASES = [
    ("10,000 samples of 100, from 20,000 x 128", (20_000, 128), "m-dpp/sample", {"size": 100, "n_samples": 10_000}),
    ("A first sample from 500,000 x 128", (500_000, 128), "m-dpp/sample", {"size": 20}),
    (
        "A coreset for 50 clusters, with its error",
        (200_000, 128),
        "coreset",
        {"size": 500, "clusters": 50, "with_error": True},
    ),
]


def run(data: Path) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as scratch, closing(DaskCluster(scratch)) as cluster:
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {min(cores)})  # The servers inherit this.
        with serve() as alone:
            os.environ["DPPSERVE_DASK_SCHEDULER"] = cluster.address
            with serve() as helped:
                del os.environ["DPPSERVE_DASK_SCHEDULER"]
                os.sched_setaffinity(0, cores)
                for _, (n_items, width), call, fields in CASES:  # So that the workers have loaded their code.
                    _job(helped, (n_items // 4, width), call, fields | {"n_samples": fields.get("n_samples", 10) // 10})
                rows = [_row(title, alone, helped, *case) for title, *case in CASES]
    yield Table(
        "What a Dask cluster gains",
        "Jobs on a server that is held to one core, alone and with two one-thread workers that have the dataset "
        "already. The machine has two cores in all, so 2x is the most that it can show; the share of the server's "
        "own processor time that is left bounds what more workers could gain. One run each.",
        ["Job", "Alone", "With the cluster", "Gain", "Server's processor time left"],
        rows,
    )


def _row(title: str, alone: Server, helped: Server, *case: object) -> list[str]:
    (before, own_before), (after, own_after) = (_job(server, *case) for server in (alone, helped))
    return [title, duration(before), duration(after), f"{before / after:.2f}x", f"{own_after / own_before:.0%}"]


def _job(server: Server, shape: tuple[int, int], call: str, fields: dict) -> tuple[float, float]:
    """The seconds until a job on new data has ended, and the server's processor time meanwhile."""
    connection, process = server.connect(), psutil.Process(server.process.pid)
    rng = np.random.default_rng(len(fields) + fields.get("n_samples", 0))
    dataset = connection.upload(rng.random(shape, np.float32) - 0.5)

    def work() -> None:
        job = connection.call(f"/v1/jobs/{call}", {"dataset": dataset, "seed": 1, **fields})["id"]
        while b'"finished_at":null' in (answer := connection.send(f"/v1/jobs/{job}", method="GET"))[:1000]:
            time.sleep(0.02)
        if b'"succeeded"' not in answer[:1000]:
            raise RuntimeError(answer[:1000])

    used = sum(process.cpu_times()[:2])
    return timed(work), sum(process.cpu_times()[:2]) - used
