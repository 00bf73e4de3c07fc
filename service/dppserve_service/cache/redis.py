"""The Redis tier: one hash a dataset, so a single command deletes all of its entries.

An entry is a run of chunks, and a field that counts them, written last. After a failure Redis is left alone until
`keep_up` finds that it works, so a request loses at most one timeout.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import redis
from numpy.typing import NDArray
from redis.backoff import NoBackoff
from redis.exceptions import MovedError, RedisClusterException
from redis.retry import Retry

from dppserve.errors import InvalidInputError
from dppserve_service.base.metrics import CACHE_FAULTS
from dppserve_service.cache.codec import Entry
from dppserve_service.cache.memory import BRIEF_SECONDS
from dppserve_service.disk.files import remove
from dppserve_service.disk.sealed import BrokenSealError

# Larger values stall other clients, and a full power of two would take a quarter more memory.
_CHUNK_BYTES = (256 << 10) - 64
_CHUNKS_A_TRIP = 32
_TIMEOUT_SECONDS = 0.4
# A read is given up once it has taken as long as computing the result did, but never sooner than this.
_LEAST_PATIENCE_SECONDS = 1.0
_LIFETIME_SECONDS = 7 * 24 * 3600
# What stands in place of the count while an entry is being written.
_COMING = b"coming"
_OPTIONS: Any = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
# Errors by the names under which operators know them.
_CODES = {"ReadOnlyError": "READONLY", "NoPermissionError": "NOPERM", "MovedError": "MOVED"}
_FAILURES = (redis.RedisError, RedisClusterException, OSError)

logger = logging.getLogger("dppserve")


def connect(url: str) -> redis.Redis:
    """A client that has not yet touched the network. Refuses a URL that it could never use."""
    try:
        client = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 0), **_OPTIONS)
        client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)
    except (ValueError, TypeError, AttributeError, redis.RedisError) as error:
        cause = f" It has an {str(error).partition(' got an ')[2]}." if " got an " in str(error) else ""
        raise InvalidInputError(
            f"redis_url must look like redis://host:6379/0 or unix:///path; for TLS, rediss://host:6379/0.{cause}"
        ) from None
    return client


class RedisTier:
    """`undropped` is a folder that remembers, across restarts, the datasets that Redis has yet to delete."""

    def __init__(self, url: str, largest_entry: int, undropped: Path) -> None:
        self._url, self._largest_entry, self._undropped = url, largest_entry, undropped
        self._client: Any = connect(url)
        # Redis Cluster shows itself by answering MOVED. `_cluster` then knows which node has which hash.
        self._is_cluster = False
        self._cluster: Any = None
        self._failure: str | None = None

    def read(self, dataset_id: str, name: str) -> NDArray[np.uint8] | None:
        if self._failure:
            return None
        with self._tolerating(dataset_id):
            node, patience = self._node(dataset_id), time.monotonic() + _TIMEOUT_SECONDS
            while (count := node.hget(_key(dataset_id), name)) == _COMING:
                if time.monotonic() > patience:
                    return None
                time.sleep(0.01)
            return None if count is None else self._gather(dataset_id, name, count)
        return None

    def announce(self, dataset_id: str, entry: Entry, *, brief: bool) -> None:
        """Say that `entry` is about to be written, so that another replica gives it a moment to arrive."""
        with self._tolerating(dataset_id):
            if self._takes(dataset_id, entry, brief):
                self._set(dataset_id, {entry.name: _COMING}, brief)

    def write(self, dataset_id: str, entry: Entry, *, brief: bool) -> None:
        """A `brief` entry expires soon, and is written only if Redis need evict nothing for it."""
        with self._tolerating(dataset_id):
            if not self._takes(dataset_id, entry, brief):
                return
            fields: dict[str, Any] = {entry.name: _COMING}
            count = size = 0
            try:
                for chunk in entry.pieces(_CHUNK_BYTES):
                    fields[f"{entry.name}:{count}"] = chunk
                    count, size = count + 1, size + len(chunk)
                    if len(fields) >= _CHUNKS_A_TRIP:
                        self._set(dataset_id, fields, brief)
                        fields = {}
                fields.pop(entry.name, None)
                self._set(dataset_id, fields | {entry.name: b"%d %d %f" % (count, size, entry.seconds)}, brief)
            except redis.OutOfMemoryError:
                chunks = (f"{entry.name}:{number}" for number in range(count))
                self._node(dataset_id).hdel(_key(dataset_id), entry.name, *chunks)
                raise

    def drop(self, dataset_id: str) -> None:
        """Delete the dataset's entries now, or as soon as Redis works again."""
        with self._tolerating(dataset_id):
            if not self._failure:
                self._node(dataset_id).unlink(_key(dataset_id))
                return remove(self._undropped / dataset_id)
        self._drop_later(dataset_id)

    def keep_up(self, in_use: set[str]) -> None:
        """Try a failed Redis again, catch up on deletions, and keep the datasets `in_use` from expiry and eviction."""
        if self._failure:
            with self._tolerating("probe"):
                if self._is_cluster:
                    self._cluster = redis.RedisCluster.from_url(self._url, retry=Retry(NoBackoff(), 0), **_OPTIONS)
                # Each command that the tier needs, rather than PING, which a replica answers and an ACL may lack.
                (node := self._node("probe")).hget(_key("probe"), "probe")
                with suppress(redis.OutOfMemoryError):
                    self._set("probe", {"probe": b""}, brief=True)
                node.unlink(_key("probe"))
                self._failure = None
                logger.info("Redis works again.")
        with suppress(OSError):
            for mark in [] if self._failure else list(self._undropped.iterdir()):
                self.drop(mark.name)
        for dataset_id in in_use:
            with self._tolerating(dataset_id):
                if not self._failure:
                    self._node(dataset_id).expire(_key(dataset_id), _LIFETIME_SECONDS)

    def close(self) -> None:
        self._client.close()
        if self._cluster:
            self._cluster.close()

    def _node(self, dataset_id: str) -> Any:
        """The client of the server that has this dataset's hash."""
        if (cluster := self._cluster) is None:
            return self._client
        return cluster.get_redis_connection(cluster.get_node_from_key(_key(dataset_id)))

    def _takes(self, dataset_id: str, entry: Entry, brief: bool) -> bool:
        """Redis evicts whole hashes, so none may grow to where it would push out all the others."""
        if self._failure or entry.size > self._largest_entry:
            return False
        commands = self._node(dataset_id).pipeline(transaction=False)
        memory, held = commands.info("memory").memory_usage(_key(dataset_id), 0).execute(raise_on_error=False)
        if not isinstance(memory, dict) or not (limit := memory.get("maxmemory")):  # No limit, or no leave to ask.
            return True
        if brief:
            return memory["used_memory"] + entry.size < 0.75 * limit
        return entry.size + (held if isinstance(held, int) else 0) < 0.25 * limit

    def _set(self, dataset_id: str, fields: dict[str, Any], brief: bool) -> None:
        commands = self._node(dataset_id).pipeline(transaction=False)
        for field, value in fields.items():
            commands.hset(_key(dataset_id), field, value)
        commands.expire(_key(dataset_id), BRIEF_SECONDS if brief else _LIFETIME_SECONDS).execute()

    def _gather(self, dataset_id: str, name: str, counted: bytes) -> NDArray[np.uint8] | None:
        try:
            count, size, seconds = map(float, counted.split())
            if size > self._largest_entry:
                return None
            patience = time.monotonic() + max(seconds, _LEAST_PATIENCE_SECONDS)
            content, end, numbers, step = np.empty(int(size), np.uint8), 0, range(int(count)), _CHUNKS_A_TRIP // 4
            while numbers:
                chunks = self._node(dataset_id).hmget(_key(dataset_id), [f"{name}:{each}" for each in numbers[:step]])
                numbers, step = numbers[step:], min(2 * step, _CHUNKS_A_TRIP)
                if None in chunks or (numbers and time.monotonic() > patience):
                    return None
                for chunk in chunks:
                    content[end : end + len(chunk)] = np.frombuffer(chunk, np.uint8)
                    end += len(chunk)
        except (ValueError, OverflowError):
            raise BrokenSealError("its chunks do not add up") from None
        return content

    def _drop_later(self, dataset_id: str) -> None:
        with suppress(OSError):
            self._undropped.mkdir(0o700, exist_ok=True)
            (self._undropped / dataset_id).touch()

    @contextmanager
    def _tolerating(self, dataset_id: str) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            CACHE_FAULTS.labels("redis").inc(not self._failure)
            if "WRONGTYPE" in str(error):
                self._drop_later(dataset_id)
            elif not isinstance(error, redis.OutOfMemoryError):
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Say why, once, and let go of the connections: after a failover, the same address leads to another server."""
        kind = type(error).__name__
        if kind != self._failure and isinstance(error, redis.ResponseError):
            cause = str(error).rpartition("caused error: ")[2]  # What comes before it quotes the command's data.
            logger.warning("Redis refuses a command (%s: %s); going on without it.", _CODES.get(kind, kind), cause)
        elif not self._failure:
            logger.warning("Redis does not answer (%s); going on without it.", kind)
        self._failure, self._is_cluster = kind, self._is_cluster or isinstance(error, MovedError)
        self._client.connection_pool.disconnect(inuse_connections=False)


def _key(dataset_id: str) -> str:
    return f"dppserve:{dataset_id}"
