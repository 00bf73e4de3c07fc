"""Answers an `Operation`: read, parse, plan, then run on the event loop or in a lane, as the cost suggests."""

import asyncio
import contextvars
from collections.abc import Callable
from time import perf_counter, time
from typing import Any

from pydantic import BaseModel

from dppserve.runtime.blocks import Workspace
from dppserve.runtime.cost import Cost
from dppserve_service.base.waiting import MustWait
from dppserve_service.cache.deletions import WORK_START
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan, require_memory, require_samples, require_time, to_json
from dppserve_service.operations.table import Operation
from dppserve_service.process.workspaces import Workspaces
from dppserve_service.web.bodies import Bodies, Body
from dppserve_service.web.exchange import Exchange
from dppserve_service.web.lanes import Lanes
from dppserve_service.web.parsing import SMALL_BYTES, parse

# Below this, handing work to a thread and back costs a good part of the work itself.
_LOOP_SECONDS = 0.002
_TURN_SECONDS = 0.01
_PARSED_BYTES_PER_SECOND = 100e6


class Dispatcher:
    def __init__(self, context: Context, lanes: Lanes, workspaces: Workspaces, ready: asyncio.Event) -> None:
        self._context, self._settings = context, context.settings
        self._lanes, self._workspaces, self._ready = lanes, workspaces, ready
        self._bodies = Bodies(context.settings)
        self._loop = asyncio.get_running_loop()
        on_loop = Workspace(
            report=self._leave_loop_if_overrun,
            seconds=self._settings.max_request_seconds,
            bytes=self._settings.memory_budget_bytes,
        )
        with on_loop.active():
            self._on_loop = contextvars.copy_context()
        self._run_start = 0.0
        self._turn_start: float | None = None

    async def answer(self, exchange: Exchange, operation: Operation, parameters: dict[str, str]) -> None:
        try:
            body = await self._bodies.read(exchange)
            if not self._ready.is_set():
                await self._ready.wait()
            if body.size > SMALL_BYTES:
                exchange.finish_stage(b"read")
            call = _Call(self._context, exchange, operation, parameters, body)
            content = self._try_on_loop(call) if body.size <= SMALL_BYTES and not operation.writes else None
            if content is None and call.plan is None:
                parsing = Cost(body.size / _PARSED_BYTES_PER_SECOND, 4 * body.size)
                content = await self._in_lane(exchange, parsing, lambda: call.run_if(self._lanes.is_slight))
            if content is None:
                content = await self._in_lane(exchange, call.planned().cost, call.run)
        finally:
            self._bodies.release(exchange)
        await exchange.reply(operation.status, b"application/json", content)

    def _try_on_loop(self, call: "_Call") -> bytes | None:
        self._run_start = perf_counter()
        # Requests that arrive together share one turn of the loop. Those that do not fit in it join the quick queue.
        if self._turn_start is None:
            self._turn_start = self._run_start
            self._loop.call_soon(self._end_turn)
        elif self._run_start - self._turn_start > _TURN_SECONDS:
            return None
        try:
            content = self._on_loop.run(call.run_if, self._suits_loop)
        except MustWait:
            return None
        if content is not None:
            self._workspaces.spare_a_core()
        return content

    def _suits_loop(self, cost: Cost) -> bool:
        return cost.seconds <= _LOOP_SECONDS and self._lanes.is_slight(cost)

    def _end_turn(self) -> None:
        self._turn_start = None

    def _leave_loop_if_overrun(self, stage: str, done: int, total: int) -> None:
        if done < total and perf_counter() - self._run_start > _TURN_SECONDS:
            raise MustWait

    async def _in_lane(self, exchange: Exchange, cost: Cost, step: Callable[[], Any]) -> Any:
        def work() -> Any:
            exchange.finish_stage(b"queue")
            with self._workspaces.for_request(exchange.start + self._settings.max_request_seconds, cost).active():
                return step()

        WORK_START.set(time() - (perf_counter() - exchange.start))
        return await self._lanes.run(exchange, cost, work)


class _Call:
    """A request on its way from body to answer. A step that has finished is not repeated on another thread."""

    def __init__(
        self, context: Context, exchange: Exchange, operation: Operation, parameters: dict[str, str], body: Body
    ) -> None:
        self._context, self._exchange, self._operation, self._parameters = context, exchange, operation, parameters
        self._chunks = body.chunks
        self._request: BaseModel | None = None
        self.plan: Plan | None = None

    def planned(self) -> Plan:
        settings = self._context.settings
        if self._request is None:
            self._chunks[:] = [b"".join(self._chunks)]
            self._request = parse(self._operation.request_model, self._chunks[0], settings.memory_budget_bytes)
            self._chunks.clear()
            self._exchange.finish_stage(b"parse")
            require_samples(settings, vars(self._request).get("n_samples", 1))
        if self.plan is None:
            plan = self._operation.plan(self._context, self._request, **self._parameters)
            require_memory(settings, plan)
            require_time(settings, plan)
            self.plan = plan
        return self.plan

    def run(self) -> bytes:
        content = to_json(self.planned().run())
        self._exchange.finish_stage(b"compute")
        return content

    def run_if(self, is_cheap: Callable[[Cost], bool]) -> bytes | None:
        return self.run() if is_cheap(self.planned().cost) else None
