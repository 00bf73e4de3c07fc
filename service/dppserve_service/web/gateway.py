"""The ASGI entry point. Operations go straight to the dispatcher; FastAPI serves the other routes and the schema."""

import re
import traceback
from collections.abc import Callable
from typing import Any

import orjson
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import compile_path
from starlette.types import Receive, Scope, Send

from dppserve_service.base.errors import (
    MEDIA_TYPE,
    ClientGoneError,
    OverloadedError,
    invalid_input,
    problem,
    problem_of,
)
from dppserve_service.base.metrics import REFUSALS
from dppserve_service.base.settings import Settings
from dppserve_service.base.waiting import REQUEST_ID
from dppserve_service.operations.table import JOB_SUBMISSIONS, OPERATIONS, Operation
from dppserve_service.web.access import Access
from dppserve_service.web.exchange import Exchange
from dppserve_service.web.parsing import SMALL_BYTES

_HEADERS = {
    400: [(b"connection", b"close")],
    401: [(b"www-authenticate", b"Bearer")],
    429: [(b"retry-after", b"1")],
    503: [(b"retry-after", b"1")],
}


class Gateway:
    """`api`'s lifespan must put a `dispatcher` and `telemetry` in its state. `routes` are those that it serves."""

    def __init__(self, api: FastAPI, routes: list[Any], settings: Settings) -> None:
        self.api = api
        self._settings = settings
        self._access = Access(settings)
        operations = [*OPERATIONS, *JOB_SUBMISSIONS]
        self._fixed = {(each.method, each.path): each for each in operations if "{" not in each.path}
        self._templated = [(compile_path(each.path)[0], each) for each in operations if "{" in each.path]
        self._methods: list[tuple[re.Pattern[str], set[str]]] = [
            *((compile_path(each.path)[0], {each.method}) for each in operations),
            *((route.path_regex, route.methods) for route in routes if hasattr(route, "methods")),
        ]
        self._direct = {
            (each.method.encode(), each.path.encode()): each for each in self._fixed.values() if not each.writes
        }
        self._largest_direct = min(SMALL_BYTES, settings.max_body_bytes)
        self._writes_in_progress = 0
        for kind in (Exception, HTTPException, RequestValidationError):
            api.add_exception_handler(kind, _pass_to_gateway)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.api(scope, receive, send)
        state = scope["state"]
        exchange, begun = scope.pop("begun", None) or (Exchange(scope), None)
        exchange.attach(receive, send)
        REQUEST_ID.set(exchange.id)
        try:
            operation, parameters = self._find(scope["method"], scope["path"])
            if operation is None:
                state["telemetry"].catch_up()  # So that /metrics is up to date.
                await self._delegate(exchange)
            else:
                exchange.route = operation.path
                if isinstance(begun, Exception):
                    raise begun
                self._access.check(exchange, operation.writes)
                await state["dispatcher"].answer(exchange, operation, parameters, begun)
        except Exception as error:
            if exchange.status:
                raise
            await self._refuse(exchange, error)
            _release_frames(error)
        finally:
            state["telemetry"].record(exchange)

    def begin(self, method: bytes, url: bytes, scope: Scope) -> Exchange | None:
        """The exchange of a request whose headers have come, if it is one to give to `answer_at_once`."""
        if (operation := self._direct.get((method, url))) is None:
            return None
        exchange = Exchange(scope)
        length = int(exchange.headers.get(b"content-length", 0))
        if not 0 < length <= self._largest_direct or b"content-encoding" in exchange.headers:
            return None
        scope["method"], scope["operation"] = operation.method, operation
        scope["path"] = exchange.route = operation.path
        return exchange

    def answer_at_once(self, exchange: Exchange, body: bytes, write: Callable[[bytes, bytes], None]) -> bool:
        """Answer by `write(header_lines, body)`, or leave what has been done in the scope, for `__call__`."""
        scope = exchange.scope
        try:
            self._access.check(exchange, False)
            begun = scope["state"]["dispatcher"].answer_at_once(exchange, scope["operation"], body, write)
        except Exception as error:
            begun = error
        if begun is None:
            scope["state"]["telemetry"].record(exchange)
        else:
            scope["begun"] = exchange, begun
        return begun is None

    def _find(self, method: str, path: str) -> tuple[Operation | None, dict[str, str]]:
        if (operation := self._fixed.get((method, path))) is not None:
            return operation, {}
        for pattern, operation in self._templated:
            if method == operation.method and (match := pattern.fullmatch(path)):
                return operation, match.groupdict()
        return None, {}

    async def _delegate(self, exchange: Exchange) -> None:
        scope = exchange.scope
        writes = scope["method"] not in ("GET", "HEAD", "OPTIONS")
        self._access.check(exchange, writes)
        if writes and self._writes_in_progress > self._settings.max_heavy_queue:
            raise OverloadedError("Too many uploads and deletions are under way (max_heavy_queue). Try again shortly.")
        self._writes_in_progress += writes
        try:
            await self.api(scope, exchange.receive, exchange.send)
        finally:
            self._writes_in_progress -= writes
            exchange.route = getattr(scope.get("route"), "path", "other")

    async def _refuse(self, exchange: Exchange, error: Exception) -> None:
        headers = []
        if isinstance(error, RequestValidationError):
            document = problem_of(invalid_input({**fault, "loc": fault["loc"][1:]} for fault in error.errors()))
        elif isinstance(error, ClientDisconnect):
            document = problem_of(ClientGoneError("The client left before it had sent the whole body."))
        elif isinstance(error, HTTPException):
            method, path = exchange.scope["method"], exchange.scope["path"]
            allowed = sorted({each for pattern, methods in self._methods if pattern.match(path) for each in methods})
            if allowed and method not in allowed:
                document = problem(405, "method_not_allowed", f"{path} takes {' or '.join(allowed)}, not {method}.")
                headers.append((b"allow", ", ".join(allowed).encode()))
            else:
                document = problem(404, "not_found", f"There is no {method} {path}; /docs lists every call.")
        else:
            document = problem_of(error)
        exchange.code, status = document["code"], document["status"]
        REFUSALS.labels(exchange.code).inc()
        await exchange.reply(status, MEDIA_TYPE.encode(), [orjson.dumps(document)], *headers, *_HEADERS.get(status, ()))


async def _pass_to_gateway(request: Request, error: Exception) -> Any:
    raise error


def _release_frames(error: BaseException | None) -> None:
    """Free a refused request's data now. It hangs in a cycle through the traceback, and the collector seldom runs."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        error = error.__context__
