"""One cache over memory, disk and Redis. A tier that fails is a miss, never an error."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from importlib.metadata import version
from typing import Any, TypeVar

from blake3 import blake3

from dppserve_service.base.metrics import CACHE_FAULTS, CACHE_FETCHES
from dppserve_service.base.settings import Settings
from dppserve_service.base.waiting import leave_event_loop, on_event_loop
from dppserve_service.cache.codec import DamagedEntryError, Entry, decode
from dppserve_service.cache.deletions import WORK_START, Deletions
from dppserve_service.cache.disk import Claim, DiskTier
from dppserve_service.cache.flights import Flights
from dppserve_service.cache.memory import MemoryTier
from dppserve_service.process.tuning import give_way

Value = TypeVar("Value")

_WRITTEN_BEHIND_FROM_BYTES = 1 << 20
_MOST_WRITES_BEHIND = 4
_UPKEEP_SECONDS = 0.5

logger = logging.getLogger("dppserve")


class Cache:
    """Values are frozen dataclasses of arrays, JSON values, tuples and other such dataclasses.

    Results on data that is not stored reveal that data, and nobody can ask to delete them. So they never go to the
    disk, and are kept only briefly in memory and Redis.
    """

    def __init__(self, settings: Settings, is_stored: Callable[[str], bool]) -> None:
        self._is_stored = is_stored
        self._version = version("dppserve")
        self._memory = MemoryTier(settings.memory_cache_bytes)
        self._disk = DiskTier(settings.data_dir / "cache", settings.disk_cache_bytes, is_stored)
        self._deletions = Deletions(settings.data_dir / "cache" / "deleted")
        self._redis = None
        if settings.redis_url:
            from dppserve_service.cache.shared import RedisTier  # Importing redis slows every start.

            self._redis = RedisTier(settings.redis_url, settings.max_redis_entry_bytes)
        self._flights = Flights()
        self._fetches = {tier: CACHE_FETCHES.labels(tier) for tier in ("memory", "disk", "redis", "computed")}
        self._writer = ThreadPoolExecutor(1, "cache-writer", give_way)
        self._writes_behind = threading.Semaphore(_MOST_WRITES_BEHIND)
        self._closed = threading.Event()
        self._upkeep = threading.Thread(target=self._keep_up, name="cache-upkeep", daemon=True)
        self._upkeep.start()

    def fetch(
        self, dataset_id: str, key: str, cls: type[Value], compute: Callable[[], Value], *, memory_only: bool = False
    ) -> tuple[Value, str]:
        """The value for `key`, and the tier it came from. Concurrent callers compute it once.

        `compute` may fetch other keys. `memory_only` suits what is cheaper to rebuild than to read.
        """
        value, tier = self._memory.get((dataset_id, key)), "memory"
        if value is None and memory_only and on_event_loop():
            value, tier = compute(), "computed"
            self._memory.put((dataset_id, key), value, Entry(key, value), brief=True)
        elif value is None:
            leave_event_loop()
            value, tier = self._fetch_once(dataset_id, key, cls, compute, memory_only)
        elif not memory_only and self._memory.is_brief((dataset_id, key)) and self._is_stored(dataset_id):
            # The data came inline and has been stored since, so its result may now be kept like any other.
            leave_event_loop()
            self._memory.remove([(dataset_id, key)])
            self._fetch_once(dataset_id, key, cls, lambda: value, memory_only)
        self._fetches[tier].inc()
        return value, tier

    def peek(self, dataset_id: str, key: str) -> Any:
        """The value if it is in memory, otherwise None."""
        return self._memory.get((dataset_id, key))

    def holds(self, dataset_id: str, key: str) -> bool:
        """Whether the value is in memory or on disk, so that an estimate need not count on computing it."""
        return self.peek(dataset_id, key) is not None or self._disk.holds(dataset_id, self._name(dataset_id, key))

    def drop(self, *dataset_ids: str) -> None:
        """Remove these datasets' entries from every tier and every worker, those being computed included."""
        for dataset_id in dataset_ids:
            self._deletions.announce(dataset_id)
            self._remove(dataset_id)

    def close(self) -> None:
        """Finish the writes in progress."""
        self._closed.set()
        self._writer.shutdown()
        self._upkeep.join()
        if self._redis:
            self._redis.close()

    def _name(self, dataset_id: str, key: str) -> str:
        return blake3(repr((self._version, dataset_id, key)).encode()).hexdigest(16)

    def _fetch_once(
        self, dataset_id: str, key: str, cls: type, compute: Callable[[], Any], memory_only: bool
    ) -> tuple[Any, str]:
        flight = self._flights.join((dataset_id, key))
        if flight.value is not None:
            return flight.value, "memory"
        name, claim, tier = self._name(dataset_id, key), None, "computed"
        with ExitStack() as held:
            held.callback(self._flights.end, (dataset_id, key))
            held.callback(self._remove_if_deleted, dataset_id, WORK_START.get(time.time()))
            if (value := self._memory.get((dataset_id, key))) is not None:
                return value, "memory"
            if lasting := not memory_only and self._is_stored(dataset_id):
                if (value := self._from_disk(dataset_id, key, cls)) is None:
                    with _tolerating("disk"):
                        claim = held.enter_context(closing(self._disk.claim(dataset_id, name)))
                        value = self._from_disk(dataset_id, key, cls)
                if value is not None:
                    flight.deliver(value)
                    return value, "disk"
            if not memory_only:
                with _tolerating("redis"):
                    if self._redis and (content := self._redis.read(dataset_id, name)) is not None:
                        value, tier = decode(name, cls, content), "redis"
            if value is None:
                value = compute()
            entry = Entry(name, value)
            flight.deliver(value)
            self._memory.put((dataset_id, key), value, entry, brief=not lasting)
            if not memory_only:
                self._store(dataset_id, key, cls, entry, claim, held.pop_all(), share=tier == "computed")
        return value, tier

    def _from_disk(self, dataset_id: str, key: str, cls: type) -> Any:
        name = self._name(dataset_id, key)
        with _tolerating("disk"):
            if (found := self._disk.read(dataset_id, name)) is None:
                return None
            value = decode(name, cls, found[0])
            self._memory.put((dataset_id, key), value, Entry(name, value), is_intact=found[1])
            return value
        self._disk.discard(dataset_id, name)
        return None

    def _store(
        self, dataset_id: str, key: str, cls: type, entry: Entry, claim: Claim | None, held: ExitStack, *, share: bool
    ) -> None:
        """Write `entry`, then release `held`. A large one is written after the answer, unless writes are piling up."""
        name, redis = self._name(dataset_id, key), self._redis if share else None
        brief = not self._is_stored(dataset_id)

        def write() -> None:
            with held, _tolerating("disk"):
                if redis:
                    redis.write(dataset_id, name, entry, brief=brief)
                if claim:
                    self._disk.write(claim, entry)
                if claim and entry.mapped_bytes:
                    # Map the cache's file in place of the scratch file that the arrays were built in, and so free it.
                    self._from_disk(dataset_id, key, cls)

        if entry.size < _WRITTEN_BEHIND_FROM_BYTES or not self._writes_behind.acquire(blocking=False):
            return write()
        held.callback(self._writes_behind.release)
        if redis:
            redis.announce(dataset_id, name, entry, brief=brief)
        self._writer.submit(write)

    def _remove(self, dataset_id: str) -> None:
        self._disk.drop(dataset_id)
        self._memory.drop({dataset_id})
        if self._redis:
            self._redis.drop(dataset_id)

    def _remove_if_deleted(self, dataset_id: str, since: float) -> None:
        self._follow_deletions()
        if self._deletions.time_of(dataset_id) >= since:
            self._remove(dataset_id)

    def _follow_deletions(self) -> None:
        if deleted := self._deletions.news():
            self._memory.drop(deleted)

    def _keep_up(self) -> None:
        since = time.monotonic()
        while not self._closed.wait(_UPKEEP_SECONDS):
            self._follow_deletions()
            self._memory.drop_expired()
            # The other tiers never see a hit in memory, and would take the busiest entries for the least used.
            in_use, since = self._memory.used_since(since), time.monotonic()
            for dataset_id, key in in_use:
                self._disk.touch(dataset_id, self._name(dataset_id, key))
            if self._redis:
                self._redis.recover()
                self._redis.touch({dataset_id for dataset_id, _ in in_use})


@contextmanager
def _tolerating(tier: str) -> Iterator[None]:
    try:
        yield
    except (OSError, DamagedEntryError) as error:
        CACHE_FAULTS.labels(tier).inc()
        logger.warning("A cache entry in the %s tier is unusable: %s.", tier, error)
