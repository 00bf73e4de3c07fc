import asyncio
import os
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

import numpy as np
import pytest

from dppserve.errors import InvalidInputError
from dppserve_service.base.settings import Settings
from dppserve_service.base.waiting import PLACE, MustWait
from dppserve_service.cache import memory
from dppserve_service.cache.disk import MAPPED_FROM_BYTES
from dppserve_service.cache.tiers import Cache
from dppserve_service.operations.context import require_usable
from tests.link import Link
from tests.servers import RedisServer, free_port, wait_until
from tests.service.stored import Data

LARGE = MAPPED_FROM_BYTES // 8


@dataclass(frozen=True)
class Box:
    content: object


@pytest.fixture
def deleted():
    return set()


@pytest.fixture
def open_cache(tmp_path, deleted):
    """Caches on one folder act as workers; on different folders, as replicas. Ids "inline..." are not stored."""

    def is_stored(id):
        return not id.startswith("inline") and id not in deleted

    def opened(folder="one", **settings):
        with suppress(FileExistsError):
            (tmp_path / folder).mkdir()
        return caches.enter_context(closing(Cache(Settings(data_dir=tmp_path / folder, **settings), is_stored)))

    with ExitStack() as caches:
        yield opened


def tier(cache, key="key", size=100, dataset="data", **options):
    """Where a range of numbers came from, having checked that it is right."""
    data = Data(dataset, stored=not dataset.startswith("inline"))
    value, found = cache.fetch(data, key, Box, lambda: Box(np.arange(size, dtype=float)), **options)
    assert np.array_equal(value.content, np.arange(size))
    assert not value.content.flags.writeable
    return found


def entries(folder):
    return [path for path in folder.glob("*/cache/*/*") if not path.suffix]


def test_every_kind_of_field_comes_back_the_same(open_cache):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = (grid, grid.T, grid[:, ::2], np.empty((0, 5)), np.array(2), np.array([True]), grid)
    plain = (None, "é\ud800", 2**70, -np.inf, 0.1, [1, (2,)], {"class": Box(())}, np.float64(3))
    open_cache().fetch(Data("data"), "key", Box, lambda: Box((arrays, plain)))
    value, found = open_cache().fetch(Data("data"), "key", Box, pytest.fail)
    assert (found, value.content[1]) == ("disk", plain)
    for read, written in zip(value.content[0], arrays, strict=True):
        np.testing.assert_array_equal(read, written, strict=True)
        assert np.isfortran(read) == np.isfortran(written)


def test_tiers_answer_in_order(open_cache, redis_server):
    first, worker, replica = (open_cache(folder, redis_url=redis_server.url) for folder in ("one", "one", "two"))
    assert [tier(first), tier(first), tier(worker), tier(worker)] == ["computed", "memory", "disk", "memory"]
    assert [tier(replica), tier(open_cache("two"))] == ["redis", "disk"]
    assert [tier(first, "small", memory_only=True), tier(worker, "small")] == ["computed", "computed"]
    assert [tier(first, "large", 300_000), tier(replica, "large", 300_000)] == ["computed", "redis"]


def test_concurrent_requests_and_workers_compute_once(open_cache):
    calls = []

    def compute():
        calls.append(1)
        time.sleep(0.2)
        return Box(np.ones(300_000))

    with ThreadPoolExecutor(8) as pool:
        found = list(
            pool.map(lambda cache: cache.fetch(Data("d"), "k", Box, compute)[1], [open_cache(), open_cache()] * 4)
        )
    assert len(calls) == found.count("computed") == 1


def test_a_failed_computation_passes_to_a_waiter_and_keys_nest(open_cache):
    cache, started = open_cache(), threading.Event()

    def fail():
        started.set()
        time.sleep(0.1)
        raise OSError("its own fault")

    with ThreadPoolExecutor(1) as pool:
        leader = pool.submit(cache.fetch, Data("data"), "outer", Box, fail)
        started.wait()
        assert cache.fetch(Data("data"), "outer", Box, lambda: Box(tier(cache, "inner"))) == (
            Box("computed"),
            "computed",
        )
        assert str(leader.exception()) == "its own fault"


def test_the_event_loop_goes_no_further_than_memory(open_cache):
    cache = open_cache()
    tier(cache, "held")

    async def on_loop():
        PLACE.set("event loop")
        with pytest.raises(MustWait):
            tier(cache)
        return tier(cache, "held"), tier(cache, memory_only=True), tier(cache, memory_only=True)

    assert asyncio.run(on_loop()) == ("memory", "computed", "memory")


