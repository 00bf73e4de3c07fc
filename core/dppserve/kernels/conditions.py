"""What a law is asked for: a size, and items that must be in or out. And what to say when no kernel can give that."""

import math
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError, RankError
from dppserve.kernels.kernel import Kernel
from dppserve.runtime.arrays import Indices, as_indices, frozen

NO_ITEMS: Indices = frozen(np.empty(0, np.int64))
# Bounds on the error that rounding leaves in a probability.
WORTH_A_NOTE, _WORTH_REFUSING = 1e-6, 5e-3


class Conditions(NamedTuple):
    """Samples hold `include`, lack `exclude`, and have `size` items, or `expected_size` on average, or any number.

    Both lists are sorted and repeat nothing. Included items count towards either size.
    """

    size: int | None = None
    expected_size: float | None = None
    include: Indices = NO_ITEMS
    exclude: Indices = NO_ITEMS

    @classmethod
    def of(
        cls,
        n_items: int,
        size: int | None = None,
        expected_size: float | None = None,
        include: ArrayLike | None = None,
        exclude: ArrayLike | None = None,
    ) -> "Conditions":
        """Refuses conditions that no kernel on `n_items` items could meet."""
        inside, outside = _item_set(include, "include", n_items), _item_set(exclude, "exclude", n_items)
        if len(inside) and len(outside) and len(both := np.intersect1d(inside, outside)):
            raise InvalidInputError(f"include and exclude both hold item {both[0]}; take it out of one of them.")
        if size is not None and expected_size is not None:
            raise InvalidInputError("Send size or expected_size, not both.")
        conditions, n_allowed = cls(size, expected_size, inside, outside), n_items - len(outside)
        name, target = conditions.size_name, conditions.target_size
        if target is None:
            return conditions
        if not 0 <= target < math.inf or (size is not None and size != int(size)):
            raise InvalidInputError(f"{name} must be a {'whole ' * (name == 'size')}number, 0 or more; got {target}.")
        if target > n_allowed:
            raise RankError(
                f"{name} is {target:g}, but there are only {n_allowed} items to choose from, so the kernel's rank is "
                f"at most {n_allowed}. Ask for fewer."
            )
        if target < len(inside):
            raise InvalidInputError(f"{name} is {target:g}, but the {len(inside)} items in include count towards it.")
        return conditions

    @property
    def target_size(self) -> float | None:
        """Whichever size was given."""
        return self.expected_size if self.size is None else self.size

    @property
    def size_name(self) -> str:
        """What a message calls `target_size`."""
        return "expected_size" if self.size is None else "size"

    @property
    def places(self) -> int | None:
        """How many leading eigenvalues decide the law. A DPP's scale is set by the first that it tends to leave out."""
        return None if self.target_size is None else math.floor(self.target_size) + (self.size is None)

    @property
    def name_items(self) -> bool:
        """Whether any item is included or excluded."""
        return len(self.include) + len(self.exclude) > 0

    def items_key(self) -> str:
        """Equal for conditions that include and exclude the same items, for use in a memo's keys."""
        named = np.concatenate([self.include, [-1], self.exclude])
        return blake2b(named.tobytes(), digest_size=16).hexdigest() if self.name_items else ""


def _item_set(positions: ArrayLike | None, name: str, n_items: int) -> Indices:
    if positions is None or (isinstance(positions, np.ndarray | tuple) and not len(positions)):
        return NO_ITEMS
    return frozen(np.unique(as_indices(positions, name, n_items)))


def rounding_notes(error: float, advice: str) -> tuple[str, ...]:
    """A note if this `error` in the probabilities is worth one. Refuses a law that rounding decides."""
    if error > _WORTH_REFUSING:
        raise RankError(
            f"Such samples are at the edge of the kernel's numerical rank, where rounding decides the law. {advice}"
        )
    if error > WORTH_A_NOTE:
        return (f"Near the kernel's numerical rank, rounding may move probabilities by about {error:.0e}.",)
    return ()


def ways_out(kernel: Kernel | None) -> str:
    """What would raise the rank. `kernel` is None for a matrix."""
    if kernel is None:
        return "Ask for fewer items, or add a small constant to the matrix's diagonal."
    if kernel.approximation is not None:
        return "Ask for fewer items, or raise kernel.rank."
    if kernel.bandwidth is not None:
        return "Ask for fewer items, or set a smaller kernel.bandwidth. Copies of an item count once."
    return 'Ask for fewer items, use kernel.type "gaussian" (its rank grows with the data), or re-rank instead.'
