"""Seconds on one core for reading a kernel, modelled from shapes, so that a choice or refusal never depends on load."""

from dppserve.runtime.cost import DENSE_SECONDS


def entry_seconds(dimension: int) -> float:
    """One entry of C, on its own."""
    return 2e-8 + 3e-10 * dimension


def novelty_seconds(members: float, dimension: int) -> float:
    """One item's novelty against a set."""
    return 1e-7 + members * entry_seconds(dimension) + 2e-10 * members * members


def projection_seconds(n_rows: float, members: float, dimension: int) -> float:
    """The coordinates of many items in the span of a set, by blocks."""
    return n_rows * (2e-9 * dimension + members * (3e-8 + DENSE_SECONDS * (dimension + members / 2)))
