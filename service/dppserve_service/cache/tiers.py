"""One cache over memory, disk and Redis. A tier that fails is a miss, never an error."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from blake3 import blake3

from dppserve.runtime import report
from dppserve_service.base.metrics import CACHE_FAULTS, CACHE_FETCHES
from dppserve_service.base.settings import Settings
from dppserve_service.base.waiting import leave_event_loop, on_event_loop
from dppserve_service.cache.codec import Entry, decode
from dppserve_service.cache.disk import DiskTier
from dppserve_service.cache.memory import Held, MemoryTier, Place
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.disk.files import note_use, remove
from dppserve_service.disk.sealed import BrokenSealError
from dppserve_service.process.tuning import give_way

Value = TypeVar("Value")

# Part of every entry's name, beside the release. Raise it when the same key comes to mean another result or file.
_GENERATION = 3
_WRITTEN_BEHIND_FROM_BYTES = 1 << 20
_MOST_WRITES_BEHIND = 4
_UPKEEP_SECONDS = 0.5

logger = logging.getLogger("dppserve")


@dataclass
class _Flight:
    """A value from when one thread starts to build it until it is stored. Other threads wait for it."""

    value: Any = None
    settled: threading.Event = field(default_factory=threading.Event)


class Cache:
    """Values are frozen dataclasses of arrays, JSON values, tuples and other such dataclasses.

    Results on data that is not stored reveal that data, and nobody can ask to delete them. So they never go to the
    disk, and are kept only briefly in memory and Redis.
    """

    def __init__(self, settings: Settings, is_stored: Callable[[str], bool]) -> None:
        self._is_stored, self._version = is_stored, ""
        if settings.disk_cache_bytes or settings.redis_url:
            from importlib.metadata import version  # It would slow a command, which has neither tier.

            self._version = version("dppserve")
        self._memory = MemoryTier(settings.memory_cache_bytes)
        self._disk = DiskTier(settings.data_dir / "cache", settings.disk_cache_bytes, is_stored)
        self._redis = None
        if settings.redis_url:
            from dppserve_service.cache.redis import RedisTier  # Importing redis slows every start.

            self._redis = RedisTier(settings.redis_url, settings.max_redis_entry_bytes, settings.data_dir / "undropped")
        self._flights: dict[Place, _Flight] = {}
        self._fetches = {tier: CACHE_FETCHES.labels(tier) for tier in ("memory", "disk", "redis", "computed")}
        self._writer = ThreadPoolExecutor(1, "cache-writer", give_way)
        self._writes_behind = threading.Semaphore(_MOST_WRITES_BEHIND)
        self._closed = threading.Event()
        self._upkeep = threading.Thread(target=self._keep_up, name="cache-upkeep", daemon=True)
        self._upkeep.start()

    def fetch(
        self, data: Dataset, key: str, cls: type[Value], compute: Callable[[], Value], *, memory_only: bool = False
    ) -> tuple[Value, str]:
        """The value for `key`, and the tier it came from. Concurrent callers compute it once.

        `compute` may fetch other keys. `memory_only` suits what is cheaper to rebuild than to read.
        """
        place = data.id, key
        value, tier = self._memory.get(place), "memory"
        if value is None and memory_only and on_event_loop():
            value, tier = compute(), "computed"
            self._memory.put(place, Held(Entry(key, value), brief=True, stored=data.stored))
        elif value is None:
            leave_event_loop()
            value, tier = self._fetch_once(data, key, cls, compute, memory_only)
        elif data.stored and not memory_only and self._memory.is_brief(place):
            # The data came inline and has been stored since, so its result may now be kept like any other.
            leave_event_loop()
            self._memory.remove([place])
            self._fetch_once(data, key, cls, lambda: value, memory_only)
        self._fetches[tier].inc()
        return value, tier

    def peek(self, data: Dataset, key: str) -> Any:
        """The value if it is in memory, otherwise None."""
        return self._memory.get((data.id, key))

    def holds(self, data: Dataset, key: str) -> bool:
        """Whether the value is in memory or on disk, so that an estimate need not count on computing it."""
        return self.peek(data, key) is not None or os.access(self._path((data.id, key)), os.R_OK)

    def drop(self, dataset_id: str) -> None:
        """Remove a deleted dataset's entries from every tier. Other workers clear their own memory within a second."""
        remove(self._disk.folder / dataset_id)
        self._memory.remove([place for place, _ in self._memory.entries() if place[0] == dataset_id])
        if self._redis:
            self._redis.drop(dataset_id)

    def close(self) -> None:
        """Finish the writes in progress."""
        self._closed.set()
        self._writer.shutdown()
        self._upkeep.join()
        if self._redis:
            self._redis.close()

    def _path(self, place: Place) -> Path:
        """An entry's file on disk. Its name is the entry's name in Redis too."""
        name = blake3(repr((self._version, _GENERATION, *place)).encode()).hexdigest(16)
        return self._disk.folder.joinpath(place[0], name)

    def _fetch_once(
        self, data: Dataset, key: str, cls: type, compute: Callable[[], Any], memory_only: bool
    ) -> tuple[Any, str]:
        """One thread leads the search of the slower tiers. If it fails, as on its own deadline, a waiter takes over."""
        place, own = (data.id, key), _Flight()
        while (flight := self._flights.setdefault(place, own)) is not own:
            while not flight.settled.wait(0.1):
                report("waiting for another request", 0, 1)
            if flight.value is not None:
                return flight.value, "memory"
        name, claim, stored = self._path(place).name, None, self._is_stored(data.id)
        with ExitStack() as held:
            held.callback(lambda: self._flights.pop(place).settled.set())
            if stored or data.stored:
                held.callback(self._drop_if_deleted, data.id)
            value, tier = self._memory.get(place), "memory"
            if value is None and stored and not memory_only:
                value, tier = self._from_disk(place, cls), "disk"
                if value is None:
                    with _tolerating("disk"):
                        claim = self._disk.claim(self._path(place), held)
                        value = self._from_disk(place, cls)
            if value is not None:
                own.value = value
                return value, tier
            with _tolerating("redis"):
                if self._redis and not memory_only and (content := self._redis.read(data.id, name)) is not None:
                    value, tier = decode(name, cls, content), "redis"
            began = time.monotonic()
            if value is None:
                value, tier = compute(), "computed"
            entry, own.value = Entry(name, value, time.monotonic() - began), value
            own.settled.set()
            self._memory.put(place, Held(entry, brief=memory_only or not stored, stored=stored))
            if not memory_only:
                self._write(place, entry, claim, held.pop_all(), share=tier == "computed")
        return value, tier

    def _from_disk(self, place: Place, cls: type) -> Any:
        path, value = self._path(place), None
        with _tolerating("disk"):
            with suppress(FileNotFoundError):
                content, is_intact = self._disk.read(path)
                value = decode(path.name, cls, content)
                self._memory.put(place, Held(Entry(path.name, value), is_intact=is_intact))
            return value
        remove(path)  # It is damaged.
        return None

    def _write(self, place: Place, entry: Entry, claim: IO[bytes] | None, held: ExitStack, *, share: bool) -> None:
        """Write `entry`, then release `held`. A large one is written after the answer, unless writes are piling up."""
        dataset_id, redis = place[0], self._redis if share else None
        brief = not self._is_stored(dataset_id)

        def write() -> None:
            with held, _tolerating("disk"):
                if redis:
                    redis.write(dataset_id, entry, brief=brief)
                if claim:
                    self._disk.write(self._path(place), claim, entry)
                if claim and entry.mapped_bytes:
                    # Map the cache's file in place of the working file that the arrays were built in, and so free it.
                    self._from_disk(place, type(entry.value))

        if entry.size < _WRITTEN_BEHIND_FROM_BYTES or not self._writes_behind.acquire(blocking=False):
            return write()
        held.callback(self._writes_behind.release)
        if redis:
            redis.announce(dataset_id, entry, brief=brief)
        self._writer.submit(write)

    def _drop_if_deleted(self, dataset_id: str) -> None:
        if not self._is_stored(dataset_id):
            self.drop(dataset_id)

    def _keep_up(self) -> None:
        since = time.monotonic()
        while not self._closed.wait(_UPKEEP_SECONDS):
            for dataset_id in {place[0] for place, held in self._memory.entries() if held.stored}:
                self._drop_if_deleted(dataset_id)
            self._memory.drop_expired()
            # The other tiers never see a hit in memory, and would take the busiest entries for the least used.
            in_use, since = self._memory.used_since(since), time.monotonic()
            for place in in_use:
                note_use(self._path(place))
            if self._redis:
                self._redis.keep_up({dataset_id for dataset_id, _ in in_use})


@contextmanager
def _tolerating(tier: str) -> Iterator[None]:
    try:
        yield
    except (OSError, BrokenSealError) as error:
        CACHE_FAULTS.labels(tier).inc()
        logger.warning("A cache entry in the %s tier is unusable: %s.", tier, error)
