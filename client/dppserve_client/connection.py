"""Requests, retries and jobs, written once as coroutines.

In a `Connection` every step blocks, so its coroutines never suspend and `run` needs no event loop.
`AsyncConnection` awaits the same steps.
"""

import asyncio
import os
import random
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import IO, Any
from urllib.parse import quote

import httpx
import orjson

from dppserve_client.errors import ConflictError, InvalidRequestError, ServiceError, error_of

#: Hears the stage of long work, and how much of its total is done.
Progress = Callable[[str, int, int], None]

_CHUNK_BYTES = 1 << 20
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class Connection:
    http_class: type = httpx.Client

    def __init__(self, retry_seconds: float, progress: Progress | None, httpx_options: dict[str, Any]) -> None:
        self.http, self._retry_seconds, self._progress = self.http_class(**httpx_options), retry_seconds, progress

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """What a client's method returns."""
        try:
            coroutine.send(None)
        except StopIteration as end:
            return end.value

    async def work(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that may be too slow for an event loop."""
        return function(*arguments)

    async def _pause(self, seconds: float) -> None:
        time.sleep(seconds)

    async def _send(self, method: str, path: str, content: Any, **options: Any) -> httpx.Response:
        return self.http.request(method, path, content=content, **options)

    async def ask(
        self, method: str, path: str, body: bytes | IO[bytes] | None = None, params: Mapping[str, Any] | None = None
    ) -> Any:
        """The answer to a request with JSON or a file. It is sent again as `Retry-After` asks, for `retry_seconds`."""
        deadline = time.monotonic() + self._retry_seconds
        while True:
            content: Any = body
            headers = {"Content-Type": "application/json"} if body else {}
            if not isinstance(body, bytes | None):
                headers = {"Content-Type": "application/octet-stream", "Content-Length": str(body.seek(0, os.SEEK_END))}
                content = self._chunks(body, body.tell())
            reply = await self._send(method, path, content, params=params, headers=headers)
            if reply.is_success:
                with suppress(orjson.JSONDecodeError):
                    return None if reply.status_code == 204 else orjson.loads(reply.content)
            if (pause := _asked_pause(reply)) is None or time.monotonic() + pause > deadline:
                raise error_of(_problem_in(reply))
            # Clients that were turned away together should not all come back together.
            await self._pause(pause + random.uniform(0.05, 0.25))

    async def compute(self, path: str, body: bytes) -> Any:
        """A call's answer, by a job if it needs one. The caller never learns of that, so an interruption cancels it."""
        try:
            return await self.ask("POST", path, body)
        except InvalidRequestError as error:
            if error.code != "needs_job":
                raise
        job_id = await self.submit(path, body)
        try:
            return await self.wait(job_id, None)
        except (KeyboardInterrupt, asyncio.CancelledError):
            with suppress(ServiceError, httpx.TransportError):
                await self.ask("DELETE", f"/v1/jobs/{job_id}")
            raise

    async def submit(self, path: str, body: bytes) -> str:
        return (await self.ask("POST", "/v1/jobs" + path.removeprefix("/v1"), body))["id"]

    async def wait(self, job_id: str, timeout: float | None) -> dict[str, Any]:
        start, pause = time.monotonic(), _FIRST_PAUSE
        while (job := await self.ask("GET", f"/v1/jobs/{segment(job_id)}"))["status"] != "succeeded":
            if job["status"] == "failed":
                raise error_of(job["error"])
            if job["status"] == "cancelled":
                raise ConflictError(409, "cancelled", f"Job {job_id} was cancelled.")
            if self._progress and (seen := job["progress"]):
                self._progress(seen["stage"], seen["done"], seen["total"])
            if (left := _LONGEST_PAUSE if timeout is None else start + timeout - time.monotonic()) <= 0:
                raise TimeoutError(f"Job {job_id} is still {job['status']} after {timeout:g} seconds.")
            await self._pause(min(pause, left))
            pause = min(1.5 * pause, _LONGEST_PAUSE)
        return job["result"]

    def _chunks(self, file: IO[bytes], total: int) -> Iterator[bytes]:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
            if self._progress:
                self._progress("uploading", file.tell(), total)


class AsyncConnection(Connection):
    http_class = httpx.AsyncClient

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return coroutine

    async def work(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await asyncio.to_thread(function, *arguments)

    async def _pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _send(self, method: str, path: str, content: Any, **options: Any) -> httpx.Response:
        async def stream() -> AsyncIterator[bytes]:
            while chunk := await self.work(next, content, b""):
                yield chunk

        return await self.http.request(
            method, path, content=stream() if isinstance(content, Iterator) else content, **options
        )


def segment(text: str) -> str:
    """`text` as one part of a path, whatever it holds."""
    return quote(text, safe="").replace(".", "%2E") if text else "%20"


def _asked_pause(reply: httpx.Response) -> float | None:
    """Only a call that was turned away is safe to send again. A proxy may give a date in place of seconds."""
    if reply.status_code in (429, 503):
        if (asked := reply.headers.get("Retry-After", "")).isdecimal():
            return float(asked)
        with suppress(ValueError):
            return max(0.0, parsedate_to_datetime(asked).timestamp() - time.time())
    return None


def _problem_in(reply: httpx.Response) -> dict[str, Any]:
    with suppress(orjson.JSONDecodeError, KeyError, TypeError):
        problem = orjson.loads(reply.content)
        return {name: problem[name] for name in ("status", "code", "detail")}
    detail = f"The answer to {reply.request.url.path} does not come from dppserve: {reply.text[:200]!r}"
    return {"status": reply.status_code, "code": "foreign_answer", "detail": detail}
