"""Rules that data must meet however it arrives."""

from dppserve.errors import BeyondLimitsError, InvalidInputError
from dppserve_service.datasets.content import Kind


def require_shape(kind: Kind, shape: tuple[int, ...]) -> None:
    """Refuse rows without numbers, and a kernel that is not square."""
    n_items, dimension = shape
    if kind != "features" and n_items != dimension:
        raise InvalidInputError(f"A {kind} must be square, but this has {n_items} rows of {dimension} numbers.")
    if n_items and not dimension:
        raise InvalidInputError("The rows of features are empty; each item needs at least one number.")


def require_distinct(attributes: list[str], tags: list[str]) -> None:
    """Refuse a name that a cap could not tell the meaning of."""
    if shared := sorted(set(attributes) & set(tags)):
        raise InvalidInputError(f"{shared[0]!r} names both an attribute and a tag; rename one of them.")


def require_nodes(n_nodes: int, limit: int) -> None:
    """Refuse a node number that alone would ask for more memory than a graph may take."""
    if n_nodes > limit:
        raise BeyondLimitsError(
            f"The graph has {n_nodes:,} nodes, but the limit is {limit:,} (max_nodes). "
            "Number the nodes from 0 without gaps, and send their own labels as ids."
        )
