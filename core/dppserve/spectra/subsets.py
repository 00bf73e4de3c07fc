"""Many subsets end to end, so that each step is one array operation for all of them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats, Indices, as_indices


class Sets(NamedTuple):
    """`n_sets` sets, of which set k holds the distinct `items` whose entry of the rising `owners` is k."""

    items: Indices
    owners: Indices
    n_sets: int

    @classmethod
    def of(cls, subsets: "Subsets", n_items: int) -> "Sets":
        """Check the subsets, and count each of their items once."""
        if isinstance(subsets, Sets):
            return subsets
        sizes: int | list[int]
        if isinstance(subsets, np.ndarray) and subsets.ndim == 2:
            items, sizes = subsets.ravel(), subsets.shape[1]
        else:
            arrays = list(map(np.asarray, subsets))
            if any(array.ndim != 1 or (array.size and array.dtype.kind not in "iu") for array in arrays):
                raise InvalidInputError("Each of subsets must be a flat list of whole numbers.")
            items, sizes = np.concatenate([*arrays, []], dtype=np.int64, casting="unsafe"), list(map(len, arrays))
        keys = np.arange(len(subsets)).repeat(sizes) * n_items + as_indices(items, "subsets", n_items)
        keys.sort()
        owners, items = np.divmod(np.concatenate([keys[:1], keys[1:][keys[1:] > keys[:-1]]]), n_items)
        return cls(items, owners, len(subsets))

    def sums(self, values: Floats | NDArray[np.bool_] | None = None) -> NDArray[Any]:
        """Each set's total of `values`, of which each item has one; by default, its size."""
        return np.bincount(self.owners, values, self.n_sets)

    def only(self, kept: NDArray[np.bool_]) -> "Sets":
        """The sets that are `kept`."""
        own = kept[self.owners]
        return Sets(self.items[own], kept.cumsum()[self.owners[own]] - 1, int(np.count_nonzero(kept)))

    def joined(self, others: Indices) -> "Sets":
        """Each set, after some `others`."""
        owners = np.append(np.arange(self.n_sets).repeat(len(others)), self.owners)
        order = owners.argsort(kind="stable")
        return Sets(np.append(np.tile(others, self.n_sets), self.items)[order], owners[order], self.n_sets)

    def at(self, number: int) -> Indices:
        """The items of one set."""
        return self.items[self.owners.searchsorted(number) : self.owners.searchsorted(number + 1)]

    def stacks(self) -> Iterator[tuple[Indices, Indices]]:
        """For each size m above 0, the numbers (k,) of the sets that have it, and their items (k, m)."""
        sizes = self.sums()
        for size in set(sizes.tolist()) - {0}:
            yield np.flatnonzero(sizes == size), self.items[sizes[self.owners] == size].reshape(-1, size)


Subsets = Sequence[ArrayLike] | Indices | Sets
