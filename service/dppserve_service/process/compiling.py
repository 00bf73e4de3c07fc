"""What a starting server does on finding that its loops are not compiled yet."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numba.core.event as events

logger = logging.getLogger("dppserve")


@contextmanager
def compiling_in_turn(lock_file: Path) -> Iterator[None]:
    """From the first loop that Numba has to compile in the `with` block, say so and keep other workers waiting.

    They then load this one's results. Numba's cache has no lock against two writers.
    """

    class Listener(events.Listener):
        started = False

        def on_start(self, event: Any) -> None:
            if not self.started:
                self.started = True
                logger.info("Compiling the numerical code, once for this install. Requests wait for about a minute.")
                with suppress(OSError):
                    held.callback(os.close, descriptor := os.open(lock_file, os.O_RDWR | os.O_CREAT, 0o666))
                    fcntl.flock(descriptor, fcntl.LOCK_EX)

        def on_end(self, event: Any) -> None: ...

    with ExitStack() as held, events.install_listener("numba:compile", Listener()):
        yield
