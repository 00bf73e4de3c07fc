"""Reading request bodies within the limits: JSON whole, and uploads as a stream."""

import asyncio
import gzip
import io
import zlib
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.types import Message

from dppserve.errors import InvalidInputError
from dppserve.runtime import announce
from dppserve_service.base.errors import ClientGoneError, OverloadedError, TooLargeError, UnsupportedEncodingError
from dppserve_service.base.limits import MIB, Limits
from dppserve_service.base.settings import Settings
from dppserve_service.base.waiting import leave_event_loop
from dppserve_service.ingest.upload import Stream, require_unpacked_size, require_upload_size
from dppserve_service.web import protocol
from dppserve_service.web.exchange import Exchange
from dppserve_service.web.parsing import SEND_A_FILE, SMALL_BYTES, parsing_cost

_LEAST_CHUNK_BYTES = 4096
_PIECE_BYTES = 2 * MIB


class Body(NamedTuple):
    """The chunks as they came. Whoever parses them joins them, which for a large body is not the event loop."""

    chunks: list[bytes]
    size: int


class Bodies:
    """Large bodies of unanswered requests may together take a quarter of the memory budget; queues bound the rest."""

    def __init__(self, settings: Settings) -> None:
        self._largest, self._seconds = settings.max_body_bytes, settings.max_request_seconds
        self._room = settings.memory_budget_bytes // 4
        self._held: dict[Exchange, int] = {}
        self._total = 0

    async def read(self, exchange: Exchange) -> Body:
        """The whole body. A large one counts until `release`."""
        _is_gzip(exchange.headers.get(b"content-encoding", b"").decode("latin-1"))
        declared = int(exchange.headers.get(b"content-length", 0))
        if declared > self._largest:
            raise _too_large(self._largest)
        chunks, size = [b""], 0
        try:
            async with asyncio.timeout(self._seconds):
                while (message := await _unless_silent(exchange))["type"] != "http.disconnect":
                    chunk = message.get("body", b"")
                    # A sender of tiny chunks must not cost an object each.
                    chunks.append(chunks.pop() + chunk if len(chunks[-1]) < _LEAST_CHUNK_BYTES else chunk)
                    size += len(chunk)
                    if size > self._largest:
                        raise _too_large(self._largest)
                    if size > SMALL_BYTES:
                        self._hold(exchange, size)
                    if not message.get("more_body"):
                        return Body(chunks, size)
        except TimeoutError:
            raise ClientGoneError(
                "The body did not arrive within max_request_seconds, or its sender fell silent."
            ) from None
        raise ClientGoneError("The client left before it had sent the whole body.")

    def release(self, exchange: Exchange) -> None:
        self._total -= self._held.pop(exchange, 0)

    def _hold(self, exchange: Exchange, size: int) -> None:
        self._total += size - self._held.get(exchange, 0)
        self._held[exchange] = size
        if self._total > self._room and len(self._held) > 1:
            raise OverloadedError("Unanswered requests fill their share of memory_budget_bytes. Try again shortly.")


async def _unless_silent(exchange: Exchange) -> Message:
    async with asyncio.timeout(protocol.SILENCE_SECONDS):
        return await exchange.receive()


def unpacked(body: bytes, largest: int) -> bytes:
    """`body`, unpacked if it is gzipped. Its first bytes tell, since no JSON starts like them."""
    if not body.startswith(b"\x1f\x8b"):
        return body
    leave_event_loop()

    def check(size: int) -> None:
        if size > largest:
            raise _too_large(largest)
        announce("Reading the unpacked body", parsing_cost(size), SEND_A_FILE)

    return b"".join(iter(partial(_Unpacking(io.BytesIO(body), check).read, MIB), b""))


class _Unpacking:
    """Reads what a gzipped stream holds. `check` is told how many bytes have come out so far."""

    def __init__(self, packed: Any, check: Callable[[int], None]) -> None:
        self._file, self._check = gzip.GzipFile(fileobj=packed, mode="rb"), check

    def read(self, size: int, /) -> bytes:
        try:
            piece = self._file.read(size)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InvalidInputError(f"The gzipped body is damaged or cut short: {error}.") from None
        self._check(self._file.tell())
        return piece

    read1 = read


