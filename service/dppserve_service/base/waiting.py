"""The request being served, and how its work leaves a place that does not suit it, such as the event loop."""

import asyncio
from contextvars import ContextVar

from dppserve.runtime import Cost

# Work priced above this is heavy: it has threads of its own, at a lower priority.
QUICK_SECONDS = 0.25

REQUEST_ID: ContextVar[bytes] = ContextVar("request_id", default=b"")
# Whether this work is on the event loop, or in a lane whose few threads are meant for computing.
COMPUTES_ONLY = ContextVar("computes_only", default=False)


class MustWait(BaseException):
    """Abandons a plan, which starts again in a lane that suits `cost`. Not an `Exception`, so no work catches it."""

    def __init__(self, cost: Cost | None = None, *, for_storage: bool = False) -> None:
        self.cost, self.for_storage = cost or Cost(), for_storage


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


def wait_for_storage() -> None:
    """Call before waiting on the network. A request moves to the storage lane; elsewhere it does nothing."""
    if COMPUTES_ONLY.get():
        raise MustWait(for_storage=True)
