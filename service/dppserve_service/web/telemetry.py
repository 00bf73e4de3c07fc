"""JSON log lines on standard error, and each request's latency."""

import asyncio
import logging
import os
import threading
import time
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache

import orjson

from dppserve_service.base.metrics import LATENCY
from dppserve_service.base.waiting import REQUEST_ID
from dppserve_service.web.exchange import Exchange

_MOST_UNWRITTEN_LINES = 20_000
_BATCH_SECONDS = 0.05
_FLUSH_SECONDS = 0.1
# A write to a pipe is whole only up to this size, and workers share one.
_ATOMIC_BYTES = 4096
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "message": _valid_text(record.getMessage()),
        }
        if request_id := REQUEST_ID.get():
            line["request_id"] = request_id.decode()
        if record.exc_info:
            line["traceback"] = _valid_text(self.formatException(record.exc_info))
        return orjson.dumps(line).decode()


class Telemetry:
    """Request lines are written by a thread, so a slow reader of the log delays no answer."""

    def __init__(self, access_log: bool) -> None:
        self._access_log, self._latency = access_log, cache(LATENCY.labels)
        self._answered: list[tuple[Exchange, float]] = []
        self._lines: deque[bytes] = deque()
        self._dropped, self._closed = 0, threading.Event()
        self._writer = threading.Thread(target=self._write, name="log-writer", daemon=True)
        self._writer.start()

    def record(self, exchange: Exchange) -> None:
        """Note an answered request. Counting and logging cost much less in batches."""
        if not self._answered:
            asyncio.get_running_loop().call_later(_BATCH_SECONDS, self.catch_up)
        self._answered.append((exchange, time.perf_counter()))

    def catch_up(self) -> None:
        """Count and log the requests noted so far."""
        answered, self._answered = self._answered, []
        epoch = time.time() - time.perf_counter()
        for exchange, end in answered:
            method, seconds = exchange.scope["method"], end - exchange.start
            self._latency(method if method in _METHODS else "other", exchange.route, exchange.status).observe(seconds)
            if len(self._lines) >= _MOST_UNWRITTEN_LINES:
                self._dropped += 1
            elif self._access_log:
                self._lines.append(_request_line(exchange, epoch + end, seconds))

    def close(self) -> None:
        self.catch_up()
        self._closed.set()
        self._writer.join(1)

    def _write(self) -> None:
        while not self._closed.wait(_FLUSH_SECONDS) or self._lines:
            while self._lines:
                batch = self._lines.popleft()
                while self._lines and len(batch) + len(self._lines[0]) <= _ATOMIC_BYTES:
                    batch += self._lines.popleft()
                with suppress(OSError):
                    os.write(2, batch)
            if self._dropped:
                lost, self._dropped = self._dropped, 0
                logging.getLogger("dppserve").warning("The log was not read in time; %d request lines are lost.", lost)


def _request_line(exchange: Exchange, when: float, seconds: float) -> bytes:
    line = {
        "time": datetime.fromtimestamp(when, UTC),
        "level": "info",
        "request_id": exchange.id.decode(),
        "method": exchange.scope["method"],
        "path": exchange.scope["path"][:200],
        "status": exchange.status,
        "ms": int(seconds * 1e6) / 1000,
    }
    if exchange.code:
        line["code"] = exchange.code
    return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)


def _valid_text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
