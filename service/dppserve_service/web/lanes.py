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
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from time import perf_counter, sleep
from typing import Any, TypeVar

from dppserve.runtime import Cost, active_workspace, one_blas_thread, report
from dppserve_service.base.errors import ClientGoneError, DeadlineError, OverloadedError
from dppserve_service.base.metrics import QUEUE_DEPTH
from dppserve_service.base.settings import Settings
from dppserve_service.base.waiting import PLACE, QUICK_SECONDS, MustWait
from dppserve_service.process.tuning import BLAS_THREADS, give_way
from dppserve_service.web.exchange import Exchange

Result = TypeVar("Result")

_STORAGE_THREADS = 16  # They mostly wait.


class Memory:
    """A budget of bytes, and who holds how many; `slight` or fewer are not counted. Any thread may use it."""

    def __init__(self, budget: int, slight: int) -> None:
        self._budget, self.slight = budget, slight
        self._held: dict[object, float] = {}
        self._lock = threading.RLock()

    def has_room(self, n_bytes: float, held: float = 0) -> bool:
        """Whether one who has `held` may hold `n_bytes`. Whoever is alone may hold any amount."""
        if n_bytes <= max(held, self.slight):
            return True
        others = sum(self._held.values()) - held
        return not others or others + n_bytes <= self._budget

    def take(self, holder: object, n_bytes: float, *, must: bool = False) -> bool:
        """Raise what `holder` has to `n_bytes`, if there is room or it `must`."""
        with self._lock:
            held = self._held.get(holder, 0)
            if room := must or self.has_room(n_bytes, held):
                self._held[holder] = max(held, int(n_bytes) if n_bytes > self.slight else 0)
        return room

    def grow(self, holder: object, n_bytes: float, *, must: bool) -> bool:
        """`take`, for a holder that has taken before and not been released."""
        with self._lock:
            return holder in self._held and self.take(holder, n_bytes, must=must)

    def release(self, holder: object) -> None:
        with self._lock:
            self._held.pop(holder, None)


@dataclass(eq=False, slots=True)
class Allowance:
    """What running work may use where it is: steps of up to `longest_step` seconds, for `patience` seconds in all."""

    memory: Memory
    longest_step: float = math.inf
    patience: float = math.inf
    start: float = 0.0
    restartable: bool = True
    #: The seconds of the longest step so far, and the bytes of the largest.
    announced: tuple[float, float] = (0, 0)

    def admit(self, seconds: float, n_bytes: float) -> None:
        """Reserve the memory for a step that the work announces, or raise `MustWait` if it has to run elsewhere."""
        self.announced = max(seconds, self.announced[0]), max(n_bytes, self.announced[1])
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
    work: Callable[[Allowance], Any]
    allowance: Allowance
    bytes: float
    outcome: asyncio.Future[Any]
    context: contextvars.Context

    def end(self, result: Any, error: BaseException | None) -> None:
        if not self.outcome.done():
            self.outcome.set_result(result) if error is None else self.outcome.set_exception(error)


class _Lane:
    def __init__(self, name: str, n_threads: int, blas_threads: Callable[[], Any], settings: Settings) -> None:
        self.name, self.n_idle, self.blas_threads = name, n_threads, blas_threads
        self.setting = "max_quick_queue" if name == "quick" else "max_heavy_queue"
        self.longest_wait = settings.max_quick_wait_seconds if name == "quick" else settings.max_request_seconds / 2
        self.pool = ThreadPoolExecutor(n_threads, name, None if name == "quick" else give_way)
        self.waiting: deque[_Ticket] = deque()
        self.depth = QUEUE_DEPTH.labels(name)


