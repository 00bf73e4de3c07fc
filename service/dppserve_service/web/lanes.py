"""Bounded queues of work for threads, so that quick requests never wait behind heavy ones or behind slow storage.

Work never waits for a thread or for memory once it has started. If it outgrows what it was given, it lets go of
everything and queues again, so two pieces of work cannot wait for each other.
"""

import asyncio
import contextvars
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from time import perf_counter, sleep
from typing import Any, TypeVar

from dppserve.runtime import Cost, active_workspace, one_blas_thread, report
from dppserve_service.base.errors import ClientGoneError, DeadlineError, OverloadedError
from dppserve_service.base.metrics import QUEUE_DEPTH
from dppserve_service.base.settings import Settings
from dppserve_service.base.waiting import COMPUTES_ONLY, QUICK_SECONDS, MustWait
from dppserve_service.process.tuning import BLAS_THREADS, give_way
from dppserve_service.web.exchange import Exchange

Result = TypeVar("Result")

_STORAGE_THREADS = 16  # They mostly wait.


class Memory:
    """The memory budget, and who holds how much of it. Unlike the queues, it may be used from any thread."""

    def __init__(self, budget: int) -> None:
        self.slight = budget // 256  # Work that needs no more than this is not counted.
        self._budget, self._total = budget, 0.0
        self._held: dict[object, float] = {}
        self._lock = threading.Lock()

    def has_room(self, n_bytes: float, held: float = 0) -> bool:
        """Whether one who has `held` may hold `n_bytes`."""
        return n_bytes <= max(held, self.slight) or self._total == held or self._total - held + n_bytes <= self._budget

    def take(self, holder: object, n_bytes: float, *, must: bool = False) -> bool:
        """Let a new `holder` have `n_bytes`, if there is room or it `must`."""
        with self._lock:
            if room := must or self.has_room(n_bytes):
                self._held[holder] = 0
                self._raise_to(holder, n_bytes)
        return room

    def grow(self, holder: object, n_bytes: float, *, must: bool = False) -> bool:
        """Likewise, raise what `holder` has to `n_bytes`. One who has been released gets nothing."""
        with self._lock:
            if room := holder in self._held and (must or self.has_room(n_bytes, self._held[holder])):
                self._raise_to(holder, n_bytes)
        return room

    def release(self, holder: object) -> None:
        with self._lock:
            self._total -= self._held.pop(holder)

    def _raise_to(self, holder: object, n_bytes: float) -> None:
        if n_bytes > max(self._held[holder], self.slight):
            self._total += int(n_bytes) - self._held[holder]
            self._held[holder] = int(n_bytes)


@dataclass(eq=False, slots=True)
class Allowance:
    """What running work may use where it is: steps of up to `longest_step` seconds, for `patience` seconds in all."""

    memory: Memory
    longest_step: float = math.inf
    patience: float = math.inf
    start: float = 0.0
    restartable: bool = True
    announced: Cost = field(default_factory=Cost)  # The longest step and the largest so far.

    def admit(self, seconds: float, n_bytes: float) -> None:
        """Reserve the memory for a step that the work announces, or raise `MustWait` if it has to run elsewhere."""
        if seconds > self.announced.seconds or n_bytes > self.announced.bytes:
            self.announced = Cost(max(seconds, self.announced.seconds), max(n_bytes, self.announced.bytes))
        if self.restartable and seconds > 0:
            elapsed = perf_counter() - self.start
            if seconds > self.longest_step or elapsed > self.patience:
                raise MustWait(Cost(elapsed + seconds, n_bytes))
        if n_bytes > self.memory.slight and not self.memory.grow(self, n_bytes, must=not self.restartable):
            raise MustWait(Cost(seconds, n_bytes))

    def report(self, stage: str, done: int, total: int) -> None:
        """Work that announced nothing is moved too once it is overdue, unless most of its stage is done."""
        if self.restartable and 2 * done < total and (elapsed := perf_counter() - self.start) > self.patience:
            raise MustWait(Cost(elapsed))


@dataclass(eq=False)
class _Ticket:
    work: Callable[[], Any]
    allowance: Allowance
    bytes: float
    outcome: asyncio.Future[Any]
    context: contextvars.Context = field(default_factory=contextvars.copy_context)

    def fail(self, error: BaseException) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)