def test_memory_and_disk_keep_the_recently_used_within_their_bounds(open_cache, tmp_path):
    workers = [open_cache(memory_cache_bytes=300_000, disk_cache_bytes=1_000_000) for _ in range(2)]
    for number in range(60):
        tier(workers[number % 2], size=10_000, dataset=f"data{number}")
        assert tier(workers[0], size=10_000, dataset="data0") == "memory"
        assert tier(open_cache(), size=10_000, dataset="data0") == "disk"
        assert sum(path.stat().st_blocks * 512 for path in tmp_path.rglob("*")) <= 1_000_000
    assert [number for number in range(60) if workers[0].peek(Data(f"data{number}"), "key")] == [0, 56, 58]
    assert workers[0].holds(Data("data59"), "key") and not workers[0].holds(Data("data1"), "key")


def test_inline_results_stay_off_the_disk_and_live_briefly(open_cache, redis_server, tmp_path, monkeypatch):
    (left_over := tmp_path / "one" / "cache" / "inline-of-an-earlier-release").mkdir(parents=True)
    (left_over / "0123").touch()
    first, replica = (open_cache(folder, redis_url=redis_server.url) for folder in ("one", "two"))
    assert [tier(cache, dataset="inline") for cache in (first, first, replica)] == ["computed", "memory", "redis"]
    tier(first)
    assert [path.parent.name for path in entries(tmp_path)] == ["data"]
    assert 0 < redis_server.client.ttl("dppserve:inline") <= 300 < redis_server.client.ttl("dppserve:data")
    monkeypatch.setattr(memory, "BRIEF_SECONDS", 0)
    wait_until(lambda: first.peek(Data("inline"), "key") is None)
    assert tier(first) == "memory"


def test_one_off_results_evict_no_catalogue_in_use(open_cache, redis_server, monkeypatch):
    redis_server.client.config_set("maxmemory-policy", "allkeys-lru")
    redis_server.client.config_set("maxmemory", redis_server.client.info()["used_memory"] + 4_000_000)
    cache = open_cache(memory_cache_bytes=1_000_000, disk_cache_bytes=1_000_000, redis_url=redis_server.url)
    tier(cache, size=80_000)
    for number in range(40):
        tier(cache, size=30_000 if number % 2 else 100_000, dataset=f"inline{number}")
        tier(cache, f"candidates{number}", 30_000, memory_only=True)
    assert tier(cache, "candidates39", 30_000, memory_only=True) == "memory"
    readers = cache, open_cache(), open_cache("two", redis_url=redis_server.url)
    assert [tier(reader, size=80_000) for reader in readers] == ["memory", "disk", "redis"]
    monkeypatch.setattr(memory, "BRIEF_SECONDS", 0)
    tier(cache, size=100_000, dataset="inline")
    assert cache.peek(Data("data"), "key") is None


def test_hits_in_memory_keep_an_entry_on_disk_and_in_redis(open_cache, redis_server, tmp_path):
    cache = open_cache(redis_url=redis_server.url)
    tier(cache)
    (path,) = entries(tmp_path)
    os.utime(path, (0, path.stat().st_mtime))
    redis_server.client.expire("dppserve:data", 100)
    wait_until(lambda: tier(cache) and path.stat().st_atime > 0 and redis_server.client.ttl("dppserve:data") > 100)


def test_a_large_entry_is_never_copied_and_outgrows_the_memory_tier_by_being_mapped(open_cache, redis_server):
    cache, value = open_cache(memory_cache_bytes=1_000_000, redis_url=redis_server.url), Box(np.ones(LARGE))
    tracemalloc.start()
    try:
        cache.fetch(Data("data"), "key", Box, lambda: value)
        wait_until(lambda: cache.fetch(Data("data"), "key", Box, pytest.fail)[1] == "disk")
        assert tracemalloc.get_traced_memory()[1] < value.content.nbytes / 8
    finally:
        tracemalloc.stop()
    assert cache.peek(Data("data"), "key").content.sum() == LARGE


