"""A request body as a blocking file, for a thread that reads it while the event loop receives what comes next."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from dppserve.errors import InvalidInputError
from dppserve_service.base.errors import ClientGoneError
from dppserve_service.base.limits import MIB, Limits
from dppserve_service.ingest.upload import require_upload_size

_PIECE_BYTES = 2 * MIB


class BodyStream:
    """Holds at most three pieces of the body, so a slow reader slows the sender."""

    def __init__(self, request: Request, limits: Limits) -> None:
        self.length = int(request.headers["content-length"]) if "content-length" in request.headers else None
        self._request, self._limits = request, limits
        self._loop = asyncio.get_running_loop()
        self._pieces: asyncio.Queue[list[bytes] | Exception] = asyncio.Queue(1)
        self._chunks: deque[memoryview] = deque()
        self._ended = False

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
        chunks, n_bytes = self._request.stream(), 0
        try:
            while piece := await self._next_piece(chunks):
                require_upload_size(n_bytes := n_bytes + sum(map(len, piece)), self._limits)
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
async def body_stream(request: Request, limits: Limits) -> AsyncIterator[BodyStream]:
    """The body of an upload, being received for the length of the `with` block."""
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        raise InvalidInputError("Send the file as the raw body, not as a form: with curl, --data-binary @FILE.")
    body = BodyStream(request, limits)
    require_upload_size(body.length or 0, limits)
    receiving = asyncio.create_task(body.receive())
    try:
        yield body
    finally:
        receiving.cancel()
        body.abandon()
