"""The request being served, and how its work keeps from holding up others: by moving, or by short steps."""

from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from itertools import chain
from typing import Literal, TypeVar

from dppserve.runtime import Cost

# Work priced above this is heavy: it has threads of its own, at a lower priority.
QUICK_SECONDS = 0.25
#: The most members of a list that one call into C may go through, since it keeps the GIL meanwhile.
AT_ONCE = 20_000

Member = TypeVar("Member")

REQUEST_ID: ContextVar[bytes] = ContextVar("request_id", default=b"")
#: Where a request's work is, if that is a place that it must not hold up.
PLACE: ContextVar[Literal["event loop", "computing lane"] | None] = ContextVar("place", default=None)


class MustWait(BaseException):
    """Abandons a plan, which starts again in a lane that suits `cost`. Not an `Exception`, so no work catches it."""

    def __init__(self, cost: Cost | None = None, *, for_storage: bool = False) -> None:
        self.cost, self.for_storage = cost or Cost(), for_storage


def on_event_loop() -> bool:
    return PLACE.get() == "event loop"


def leave_event_loop() -> None:
    """Call before slow I/O, a lock or long work that a plan's cost does not foresee. In a thread it does nothing."""
    if on_event_loop():
        raise MustWait


def wait_for_storage() -> None:
    """Call before waiting on the network. A request moves to the storage lane; elsewhere it does nothing."""
    if PLACE.get():
        raise MustWait(for_storage=True)


def slices(values: Sequence[Member]) -> Iterable[Sequence[Member]]:
    if len(values) <= AT_ONCE:
        return [values]
    return (values[start : start + AT_ONCE] for start in range(0, len(values), AT_ONCE))


def paced(values: Sequence[Member]) -> Iterator[Member]:
    """`iter(values)`, but other threads get turns even while C code, such as `list` or `zip`, reads it."""
    return chain.from_iterable(slices(values))
