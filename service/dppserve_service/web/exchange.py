"""One request and its answer, as the edge sees them."""

import asyncio
import itertools
import re
import secrets
from time import perf_counter

from starlette.types import Message, Receive, Scope, Send

#: A body up to this size may be parsed on the event loop, and is not counted against the memory budget.
SMALL_BYTES = 256 << 10

_HEADER_LINES = b"%bcontent-length: %d\r\nx-request-id: %b\r\nserver-timing: %btotal;dur=%.3f\r\n"
_PLAIN_ID = re.compile(rb"[\w.:-]{1,128}")
_ID_PREFIX = secrets.token_hex(6).encode()
_numbers = itertools.count(1)


class Exchange:
    """Adds the request id and `Server-Timing` to whatever is sent, and remembers what the log needs."""

    # ASGI's two channels, which a request that is answered at once never gets.
    receive: Receive
    asgi_send: Send

    route = "other"
    status = 0
    code: str | None = None
    #: The seconds and bytes at which the work was priced.
    estimate: tuple[float, float] | None = None
    _stages = b""

    def __init__(self, scope: Scope) -> None:
        self.start = self._mark = perf_counter()
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        offered = self.headers.get(b"x-request-id")
        self.id = offered if offered and _PLAIN_ID.fullmatch(offered) else b"%b-%d" % (_ID_PREFIX, next(_numbers))

    def finish_stage(self, stage: bytes) -> None:
        """Report the time since the last stage as `stage`."""
        now = perf_counter()
        self._stages += b"%b;dur=%.3f, " % (stage, (now - self._mark) * 1000)
        self._mark = now

    def header_lines(self, own_lines: bytes, length: int) -> bytes:
        """An answer's `own_lines`, and those that every answer has."""
        lines = _HEADER_LINES % (own_lines, length, self.id, self._stages, (perf_counter() - self.start) * 1000)
        if self.estimate is None:
            return lines
        return b"%bx-estimate: ms=%.3f, bytes=%d\r\n" % (lines, self.estimate[0] * 1000, self.estimate[1])

    async def send(self, message: Message) -> None:
        """ASGI's `send`, for an answer that FastAPI writes."""
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message.get("headers", ()), *self._headers(b"", 0)[1:]]
        await self.asgi_send(message)

    async def reply(self, status: int, own_lines: bytes, pieces: list[bytes]) -> None:
        """Send `pieces` as the body, no faster than the client reads them."""
        self.status, headers = status, self._headers(own_lines, sum(map(len, pieces)))
        await self.asgi_send({"type": "http.response.start", "status": status, "headers": headers})
        for piece in pieces[:-1]:
            await self.asgi_send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)
        await self.asgi_send({"type": "http.response.body", "body": pieces[-1]})

    def _headers(self, own_lines: bytes, length: int) -> list[list[bytes]]:
        return [line.split(b": ", 1) for line in self.header_lines(own_lines, length).splitlines()]
