"""Caps: at most so many items with one value of an attribute, in the answer or in any run of places."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Indices, as_indices
from dppserve.runtime.compiled import inlined_strictly

_BEYOND_ANY_LIST = 2**62


class Labels(NamedTuple):
    """Item i has the values `codes[offsets[i] : offsets[i + 1]]`: whole numbers from 0, none of them twice."""

    offsets: Indices
    codes: Indices

    @classmethod
    def of(cls, values: Iterable[object]) -> "Labels":
        """From one value an item, or a list, tuple or set of them. None stands for no value."""
        numbers: dict[Hashable, int] = {}
        offsets: list[int] = [0]
        codes: list[int] = []
        for value in values:
            several = value if isinstance(value, list | tuple | set | frozenset | np.ndarray) else [value]
            codes += {numbers.setdefault(one, len(numbers)) for one in several if one is not None}
            offsets.append(len(codes))
        return cls(np.array(offsets, np.int64), np.array(codes, np.int64))


@dataclass(frozen=True)
class Cap:
    """At most `max` items with one value: in the answer, or in any `window` places in a row, shown ones included.

    `labels` is what `Labels.of` takes, or what it returns.
    """

    labels: Labels | Iterable[object]
    max: int
    window: int | None = None


class Quotas(NamedTuple):
    """Caps as the compiled loop reads them. `room` says how many more items each value may have; 0 is no window."""

    offsets: Indices
    codes: Indices
    windows: Indices
    room: Indices


def quotas_of(caps: Sequence[Cap], n_items: int) -> Quotas:
    """All caps in one numbering of their values."""
    offsets, windows = np.empty((len(caps), n_items + 1), np.int64), np.zeros(len(caps), np.int64)
    codes, room = np.empty(0, np.int64), np.empty(0, np.int64)
    for number, cap in enumerate(caps):
        labels = cap.labels if isinstance(cap.labels, Labels) else Labels.of(cap.labels)
        if len(labels.offsets) != n_items + 1:
            raise InvalidInputError(
                f"caps[{number}] has labels for {len(labels.offsets) - 1} items, but there are {n_items}."
            )
        as_indices(labels.offsets, f"caps[{number}].labels.offsets", len(labels.codes) + 1)
        as_indices(labels.codes, f"caps[{number}].labels.codes", _BEYOND_ANY_LIST)
        if cap.max < 0 or (cap.window is not None and cap.window < 1):
            raise InvalidInputError(f"caps[{number}] needs a max of 0 or more, and a window of 1 or more if any.")
        offsets[number], windows[number] = labels.offsets + len(codes), min(cap.window or 0, _BEYOND_ANY_LIST)
        codes = np.concatenate([codes, labels.codes + len(room)])
        room = np.concatenate([room, np.full(labels.codes.max(initial=-1) + 1, min(cap.max, _BEYOND_ANY_LIST))])
    return Quotas(offsets, codes, windows, room)


@inlined_strictly
def has_room(quotas: Quotas, item: int) -> bool:
    """Whether every cap lets the item take the next place."""
    for cap in range(len(quotas.windows)):
        for k in range(quotas.offsets[cap, item], quotas.offsets[cap, item + 1]):
            if quotas.room[quotas.codes[k]] <= 0:
                return False
    return True


@inlined_strictly
def count_place(quotas: Quotas, sequence: Indices, place: int, in_answer: bool) -> None:
    """Count the item at `place`, and stop counting those that share no window with the next place."""
    for cap in range(len(quotas.windows)):
        window = quotas.windows[cap]
        if window or in_answer:
            _change_room(quotas, cap, sequence[place], -1)
        if 0 < window <= place + 1:
            _change_room(quotas, cap, sequence[place + 1 - window], 1)


@inlined_strictly
def _change_room(quotas: Quotas, cap: int, item: int, change: int) -> None:
    if item >= 0:
        for k in range(quotas.offsets[cap, item], quotas.offsets[cap, item + 1]):
            quotas.room[quotas.codes[k]] += change
