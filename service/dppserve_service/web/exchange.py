"""One request and its answer, as the edge sees them."""

import asyncio
import itertools
import re
import secrets
from time import perf_counter

from starlette.types import Message, Receive, Scope, Send

from dppserve.runtime import Cost

_HEADER_LINES = b"content-type: %b\r\ncontent-length: %d\r\nx-request-id: %b\r\nserver-timing: %b\r\n"
_PLAIN_ID = re.compile(rb"[\w.:-]{1,128}")
_ID_PREFIX = secrets.token_hex(6).encode()
_numbers = itertools.count(1)


class Exchange:
    """Adds the request id and `Server-Timing` to whatever is sent, and remembers what the log needs."""

    __slots__ = (
        "_mark",
        "_send",
        "_stages",
        "code",
        "estimate",
        "headers",
        "id",
        "receive",
        "route",
        "scope",
        "start",
        "status",
    )

    def __init__(self, scope: Scope) -> None:
        self.start = self._mark = perf_counter()
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        offered = self.headers.get(b"x-request-id")
        self.id = offered if offered and _PLAIN_ID.fullmatch(offered) else b"%b-%d" % (_ID_PREFIX, next(_numbers))
        self.route = "other"
        self.status = 0
        self.code: str | None = None
        self.estimate: Cost | None = None
        self._stages = b""

    def attach(self, receive: Receive, send: Send) -> None:
        self.receive, self._send = receive, send

    def finish_stage(self, stage: bytes) -> None:
        """Report the time since the last stage as `stage`."""
        now = perf_counter()
        self._stages += b"%b;dur=%.3f, " % (stage, (now - self._mark) * 1000)
        self._mark = now

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            own = (b"x-request-id", self.id), (b"server-timing", self._timing())
            message["headers"] = [*message.get("headers", ()), *own]
        await self._send(message)

    def header_lines(self, media_type: bytes, length: int) -> bytes:
        """The headers of an answer that the service itself writes."""
        lines = _HEADER_LINES % (media_type, length, self.id, self._timing())
        if (estimate := self.estimate) is None:
            return lines
        return b"%bx-estimate: ms=%.3f, bytes=%d\r\n" % (lines, estimate.seconds * 1000, estimate.bytes)

    async def reply(self, status: int, media_type: bytes, pieces: list[bytes], *extra: tuple[bytes, bytes]) -> None:
        """Send `pieces` as the body, no faster than the client reads them."""
        self.status = status
        headers = [line.split(b": ", 1) for line in self.header_lines(media_type, sum(map(len, pieces))).splitlines()]
        await self._send({"type": "http.response.start", "status": status, "headers": [*headers, *extra]})
        for piece in pieces[:-1]:
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)
        await self._send({"type": "http.response.body", "body": pieces[-1]})

    def _timing(self) -> bytes:
        return b"%btotal;dur=%.3f" % (self._stages, (perf_counter() - self.start) * 1000)
