"""Sharing the cores with BLAS: blocks run side by side on one BLAS thread each, and a lone call gets them all.

NumPy and SciPy each bring a BLAS whose idle threads spin. Many small calls that alternate between the two run several
times faster on one thread.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


class _BlasLimit:
    """BLAS mostly has one thread count for the whole process, so it is restored when the last block ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._usual: list[tuple[Any, int]] = []

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._usual = [(library, library.get_num_threads()) for library in _blas_libraries()]
            for library, _ in self._usual:  # By every block, as some builds keep a count for each thread.
                set_threads(library, 1)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    for library, count in self._usual:
                        set_threads(library, count)

    def usual_threads(self) -> int:
        with self._lock:
            if self._holders:
                counts = [count for _, count in self._usual]
            else:
                counts = [library.get_num_threads() for library in _blas_libraries()]
        return max(counts) if counts else os.cpu_count() or 1


_limit = _BlasLimit()
one_blas_thread = _limit.held


class DefaultThreads(Executor):
    """As many threads as BLAS uses, started on first use. OPENBLAS_NUM_THREADS and its like limit both."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        return _pool(os.getpid(), _limit.usual_threads()).submit(function, *arguments, **keywords)


@cache
def _pool(process: int, n_threads: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each `process` has its own."""
    return ThreadPoolExecutor(n_threads, "dppserve-blocks")


def set_threads(library: Any, count: int) -> None:
    library.set_num_threads(count)
    # From threadpoolctl 3.8, the thread that sets OpenBLAS's count silently locks out all others until it lets go.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers
