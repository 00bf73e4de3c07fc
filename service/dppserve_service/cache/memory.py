"""The memory tier: live objects, least recently used first out.

A *lasting* entry is a result on a stored dataset. A *brief* one comes from a one-off request: it expires, and never
takes the place of a lasting entry that is in use.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Any

from dppserve_service.base.metrics import CACHE_MEMORY
from dppserve_service.cache.codec import Entry

#: A dataset's id, and the key of one result on it.
Place = tuple[str, str]

#: How long a brief entry is kept after its last use. A lasting one used within this time counts as in use.
BRIEF_SECONDS = 300

_MOST_ENTRIES = 1 << 14
_OBJECT_BYTES = 4096
# A brief entry that lies in a working file is kept only for the request that made it, so that the file goes.
_MAPPED_BRIEF_SECONDS = 2


@dataclass(slots=True)
class Held:
    """`stored` is whether its dataset was. `is_intact` is asked before each use of a value mapped from a file."""

    entry: Entry
    brief: bool = False
    stored: bool = True
    is_intact: Callable[[], bool] | None = None
    used_at: float = field(default_factory=time.monotonic)


class MemoryTier:
    def __init__(self, capacity: int) -> None:
        self._capacity, self._used = capacity, 0
        self._lasting: OrderedDict[Place, Held] = OrderedDict()
        self._brief: OrderedDict[Place, Held] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, place: Place) -> Any:
        """The value, or None."""
        with self._lock:
            queue = self._lasting if place in self._lasting else self._brief
            if (held := queue.get(place)) is None:
                return None
            queue.move_to_end(place)
            held.used_at = time.monotonic()
        if held.is_intact is None or held.is_intact():
            return held.entry.value
        self.remove([place])
        return None

    def put(self, place: Place, held: Held) -> None:
        """Keep an entry, if room can be made for it."""
        with self._lock:
            evicted = self._pop([place])
            if (victims := self._victims(held)) is not None:
                (self._brief if held.brief else self._lasting)[place] = held
                self._used += self._charge(held)
                evicted += self._pop(victims)
        del evicted  # Only now that the lock is released: unmapping is slow.

    def remove(self, places: list[Place]) -> None:
        with self._lock:
            removed = self._pop(places)
        del removed

    def is_brief(self, place: Place) -> bool:
        return place in self._brief

    def used_since(self, moment: float) -> list[Place]:
        """The lasting entries that have been used since this `time.monotonic()`."""
        with self._lock:
            return list(takewhile(lambda place: self._lasting[place].used_at >= moment, reversed(self._lasting)))

    def entries(self) -> list[tuple[Place, Held]]:
        with self._lock:
            return [*self._lasting.items(), *self._brief.items()]

    def drop_expired(self) -> None:
        now, lives = time.monotonic(), {True: _MAPPED_BRIEF_SECONDS, False: BRIEF_SECONDS}
        with self._lock:
            brief = list(self._brief.items())
        self.remove([place for place, held in brief if now - held.used_at > lives[held.entry.mapped_bytes > 0]])

    def _charge(self, held: Held) -> int:
        """The system reclaims mapped pages when it needs them, so a mapped entry of any size fits."""
        return held.entry.size - max(0, held.entry.mapped_bytes - self._capacity // 4) + _OBJECT_BYTES

    def _victims(self, new: Held) -> list[Place] | None:
        """The entries to evict for a new one, or None if it cannot be given room."""
        idle = takewhile(lambda item: item[1].used_at < new.used_at - BRIEF_SECONDS, self._lasting.items())
        evictable = chain(idle, self._brief.items()) if new.brief else chain(self._brief.items(), self._lasting.items())
        victims: list[Place] = []
        excess = self._used + self._charge(new) - self._capacity
        while excess > 0 or len(self._lasting) + len(self._brief) - len(victims) >= _MOST_ENTRIES:
            if (victim := next(evictable, None)) is None:
                return None
            victims.append(victim[0])
            excess -= self._charge(victim[1])
        return victims

    def _pop(self, places: list[Place]) -> list[Held]:
        popped = [queue.pop(place) for place in places for queue in (self._lasting, self._brief) if place in queue]
        self._used -= sum(map(self._charge, popped))
        CACHE_MEMORY.set(self._used)
        return popped
