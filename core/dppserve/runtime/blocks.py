"""Work on blocks of rows, written once against `concurrent.futures.Executor`.

Block boundaries depend on the data's shape alone and results come back in order, so sums do not depend on who ran them.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, wait
from contextlib import closing, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dppserve.runtime.threads import DefaultThreads, one_blas_thread

Result = TypeVar("Result")
Piece = TypeVar("Piece")
Rows = tuple[int, int]

BLOCK_BYTES = 4 << 20

_POLL_SECONDS = 0.1


class Task(NamedTuple):
    """What to do with each block."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def on(self, rows: Rows) -> Any:
        return self.function(*rows, *self.arguments)


@dataclass(frozen=True)
class Workspace:
    """Where block work runs, where its large results live, and who hears of its progress.

    `executor` has threads of this process, and at most `in_flight` blocks at a time; without one the caller runs them.
    `report(stage, done, total)` may raise to cancel the work. `seconds` and `bytes` bound work whose cost shows only
    once the data has been looked at, such as decomposing a Gaussian kernel. `admit(seconds, n_bytes)` hears of each
    such step before it runs, and may raise too.
    """

    executor: Executor | None = None
    allocate: Callable[[tuple[int, ...], DTypeLike], NDArray[Any]] = np.empty
    report: Callable[[str, int, int], None] | None = None
    seconds: float = 3600.0
    bytes: float = 8e9
    in_flight: int = 2 * (os.cpu_count() or 1)
    admit: Callable[[float, float], None] | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        """Use this workspace for all work in the `with` block."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def results(self, task: Task, ranges: Sequence[Rows], waiting: Callable[[], None]) -> Generator[Any, None, None]:
        """Each range's result, in order. `waiting` is called now and then while the next is not ready."""
        if (executor := self.executor) is None:
            yield from map(task.on, ranges)
            return
        abandoned = threading.Event()

        def stop_if_abandoned(stage: str, done: int, total: int) -> None:
            if abandoned.is_set():
                raise CancelledError

        # A block runs its own blocks itself: if it waited for the executor, every thread could end up waiting.
        inner = Workspace(None, self.allocate, stop_if_abandoned, self.seconds, self.bytes, admit=self.admit)

        def run(rows: Rows) -> Any:
            with one_blas_thread(), inner.active():
                return task.on(rows)

        futures = in_order(lambda rows: executor.submit(run, rows), ranges, self.in_flight, waiting)
        try:
            yield from (future.result() for future in futures)
        finally:
            futures.close()
            abandoned.set()


_DEFAULT = Workspace(DefaultThreads())
_active: ContextVar[Workspace] = ContextVar("workspace", default=_DEFAULT)


def active_workspace() -> Workspace:
    """The workspace in use."""
    return _active.get()


def allocate(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> NDArray[Any]:
    """An uninitialised array that blocks may write their own rows of."""
    return _active.get().allocate(shape, dtype)


def report(stage: str, done: int, total: int) -> None:
    """Tell the workspace how far `stage` has come. Long loops call this between steps, so they can be cancelled."""
    listener = _active.get().report
    if listener is not None:
        listener(stage, done, total)


def map_blocks(
    stage: str, function: Callable[..., Result], n_rows: int, row_bytes: int, *arguments: Any, multiple: int = 1
) -> Iterator[Result]:
    """Yield `function(start, stop, *arguments)` for each block of rows, in order.

    `function` must be importable and safe to run twice, and may write only to arrays from `allocate`. Blocks start at
    multiples of `multiple`.
    """
    step = -(-max(1, BLOCK_BYTES // max(row_bytes, 1)) // multiple) * multiple
    if n_rows <= step:
        if n_rows > 0:
            result = function(0, n_rows, *arguments)
            report(stage, n_rows, n_rows)
            yield result
        return
    ranges = [(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]
    done = 0
    results = _active.get().results(Task(function, arguments), ranges, lambda: report(stage, done, n_rows))
    with closing(results):
        for (_, done), result in zip(ranges, results, strict=True):
            report(stage, done, n_rows)
            yield result


def for_blocks(
    stage: str, function: Callable[..., None], n_rows: int, row_bytes: int, *arguments: Any, multiple: int = 1
) -> None:
    """`map_blocks` for a `function` that writes its rows into arrays from `allocate`."""
    for _ in map_blocks(stage, function, n_rows, row_bytes, *arguments, multiple=multiple):
        pass


def in_order(
    submit: Callable[[Piece], Future[Result]], pieces: Sequence[Piece], in_flight: int, waiting: Callable[[], None]
) -> Generator[Future[Result], None, None]:
    """Each piece's future once it is done, with at most `in_flight` submitted ahead. Closing cancels those."""
    unsent = iter(pieces)
    pending: deque[Future[Result]] = deque()
    try:
        pending.extend(map(submit, islice(unsent, in_flight)))
        while pending:
            while not wait([pending[0]], _POLL_SECONDS).done:
                waiting()
            pending.extend(map(submit, islice(unsent, 1)))
            yield pending.popleft()
    finally:
        for future in pending:
            future.cancel()
