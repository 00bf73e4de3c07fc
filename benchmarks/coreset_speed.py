"""A first coreset, against one scikit-learn fit of all the items."""

import os
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

from benchmarks.coreset_cases import point_sets
from benchmarks.harness import Table, duration, encode, race, serve, timed, verdict
from dppserve.coresets import CoresetProblem, CoresetSampler, coreset
from dppserve.runtime.blocks import Workspace

N_ITEMS, DIMENSION, SIZE = 1_000_000, 16, 2000


def blobs(seed: int) -> np.ndarray:
    """Ten clusters so well apart that k-means stops after its fewest iterations."""
    rng = np.random.default_rng(seed)
    centres = 4 * rng.standard_normal((10, DIMENSION), np.float32)
    return centres[rng.integers(10, size=N_ITEMS)] + rng.standard_normal((N_ITEMS, DIMENSION), np.float32)


def over_http(points: np.ndarray) -> tuple[float, float]:
    """The median seconds of a first request on a stored dataset, and of a later one."""
    with serve() as server:
        connection, firsts = server.connect(), []
        for shift in range(3):
            body = encode({"dataset": connection.upload(points + shift), "size": SIZE, "clusters": 10})
            request = partial(connection.send, "/v1/coreset", body)
            firsts.append(timed(request))
        return float(np.median(firsts)), race(request, seconds=0.3)[0].median


def small_sets(data: Path) -> Table:
    sets, rows = point_sets(data), []
    for name, count in [
        ("World cities", 4000),
        ("Letter", 4000),
        ("MovieLens", 3650),
        ("Banking77", 4000),
        ("Letter", 20_000),
    ]:
        points = np.random.default_rng(0).permutation(sets[name])[:count]
        calls = partial(coreset, points, 200, clusters=10), partial(KMeans(10).fit, points)
        ours, fit = (timing.median for timing in race(*calls, seconds=0.8))
        rows.append(
            [
                f"{name}, {count:,} x {points.shape[1]}",
                duration(ours),
                duration(fit),
                fit / ours,
                verdict(fit / ours, 1),
            ]
        )
    return Table(
        "Coresets: thousands of items",
        "A first coreset of 200 items for 10 clusters, against one `KMeans(10)` fit of all the rows. Medians.",
        ["Data", "Coreset", "Fit", "Times faster", "Target"],
        rows,
    )


def run(data: Path) -> Iterator[Table]:
    yield small_sets(data)
    points, model = blobs(0), KMeans(10, random_state=0)
    first = partial(coreset, points, SIZE, clusters=10)

    def threaded() -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool, Workspace(pool).active(), threadpool_limits(1):
            first()

    fit, alone, together = (timing.median for timing in race(partial(model.fit, points), first, threaded, seconds=0))
    sampler = CoresetSampler(CoresetProblem.of(points, clusters=10))
    later = race(partial(sampler.sample, SIZE), seconds=0.2)[0].median
    first_request, later_request = over_http(points)
    large = timed(partial(coreset, points, 50_000, clusters=10))
    measured = [
        ("First coreset, library, no executor", alone, 1),
        ("First coreset, library, a thread a core", together, 2),
        ("First coreset, HTTP", first_request, 2),
        ("Later draw, library", later, 50),
        ("Later draw, HTTP", later_request, 50),
    ]
    rows = [
        [name, duration(seconds), fit / seconds, verdict(fit / seconds, target)] for name, seconds, target in measured
    ]
    tracemalloc.start()
    first()
    share = 1 + tracemalloc.get_traced_memory()[1] / points.nbytes
    tracemalloc.stop()
    yield Table(
        "Coresets: a million items",
        f"A coreset of {SIZE:,} from {N_ITEMS:,} x {DIMENSION} float32 items in ten well separated clusters. One "
        f"`KMeans(10)` fit on all cores takes {duration(fit)} ({model.n_iter_} iterations, its best case). The "
        f"coreset's peak memory, data included, is {share:.2f} times the data.",
        ["Work", "Time", "Times faster than the fit", "Target"],
        [*rows, ["First coreset of 50,000, library, no executor", duration(large), fit / large, ""]],
    )
