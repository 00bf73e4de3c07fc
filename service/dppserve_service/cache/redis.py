"""The Redis tier: one hash a dataset, so a single command deletes all of its entries.

An entry is a run of chunks, and a field that counts them, written last. After one failure Redis is left alone until
`recover` hears from it, so a request loses at most one timeout.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import redis
from numpy.typing import NDArray
from redis.backoff import NoBackoff
from redis.retry import Retry

from dppserve.errors import InvalidInputError
from dppserve_service.base.metrics import CACHE_FAULTS
from dppserve_service.cache.codec import Entry
from dppserve_service.cache.memory import BRIEF_SECONDS
from dppserve_service.disk.sealed import BrokenSealError

# Larger values stall other clients, and a full power of two would take a quarter more memory.
_CHUNK_BYTES = (256 << 10) - 64
_TIMEOUT_SECONDS = 0.4
_LIFETIME_SECONDS = 7 * 24 * 3600
_COMING = b"coming"

logger = logging.getLogger("dppserve")


class RedisTier:
    def __init__(self, url: str, largest_entry: int) -> None:
        timeouts = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
        try:
            self._client: Any = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **timeouts)
        except ValueError:
            raise InvalidInputError("redis_url must look like redis://host:6379/0, rediss:// or unix://.") from None
        self._largest_entry = largest_entry
        self._reachable = True
        self._undropped: set[str] = set()

    def read(self, dataset_id: str, name: str) -> NDArray[np.uint8] | None:
        if not self._reachable:
            return None
        with self._tolerating(dataset_id):
            patience = time.monotonic() + _TIMEOUT_SECONDS
            while (manifest := self._client.hget(_key(dataset_id), name)) == _COMING:
                if time.monotonic() > patience:
                    return None
                time.sleep(0.01)
            return None if manifest is None else self._gather(dataset_id, name, manifest)
        return None

    def announce(self, dataset_id: str, entry: Entry, *, brief: bool) -> None:
        """Say that `entry` is about to be written, so that another replica gives it a moment to arrive."""
        with self._tolerating(dataset_id):
            if self._takes(entry, brief):
                self._set_expiring(dataset_id, entry.name, _COMING, brief)

    def write(self, dataset_id: str, entry: Entry, *, brief: bool) -> None:
        """A `brief` entry expires soon, and is written only if Redis need evict nothing for it."""
        with self._tolerating(dataset_id):
            if not self._takes(entry, brief):
                return
            self._set_expiring(dataset_id, entry.name, _COMING, brief)
            name, count, size = entry.name, 0, 0
            try:
                for chunk in entry.pieces(_CHUNK_BYTES):
                    self._set_expiring(dataset_id, f"{name}:{count}", chunk, brief)
                    count, size = count + 1, size + len(chunk)
                self._set_expiring(dataset_id, name, b"%d %d" % (count, size), brief)
            except redis.OutOfMemoryError:
                self._client.hdel(_key(dataset_id), name, *(f"{name}:{number}" for number in range(count)))
                raise

    def touch(self, dataset_ids: set[str]) -> None:
        """Count these datasets' entries as just used, so that they neither expire nor are the first evicted."""
        for dataset_id in dataset_ids if self._reachable else ():
            with self._tolerating(dataset_id):
                self._client.expire(_key(dataset_id), _LIFETIME_SECONDS)

    def drop(self, dataset_id: str) -> None:
        """Delete the dataset's entries now, or as soon as Redis answers again."""
        self._undropped.add(dataset_id)
        if self._reachable:
            with self._tolerating(dataset_id):
                self._client.unlink(_key(dataset_id))
                self._undropped.discard(dataset_id)

    def recover(self) -> None:
        """See whether an unreachable Redis is back, and catch up on deletions."""
        if not self._reachable:
            with suppress(redis.RedisError, OSError):
                self._reachable = self._client.ping()
                logger.info("Redis answers again.")
        if self._reachable:
            for dataset_id in list(self._undropped):
                self.drop(dataset_id)

    def close(self) -> None:
        self._client.close()

    def _takes(self, entry: Entry, brief: bool) -> bool:
        if not self._reachable or entry.size > self._largest_entry:
            return False
        if brief:
            with suppress(redis.ResponseError):  # This user may not ask.
                memory = self._client.info("memory")
                return not memory.get("maxmemory") or memory["used_memory"] + entry.size < 0.75 * memory["maxmemory"]
        return True

    def _set_expiring(self, dataset_id: str, field: str, value: bytes | memoryview, brief: bool) -> None:
        seconds = BRIEF_SECONDS if brief else _LIFETIME_SECONDS
        commands = self._client.pipeline(transaction=False)
        commands.hset(_key(dataset_id), field, value).expire(_key(dataset_id), seconds).execute()

    def _gather(self, dataset_id: str, name: str, manifest: bytes) -> NDArray[np.uint8] | None:
        try:
            count, size = map(int, manifest.split())
            if size > self._largest_entry:
                return None
            content, end = np.empty(size, np.uint8), 0
            for number in range(count):
                if (chunk := self._client.hget(_key(dataset_id), f"{name}:{number}")) is None:
                    return None
                content[end : end + len(chunk)] = np.frombuffer(chunk, np.uint8)
                end += len(chunk)
        except ValueError:
            raise BrokenSealError("its chunks do not add up") from None
        return content

    @contextmanager
    def _tolerating(self, dataset_id: str) -> Iterator[None]:
        try:
            yield
        except redis.ResponseError as error:
            CACHE_FAULTS.labels("redis").inc()
            if "WRONGTYPE" in str(error):
                self._undropped.add(dataset_id)
        except (redis.RedisError, OSError) as error:
            CACHE_FAULTS.labels("redis").inc()
            if self._reachable:
                logger.warning("Redis does not answer (%s); going on without it.", type(error).__name__)
            self._reachable = False


def _key(dataset_id: str) -> str:
    return f"dppserve:{dataset_id}"
