"""Values that items have, such as a brand or genres, and filters on them."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Indices


class Labels(NamedTuple):
    """Item i has the values `codes[offsets[i] : offsets[i + 1]]`: whole numbers from 0, none of them twice.

    `code_of` gives the code of each value that a rule may name. Without it, a rule names the code itself.
    """

    offsets: Indices
    codes: Indices
    code_of: Mapping[Hashable, int] | None = None

    @classmethod
    def of(cls, values: "Labels | Iterable[object]") -> "Labels":
        """From one value an item, or a list, tuple or set of them. None, NaN and pandas' NA stand for no value."""
        if isinstance(values, Labels):
            return values
        numbers: dict[Hashable, int] = {}
        offsets: list[int] = [0]
        codes: list[int] = []
        for value in values:
            several = value if isinstance(value, list | tuple | set | frozenset | np.ndarray) else [value]
            codes += {numbers.setdefault(one, len(numbers)) for one in several if not _is_gap(one)}
            offsets.append(len(codes))
        return cls(np.array(offsets, np.int64), np.array(codes, np.int64), numbers)

    def of_length(self, n_items: int) -> "Labels":
        """These labels, unless they are for another number of items."""
        if len(self.offsets) != n_items + 1:
            raise InvalidInputError(f"There are labels for {len(self.offsets) - 1} items, but {n_items} items.")
        return self

    def take(self, positions: Indices) -> "Labels":
        """The labels of some items."""
        starts, counts = np.asarray(self.offsets)[positions], np.diff(self.offsets)[positions]
        offsets = np.append(0, np.cumsum(counts))
        entries = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
        return Labels(offsets, np.asarray(self.codes)[entries], self.code_of)

    def having(self, values: Collection[Hashable]) -> NDArray[np.bool_]:
        """Whether each item has any of `values`."""
        wanted: list[Any] = [value if self.code_of is None else self.code_of.get(value, -1) for value in values]
        return np.diff(np.append(0, np.cumsum(np.isin(self.codes, wanted)))[self.offsets]) > 0


def _is_gap(value: Any) -> bool:
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


@dataclass(frozen=True)
class Filter:
    """Only items whose `labels` hold one of `any_of`, if that is given, and none of `none_of`.

    `labels` is what `Labels.of` takes. Call that once if they serve many queries.
    """

    labels: Labels | Iterable[object]
    any_of: Collection[Hashable] | None = None
    none_of: Collection[Hashable] = ()

    def matches(self, n_items: int) -> NDArray[np.bool_]:
        """Whether each item passes."""
        labels = Labels.of(self.labels).of_length(n_items)
        if isinstance(self.any_of, str) or isinstance(self.none_of, str):
            raise InvalidInputError("A filter's any_of and none_of are lists of values, not one string.")
        passes = ~labels.having(self.none_of)
        return passes if self.any_of is None else passes & labels.having(self.any_of)
