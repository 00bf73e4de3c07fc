"""Answers an `Operation`: read, parse, plan, then run on the event loop or in a lane, as the cost suggests."""

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from time import perf_counter

from pydantic import BaseModel
from starlette.types import Scope

from dppserve.runtime import Cost, Workspace
from dppserve_service.base.waiting import PLACE, QUICK_SECONDS, MustWait
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan, dump, json_pieces, require_limits, require_samples
from dppserve_service.operations.table import Operation
from dppserve_service.process.workspaces import Workspaces
from dppserve_service.schemas.parsing import parse, parsing_cost
from dppserve_service.web.bodies import GZIP_START, read_body, unpacked
from dppserve_service.web.exchange import SMALL_BYTES, Exchange
from dppserve_service.web.lanes import Allowance, Lanes, Memory, Result

JSON = b"content-type: application/json\r\n"

# Below this, handing work to a thread and back costs a good part of the work itself.
_LOOP_SECONDS = 0.002
_TURN_SECONDS = 0.01
# Learning when a turn ends takes another turn, so it is done only after this much work.
_UNWATCHED_SECONDS = 0.002
_HEAVY = Cost(1.0)


class Call(Exchange):
    """An operation's request on its way from body to answer. It is parsed and planned once, however often it starts."""

    #: The body, once it has come. Parsing empties the list.
    chunks: list[bytes] | None = None
    request: BaseModel | None = None
    plan: Plan | None = None
    #: The most that it has been found to need.
    cost = Cost()
    #: Whether its next step writes, or waits on the network.
    for_storage = False

    def __init__(self, scope: Scope, operation: Operation, parameters: dict[str, str]) -> None:
        Exchange.__init__(self, scope)
        self.operation, self.parameters, self.route = operation, parameters, operation.path


class Dispatcher:
    """Requests wait for `serving`. It comes with `ready`, or earlier if the warm-up finds that it has to compile."""

    def __init__(self, context: Context, lanes: Lanes, workspaces: Workspaces) -> None:
        self._context, self._settings, self._lanes, self._workspaces = context, context.settings, lanes, workspaces
        self.serving, self.ready = asyncio.Event(), False
        seconds, budget = self._settings.max_request_seconds, self._settings.memory_budget_bytes
        self._bodies = Memory(budget // 4, SMALL_BYTES)
        self._allowance = allowance = Allowance(lanes.memory, _LOOP_SECONDS, _TURN_SECONDS)
        with Workspace(report=allowance.report, seconds=seconds, bytes=budget, admit=allowance.admit).active():
            self._on_loop = contextvars.copy_context()
        self._on_loop.run(PLACE.set, "event loop")
        self._turn_end: float | None = None
        self._unwatched = 0.0

    async def answer(self, call: Call) -> None:
        try:
            pieces = None
            if call.chunks is None:
                call.chunks = await read_body(call, self._settings, self._bodies)
                call.cost = parsing_cost(size := sum(map(len, call.chunks)))
                if size > SMALL_BYTES:
                    call.finish_stage(b"read")
                elif call.operation.writes:
                    call.for_storage = True
                else:
                    pieces = self.try_on_loop(call)
                    self.note_turn(pieces is not None)
            await self.serving.wait()
            if not self.ready:  # The request may have to compile its loops.
                call.cost += _HEAVY
            while pieces is None:
                pieces = await self._lanes.run(call, call.cost, partial(self._try_in_thread, call), call.for_storage)
        finally:
            self._bodies.release(call)
        call.request = call.plan = None  # A slow reader must not keep the request's data in memory too.
        with self._lanes.holding(sum(map(len, pieces))) if len(pieces) > 1 else nullcontext():
            await call.reply(call.operation.status, JSON, pieces)

    def run_upload(self, exchange: Exchange, work: Callable[[], Result]) -> Result:
        """`work()` in the calling thread. It has no plan, so its price is that of the dearest step it announces."""
        with self._lanes.holding(0) as allowance, self._workspaces.for_upload(allowance.admit).active():
            result = work()
        exchange.estimate = allowance.announced if any(allowance.announced) else None
        return result

    def try_on_loop(self, call: Call) -> list[bytes] | None:
        """The answer, unless it needs a lane. Call `note_turn` afterwards."""
        now = self._allowance.start = perf_counter()
        has_time = self.ready and (self._turn_end is None or now <= self._turn_end)
        if has_time and (pieces := self._on_loop.run(self._attempt, call, self._allowance)):
            return pieces
        self._lanes.lane_for(call.cost, call.for_storage)  # If that is full, refusing now costs the least.
        return None

    def note_turn(self, answered: bool) -> None:
        """Requests that arrive together share one turn of the loop. Those that do not fit join the quick queue."""
        if answered:
            self._workspaces.spare_a_core()
        if self._turn_end is None:
            self._unwatched += (now := perf_counter()) - self._allowance.start
            if self._unwatched > _UNWATCHED_SECONDS:
                self._turn_end, self._unwatched = now + _TURN_SECONDS - _UNWATCHED_SECONDS, 0.0
                asyncio.get_running_loop().call_soon(setattr, self, "_turn_end", None)

    def _try_in_thread(self, call: Call, allowance: Allowance) -> list[bytes] | None:
        call.finish_stage(b"queue")
        deadline = call.start + self._settings.max_request_seconds
        # A write cannot start again on heavy threads if it proves dear, so it has them from the first.
        cost = _HEAVY if call.operation.writes else call.cost
        with self._workspaces.for_request(deadline, cost, allowance.report, allowance.admit).active():
            return self._attempt(call, allowance)

    def _attempt(self, call: Call, allowance: Allowance) -> list[bytes] | None:
        """The answer as JSON, or None if it takes more than `allowance`; `call.cost` then says how much."""
        writes, allowance.announced = call.operation.writes, call.estimate or (0, 0)
        try:
            if (plan := call.plan) is None:
                plan = call.plan = self._planned(call)
                # Parsing and planning chose this lane and workspace. The work itself may call for others.
                if plan.cost.seconds > QUICK_SECONDS or call.for_storage != writes:
                    call.for_storage = writes
                    raise MustWait
            allowance.admit(plan.cost.seconds, plan.cost.bytes)
            allowance.restartable = not writes
            pieces = [dump(plan.run())] if allowance is self._allowance else json_pieces(plan.run())
        except MustWait as reason:
            costs = call.cost, reason.cost, call.plan.cost if call.plan else call.cost
            call.cost = Cost(max(cost.seconds for cost in costs), max(cost.bytes for cost in costs))
            call.for_storage |= reason.for_storage
            pieces = None
        finally:
            call.estimate = allowance.announced if call.plan else None
        call.finish_stage(b"compute" if pieces else b"attempt")
        return pieces

    def _planned(self, call: Call) -> Plan:
        settings = self._settings
        if chunks := call.chunks:
            chunks[:] = [b"".join(chunks)]
            if chunks[0].startswith(GZIP_START):
                chunks[0] = unpacked(chunks[0], settings)
            call.request = parse(call.operation.request_model, chunks[0], settings.memory_budget_bytes)
            chunks.clear()
            call.finish_stage(b"parse")
            require_samples(settings, vars(call.request).get("n_samples", 1))
        plan = call.operation.plan(self._context, call.request, **call.parameters)
        require_limits(settings, plan, call.operation.writes)
        return plan
