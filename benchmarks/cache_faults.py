"""Redis and the disk cache failing under load."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from glob import glob
from pathlib import Path

import numpy as np
import orjson
import psutil

from benchmarks.harness import Table, duration, encode
from benchmarks.load import Reply, drive, met, sampled
from tests.servers import RedisServer, Server

SECONDS = 4


def run(data: Path) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        redis = RedisServer(folder)
        try:
            # With so little memory and disk, most requests reach Redis.
            settings = {"redis_url": redis.url, "memory_cache_bytes": 1_000_000, "disk_cache_bytes": 6_000_000}
            with closing(Server(folder, access_log=False, **settings)) as server:
                yield _table(server, redis)
        finally:
            redis.kill()


def _table(server: Server, redis: RedisServer) -> Table:
    rng = np.random.default_rng(0)
    right = {}
    for _ in range(40):
        dataset = server.client.post("/v1/datasets", json={"features": rng.normal(size=(1000, 32)).tolist()}).json()
        request = ("/v1/m-dpp/sample", encode({"dataset": dataset["id"], "size": 8, "n_samples": 3, "seed": 1}))
        right[request] = server.client.post(request[0], content=request[1]).json()["samples"]
    requests = list(right)
    process = psutil.Process(server.process.pid)

    def damage_files() -> None:
        for name in glob("cache/*/*", root_dir=server.data_dir):  # noqa: PTH207  Folders vanish meanwhile.
            with suppress(OSError), (server.data_dir / name).open("r+b") as file:
                os.pwrite(file.fileno(), rng.bytes(64), 100_000)

    def damage_redis() -> None:
        for key in redis.client.scan_iter():
            redis.client.hset(key, max(redis.client.hkeys(key)), rng.bytes(32))

    def fill_redis() -> None:
        redis.client.flushall()
        redis.client.config_set("maxmemory", redis.client.info()["used_memory"] + 1_000_000)

    def limit_files(size: int) -> None:
        process.rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))

    rows = []
    for name, fail, mend in [
        ("none", lambda: None, None),
        ("Redis flushed", redis.client.flushall, None),
        ("Redis entries overwritten", damage_redis, None),
        ("Redis at `maxmemory`", fill_redis, lambda: redis.client.config_set("maxmemory", 0)),
        ("Redis frozen", redis.freeze, redis.thaw),
        ("cache files overwritten", damage_files, None),
        ("cache writes fail", lambda: limit_files(1000), lambda: limit_files(psutil.RLIM_INFINITY)),
        ("Redis killed", redis.kill, redis.start),
    ]:
        replies: list[Reply] = []
        with sampled(fail, 1):
            drive(server.port, lambda: requests[rng.integers(len(requests))], replies.append, SECONDS, 4)
        if mend:
            mend()
        answers = [(orjson.loads(reply.body), right[reply.request]) for reply in replies if reply.status == 200]
        wrong, failed = sum(answer["samples"] != samples for answer, samples in answers), len(replies) - len(answers)
        tiers = Counter(answer["cache"] for answer, _ in answers)
        slowest = max(reply.seconds for reply in replies)
        by_tier = [tiers[tier] for tier in ("memory", "disk", "redis", "computed")]
        rows.append([name, *by_tier, wrong, failed, duration(slowest), met(not wrong and not failed and slowest < 1)])
    return Table(
        "Cache faults under load",
        f"4 clients draw seeded samples from 40 datasets for {SECONDS} s a row, with the fault applied every second. "
        "Cache writes are made to fail, as on a full disk, by a limit on file size. Target: every answer is a 200 "
        "equal to the first one for its request, within a second.",
        ["Fault", "Memory", "Disk", "Redis", "Computed", "Wrong", "Not 200", "Slowest", "Target"],
        rows,
    )
