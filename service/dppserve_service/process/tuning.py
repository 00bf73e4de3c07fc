"""Process-wide settings that keep quick requests quick and the heap small. Only a server process applies them."""

import ctypes
import gc
import os
import platform
import struct
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from threadpoolctl import ThreadpoolController

from dppserve.runtime import one_blas_thread, set_threads
from dppserve_service.base.settings import Settings

# Python has no wrapper for this Linux system call.
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_LONG_SLICE_NANOSECONDS = 30_000_000
_M_ARENA_MAX = -8
_CHECK_SECONDS = 0.5
_GROWTH_BYTES = 4 << 20


class _BlasThreads:
    """Keeps BLAS on one thread except while heavy work runs: its own threads have a low priority, and may lag."""

    def __init__(self) -> None:
        self._lock, self._parked, self._borrowers = threading.Lock(), ExitStack(), 0

    def park(self) -> None:
        with self._lock:
            self._parked.enter_context(one_blas_thread())

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        with self._lock:
            self._borrowers += 1
            self._parked.close()
        try:
            yield
        finally:
            with self._lock:
                self._borrowers -= 1
                if not self._borrowers:
                    self._parked.enter_context(one_blas_thread())


BLAS_THREADS = _BlasThreads()


def give_way(thread_id: int | None = None) -> None:
    """On Linux, let other threads have a core before this one (by default the caller) and those that it starts."""
    if sys.platform != "linux":
        return
    thread_id = thread_id or threading.get_native_id()
    niceness = min(os.getpriority(os.PRIO_PROCESS, os.getpid()) + 10, 19)
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, thread_id, niceness)
    # From Linux 6.12 a thread that wakes need not wait for the next tick if its time slice is the shorter one.
    if number := _SCHED_SETATTR.get(platform.machine()):
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, niceness, 0, _LONG_SLICE_NANOSECONDS, 0, 0)
        ctypes.CDLL(None).syscall(number, thread_id, attributes, 0)


def tune_process(settings: Settings) -> None:
    """Call after the warm-up, when every library is loaded."""
    import psutil

    for library in ThreadpoolController().lib_controllers:
        set_threads(library, min(library.num_threads, settings.threads))
    BLAS_THREADS.park()
    python_threads = {thread.native_id for thread in threading.enumerate()}
    for blas_thread in {thread.id for thread in psutil.Process().threads()} - python_threads:
        give_way(blas_thread)
    # The event loop waits this long for the GIL after each system call while a thread runs Python; 5 ms by default.
    sys.setswitchinterval(0.00005)
    # A full collection over Numba's objects would stop every request for tens of milliseconds.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@contextmanager
def trimmed_heap() -> Iterator[None]:
    """Give freed memory back whenever the process has grown and come to rest. Enter before starting other threads.

    glibc otherwise keeps tens of megabytes for each thread.
    """
    import psutil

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
