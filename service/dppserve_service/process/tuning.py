"""Process-wide settings that keep quick requests quick and the heap small. Only a server process applies them."""

import ctypes
import gc
import mmap
import os
import platform
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from threadpoolctl import ThreadpoolController

from dppserve.runtime import one_blas_thread, set_threads
from dppserve_service.base.settings import Settings

# Python has no wrapper for this Linux system call.
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_LONG_SLICE_NANOSECONDS = 30_000_000
# glibc's M_ARENA_MAX, M_MMAP_THRESHOLD and M_TRIM_THRESHOLD. Only the first arena's free top can be trimmed. The other
# two let a request reuse the pages of the one before, where new ones would each cost a fault.
_HEAP_OPTIONS = {-8: 1, -3: 32 << 20, -1: 64 << 20}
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
    for library in ThreadpoolController().lib_controllers:
        set_threads(library, min(library.num_threads, settings.threads))
    BLAS_THREADS.park()
    python_threads = {thread.native_id for thread in threading.enumerate()}
    for blas_thread in {int(task.name) for task in Path("/proc/self/task").glob("*")} - python_threads:
        give_way(blas_thread)
    # The event loop waits this long for the GIL after each system call while a thread runs Python; 5 ms by default.
    sys.setswitchinterval(0.00005)
    # A full collection over Numba's objects would stop every request for tens of milliseconds.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def keep_heap_small() -> None:
    """Give freed memory back whenever the process has grown and come to rest. Call before starting other threads.

    glibc otherwise keeps tens of megabytes for each thread.
    """
    if hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        for option, value in _HEAP_OPTIONS.items():
            library.mallopt(option, value)
        threading.Thread(target=_trim_at_rest, args=[library], name="heap", daemon=True).start()


def _trim_at_rest(library: ctypes.CDLL) -> None:
    def resident_bytes() -> int:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    floor = before = 0
    while True:
        time.sleep(_CHECK_SECONDS)
        if (now := resident_bytes()) > floor + _GROWTH_BYTES and abs(now - before) < _GROWTH_BYTES:
            library.malloc_trim(0)
            floor = now = resident_bytes()
        floor, before = min(floor, now), now
