"""A server process's connection to the scheduler. It is made on first use, and again after it is lost."""

import importlib.util
import math
import threading
import time
from concurrent.futures import Executor
from contextlib import suppress
from typing import Any

from dppserve.errors import InvalidInputError

_TIMEOUT_SECONDS = 3
_RETRY_SECONDS = 10


class Connection:
    def __init__(self, address: str) -> None:
        if importlib.util.find_spec("distributed") is None:
            raise InvalidInputError("dask_scheduler is set, but Dask is missing. Run pip install '.[dask]'.")
        self._address = address
        self._client: Any = None
        self._failed_at = -math.inf
        self._lock = threading.Lock()

    def executor(self) -> tuple[Executor, int]:
        """The cluster's executor and its number of threads. Raises ConnectionError if it cannot work now."""
        with self._lock:
            if time.monotonic() < self._failed_at + _RETRY_SECONDS:
                raise ConnectionError("the scheduler did not answer a moment ago")
            try:
                if self._client is None or self._client.status == "closed":
                    from distributed import Client  # Importing it takes a second.

                    self._client = Client(self._address, timeout=_TIMEOUT_SECONDS, set_as_default=False)
                n_threads = sum(self._client.nthreads(callback_timeout=_TIMEOUT_SECONDS).values())
            except Exception as error:
                self._failed_at = time.monotonic()
                raise ConnectionError(f"the scheduler does not answer ({type(error).__name__})") from error
            if not n_threads:
                raise ConnectionError("the cluster has no workers")
            return self._client.get_executor(pure=False), n_threads

    def close(self) -> None:
        if self._client is not None:
            with suppress(OSError):
                self._client.close(timeout=_TIMEOUT_SECONDS)
