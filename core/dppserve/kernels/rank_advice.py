"""What to tell a caller whose samples are beyond the kernel's rank, or so near it that rounding moves their law."""

from dppserve.errors import RankError
from dppserve.kernels import Kernel

# Bounds on the error that rounding leaves in a probability.
WORTH_A_NOTE, _WORTH_REFUSING = 1e-6, 5e-3


def rounding_notes(error: float, advice: str) -> tuple[str, ...]:
    """A note if this `error` in the probabilities is worth one. Refuses a size at which rounding decides the law."""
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
