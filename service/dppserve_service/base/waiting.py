"""Quick plans run on the event loop, which must never wait. Code that is about to wait says so here."""

import asyncio


class MustWait(BaseException):
    """Abandons a plan on the event loop; it starts again in a thread. Not an `Exception`, so nothing catches it."""


def on_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def leave_event_loop() -> None:
    """Call before slow I/O, a lock or long work that a plan's cost does not foresee. In a thread it does nothing."""
    if on_event_loop():
        raise MustWait
