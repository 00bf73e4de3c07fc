"""What a computation may cost. Time is modelled from operation counts, so a refusal never depends on load."""

import math
from dataclasses import dataclass

from dppserve.errors import BeyondLimitsError
from dppserve.runtime.blocks import active_workspace

# Seconds on one core: a multiply-add in a matrix product, in a loop over a sparse matrix and a block of signals, and
# in a scalar loop; and a dense eigendecomposition, per cubed row.
DENSE_SECONDS = 1e-10
SPARSE_SECONDS = 7e-10
SCALAR_SECONDS = 1.5e-9
EIGH_SECONDS = 2e-10


@dataclass(slots=True, unsafe_hash=True)  # Never changed; but a frozen one takes three times as long to make.
class Cost:
    """Estimated time on one core, and peak memory beyond what is mapped or cached already."""

    seconds: float = 0.0
    bytes: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.bytes + other.bytes)


@dataclass
class Budget:
    """Seconds left, bytes allowed at any one time, and what to tell a caller who runs out."""

    seconds: float = math.inf
    bytes: float = math.inf
    advice: str = ""

    def require(self, what: str, seconds: float = 0.0, n_bytes: float = 0.0) -> None:
        """Refuse `what` unless it fits, and announce it to the workspace. `n_bytes` is the peak while it runs."""
        if n_bytes > self.bytes:
            raise self.refusal(
                f"{what} needs about {n_bytes / 1e9:,.2f} GB, and {self.bytes / 1e9:,.2f} GB are allowed"
            )
        if seconds > self.seconds:
            raise self.refusal(f"{what} takes longer than is allowed")
        if (admit := active_workspace().admit) is not None:
            admit(seconds, n_bytes)

    def spend(self, what: str, seconds: float, n_bytes: float = 0.0) -> None:
        """Refuse `what` unless it fits, and count its time."""
        self.require(what, seconds, n_bytes)
        self.seconds -= seconds

    def refusal(self, cause: str) -> BeyondLimitsError:
        return BeyondLimitsError(f"{cause}. {self.advice}".strip())


def workspace_budget(advice: str) -> Budget:
    """The active workspace's limits, with what to tell a caller who exceeds them."""
    limits = active_workspace()
    return Budget(limits.seconds, limits.bytes, advice)


def announce(what: str, cost: Cost, advice: str = "") -> None:
    """`Budget.require` under the active workspace's limits, for a step about to run that is no mere trifle."""
    if cost.seconds > 2e-4 or cost.bytes > 1e6:
        workspace_budget(advice).require(what, cost.seconds, cost.bytes)


def allocated_bytes(n_bytes: float) -> float:
    """What arrays from `allocate` count for. A workspace with little memory keeps the rest of them in files."""
    return min(n_bytes, 128 << 20)
