"""uvicorn's HTTP/1.1, mended for requests that offer an upgrade.

Java's `HttpClient` and `curl --http2` send `Upgrade: h2c` with their first request. httptools then takes the body for
another protocol's bytes, and uvicorn drops it. Here such a request is parsed again without the offer.
"""

import httptools
from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

_LARGEST_COPIED = 64 << 10


class DecliningUpgrades(HttpToolsProtocol):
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
        # CONNECT is an upgrade whatever its headers say.
        if not self.parser.should_upgrade() or (method := self.parser.get_method()) == b"CONNECT":
            return super().on_headers_complete()
        start = b"%b %b HTTP/%b\r\n" % (method, self.url, self.parser.get_http_version().encode())
        lines = (b"%b: %b\r\n" % (name, value) for name, value in self.headers if name != b"upgrade")
        self._plain_head = b"".join([start, *lines, b"\r\n"])

    def on_message_complete(self) -> None:
        if self._plain_head is None:
            super().on_message_complete()


def write_at_once(send: Send, status: int, header_lines: bytes, body: bytes) -> bool:
    """Answer, if this is uvicorn's ordinary case; otherwise return False. The lines must be safe as they are."""
    cycle = getattr(send, "__self__", None)
    if not isinstance(cycle, RequestResponseCycle) or len(body) > _LARGEST_COPIED or cycle.scope["method"] == "HEAD":
        return False
    if not cycle.keep_alive or cycle.disconnected or cycle.waiting_for_100_continue or cycle.flow.write_paused:
        return False
    for header in cycle.default_headers:
        header_lines += b"%b: %b\r\n" % header
    cycle.response_started = cycle.response_complete = True
    cycle.transport.write(b"%b%b\r\n%b" % (STATUS_LINE[status], header_lines, body))
    cycle.message_event.set()
    cycle.on_response()
    return True