class _Lane:
    def __init__(
        self, name: str, threads: int, blas_threads: Callable[[], AbstractContextManager[None]], settings: Settings
    ) -> None:
        self.name, self.idle, self.blas_threads = name, threads, blas_threads
        quick = name == "quick"
        self.setting = "max_quick_queue" if quick else "max_heavy_queue"
        self.capacity: int = getattr(settings, self.setting)
        self.longest_wait = settings.max_quick_wait_seconds if quick else settings.max_request_seconds / 2
        self.pool = ThreadPoolExecutor(threads, name, None if quick else give_way)
        self.waiting: deque[_Ticket] = deque()
        self.depth = QUEUE_DEPTH.labels(name)


class Lanes:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._quick = _Lane("quick", settings.threads + 1, one_blas_thread, settings)
        # Heavy work spreads over the cores by itself.
        self._heavy = _Lane("heavy", max(2, settings.threads // 4), BLAS_THREADS.borrowed, settings)
        self._storage = _Lane("storage", _STORAGE_THREADS, nullcontext, settings)
        self._lanes = self._heavy, self._storage, self._quick
        self.memory = Memory(settings.memory_budget_bytes)
        self._loop = asyncio.get_running_loop()

    async def run(
        self, exchange: Exchange, cost: Cost, work: Callable[[Allowance], Result], *, storage: bool
    ) -> Result:
        """`work(allowance)` in a thread, once its lane has one idle and the memory budget has room."""
        loop, quick = self._loop, cost.seconds <= QUICK_SECONDS and not storage
        lane = self._storage if storage else self._quick if quick and self.memory.has_room(cost.bytes) else self._heavy
        if len(lane.waiting) >= lane.capacity:
            raise OverloadedError(f"The {lane.name} queue is full ({lane.setting}). Try again shortly.")
        allowance = Allowance(self.memory, QUICK_SECONDS, 2 * QUICK_SECONDS) if quick else Allowance(self.memory)
        ticket = _Ticket(lambda: work(allowance), allowance, cost.bytes, loop.create_future())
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

    def run_job(self, cost: Cost, work: Callable[[], Result]) -> Result:
        """`work()` in the calling thread, which is not a lane's, once the memory budget has room."""
        while True:
            allowance = Allowance(self.memory)
            while not self.memory.take(allowance, cost.bytes):
                report("waiting for memory", 0, 1)
                sleep(0.1)
            try:
                with BLAS_THREADS.borrowed(), replace(active_workspace(), admit=allowance.admit).active():
                    return work()
            except MustWait as outgrown:
                cost = outgrown.cost
            finally:
                self.memory.release(allowance)
                with suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(self._start_waiting)

    @contextmanager
    def holding(self, n_bytes: int) -> Iterator[None]:
        """Count memory that is in use already, such as an answer that its client has yet to read."""
        self.memory.take(holder := object(), n_bytes, must=True)
        try:
            yield
        finally:
            self.memory.release(holder)
            self._start_waiting()

    def close(self) -> None:
        for lane in self._lanes:
            lane.pool.shutdown()

    def _start_waiting(self) -> None:
        for lane in self._lanes:
            while lane.waiting and lane.idle and self.memory.take(lane.waiting[0].allowance, lane.waiting[0].bytes):
                ticket = lane.waiting.popleft()
                lane.idle -= 1
                lane.pool.submit(self._work, lane, ticket)
            lane.depth.set(len(lane.waiting))

    def _work(self, lane: _Lane, ticket: _Ticket) -> None:
        """Runs in a thread. The lane and the memory stay taken until it ends, even past the request's deadline."""
        from_thread, ticket.allowance.start = self._loop.call_soon_threadsafe, perf_counter()
        try:
            ticket.context.run(COMPUTES_ONLY.set, lane is not self._storage)
            with lane.blas_threads():
                result = ticket.context.run(ticket.work)
            from_thread(self._finish, lane, ticket, result, None)
        except BaseException as error:
            from_thread(self._finish, lane, ticket, None, error)

    def _finish(self, lane: _Lane, ticket: _Ticket, result: Any, error: BaseException | None) -> None:
        lane.idle += 1
        self.memory.release(ticket.allowance)
        if error is not None:
            ticket.fail(error)
        elif not ticket.outcome.done():
            ticket.outcome.set_result(result)
        # Only after the request has been woken, so that the memory of its answer is counted first.
        self._loop.call_soon(self._start_waiting)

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
