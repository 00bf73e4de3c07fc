"""The memory tier: live objects, least recently used first out."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any

from dppserve_service.base.metrics import CACHE_MEMORY
from dppserve_service.cache.codec import Entry

Key = tuple[str, str]

#: How long a brief entry is kept after its last use. A lasting one used within this time counts as in use.
BRIEF_SECONDS = 300

_MOST_ENTRIES = 1 << 14
_OBJECT_BYTES = 4096
# A brief entry that lies in a working file is kept only for the request that made it, so that the file goes.
_MAPPED_BRIEF_SECONDS = 2


@dataclass(slots=True)
class _Held:
    value: Any
    charge: int
    stored: bool
    is_mapped: bool
    is_intact: Callable[[], bool] | None
    used_at: float = field(default_factory=time.monotonic)


class MemoryTier:
    """Brief entries, which one-off requests make, never take the place of a lasting entry that is in use."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._used = 0
        self._lasting: OrderedDict[Key, _Held] = OrderedDict()
        self._brief: OrderedDict[Key, _Held] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Any:
        with self._lock:
            queue = self._lasting if key in self._lasting else self._brief
            if (held := queue.get(key)) is None:
                return None
            queue.move_to_end(key)
            held.used_at = time.monotonic()
        if held.is_intact is None or held.is_intact():
            return held.value
        self.remove([key])
        return None

    def put(
        self,
        key: Key,
        value: Any,
        entry: Entry,
        is_intact: Callable[[], bool] | None = None,
        *,
        brief: bool = False,
        stored: bool = True,
    ) -> None:
        """Keep `value` if it fits. `is_intact` is asked before each use of a value that is mapped from a file."""
        # The system reclaims mapped pages when it needs them, so a mapped entry of any size fits.
        charge = entry.size - entry.mapped_bytes + min(entry.mapped_bytes, self._capacity // 4) + _OBJECT_BYTES
        self.remove([key])
        with self._lock:
            if key in self._lasting or key in self._brief or (victims := self._victims(charge, brief)) is None:
                return
            evicted = self._pop(victims)
            (self._brief if brief else self._lasting)[key] = _Held(
                value, charge, stored, entry.mapped_bytes > 0, is_intact
            )
            self._used += charge
            CACHE_MEMORY.set(self._used)
        del evicted  # Only now that the lock is released: unmapping is slow.

    def is_brief(self, key: Key) -> bool:
        return key in self._brief

    def used_since(self, moment: float) -> list[Key]:
        """The lasting entries that have been used since this `time.monotonic()`."""
        with self._lock:
            return list(takewhile(lambda key: self._lasting[key].used_at >= moment, reversed(self._lasting)))

    def drop_expired(self) -> None:
        now = time.monotonic()
        with self._lock:
            brief = list(self._brief.items())
        lives = {True: _MAPPED_BRIEF_SECONDS, False: BRIEF_SECONDS}
        self.remove([key for key, held in brief if now - held.used_at > lives[held.is_mapped]])

    def stored_ids(self) -> set[str]:
        """The datasets that were stored when their entries were made."""
        with self._lock:
            return {key[0] for key, held in chain(self._lasting.items(), self._brief.items()) if held.stored}

    def drop(self, dataset_id: str) -> None:
        with self._lock:
            keys = [key for key in chain(self._lasting, self._brief) if key[0] == dataset_id]
        self.remove(keys)

    def _victims(self, charge: int, brief: bool) -> list[Key] | None:
        """The entries to evict for a new one, or None if it cannot be given room."""
        idle_before = time.monotonic() - BRIEF_SECONDS
        if brief:
            idle = takewhile(lambda item: item[1].used_at < idle_before, self._lasting.items())
            evictable = chain(idle, self._brief.items())
        else:
            evictable = chain(self._brief.items(), self._lasting.items())
        victims: list[Key] = []
        excess, n_excess = self._used + charge - self._capacity, len(self._lasting) + len(self._brief) - _MOST_ENTRIES
        while excess > 0 or len(victims) <= n_excess:
            if (victim := next(evictable, None)) is None:
                return None
            victims.append(victim[0])
            excess -= victim[1].charge
        return victims

    def _pop(self, keys: list[Key]) -> list[_Held]:
        popped = [queue.pop(key) for key in keys for queue in (self._lasting, self._brief) if key in queue]
        self._used -= sum(held.charge for held in popped)
        return popped

    def remove(self, keys: list[Key]) -> None:
        with self._lock:
            removed = self._pop(keys)
            CACHE_MEMORY.set(self._used)
        del removed