@pytest.mark.parametrize("size", [100, LARGE])
@pytest.mark.parametrize("damage", ["flipped", "cut", "emptied", "swapped"])
def test_a_damaged_file_is_computed_again_and_replaced(open_cache, tmp_path, size, damage):
    with closing(open_cache()) as first:
        tier(first, size=size)
    (path,) = entries(tmp_path)
    reader = open_cache()
    assert tier(reader, size=size) == "disk"
    if damage == "flipped":
        with path.open("r+b") as file:
            os.pwrite(file.fileno(), b"\xff", path.stat().st_size // 2)
    elif damage == "swapped":
        tier(reader, "other", 7)
        next(other for other in entries(tmp_path) if other != path).rename(path)
    else:
        os.truncate(path, 200 if damage == "cut" else 0)
    # A mapped entry must be given up even by a process that has checked it before.
    assert tier(reader if size == LARGE else open_cache(), size=size) == "computed"
    assert tier(open_cache(), size=size) == "disk"


def test_eviction_goes_on_when_another_worker_drops_a_dataset_during_the_scan(
    open_cache, tmp_path, monkeypatch, caplog
):
    cache, other = (open_cache(memory_cache_bytes=0, disk_cache_bytes=500_000) for _ in range(2))
    tier(other, dataset="doomed")
    scandir, drops = os.scandir, ["doomed"]

    def scandir_after_the_drop(folder):
        if str(folder).rstrip("/").endswith("doomed") and drops:
            other.drop(drops.pop())
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", scandir_after_the_drop)
    for key in "abcdefgh":
        assert [tier(cache, key, 10_000), tier(cache, key, 10_000)] == ["computed", "disk"]
    assert (drops, caplog.text) == ([], "")


def test_an_unusable_folder_and_leftovers_do_no_harm(open_cache, tmp_path):
    (tmp_path / "file").touch()
    cache = open_cache("file")
    assert [tier(cache), tier(cache)] == ["computed", "memory"]
    leftover = tmp_path / "one" / "cache" / "data" / "0123.partial"
    leftover.parent.mkdir(parents=True)
    leftover.write_bytes(b"half")
    open_cache()
    assert not leftover.parent.exists()


def test_dropping_clears_every_tier_and_worker_and_no_other_dataset(open_cache, redis_server, tmp_path, deleted):
    first, worker = open_cache(redis_url=redis_server.url), open_cache(redis_url=redis_server.url)
    tier(first), tier(worker), tier(first, dataset="kept")
    first.fetch(Data("data"), "deleted meanwhile", Box, lambda: Box(deleted.add("data") or worker.drop("data")))
    assert redis_server.client.keys() == [b"dppserve:kept"]
    assert [path.parent.name for path in entries(tmp_path)] == ["kept"]
    assert not worker.holds(Data("data"), "key") and not first.holds(Data("data"), "deleted meanwhile")
    assert first.peek(Data("data"), "key") is None
    assert tier(first, dataset="kept") == "memory"


def test_a_worker_notices_a_deletion_and_caches_nothing_more_of_that_dataset(open_cache, redis_server, deleted):
    cache = open_cache(redis_url=redis_server.url)
    tier(cache), tier(cache, "candidates", memory_only=True)
    deleted.add("data")
    wait_until(lambda: not cache.holds(Data("data"), "key") and not cache.holds(Data("data"), "candidates"))
    assert [tier(cache, "work under way"), tier(cache, "work under way")] == ["computed", "computed"]
    assert redis_server.client.keys() == []
    deleted.clear()
    assert [tier(cache), tier(cache)] == ["computed", "memory"]


@pytest.mark.parametrize("damage", ["chunk", "missing", "manifest", "type"])
def test_a_damaged_redis_entry_is_a_miss_and_heals(open_cache, redis_server, damage):
    first, second, third = (open_cache(folder, redis_url=redis_server.url) for folder in "abc")
    tier(first)
    redis, key = redis_server.client, "dppserve:data"
    manifest, *chunks = sorted(redis.hkeys(key))
    if damage == "chunk":
        redis.hset(key, chunks[0], redis.hget(key, chunks[0]).swapcase())
    elif damage == "missing":
        redis.hdel(key, chunks[1])
    elif damage == "manifest":
        redis.hset(key, manifest, b"-1 -1")
    else:
        redis.set(key, b"junk")
        assert tier(first, "other") == "computed"
        wait_until(lambda: redis.type(key) != b"string")
    assert [tier(second), tier(third)] == ["computed", "redis"]


@pytest.mark.parametrize(("fail", "mend"), [("kill", "start"), ("freeze", "thaw")])
def test_redis_is_left_alone_while_it_fails_and_used_again_after(open_cache, redis_server, caplog, fail, mend):
    cache = open_cache(redis_url=redis_server.url)
    tier(cache, dataset="deleted")
    getattr(redis_server, fail)()
    assert {tier(cache, f"key{number}") for number in range(20)} == {"computed"}
    cache.drop("deleted")
    assert caplog.text.count("Redis does not answer") == 1
    getattr(redis_server, mend)()
    wait_until(lambda: tier(cache, str(time.monotonic())) and redis_server.client.keys() == [b"dppserve:data"])


def test_a_full_redis_and_an_entry_past_the_cap_leave_nothing_behind(open_cache, redis_server):
    redis_server.client.config_set("maxmemory", redis_server.client.info()["used_memory"] + 2_000_000)
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-info")  # So it is tried, and refused.
    for folder, settings in [("full", {}), ("capped", {"max_redis_entry_bytes": 1000})]:
        with closing(open_cache(folder, redis_url=redis_server.url, **settings)) as cache:
            assert tier(cache, size=1_000_000 if folder == "full" else 200) == "computed"
        assert redis_server.client.keys() == []


def test_a_redis_url_that_could_never_work_is_refused_at_the_start(tmp_path):
    for url, words in [("redis://127.0.0.1:1/0?ssl=true", "rediss://.*'ssl'"), ("127.0.0.1:1", "redis://host")]:
        with pytest.raises(InvalidInputError, match=words):
            require_usable(Settings(data_dir=tmp_path, redis_url=url))


def test_after_a_failover_redis_is_dialled_again_and_a_deletion_gets_through(
    open_cache, redis_server, tmp_path, caplog
):
    (tmp_path / "standby").mkdir()
    with closing(Link(redis_server.port)) as address, ExitStack() as servers:
        servers.callback((standby := RedisServer(tmp_path / "standby")).kill)
        cache = open_cache(redis_url=f"redis://127.0.0.1:{address.port}/0")
        tier(cache)
        standby.client.restore("dppserve:data", 0, redis_server.client.dump("dppserve:data"))
        redis_server.client.replicaof("127.0.0.1", standby.port)
        address.target = standby.port
        cache.drop("data")
        wait_until(lambda: standby.client.keys() == [])
    assert caplog.text.count("READONLY") == 1


def test_a_deletion_that_redis_forbids_is_logged_and_made_once_it_may_be(open_cache, redis_server, caplog):
    redis_server.client.execute_command("ACL", "SETUSER", "app", "on", ">secret", "~*", "+@read", "+@write")
    url = redis_server.url.replace("//", "//app:secret@")
    with closing(open_cache(redis_url=url)) as cache:
        tier(cache)
        redis_server.client.execute_command("ACL", "SETUSER", "app", "-unlink")
        cache.drop("data")
    assert (caplog.text.count("NOPERM"), redis_server.client.keys()) == (1, [b"dppserve:data"])
    restarted = open_cache(redis_url=url)
    wait_until(lambda: caplog.text.count("NOPERM") == 2)
    redis_server.client.execute_command("ACL", "SETUSER", "app", "+unlink")
    wait_until(lambda: redis_server.client.keys() == [])
    assert [tier(restarted), tier(open_cache("two", redis_url=url))] == ["computed", "redis"]


def test_a_redis_cluster_is_followed_to_the_node_that_has_the_key(open_cache, tmp_path, caplog):
    with ExitStack() as servers:
        nodes, buses = [], [free_port(), free_port()]
        for bus, slots in zip(buses, [(0, 8191), (8192, 16383)], strict=True):
            (folder := tmp_path / str(bus)).mkdir()
            nodes.append(RedisServer(folder, "--cluster-enabled", "yes", "--cluster-port", str(bus)))
            servers.callback(nodes[-1].kill)
            nodes[-1].client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        nodes[0].client.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[1].port, buses[1])
        wait_until(lambda: all(node.client.cluster("info")["cluster_state"] == "ok" for node in nodes))
        cache, ids = open_cache(redis_url=nodes[0].url), [f"data{number}" for number in range(6)]
        wait_until(
            lambda: (
                [tier(cache, str(time.monotonic()), dataset=id) for id in ids]
                and all(n.client.keys("*data*") for n in nodes)
            )
        )
        assert "MOVED" in caplog.text
        for id in ids:
            cache.drop(id)
        assert [node.client.keys() for node in nodes] == [[], []]