def _is_gzip(encoding: str) -> bool:
    """Whether a `Content-Encoding` is gzip, or else none. Any other is refused."""
    if encoding.lower() not in ("", "identity", "gzip", "x-gzip"):
        raise UnsupportedEncodingError(f"Content-Encoding is {encoding!r}. Send the body as it is, or gzipped.")
    return "gzip" in encoding.lower()


def _too_large(largest: int) -> TooLargeError:
    return TooLargeError(f"The body is larger than {largest:,} bytes (max_body_bytes). {SEND_A_FILE}")


class BodyStream:
    """A body as a blocking file, for a thread that reads it while the event loop receives what comes next.

    It holds at most three pieces of the body, so a slow reader slows the sender.
    """

    def __init__(self, request: Request, limits: Limits) -> None:
        self.length = int(request.headers["content-length"]) if "content-length" in request.headers else None
        self._request, self._limits = request, limits
        self._loop = asyncio.get_running_loop()
        self._pieces: asyncio.Queue[list[bytes] | Exception] = asyncio.Queue(1)
        self._chunks: deque[memoryview] = deque()
        self._ended = False
        self.n_received = 0

    def read(self, size: int, /) -> bytes:
        """`size` bytes; fewer only at the end. Not for the event loop's thread."""
        parts = []
        while size and (part := self.read1(size)):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)

    def read1(self, size: int, /) -> memoryview:
        """Up to `size` bytes, without a copy; none only at the end."""
        if not self._chunks and not self._ended:
            piece = asyncio.run_coroutine_threadsafe(self._pieces.get(), self._loop).result()
            if isinstance(piece, Exception):
                raise piece
            self._chunks, self._ended = deque(memoryview(chunk) for chunk in piece), not piece
        chunk = self._chunks.popleft() if self._chunks else memoryview(b"")
        if len(chunk) > size:
            self._chunks.appendleft(chunk[size:])
        return chunk[:size]

    async def receive(self) -> None:
        """Queue the body's pieces, then an empty one; or the error that stopped it."""
        chunks = self._request.stream()
        try:
            while piece := await self._next_piece(chunks):
                self.n_received += sum(map(len, piece))
                require_upload_size(self.n_received, self._limits)
                await self._pieces.put(piece)
            await self._pieces.put([])
        except Exception as error:
            await self._pieces.put(error)

    def abandon(self) -> None:
        """Release a reader that still waits."""
        if not self._pieces.empty():
            self._pieces.get_nowait()
        self._pieces.put_nowait(ClientGoneError("The upload was cut off."))

    async def _next_piece(self, chunks: AsyncIterator[bytes]) -> list[bytes]:
        parts, size = [], 0
        try:
            async with asyncio.timeout(self._limits.max_request_seconds):
                while size < _PIECE_BYTES and (chunk := await anext(chunks, None)) is not None:
                    parts.append(chunk)
                    size += len(chunk)
        except TimeoutError:
            raise ClientGoneError("The upload stalled for longer than max_request_seconds.") from None
        return [part for part in parts if part]


@asynccontextmanager
async def body_stream(request: Request, limits: Settings) -> AsyncIterator[tuple[Stream, int | None]]:
    """An upload's file, being received during the `with` block, and its length if that is known."""
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise InvalidInputError("Send the file as the raw body, not as a form: with curl, --data-binary @FILE.")
    packed = _is_gzip(request.headers.get("content-encoding", ""))
    body = BodyStream(request, limits)
    require_upload_size(body.length or 0, limits)
    receiving = asyncio.create_task(body.receive())
    try:
        if packed:
            yield _Unpacking(body, lambda size: require_unpacked_size(size, body.n_received, limits)), None
        else:
            yield body, body.length
    finally:
        receiving.cancel()
        body.abandon()
