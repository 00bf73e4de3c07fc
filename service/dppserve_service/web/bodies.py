"""Reading request bodies within the limits."""

import asyncio
from typing import NamedTuple

from dppserve_service.base.errors import ClientGoneError, OverloadedError, TooLargeError
from dppserve_service.base.settings import Settings
from dppserve_service.web.exchange import Exchange
from dppserve_service.web.parsing import SMALL_BYTES

_LEAST_CHUNK_BYTES = 4096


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
        declared = int(exchange.headers.get(b"content-length", 0))
        if declared > self._largest:
            raise self._too_large()
        message = await exchange.receive()
        if 0 < declared == len(message.get("body", b"")):
            return Body([message["body"]], declared)
        chunks, size = [b""], 0
        try:
            async with asyncio.timeout(self._seconds):
                while message["type"] != "http.disconnect":
                    chunk = message.get("body", b"")
                    # A sender of tiny chunks must not cost an object each.
                    chunks.append(chunks.pop() + chunk if len(chunks[-1]) < _LEAST_CHUNK_BYTES else chunk)
                    size += len(chunk)
                    if size > self._largest:
                        raise self._too_large()
                    if size > SMALL_BYTES:
                        self._hold(exchange, size)
                    if not message.get("more_body"):
                        return Body(chunks, size)
                    message = await exchange.receive()
        except TimeoutError:
            raise ClientGoneError("The body did not arrive within max_request_seconds.") from None
        raise ClientGoneError("The client left before it had sent the whole body.")

    def release(self, exchange: Exchange) -> None:
        self._total -= self._held.pop(exchange, 0)

    def _hold(self, exchange: Exchange, size: int) -> None:
        self._total += size - self._held.get(exchange, 0)
        self._held[exchange] = size
        if self._total > self._room and len(self._held) > 1:
            raise OverloadedError("Unanswered requests fill their share of memory_budget_bytes. Try again shortly.")

    def _too_large(self) -> TooLargeError:
        return TooLargeError(
            f"The body is larger than {self._largest:,} bytes (max_body_bytes). "
            "Send large data as a file to /v1/datasets/upload, and name it in `dataset`."
        )
