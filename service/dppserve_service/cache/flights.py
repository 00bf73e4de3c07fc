"""One builder at a time for each key in this process."""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from dppserve.runtime.blocks import report


@dataclass
class Flight:
    """A value from when its builder starts until it is stored."""

    value: Any = None
    settled: threading.Event = field(default_factory=threading.Event)

    def deliver(self, value: Any) -> None:
        self.value = value
        self.settled.set()


class Flights:
    def __init__(self) -> None:
        self._flights: dict[Hashable, Flight] = {}

    def join(self, key: Hashable) -> Flight:
        """A flight that has delivered its value, or else a new one that the caller must lead and `end`.

        If a leader fails, as on its own deadline, one of those waiting takes over.
        """
        own = Flight()
        while (flight := self._flights.setdefault(key, own)) is not own:
            while not flight.settled.wait(0.1):
                report("waiting for another request", 0, 1)
            if flight.value is not None:
                return flight
        return own

    def end(self, key: Hashable) -> None:
        self._flights.pop(key).settled.set()
