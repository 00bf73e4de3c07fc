"""Arithmetic with 32 digits, in which a number is the unrounded sum of two floats (Dekker, 1971).

Errors are about 1e-32 times the operands, which suits numbers of size 1 that nearly cancel, as correlations do.
"""

import math
from typing import Any

from dppserve.runtime.compiling import inlined_strictly, intrinsic

Long = tuple[float, float]


@intrinsic
def _fused(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a b + c, rounded once."""
    return a(a, a, a), lambda _context, builder, _signature, arguments: builder.fma(*arguments)


@inlined_strictly
def add(a: Long, b: Long) -> Long:
    """a + b."""
    high = a[0] + b[0]
    taken = high - a[0]
    return _normalised(high, (a[0] - (high - taken)) + (b[0] - taken) + a[1] + b[1])


@inlined_strictly
def subtract(a: Long, b: Long) -> Long:
    """a - b."""
    return add(a, (-b[0], -b[1]))


@inlined_strictly
def multiply(a: Long, b: Long) -> Long:
    """a b."""
    high = a[0] * b[0]
    return _normalised(high, _fused(a[0], b[0], -high) + a[0] * b[1] + a[1] * b[0])


@inlined_strictly
def divide(a: Long, b: Long) -> Long:
    """a / b."""
    high = a[0] / b[0]
    return _normalised(high, subtract(a, multiply(b, (high, 0.0)))[0] / b[0])


@inlined_strictly
def root(a: Long) -> Long:
    """√a, for a of 0 or more."""
    high = math.sqrt(a[0])
    return _normalised(high, subtract(a, multiply((high, 0.0), (high, 0.0)))[0] / (2 * high) if high else 0.0)


@inlined_strictly
def decay(a: Long) -> Long:
    """exp(-a) for a from 0 to 100: six terms of the series for a / 2²², then 22 squarings, all on exp - 1."""
    small, series, factor = (-a[0] / 2**22, -a[1] / 2**22), (1.0, 0.0), 1.0
    for power in range(6, 1, -1):
        factor *= power
        series = add(multiply(series, small), (factor, 0.0))
    less_one = divide(multiply(series, small), (factor, 0.0))
    for _ in range(22):
        less_one = add(multiply(less_one, less_one), (2 * less_one[0], 2 * less_one[1]))
    return add(less_one, (1.0, 0.0))


@inlined_strictly
def _normalised(high: float, low: float) -> Long:
    total = high + low
    return total, low - (total - high)
