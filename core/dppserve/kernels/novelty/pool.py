"""The items that a sampler without a decomposition chooses from: their weights, and the conditions on them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import RankError
from dppserve.kernels import Similarity
from dppserve.kernels.entries import MATRIX, Form
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import allocate, for_blocks
from dppserve.runtime.compiling import lean


@dataclass(frozen=True)
class Pool:
    """L_ij = sqrt(w_i w_j) C_ij, given that `included` are in the sample.

    `log_weights` (n,) is log w_i = log L_ii for the free items, and -inf for those included or excluded.
    """

    similarity: Similarity
    log_weights: Floats
    included: Indices

    @classmethod
    def of(cls, similarity: Similarity, log_quality: Floats | None, include: ArrayLike, exclude: ArrayLike) -> "Pool":
        """Weigh the items, in O(n d). `include` and `exclude` are those of valid `Conditions`."""
        included, excluded = np.asarray(include, np.int64), np.asarray(exclude, np.int64)
        n_items = similarity.n_items
        log_weights = allocate((n_items,))
        for_blocks("weights", _weight_block, n_items, 32, similarity.form, log_quality, log_weights)
        log_weights[included] = log_weights[excluded] = -np.inf
        return cls(similarity, frozen(log_weights), frozen(included))

    @property
    def dimension(self) -> int:
        """How many numbers are read for one entry of C."""
        return 1 if self.similarity.form.kind == MATRIX else self.similarity.form.data.shape[1]

    def free_places(self, size: float, name: str) -> float:
        """What is left of `size` after the included items. Refuses a size that mere counting rules out."""
        available = len(self.included) + np.count_nonzero(self.log_weights > -np.inf)
        if size > available:
            raise RankError(
                f"{name} is {size:g}, but the rank is at most {available}, the number of items that can be sampled."
            )
        return size - len(self.included)


@lean
def draw_index(cumulative: Floats, share: float) -> int:
    """The index at which `cumulative` first exceeds this share, below 1, of its total."""
    target = share * cumulative[-1]
    guess = int(share * len(cumulative))  # right for equal weights, at a single look
    if guess and cumulative[guess - 1] <= target < cumulative[guess]:
        return guess
    low, width = 0, len(cumulative)
    while width > 1:
        half = width >> 1
        low += half * (cumulative[low + half - 1] <= target)
        width -= half
    return low


def cumulative_weights(log_weights: Floats, log_unit: float) -> Floats:
    """The running sums of exp(log_weights - log_unit), for `draw_index`."""
    sums = np.subtract(log_weights, log_unit, out=allocate(log_weights.shape))
    return frozen(np.cumsum(np.exp(sums, out=sums), out=sums))


def _weight_block(start: int, stop: int, form: Form, log_quality: Floats | None, log_weights: Floats) -> None:
    log_diagonal = Similarity(form._replace(rows=form.rows[start:stop])).log_diagonal()
    log_weights[start:stop] = log_diagonal if log_quality is None else log_diagonal + 2.0 * log_quality[start:stop]
