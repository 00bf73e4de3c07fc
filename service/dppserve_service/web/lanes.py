"""Two bounded queues of work for threads, so that quick requests never wait behind heavy ones.

The queues belong to the event loop. Only the count of reserved memory is shared with other threads.
"""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import perf_counter, sleep
from typing import Any, TypeVar

from dppserve.runtime.blocks import report
from dppserve.runtime.cost import Cost
from dppserve.runtime.threads import one_blas_thread
from dppserve_service.base.errors import ClientGoneError, DeadlineError, OverloadedError
from dppserve_service.base.metrics import QUEUE_DEPTH
from dppserve_service.base.settings import Settings
from dppserve_service.operations.plan import QUICK_SECONDS
from dppserve_service.process.tuning import BLAS_THREADS, give_way
from dppserve_service.web.exchange import Exchange

Result = TypeVar("Result")


@dataclass(eq=False)
class _Ticket:
    work: Callable[[], Any]
    bytes: int
    outcome: asyncio.Future[Any]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)

    def fail(self, error: BaseException) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)


class _Lane:
    def __init__(self, name: str, threads: int, capacity: int, longest_wait: float) -> None:
        self.name, self.idle, self.capacity, self.longest_wait = name, threads, capacity, longest_wait
        self.pool = ThreadPoolExecutor(threads, name, give_way if name == "heavy" else None)
        self.waiting: deque[_Ticket] = deque()
        self.depth = QUEUE_DEPTH.labels(name)


class Lanes:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._quick = _Lane("quick", settings.threads + 1, settings.max_quick_queue, settings.max_quick_wait_seconds)
        # Heavy work spreads over the cores by itself.
        self._heavy = _Lane(
            "heavy", max(2, settings.threads // 4), settings.max_heavy_queue, settings.max_request_seconds / 2
        )
        self._reserved = 0
        self._reserving = threading.Lock()
        self._loop = asyncio.get_running_loop()

    def is_slight(self, cost: Cost) -> bool:
        """Whether work is quick, and too small to count against the memory budget."""
        return cost.seconds <= QUICK_SECONDS and cost.bytes <= self._settings.memory_budget_bytes // 256

    async def run(self, exchange: Exchange, cost: Cost, work: Callable[[], Result]) -> Result:
        """`work()` in a thread, once its lane has one idle and the memory budget has room."""
        loop = self._loop
        lane = self._quick if cost.seconds <= QUICK_SECONDS and self._fits(cost) else self._heavy
        if len(lane.waiting) >= lane.capacity:
            raise OverloadedError(f"The {lane.name} queue is full (max_{lane.name}_queue). Try again shortly.")
        ticket = _Ticket(work, 0 if self.is_slight(cost) else int(cost.bytes), loop.create_future())
        lane.waiting.append(ticket)
        self._start_waiting()
        limit = self._settings.max_request_seconds
        watches: list[asyncio.TimerHandle | asyncio.Task[None]] = [
            loop.call_later(exchange.start + limit - perf_counter(), lambda: ticket.fail(DeadlineError.after(limit)))
        ]
        if lane.waiting and lane.waiting[-1] is ticket:
            late = OverloadedError(f"No thread came free within {lane.longest_wait:g} seconds. Try again shortly.")
            watches.append(loop.call_later(lane.longest_wait, self._withdraw, lane, ticket, late))
            watches.append(loop.create_task(self._withdraw_when_gone(exchange, lane, ticket)))
        try:
            return await ticket.outcome
        finally:
            for watch in watches:
                watch.cancel()
            self._withdraw(lane, ticket, ClientGoneError())

    @contextmanager
    def reserving(self, cost: Cost) -> Iterator[None]:
        """For work in a thread of its own: wait for room in the memory budget, and hold it for the `with` block."""
        while not self._reserve(int(cost.bytes)):
            report("waiting for memory", 0, 1)
            sleep(0.1)
        try:
            with BLAS_THREADS.borrowed():
                yield
        finally:
            self._release(int(cost.bytes))
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._start_waiting)

    def close(self) -> None:
        for lane in (self._quick, self._heavy):
            lane.pool.shutdown()

    def _fits(self, cost: Cost) -> bool:
        return self.is_slight(cost) or self._has_room(cost.bytes)

    def _has_room(self, size: float) -> bool:
        return not size or not self._reserved or self._reserved + size <= self._settings.memory_budget_bytes

    def _reserve(self, size: int) -> bool:
        with self._reserving:
            if room := self._has_room(size):
                self._reserved += size
        return room

    def _release(self, size: int) -> None:
        with self._reserving:
            self._reserved -= size

    def _start_waiting(self) -> None:
        for lane in (self._heavy, self._quick):
            while lane.waiting and lane.idle and self._reserve(lane.waiting[0].bytes):
                ticket = lane.waiting.popleft()
                lane.idle -= 1
                lane.pool.submit(self._work, lane, ticket)
            lane.depth.set(len(lane.waiting))

    def _work(self, lane: _Lane, ticket: _Ticket) -> None:
        """Runs in a thread. The lane and the memory stay taken until it ends, even past the request's deadline."""
        from_thread = self._loop.call_soon_threadsafe
        try:
            with BLAS_THREADS.borrowed() if lane is self._heavy else one_blas_thread():
                result = ticket.context.run(ticket.work)
            from_thread(self._finish, lane, ticket, result, None)
        except BaseException as error:
            from_thread(self._finish, lane, ticket, None, error)

    def _finish(self, lane: _Lane, ticket: _Ticket, result: Any, error: BaseException | None) -> None:
        lane.idle += 1
        self._release(ticket.bytes)
        if error is not None:
            ticket.fail(error)
        elif not ticket.outcome.done():
            ticket.outcome.set_result(result)
        self._start_waiting()

    def _withdraw(self, lane: _Lane, ticket: _Ticket, error: Exception) -> None:
        """Fail `ticket` if it has not started. Work that has started goes on, as its result may be cached."""
        if ticket in lane.waiting:
            lane.waiting.remove(ticket)
            ticket.fail(error)
            self._start_waiting()

    async def _withdraw_when_gone(self, exchange: Exchange, lane: _Lane, ticket: _Ticket) -> None:
        while (await exchange.receive())["type"] != "http.disconnect":
            pass
        self._withdraw(lane, ticket, ClientGoneError("The client left while its request was queued."))
