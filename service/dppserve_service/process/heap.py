"""Gives freed memory back to the system. glibc keeps it otherwise: tens of megabytes for each thread."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_M_ARENA_MAX = -8
_CHECK_SECONDS = 0.5
_GROWTH_BYTES = 4 << 20


@contextmanager
def trimmed_heap() -> Iterator[None]:
    """Trim the heap whenever the process has grown and then come to rest. Enter before starting other threads."""
    library = ctypes.CDLL(None)
    if not hasattr(library, "malloc_trim"):
        yield
        return
    # Only the first arena's free top can be trimmed.
    library.mallopt(_M_ARENA_MAX, 1)
    ended, process = threading.Event(), psutil.Process()

    def watch() -> None:
        floor = before = 0
        while not ended.wait(_CHECK_SECONDS):
            now = process.memory_info().rss
            if now > floor + _GROWTH_BYTES and abs(now - before) < _GROWTH_BYTES:
                library.malloc_trim(0)
                floor = now = process.memory_info().rss
            floor, before = min(floor, now), now

    threading.Thread(target=watch, name="heap", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
