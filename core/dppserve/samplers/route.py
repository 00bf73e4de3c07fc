"""What every exact sampler offers, and what it may ask of a law. `dppserve.laws.routes` has the table of them."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

from dppserve.kernels import Similarity
from dppserve.runtime.arrays import Floats, Indices

Value = TypeVar("Value", bound="Preparation")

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


class Preparation:
    """The base of the frozen dataclass that a sampler keeps for later draws."""


class Drawable(Protocol):
    """A law, as a sampler sees it. `dppserve.laws.target.Target` documents each member."""

    @property
    def outline(self) -> Outline: ...
    @property
    def include(self) -> Indices: ...
    @property
    def conditioned_log_quality(self) -> Floats | None: ...
    def similarity(self) -> Similarity: ...
    def prepared(self, name: str, cls: type[Value], compute: Callable[[], Value]) -> Value: ...
    def note(self, *sentences: str) -> None: ...


class Drawn(NamedTuple):
    """Sorted `samples`, included items and all, and the `method` that answers name.

    `exact` is False only if the factor that gives an expected size had to be estimated.
    """

    samples: list[Indices]
    method: str
    exact: bool = True
