"""uvicorn's HTTP/1.1 connection, with what it lacks."""

import asyncio
import math
import resource
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

# How long a client may take over a request's headers, or leave its answer unread.
SILENCE_SECONDS = 20.0

_CHECK_SECONDS = 2.0


class _Impatient(HttpToolsProtocol):
    """Drops a client that sends nothing or reads nothing. uvicorn's only timeout starts after a first answer."""

    _expecting = True  # A request, or the rest of one, is due.
    _unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state["server"] = self.server_state  # For /readyz.
        self._since = self.loop.time()
        self._check()
        # Idle connections must leave file descriptors for the data folder.
        if len(self.connections) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4 > 0:
            idle = [each for each in self.connections if isinstance(each, _Impatient) and each._is_idle()]
            if others := [each for each in idle if each is not self and not each.transport.is_closing()]:
                min(others, key=lambda each: (not each._expecting, each._since)).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self._expecting, self._since = True, self.loop.time()
        super().on_message_begin()

    def on_response_complete(self) -> None:
        self._since = self.loop.time()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def shutdown(self) -> None:
        """A client that has just connected gets a moment to send its request, since a proxy may not retry it."""
        if self._expecting and self._is_idle():
            self.retire(within=0)
            self.loop.call_later(1, super().shutdown)
        else:
            super().shutdown()

    def _is_idle(self) -> bool:
        return (self.cycle is None or self.cycle.response_complete) and not self.transport.get_write_buffer_size()

    def _check(self) -> None:
        now, unsent = self.loop.time(), self.transport.get_write_buffer_size()
        if unsent != self._unsent or not (unsent or self._is_idle()):
            self._unsent, self._since = unsent, now
        left = self._since + (SILENCE_SECONDS if unsent or self._expecting else self.timeout_keep_alive) - now
        self._timer = self.loop.call_later(min(left, _CHECK_SECONDS, self.timeout_keep_alive), self._check)
        if left <= 0:
            self.transport.abort()


class Connection(_Impatient):
    """Offers a small request to the gateway as soon as it is whole, and writes the answer in one piece.

    ASGI's task, events and messages would take as long as re-ranking does. A request that the gateway does not answer
    at once is given to uvicorn as if it had just arrived.

    It also declines upgrades. Java's `HttpClient` and `curl --http2` send `Upgrade: h2c` with their first request.
    httptools then takes the body for another protocol's bytes, so such a request is parsed again without the offer.
    """

    app: Any
    scope: Any
    _held: Any = None  # The `Call` of a request that uvicorn has not been told of.
    _plain_head: bytes | None = None

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        pieces: list[bytes | memoryview] = [data]
        while pieces:
            try:
                self.parser.feed_data(piece := pieces.pop())
            except httptools.HttpParserError:
                return self.send_400_response("Invalid HTTP request received.")
            except httptools.HttpParserUpgrade as offer:
                if self._plain_head is not None:
                    pieces += [memoryview(piece)[offer.args[0] :], self._plain_head]
                    self._plain_head = None
                    self.parser = httptools.HttpRequestParser(self)
                    self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own has it.

    def on_headers_complete(self) -> None:
        parser, method = self.parser, self.parser.get_method()
        if parser.should_upgrade() and method != b"CONNECT":  # That is an upgrade whatever its headers say.
            start = b"%b %b HTTP/%b\r\n" % (method, self.url, parser.get_http_version().encode())
            lines = (b"%b: %b\r\n" % (name, value) for name, value in self.headers if name != b"upgrade")
            self._plain_head = b"".join([start, *lines, b"\r\n"])
            return
        is_plain = method == b"POST" and parser.get_http_version() == "1.1" and parser.should_keep_alive()
        if is_plain and (self.cycle is None or self.cycle.response_complete) and not self.expect_100_continue:
            self._held = self.app.begin(self.url, self.scope)
        if self._held is None:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._held is None:
            return super().on_body(body)
        self._held.chunks.append(body)
        self._since = self.loop.time()

    def on_message_complete(self) -> None:
        if self._plain_head is not None:
            return
        call, self._held, self._expecting = self._held, None, False
        if call is not None:
            may_write = self.deadline == math.inf and not self.flow.write_paused
            if may_write and self.app.answer_at_once(call, self._write_answer):
                return
            self.scope["call"] = call
            super().on_headers_complete()
        super().on_message_complete()

    def _write_answer(self, status: int, header_lines: bytes, body: bytes) -> None:
        for header in self.server_state.default_headers:
            header_lines += b"%b: %b\r\n" % header
        self.transport.write(b"%b%b\r\n%b" % (STATUS_LINE[status], header_lines, body))