def test_a_read_from_afar_takes_few_round_trips_and_never_much_longer_than_computing(open_cache, redis_server):
    with closing(open_cache(redis_url=redis_server.url)) as first:
        tier(first, size=3_000_000)  # 92 chunks.
    with closing(Link(redis_server.port, delay=0.01)) as link:
        url = f"redis://127.0.0.1:{link.port}/0"
        tier(open_cache("near", redis_url=url), size=3_000_000)
        assert 1 <= redis_server.client.info("commandstats")["cmdstat_hmget"]["calls"] <= 5
        with closing(open_cache("large", redis_url=redis_server.url)) as first:
            tier(first, "large", 8_000_000)
        link.delay = 0.1
        assert (
            tier(open_cache("far", redis_url=url, max_redis_entry_bytes=65_000_000), "large", 8_000_000) == "computed"
        )


def test_no_dataset_grows_to_evict_the_others_from_redis(open_cache, redis_server):
    redis_server.client.config_set("maxmemory-policy", "allkeys-lru")
    redis_server.client.config_set("maxmemory", 8_000_000)
    with closing(open_cache(redis_url=redis_server.url)) as cache:
        tier(cache, dataset="small")
        tier(cache, size=1_500_000, dataset="oversized")
        for number in range(15):
            tier(cache, str(number), size=100_000, dataset="growing")
    assert sorted(redis_server.client.keys()) == [b"dppserve:growing", b"dppserve:small"]
    assert redis_server.client.info()["evicted_keys"] == 0
