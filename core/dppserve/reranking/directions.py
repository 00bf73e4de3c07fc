"""Orthonormal directions for the members of Y, where the kernel is a dot product. They are read four at a time."""

import math

import numpy as np
from numpy.typing import DTypeLike

from dppserve.kernels.entries import HUGE, TINY, dot
from dppserve.runtime.arrays import Floats
from dppserve.runtime.compiled import compiled, inlined, inlined_strictly, lean_vectorised


@compiled
def new_directions(count: int, dimension: int, dtype: DTypeLike) -> Floats:
    """Room for `count` directions, each starting a cache line. Rows may be longer than `dimension`."""
    width = (dimension + 15) & -16
    room = np.empty(count * width + 16, dtype)
    first = (-room.ctypes.data & 63) // room.itemsize
    return room[first : first + count * width].reshape(count, width)


@inlined
def _four_rows(directions: Floats, first: int, size: int) -> tuple[Floats, Floats, Floats, Floats]:
    """The last direction stands in for those past `size`. Unsigned indices need no test for being negative."""
    second, third, fourth = min(first + 1, size - 1), min(first + 2, size - 1), min(first + 3, size - 1)
    return (
        directions[np.uint64(first)],
        directions[np.uint64(second)],
        directions[np.uint64(third)],
        directions[np.uint64(fourth)],
    )


@inlined
def four_dots(x: Floats, directions: Floats, first: int, size: int) -> tuple[float, float, float, float]:
    """x times four directions from `first` on, summed in their precision; 0 for those past `size`."""
    a = b = c = d = directions.dtype.type(0)
    p, q, r, s = _four_rows(directions, first, size)
    for k in range(len(x)):
        a += x[k] * p[k]
        b += x[k] * q[k]
        c += x[k] * r[k]
        d += x[k] * s[k]
    return float(a), float(b * (first + 1 < size)), float(c * (first + 2 < size)), float(d * (first + 3 < size))


@lean_vectorised
def add_direction(directions: Floats, rough: Floats, features: Floats, length: float, row: Floats) -> None:
    """Append the direction of the member with this `row` of the factor, and copy it to `rough` if that has rows."""
    size = len(row) - 1
    new = directions[size, : len(features)]
    scale = 1.0 if TINY < length < HUGE else 2.0**600 if length < 1 else 2.0**-600
    for k in range(len(new)):
        new[k] = features[k] * scale
    if scale != 1:  # So far out, `length` has lost digits.
        length = math.sqrt(dot(new, new))
    for j in range(0, size, 4):
        p, q, r, s = _four_rows(directions, j, size)
        a, b = row[j] * length, row[j + 1] * length if j + 1 < size else 0.0
        c, d = row[j + 2] * length if j + 2 < size else 0.0, row[j + 3] * length if j + 3 < size else 0.0
        for k in range(len(new)):
            new[k] -= a * p[k] + b * q[k] + c * r[k] + d * s[k]
    _rescale(new, row[size] / length)
    for k in range(len(new) if len(rough) else 0):
        rough[size, k] = new[k]


@inlined_strictly
def _rescale(values: Floats, factor: float) -> None:
    """With reordering allowed, the compiler would move the division that made `factor` into the loop."""
    for k in range(len(values)):
        values[k] *= factor
