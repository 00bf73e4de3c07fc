"""Reading request bodies within the limits: JSON whole, and uploads as a stream."""

import asyncio
import gzip
import io
import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

from dppserve.errors import InvalidInputError
from dppserve.runtime import announce
from dppserve_service.base.errors import ClientGoneError, OverloadedError, TooLargeError, UnsupportedEncodingError
from dppserve_service.base.limits import MIB, Limits
from dppserve_service.base.settings import Settings
from dppserve_service.base.waiting import leave_event_loop
from dppserve_service.ingest.upload import Stream, require_unpacked_size, require_upload_size
from dppserve_service.schemas.parsing import SEND_A_FILE, parsing_cost
from dppserve_service.web import protocol
from dppserve_service.web.exchange import Exchange
from dppserve_service.web.lanes import Memory

GZIP_START = b"\x1f\x8b"  # No JSON starts like this.

_LEAST_CHUNK_BYTES = 4096
_AHEAD_BYTES = 2 * MIB


async def read_body(exchange: Exchange, limits: Limits, memory: Memory) -> list[bytes]:
    """A JSON body's chunks, which `exchange` holds in `memory`. Joining many is no work for the event loop."""
    _is_gzip(exchange)
    _require_body_size(int(exchange.headers.get(b"content-length", 0)), limits)
    chunks, size = [], 0
    async for chunk in _chunks(exchange, protocol.SILENCE_SECONDS, exchange.start + limits.max_request_seconds):
        chunks.append(chunk)
        _require_body_size(size := size + len(chunk), limits)
        if not memory.take(exchange, size):
            raise OverloadedError("Unanswered requests fill their share of memory_budget_bytes. Try again shortly.")
    return chunks


def unpacked(body: bytes, limits: Limits) -> bytes:
    """What a gzipped JSON body holds."""
    leave_event_loop()

    def check(size: int) -> None:
        _require_body_size(size, limits)
        announce("Reading the unpacked body", parsing_cost(size), SEND_A_FILE)

    return b"".join(iter(partial(_Unpacking(io.BytesIO(body), check).read, MIB), b""))


def upload_stream(exchange: Exchange, limits: Settings) -> tuple[Stream, int | None]:
    """An upload as a file for a thread to read, and its length if that is known."""
    if exchange.headers.get(b"content-type", b"").lower().startswith(b"multipart/"):
        raise InvalidInputError("Send the file as the raw body, not as a form: with curl, --data-binary @FILE.")
    length = int(exchange.headers[b"content-length"]) if b"content-length" in exchange.headers else None
    require_upload_size(length or 0, limits)
    file = io.BufferedReader(body := _Arriving(exchange, limits))
    if _is_gzip(exchange):
        return _Unpacking(file, lambda size: require_unpacked_size(size, body.n_received, limits)), None
    return file, length


async def _chunks(exchange: Exchange, patience: float, deadline: float = float("inf")) -> AsyncIterator[bytes]:
    """The body as it comes. Tiny chunks are joined, so that they do not cost an object each."""
    chunk, more = b"", True
    while more:
        try:
            async with asyncio.timeout(min(patience, deadline - perf_counter())):
                message = await exchange.receive()
        except TimeoutError:
            raise ClientGoneError("The body's sender fell silent, or took over max_request_seconds.") from None
        if message["type"] == "http.disconnect":
            raise ClientGoneError("The client left before it had sent the whole body.")
        chunk, more = chunk + message.get("body", b""), message.get("more_body", False)
        if len(chunk) >= _LEAST_CHUNK_BYTES or not more:
            yield chunk
            chunk = b""


class _Arriving(io.RawIOBase):
    """The event loop receives a few megabytes while a thread reads those before, so a slow reader slows the sender."""

    def __init__(self, exchange: Exchange, limits: Settings) -> None:
        self._limits, self.n_received = limits, 0
        self._chunks = self._in_thread(_chunks(exchange, limits.max_request_seconds), asyncio.get_running_loop())
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (n_read := self._chunk.readinto(buffer)) and (chunk := next(self._chunks, None)) is not None:
            self._chunk = io.BytesIO(chunk)
        return n_read

    def _in_thread(self, chunks: AsyncIterator[bytes], loop: asyncio.AbstractEventLoop) -> Iterator[bytes]:
        async def receive_some() -> list[bytes]:
            some, enough = [], self.n_received + _AHEAD_BYTES
            while self.n_received < enough and (chunk := await anext(chunks, None)) is not None:
                some.append(chunk)
                self.n_received += len(chunk)
                require_upload_size(self.n_received, self._limits)
            return some

        coming = asyncio.run_coroutine_threadsafe(receive_some(), loop)
        while received := coming.result():
            coming = asyncio.run_coroutine_threadsafe(receive_some(), loop)
            yield from received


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


def _is_gzip(exchange: Exchange) -> bool:
    """Whether the `Content-Encoding` is gzip, or else none. Any other is refused."""
    encoding = exchange.headers.get(b"content-encoding", b"").decode("latin-1").lower()
    if encoding not in ("", "identity", "gzip", "x-gzip"):
        raise UnsupportedEncodingError(f"Content-Encoding is {encoding!r}. Send the body as it is, or gzipped.")
    return "gzip" in encoding


def _require_body_size(size: int, limits: Limits) -> None:
    if size > limits.max_body_bytes:
        raise TooLargeError(f"The body is larger than {limits.max_body_bytes:,} bytes (max_body_bytes). {SEND_A_FILE}")
