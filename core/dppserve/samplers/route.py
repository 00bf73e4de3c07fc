"""What a sampler is given, and what it gives back. `dppserve.laws.routes` has the table of the exact ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from dppserve.kernels import Similarity, entries
from dppserve.kernels.entries import Form
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import allocate, for_blocks
from dppserve.runtime.compiling import lean

Kept = TypeVar("Kept", bound="Preparation")

ADVICE = (
    "Ask for fewer samples or a smaller size or expected_size, sample with method mcmc, or set kernel.approximation to "
    "fourier or nystrom."
)


class Outline(NamedTuple):
    """What is known of a law before its kernel is read."""

    n_items: int
    rank_bound: float  # the number of explicit features, or infinite
    dimension: int  # how many numbers are read for one entry of the kernel
    entry_seconds: float  # the time of one entry in a large block
    n_free: int  # the size less the included items, or ANY_SIZE for a DPP
    expected_size: float | None
    n_included: int
    conditioned: bool  # some items are included or excluded
    scored: bool  # the qualities are one query's scores
    lasting: bool  # the items and their qualities will serve many queries


@dataclass(slots=True)
class Pool:
    """L_ij = sqrt(w_i w_j) C_ij, given that `included` are in the sample.

    `log_weights` (n,) is log w_i = log L_ii for the free items, and -inf for those included or excluded.
    """

    similarity: Similarity
    log_weights: Floats
    included: Indices

    @classmethod
    def of(cls, similarity: Similarity, log_quality: Floats | None, include: Indices) -> "Pool":
        """Weigh the items, in O(n d). An excluded item has the quality 0."""
        log_weights = allocate((similarity.n_items,))
        for_blocks("weights", _weight_block, len(log_weights), 32, similarity.form, log_quality, log_weights)
        log_weights[include] = -np.inf
        return cls(similarity, log_weights, include)

    @property
    def dimension(self) -> int:
        """How many numbers are read for one entry of C."""
        return entries.numbers_read(self.similarity.form)


class Preparation:
    """The base of the frozen dataclass that a sampler keeps for later draws."""


class Drawable(Protocol):
    """A law, as a sampler sees it. `dppserve.laws.target.Target` documents each member."""

    outline: Outline
    include: Indices

    @property
    def log_quality(self) -> Floats | None: ...
    @property
    def pool(self) -> Pool: ...
    @property
    def similarity(self) -> Similarity: ...
    def prepared(self, name: str, cls: type[Kept], compute: Callable[[], Kept]) -> Kept: ...
    def note(self, *sentences: str) -> None: ...


class Drawn(NamedTuple):
    """Sorted `samples`, included items and all, and the `method` that answers name.

    `exact` is False only if the factor that gives an expected size had to be estimated.
    """

    samples: list[Indices]
    method: str
    exact: bool = True


def cumulative_weights(log_weights: Floats, log_unit: float) -> Floats:
    """The running sums of exp(log_weights - log_unit), for `draw_index`."""
    sums = np.subtract(log_weights, log_unit, out=allocate(log_weights.shape))
    return frozen(np.cumsum(np.exp(sums, out=sums), out=sums))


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


def _weight_block(start: int, stop: int, form: Form, log_quality: Floats | None, log_weights: Floats) -> None:
    log_diagonal = entries.log_diagonals(Form(form.kind, form.data, form.rows[start:stop], form.parameter))
    log_weights[start:stop] = log_diagonal if log_quality is None else log_diagonal + 2.0 * log_quality[start:stop]
