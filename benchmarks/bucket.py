"""What keeping data in a bucket costs, against a local folder. Needs SeaweedFS, and 5 GB of free disk."""

import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np

from benchmarks.harness import Connection, Table, duration, encode, race, serve, timed
from dppserve_service.base.settings import Settings
from dppserve_service.datasets.content import Content
from dppserve_service.datasets.names import Pointer, key_of, mark_of
from dppserve_service.operations.context import open_context, open_folder
from tests.buckets import S3Server
from tests.service.stored import change

LARGE_BYTES, N_NAMES, DIMENSION = 10**9, 10_000, 256


def run(data: Path) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as scratch, closing(S3Server(Path(scratch) / "s3")) as s3:
        os.environ.update(s3.environment())
        rows = [*_warm(s3), *_many_names(s3, Path(scratch)), *_new_replica(s3, Path(scratch))]
    yield Table(
        "A bucket against a local folder",
        "SeaweedFS on loopback, sharing the two cores. Medians, in turns. A re-rank is 10 of 100 candidates over HTTP, "
        "and a change replaces one item, in process. The download is the quicker of one stream and eight ranges, "
        "into a file. A new replica has an empty folder, and is timed until its first re-rank is answered.",
        ["What", "Time", "Against", "Time", "Ratio", "Target"],
        rows,
    )


def _row(what: str, seconds: float, against: str, others: float, most: float | None = None) -> list[str]:
    target = "" if most is None else f"at most {most:g}x {'met' if seconds <= most * others else 'MISSED'}"
    return [what, duration(seconds), against, duration(others), f"{seconds / others:.2f}x", target]


def _rerank(name: str) -> bytes:
    return encode({"dataset": name, "candidates": list(range(100)), "scores": np.linspace(1, 0, 100)})


def _warm(s3: S3Server) -> Iterator[list[str]]:
    features, url = np.random.default_rng(0).standard_normal((10_000, DIMENSION), np.float32), s3.new_url()
    with serve("--store-url", url) as writer, serve("--store-url", url) as reader, serve() as local:
        connections = [server.connect() for server in (writer, local)]
        for connection in connections:
            connection.call("/v1/names/shop", {"dataset": connection.upload(features)}, "PUT")
        calls = [partial(server.connect().send, "/v1/rerank", _rerank("shop")) for server in (reader, local)]
        bucket, folder = race(*calls, seconds=1.5, rounds=30)
        yield _row("A warm re-rank, bucket", bucket.median, "Folder", folder.median, 1.1)
        lags = [_lag(connections[0], reader.connect(), step) for step in range(12)]
        yield _row("Until another replica sees a change, worst of 12", max(lags), "The promise", 1, 1)
        with ThreadPoolExecutor(4) as threads:
            alone = _changes(writer.connect(), 0)
            racing = list(threads.map(_changes, [server.connect() for server in (writer, reader) * 2], range(1, 5)))
        what = "Changes to one name by four clients through two replicas"
        yield _row(f"{what}, time for each", 2 / sum(map(len, racing)), "One client", 2 / len(alone))
        yield _row(f"{what}, longest wait", max(map(max, racing)), "One client", max(alone))


def _changes(connection: Connection, client: int) -> list[float]:
    """The time that each took, for two seconds."""
    times: list[float] = []
    while sum(times) < 2:
        item = {"ids": [client], "features": [[len(times)] * DIMENSION]}
        times.append(timed(partial(connection.call, "/v1/names/shop/changes", item)))
    return times


def _lag(writer: Connection, reader: Connection, step: int) -> float:
    version, start = writer.call("/v1/names/shop/changes", {"remove": [5000 + step]})["id"], time.perf_counter()
    while version.encode() not in reader.send("/v1/rerank", _rerank("shop")):
        time.sleep(0.002)
    return time.perf_counter() - start


def _many_names(s3: S3Server, scratch: Path) -> Iterator[list[str]]:
    values, steps = np.random.default_rng(0).standard_normal((1000, 4), np.float32), count()
    for where in ("folder", "bucket"):
        with ExitStack() as opened:
            calls = []
            for n_names in (N_NAMES, 1):
                url = s3.new_url() if where == "bucket" else None
                settings = Settings(data_dir=scratch / f"{where}-{n_names}", store_url=url)
                context = opened.enter_context(open_context(settings))
                dataset = context.store.add_blocks([Content("features", 1000, {"values": values})]).id
                with closing(open_folder(settings)) as folder:
                    names = [f"shop-{number}" for number in range(n_names)]
                    pointers = [(key_of(name), Pointer(dataset).sealed()) for name in names]
                    marks = [(mark_of(name, dataset), b"") for name in names]
                    folder.commit(lambda edits, made=marks + pointers: edits.extend(made))
                calls.append(lambda on=context: change(on, "shop-0", ids=["0"], features=[[next(steps)] * 4]))
            many, one = race(*calls, rounds=10)
        yield _row(f"A change among {N_NAMES:,} names, {where}", many.median, "One name", one.median, 1.5)


def _new_replica(s3: S3Server, scratch: Path) -> Iterator[list[str]]:
    url, rng = s3.new_url(), np.random.default_rng(0)
    rows = (rng.random((10_000, DIMENSION), np.float32) for _ in range(round(LARGE_BYTES / (40_000 * DIMENSION))))
    with open_context(Settings(data_dir=scratch / "writer", store_url=url)) as context:
        stored = context.store.add_blocks(Content("features", len(values), {"values": values}) for values in rows)
        context.store.point("large", stored.id)
    objects, (key,), size, piece = s3.objects(url), s3.keys(url, "objects"), stored.size_bytes, 8 << 20

    def download(in_ranges: bool) -> None:
        with tempfile.TemporaryFile(dir=scratch) as file, ThreadPoolExecutor(8) as threads:
            ranges = (
                partial(objects.get_range, key, start=at, end=min(at + piece, size)) for at in range(0, size, piece)
            )
            file.writelines(threads.map(lambda get: get(), ranges) if in_ranges else objects.get(key).stream(piece))

    def first_answer(*options: str) -> tuple[float, float]:
        start = time.perf_counter()
        with serve(*options) as server:
            ready = time.perf_counter()
            server.connect().send("/v1/rerank", _rerank("large")) if options else None
            return time.perf_counter() - start, time.perf_counter() - ready

    downloading = min(timed(partial(download, in_ranges)) for in_ranges in (False, True))
    what = f"{size / 1e9:.1f} GB on a new replica"
    yield _row(f"{what}, from the request", first_answer("--store-url", url)[1], "Download", downloading, 2)
    starting, os.environ["DPPSERVE_READY_NAMES"] = first_answer()[0], "large"
    launched = first_answer("--store-url", url)[0]
    del os.environ["DPPSERVE_READY_NAMES"]
    yield _row(f"{what}, from launch, with `ready_names`", launched, "Download", downloading, 2)
    yield _row("The same", launched, "A launch with no data", starting)