class Lanes:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._loop = settings, asyncio.get_running_loop()
        self._quick = _Lane("quick", settings.threads + 1, one_blas_thread, settings)
        # Heavy work spreads over the cores by itself.
        self._heavy = _Lane("heavy", max(2, settings.threads // 4), BLAS_THREADS.borrowed, settings)
        self._storage = _Lane("storage", _STORAGE_THREADS, nullcontext, settings)
        self._lanes = self._heavy, self._storage, self._quick
        self.memory = Memory(settings.memory_budget_bytes, settings.memory_budget_bytes // 256)

    def lane_for(self, cost: Cost, storage: bool) -> _Lane:
        """The lane that suits some work. Refuses the work if its queue is full."""
        is_quick = cost.seconds <= QUICK_SECONDS and self.memory.has_room(cost.bytes)
        lane = self._storage if storage else self._quick if is_quick else self._heavy
        if len(lane.waiting) >= getattr(self._settings, lane.setting):
            raise OverloadedError(f"The {lane.name} queue is full ({lane.setting}). Try again shortly.")
        return lane

    async def run(self, exchange: Exchange, cost: Cost, work: Callable[[Allowance], Result], storage: bool) -> Result:
        """`work(allowance)` in a thread, once its lane has one idle and the memory budget has room."""
        loop, lane, quick = self._loop, self.lane_for(cost, storage), cost.seconds <= QUICK_SECONDS and not storage
        allowance = Allowance(self.memory, QUICK_SECONDS, 2 * QUICK_SECONDS) if quick else Allowance(self.memory)
        ticket = _Ticket(work, allowance, cost.bytes, loop.create_future(), contextvars.copy_context())
        lane.waiting.append(ticket)
        self._start_waiting()
        limit = self._settings.max_request_seconds
        left = exchange.start + limit - perf_counter()
        watches: list[Any] = [loop.call_later(left, lambda: ticket.end(None, DeadlineError.after(limit)))]
        if ticket in lane.waiting:
            watches.append(loop.create_task(self._withdraw_in_time(exchange, lane, ticket)))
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
                self._release(allowance)

    @contextmanager
    def holding(self, n_bytes: int) -> Iterator[Allowance]:
        """Count memory whose use cannot be put off, such as that of an upload or of an answer that is still unread."""
        self.memory.take(allowance := Allowance(self.memory, restartable=False), n_bytes, must=True)
        try:
            yield allowance
        finally:
            self._release(allowance)

    def close(self) -> None:
        for lane in self._lanes:
            lane.pool.shutdown()

    def _release(self, holder: object) -> None:
        self.memory.release(holder)
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._start_waiting)

    def _start_waiting(self) -> None:
        for lane in [lane for lane in self._lanes if lane.waiting]:
            while lane.waiting and lane.n_idle and self.memory.take(lane.waiting[0].allowance, lane.waiting[0].bytes):
                ticket = lane.waiting.popleft()
                lane.n_idle -= 1
                lane.pool.submit(ticket.context.run, self._work, lane, ticket)
            lane.depth.set(len(lane.waiting))

    def _work(self, lane: _Lane, ticket: _Ticket) -> None:
        """Runs in a thread. The lane and the memory stay taken until it ends, even past the request's deadline."""
        ticket.allowance.start = perf_counter()
        PLACE.set(None if lane is self._storage else "computing lane")
        try:
            with lane.blas_threads():
                result = ticket.work(ticket.allowance)
            self._loop.call_soon_threadsafe(self._finish, lane, ticket, result, None)
        except BaseException as error:
            self._loop.call_soon_threadsafe(self._finish, lane, ticket, None, error)

    def _finish(self, lane: _Lane, ticket: _Ticket, result: Any, error: BaseException | None) -> None:
        lane.n_idle += 1
        ticket.end(result, error)  # First, so that the memory of its answer is counted before other work starts.
        self._release(ticket.allowance)

    def _withdraw(self, lane: _Lane, ticket: _Ticket, error: Exception) -> None:
        """Fail `ticket` if it has not started. Work that has started goes on, as its result may be cached."""
        if ticket in lane.waiting:
            lane.waiting.remove(ticket)
            lane.depth.set(len(lane.waiting))
            ticket.end(None, error)
            self._start_waiting()

    async def _withdraw_in_time(self, exchange: Exchange, lane: _Lane, ticket: _Ticket) -> None:
        """Withdraw `ticket` once it has waited too long, or its client has left."""
        try:
            async with asyncio.timeout(lane.longest_wait):
                while (await exchange.receive())["type"] != "http.disconnect":
                    pass
            self._withdraw(lane, ticket, ClientGoneError("The client left while its request was queued."))
        except TimeoutError:
            late = OverloadedError(f"No thread came free within {lane.longest_wait:g} seconds. Try again shortly.")
            self._withdraw(lane, ticket, late)
