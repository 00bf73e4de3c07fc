"""Answers an `Operation`: read, parse, plan, then run on the event loop or in a lane, as the cost suggests."""

import asyncio
import contextvars
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

from pydantic import BaseModel

from dppserve.runtime import Cost, Workspace
from dppserve_service.base.waiting import COMPUTES_ONLY, QUICK_SECONDS, MustWait
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import (
    Plan,
    dump,
    json_pieces,
    require_memory,
    require_samples,
    require_time,
)
from dppserve_service.operations.table import Operation
from dppserve_service.process.workspaces import Workspaces
from dppserve_service.web.bodies import Bodies, Body, unpacked
from dppserve_service.web.exchange import Exchange
from dppserve_service.web.lanes import Allowance, Lanes
from dppserve_service.web.parsing import SMALL_BYTES, parse, parsing_cost

# Below this, handing work to a thread and back costs a good part of the work itself.
_LOOP_SECONDS = 0.002
_TURN_SECONDS = 0.01
_NOTHING = Cost()
# Until the server is ready, a request may have to compile its loops. This sends it to the heavy lane.
_COMPILING = Cost(1.0)
_JSON = b"application/json"


class Start(NamedTuple):
    """Requests wait for `serving`. It comes with `ready`, or earlier if the warm-up finds that it has to compile."""

    serving: asyncio.Event
    ready: asyncio.Event


class Dispatcher:
    def __init__(self, context: Context, lanes: Lanes, workspaces: Workspaces, start: Start) -> None:
        self._context, self._settings = context, context.settings
        self._lanes, self._workspaces, self._start = lanes, workspaces, start
        self._bodies = Bodies(context.settings)
        self._loop = asyncio.get_running_loop()
        self._allowance = Allowance(lanes.memory, _LOOP_SECONDS, _TURN_SECONDS)
        on_loop = Workspace(
            report=self._allowance.report,
            seconds=self._settings.max_request_seconds,
            bytes=self._settings.memory_budget_bytes,
            admit=self._allowance.admit,
        )
        with on_loop.active():
            self._on_loop = contextvars.copy_context()
        self._on_loop.run(COMPUTES_ONLY.set, True)
        self._turn_start: float | None = None

    async def answer(
        self, exchange: Exchange, operation: Operation, parameters: dict[str, str], call: "_Call | None"
    ) -> None:
        """`call` is what `answer_at_once` left, if it was asked."""
        try:
            body, pieces = await self._bodies.read(exchange), None
            await self._start.serving.wait()
            if call is None:
                call = _Call(self._context, exchange, operation, parameters, body)
                if body.size > SMALL_BYTES:
                    exchange.finish_stage(b"read")
                elif not operation.writes and (pieces := self._try_on_loop(call)):
                    self._workspaces.spare_a_core()
            if not self._start.ready.is_set():
                call.cost += _COMPILING
            while pieces is None:
                work = partial(self._try_in_thread, call)
                pieces = await self._lanes.run(exchange, call.cost, work, storage=call.for_storage)
        finally:
            self._bodies.release(exchange)
        call.forget()  # A slow reader must not keep the request's data in memory too.
        with self._lanes.holding(sum(map(len, pieces))) if len(pieces) > 1 else nullcontext():
            await exchange.reply(operation.status, _JSON, pieces)

    def answer_at_once(
        self, exchange: Exchange, operation: Operation, body: bytes, write: Callable[[bytes, bytes], None]
    ) -> "_Call | None":
        """Answer a small request on the event loop, by `write(header_lines, body)`. If it needs a lane, return it."""
        call = _Call(self._context, exchange, operation, {}, Body([body], len(body)))
        if (pieces := self._try_on_loop(call)) is None:
            return call
        write(exchange.header_lines(_JSON, len(pieces[0])), pieces[0])
        exchange.status = 200
        self._workspaces.spare_a_core()
        return None

    def _try_on_loop(self, call: "_Call") -> list[bytes] | None:
        now = self._allowance.start = perf_counter()
        # Requests that arrive together share one turn of the loop. Those that do not fit in it join the quick queue.
        if self._turn_start is None:
            self._turn_start = now
            self._loop.call_soon(self._end_turn)
        if now - self._turn_start > _TURN_SECONDS or not self._start.ready.is_set():
            return None
        return self._on_loop.run(call.attempt, self._allowance, _in_one_piece)

    def _end_turn(self) -> None:
        self._turn_start = None

    def _try_in_thread(self, call: "_Call", allowance: Allowance) -> list[bytes] | None:
        call.exchange.finish_stage(b"queue")
        deadline = call.exchange.start + self._settings.max_request_seconds
        with self._workspaces.for_request(deadline, call.cost, allowance.report, allowance.admit).active():
            return call.attempt(allowance, json_pieces)


def _in_one_piece(answer: dict[str, Any]) -> list[bytes]:
    return [dump(answer)]


class _Call:
    """A request on its way from body to answer. It is parsed and planned once, however often its plan is started.

    `cost` is the most that it has been found to need: at first, that of parsing the body. It is `for_storage` while
    its next step writes or waits on the network.
    """

    def __init__(
        self, context: Context, exchange: Exchange, operation: Operation, parameters: dict[str, str], body: Body
    ) -> None:
        self._context, self.exchange, self._operation, self._parameters = context, exchange, operation, parameters
        self._chunks = body.chunks
        self._request: BaseModel | None = None
        self._plan: Plan | None = None
        self.cost = parsing_cost(body.size)
        self.for_storage = operation.writes and body.size <= SMALL_BYTES

    def attempt(self, allowance: Allowance, write: Callable[[dict[str, Any]], list[bytes]]) -> list[bytes] | None:
        """The answer as JSON, or None if it takes more than `allowance`; `cost` then says how much."""
        allowance.announced = self.exchange.estimate or _NOTHING
        try:
            if (plan := self._plan) is None:
                plan = self._plan = self._planned()
                # Parsing and planning chose this lane and workspace. The work itself may call for others.
                if plan.cost.seconds > QUICK_SECONDS or self.for_storage != self._operation.writes:
                    self.for_storage = self._operation.writes
                    raise MustWait
            allowance.admit(plan.cost.seconds, plan.cost.bytes)
            allowance.restartable = not self._operation.writes
            pieces = write(plan.run())
        except MustWait as reason:
            costs = self.cost, reason.cost, self._plan.cost if self._plan else _NOTHING
            self.cost = Cost(max(cost.seconds for cost in costs), max(cost.bytes for cost in costs))
            self.for_storage |= reason.for_storage
            self.exchange.finish_stage(b"attempt")
            return None
        finally:
            self.exchange.estimate = allowance.announced if self._plan else None
        self.exchange.finish_stage(b"compute")
        return pieces

    def forget(self) -> None:
        self._request = self._plan = None

    def _planned(self) -> Plan:
        settings = self._context.settings
        if self._request is None:
            self._chunks[:] = [unpacked(b"".join(self._chunks), settings.max_body_bytes)]
            self._request = parse(self._operation.request_model, self._chunks[0], settings.memory_budget_bytes)
            self._chunks.clear()
            self.exchange.finish_stage(b"parse")
            require_samples(settings, vars(self._request).get("n_samples", 1))
        plan = self._operation.plan(self._context, self._request, **self._parameters)
        require_memory(settings, plan)
        require_time(settings, plan)
        return plan
