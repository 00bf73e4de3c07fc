"""Products and maxima of vectors. Loading numbers is what takes the time, so most do several for each reading."""

from typing import Any

import numpy as np

from dppserve.runtime.arrays import Floats
from dppserve.runtime.compiling import inlined, intrinsic


@inlined
def native_dot(x: Floats, y: Floats) -> float:
    """x · y, summed in their own precision."""
    total = x.dtype.type(0)
    for k in range(len(x)):
        total += x[k] * y[k]
    return float(total)


@inlined
def two_dots(x: Floats, y: Floats) -> tuple[float, float]:
    """x · x and x · y, summed in their own precision."""
    square = product = x.dtype.type(0)
    for k in range(len(x)):
        square += x[k] * x[k]
        product += x[k] * y[k]
    return float(square), float(product)


@inlined
def _four_rows(rows: Floats, first: int, stop: int) -> tuple[Floats, Floats, Floats, Floats]:
    """The last row stands in for those from `stop` on. Unsigned indices need no test for being negative."""
    second, third, fourth = min(first + 1, stop - 1), min(first + 2, stop - 1), min(first + 3, stop - 1)
    return rows[np.uint64(first)], rows[np.uint64(second)], rows[np.uint64(third)], rows[np.uint64(fourth)]


@inlined
def four_dots(x: Floats, rows: Floats, first: int, stop: int) -> tuple[Any, Any, Any, Any]:
    """x times four rows from `first` on, summed in the rows' precision."""
    a = b = c = d = rows.dtype.type(0)
    p, q, r, s = _four_rows(rows, first, stop)
    for k in range(len(x)):
        a += x[k] * p[k]
        b += x[k] * q[k]
        c += x[k] * r[k]
        d += x[k] * s[k]
    return a, b, c, d


@inlined
def eight_dots(x: Floats, y: Floats, rows: Floats, first: int, stop: int) -> tuple[Any, Any]:
    """`four_dots` of x and of y, in about the time of one."""
    a = b = c = d = e = f = g = h = rows.dtype.type(0)
    p, q, r, s = _four_rows(rows, first, stop)
    for k in range(len(x)):
        a, b, c, d = a + x[k] * p[k], b + x[k] * q[k], c + x[k] * r[k], d + x[k] * s[k]
        e, f, g, h = e + y[k] * p[k], f + y[k] * q[k], g + y[k] * r[k], h + y[k] * s[k]
    return (a, b, c, d), (e, f, g, h)


@inlined
def add_rows(x: Floats, rows: Floats, weights: Floats, factor: float) -> None:
    """x += factor · Σ weights[j] rows[j]."""
    n, own = len(weights), rows.dtype.type
    for j in range(0, n, 4):
        p, q, r, s = _four_rows(rows, j, n)
        a, b = own(factor * weights[j]), own(factor * weights[j + 1] if j + 1 < n else 0.0)
        c, d = own(factor * weights[j + 2] if j + 2 < n else 0.0), own(factor * weights[j + 3] if j + 3 < n else 0.0)
        for k in range(len(x)):
            x[k] += a * p[k] + b * q[k] + c * r[k] + d * s[k]


@inlined
def highest(values: Floats) -> float:
    """The largest of values that hold no NaN."""
    top = -np.inf
    for k in range(len(values)):
        top = _larger(top, values[k])
    return top


@inlined
def first_highest(values: Floats) -> int:
    """Where `highest` first stands."""
    place, top = 0, highest(values)
    while values[place] < top:
        place += 1
    return place


@intrinsic
def _larger(_: Any, a: Any, b: Any) -> Any:
    """`max`, with the promise of no NaN that lets a loop of them use SIMD."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        flags = "nnan", "nsz"
        return builder.select(builder.fcmp_ordered(">", *arguments, flags=flags), *arguments, flags=flags)

    return a(a, b), emit


@inlined
def prefetch(rows: Floats, row: int) -> None:
    """Start loading a row into the processor's cache. It need not exist."""
    for offset in range(0, rows.strides[0], 64):
        _prefetch_line(np.int64(rows.ctypes.data) + row * rows.strides[0] + offset)


@intrinsic
def _prefetch_line(_: Any, address: Any) -> Any:
    from numba.core.cgutils import int32_t, ir, voidptr_t

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [voidptr_t, int32_t, int32_t, int32_t])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [voidptr_t], kind)
        for_reading, keep, as_data = int32_t(0), int32_t(3), int32_t(1)
        builder.call(hint, [builder.inttoptr(arguments[0], voidptr_t), for_reading, keep, as_data])
        return arguments[0]

    return address(address), emit
