"""Rules on the items' labels and places, as callers state them and as the compiled pass reads them."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.kernels import Labels
from dppserve.reranking.state import FREE, RULE, UNKNOWN, Records
from dppserve.runtime.arrays import Indices, as_indices, frozen

_BEYOND_ANY_LIST = 2**61


@dataclass(frozen=True)
class Cap:
    """At most `max` items with one value: in the answer, or in any `window` places in a row, shown ones included.

    `labels` is what `Labels.of` takes. With a `value`, only that one is capped. A `soft` cap gives way, as little as
    it can, where the list would otherwise end short.
    """

    labels: Labels | Iterable[object]
    max: int
    window: int | None = None
    value: Hashable | None = None
    soft: bool = False


@dataclass(frozen=True)
class Quota:
    """At least `min` results have this `value` among their `labels`, whenever the other rules allow."""

    labels: Labels | Iterable[object]
    value: Hashable
    min: int


@dataclass(frozen=True)
class Blend:
    """The cosine of two items' sets of `labels` makes up this share of their similarity."""

    labels: Labels | Iterable[object]
    weight: float


class Slot(NamedTuple):
    """The `item` stands at this `position` of the answer, counted from 0."""

    item: int
    position: int


class RuleTable(NamedTuple):
    """Blends, caps and quotas in that order, with their values in one numbering. Row r of `offsets` is rule r's."""

    rules: Records
    offsets: Indices
    codes: Indices
    n_blends: int
    n_caps: int
    n_codes: int
    n_entries: int  # How many values the items of any list can have between them.


NO_RULES = RuleTable(np.zeros(0, RULE), np.empty((0, 1), np.int64), np.empty(0, np.int64), 0, 0, 0, 0)


def rule_table(
    blend: Sequence[Blend], caps: Sequence[Cap], quotas: Sequence[Quota], n_items: int, n_places: int
) -> RuleTable:
    """Check the rules and lay them out, in time linear in their labels."""
    _check_limits(blend, caps, quotas)
    rows: list[tuple[str, Labels | Iterable[object], Hashable, tuple[int, int, bool, float]]] = [
        *((f"blend[{k}]", one.labels, None, (0, 0, False, one.weight)) for k, one in enumerate(blend)),
        *((f"caps[{k}]", one.labels, one.value, (one.max, one.window or 0, one.soft, 0)) for k, one in enumerate(caps)),
        *((f"quotas[{k}]", one.labels, one.value, (one.min, 0, False, 0)) for k, one in enumerate(quotas)),
    ]
    rules, offsets, parts = np.zeros(len(rows), RULE), np.empty((len(rows), n_items + 1), np.int64), []
    checked: dict[int, tuple[Labels, int, int]] = {}  # Several rules often share their labels.
    n_codes = n_listed = n_entries = 0
    for number, (name, given, value, (limit, window, soft, weight)) in enumerate(rows):
        if id(given) not in checked:
            checked[id(given)] = _checked(Labels.of(given), name, n_items)
        labels, n_values, widest = checked[id(given)]
        starts, codes = labels.offsets, labels.codes
        if value is not None:
            found = (codes == (value if labels.code_of is None else labels.code_of.get(value, -1))).nonzero()[0]
            starts, codes, n_values, widest = found.searchsorted(starts), np.zeros(len(found), np.int64), 1, 1
        rules[number] = min(limit, _BEYOND_ANY_LIST), min(window, _BEYOND_ANY_LIST), soft, weight, n_codes, 0, 0
        np.add(starts, n_listed, out=offsets[number])
        parts.append(codes + n_codes)
        n_codes, n_listed, n_entries = n_codes + n_values, n_listed + len(codes), n_entries + n_places * widest
    return RuleTable(rules, offsets, np.concatenate(parts), len(blend), len(caps), n_codes, n_entries)


def _check_limits(blend: Sequence[Blend], caps: Sequence[Cap], quotas: Sequence[Quota]) -> None:
    for number, cap in enumerate(caps):
        if not _is_count(cap.max) or not (cap.window is None or (_is_count(cap.window) and cap.window > 0)):
            raise InvalidInputError(f"caps[{number}] needs a max of 0 or more items, and a window of 1 or more if any.")
    for number, quota in enumerate(quotas):
        if not _is_count(quota.min) or quota.value is None:
            raise InvalidInputError(f"quotas[{number}] needs a value, and a min of 0 or more items, not a share.")
    if not all(one.weight >= 0 for one in blend) or not sum(one.weight for one in blend) <= 1 + 1e-12:
        raise InvalidInputError("The weights in blend are shares of the similarity: 0 or more, and at most 1 in all.")


def _is_count(number: float) -> bool:
    return number == math.inf or (number >= 0 and number % 1 == 0)


def _checked(labels: Labels, name: str, n_items: int) -> tuple[Labels, int, int]:
    """The labels, how many codes they use, and the most that one item has."""
    if len(labels.offsets) != n_items + 1:
        raise InvalidInputError(f"{name} has labels for {len(labels.offsets) - 1} items, but there are {n_items}.")
    offsets = as_indices(labels.offsets, f"{name}.labels.offsets", len(labels.codes) + 1)
    codes = as_indices(labels.codes, f"{name}.labels.codes", _BEYOND_ANY_LIST)
    widest = int((offsets[1:] - offsets[:-1]).max(initial=0))
    return Labels(offsets, codes, labels.code_of), int(codes.max(initial=-1)) + 1, widest


def given_places(
    shown: Indices, include: Indices, slots: Sequence[Slot], exclude: Indices, size: int, notes: list[str]
) -> Indices:
    """What each place holds before anything is chosen: the shown items, then the pins and slots, and else `FREE`."""
    seen, positions = set(shown.tolist()) - {UNKNOWN}, _slot_positions(slots)
    pins = [pin for pin in dict.fromkeys(include.tolist()) if pin not in positions]
    for name, items in [("include", pins), ("slots", positions)]:
        if len(exclude) and (both := set(items).intersection(exclude.tolist())):
            raise InvalidInputError(f"{name} and exclude both hold {min(both)}; take it out of one of them.")
        if n_seen := len(seen.intersection(items)):
            notes.append(f"{n_seen} of the items in {name} are in shown too, and are not returned again.")
    answer = {position: item for item, position in positions.items() if item not in seen}
    if beyond := [position for position in answer if position >= size]:
        notes.append(f"slots names position {min(beyond)}, but the last is {size - 1}; its item is left out.")
    pins = [pin for pin in pins if pin not in seen]
    free = [position for position in range(min(size, len(pins) + len(answer))) if position not in answer]
    if len(pins) > len(free):
        notes.append(
            f"include has {len(pins)} pins for {len(free)} places; the last {len(pins) - len(free)} are left out."
        )
    answer.update(zip(free, pins, strict=False))
    last = max((position for position in answer if position < size), default=-1)
    return frozen(np.array(shown.tolist() + [answer.get(position, FREE) for position in range(last + 1)], np.int64))


def _slot_positions(slots: Sequence[Slot]) -> dict[int, int]:
    if not all(isinstance(position, int | np.integer) and position >= 0 for _, position in slots):
        raise InvalidInputError("The positions in slots must be whole numbers, counted from 0.")
    positions = {int(item): int(position) for item, position in slots}
    if len(set(positions.values())) < len(slots):
        raise InvalidInputError("slots must name each item and each position once.")
    return positions
