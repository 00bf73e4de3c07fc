"""The ASGI entry point. Operations go straight to the dispatcher; FastAPI serves the other routes and the schema."""

import traceback
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

import orjson
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from dppserve_service.base.errors import MEDIA_TYPE, OverloadedError, invalid_input, problem, problem_of
from dppserve_service.base.metrics import REFUSALS
from dppserve_service.base.settings import Settings
from dppserve_service.base.waiting import REQUEST_ID
from dppserve_service.operations.table import JOB_SUBMISSIONS, OPERATIONS
from dppserve_service.web.access import Access
from dppserve_service.web.dispatch import JSON, Call, Dispatcher
from dppserve_service.web.exchange import SMALL_BYTES, Exchange
from dppserve_service.web.telemetry import Telemetry

_PROBLEM = b"content-type: %b\r\n" % MEDIA_TYPE.encode()
_HEADER_LINES = {
    400: b"connection: close\r\n",
    401: b"www-authenticate: Bearer\r\n",
    429: b"retry-after: 1\r\n",
    503: b"retry-after: 1\r\n",
}


class Gateway:
    """`routes` are those that `api` serves. Its lifespan must set `dispatcher` and `telemetry`."""

    dispatcher: Dispatcher
    telemetry: Telemetry

    def __init__(self, api: FastAPI, routes: list[Any], settings: Settings) -> None:
        self._api, self._routes, self._settings, self._access = api, routes, settings, Access(settings)
        self._operations = [(compile_path(each.path)[0], each) for each in [*OPERATIONS, *JOB_SUBMISSIONS]]
        self._direct = {each.path.encode(): each for each in OPERATIONS if not each.writes and "{" not in each.path}
        self._largest_direct = min(SMALL_BYTES, settings.max_body_bytes)
        self._writes_in_progress = 0
        for operation in OPERATIONS:
            operation.request_model.model_rebuild()
        for kind in (Exception, HTTPException, RequestValidationError):
            api.add_exception_handler(kind, _pass_to_gateway)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._api(scope, receive, send)
        exchange = scope.pop("call", None) or self._exchange_of(scope)
        exchange.receive, exchange.asgi_send = receive, send
        REQUEST_ID.set(exchange.id)
        try:
            if not isinstance(exchange, Call):
                return await self._delegate(exchange)
            self._access.check(exchange, exchange.operation.writes)
            await self.dispatcher.answer(exchange)
        except Exception as error:
            if exchange.status:
                raise
            await exchange.reply(*self._refusal(exchange, error))
        finally:
            self.telemetry.record(exchange)

    def begin(self, url: bytes, scope: Scope) -> Call | None:
        """The call of a POST whose headers have come, if it is one to give to `answer_at_once`."""
        if (operation := self._direct.get(url)) is None:
            return None
        scope["method"], scope["path"] = "POST", operation.path
        call = Call(scope, operation, {})
        call.chunks, length = [], int(call.headers.get(b"content-length", 0))
        return call if 0 < length <= self._largest_direct and b"content-encoding" not in call.headers else None

    def answer_at_once(self, call: Call, write: Callable[[int, bytes, bytes], None]) -> bool:
        """Answer or refuse by `write(status, header_lines, body)`, unless the call needs a lane."""
        try:
            self._access.check(call, False)
            status, lines, pieces = 200, JSON, self.dispatcher.try_on_loop(call)
        except Exception as error:
            status, lines, pieces = copy_context().run(self._refusal, call, error)
        if pieces:
            write(status, call.header_lines(lines, len(pieces[0])), pieces[0])
            call.status, call.request, call.plan, call.chunks = status, None, None, None
            self.telemetry.record(call)
        self.dispatcher.note_turn(pieces is not None)
        return pieces is not None

    def _exchange_of(self, scope: Scope) -> Exchange:
        for pattern, operation in self._operations if scope["method"] in ("POST", "PUT") else ():
            if scope["method"] == operation.method and (match := pattern.fullmatch(scope["path"])):
                return Call(scope, operation, match.groupdict())
        return Exchange(scope)

    async def _delegate(self, exchange: Exchange) -> None:
        scope = {**exchange.scope, "exchange": exchange}
        writes = scope["method"] not in ("GET", "HEAD", "OPTIONS")
        self._access.check(exchange, writes)
        if writes and self._writes_in_progress > self._settings.max_heavy_queue:
            raise OverloadedError("Too many uploads and deletions are under way (max_heavy_queue). Try again shortly.")
        self.telemetry.catch_up()  # So that /metrics is up to date.
        self._writes_in_progress += writes
        try:
            await self._api(scope, exchange.receive, exchange.send)
        finally:
            self._writes_in_progress -= writes
            exchange.route = getattr(scope.get("route"), "path", "other")

    def _refusal(self, exchange: Exchange, error: Exception) -> tuple[int, bytes, list[bytes]]:
        """The status, own header lines and body that answer `error`."""
        REQUEST_ID.set(exchange.id)
        method, path, lines = exchange.scope["method"], exchange.scope["path"], _PROBLEM
        if isinstance(error, RequestValidationError):
            document = problem_of(invalid_input({**fault, "loc": fault["loc"][1:]} for fault in error.errors()))
        elif not isinstance(error, HTTPException):
            document = problem_of(error)
        elif (allowed := self._methods_of(path)) and method not in allowed:
            document = problem(405, "method_not_allowed", f"{path} takes {' or '.join(allowed)}, not {method}.")
            lines += b"allow: %b\r\n" % ", ".join(allowed).encode()
        else:
            document = problem(404, "not_found", f"There is no {method} {path}; /docs lists every call.")
        _release_frames(error)
        exchange.code = document["code"]
        REFUSALS.labels(exchange.code).inc()
        return document["status"], lines + _HEADER_LINES.get(document["status"], b""), [orjson.dumps(document)]

    def _methods_of(self, path: str) -> list[str]:
        methods = {operation.method for pattern, operation in self._operations if pattern.match(path)}
        return sorted(methods.union(*(route.methods for route in self._routes if route.path_regex.match(path))))


async def _pass_to_gateway(request: Any, error: Exception) -> Any:
    raise error


def _release_frames(error: BaseException | None) -> None:
    """Free a refused request's data now. It hangs in a cycle through the traceback, and the collector seldom runs."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        error = error.__context__
