"""Checked arrays. Bulk data is always C-ordered and read-only, so each loop is compiled once per precision."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dppserve.errors import InvalidInputError

Floats = NDArray[np.floating[Any]]
Indices = NDArray[np.int64]
Seed: TypeAlias = "int | np.random.Generator | None"  # In quotes, as NumPy loads `random` on first use.

_CHECKED_AT_ONCE = 1 << 18
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def frozen(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only, C-ordered view of `array`; a copy only if it is not C-ordered."""
    view = np.ascontiguousarray(array).view()
    view.setflags(False)  # type: ignore[call-arg]  # By keyword it takes three times as long.
    return view


def fixed_sample(n_items: int, size: int = 1000) -> Indices:
    """Up to `size` sorted row numbers, always the same for one `n_items`."""
    if n_items <= size:
        return np.arange(n_items)
    return np.sort(np.random.default_rng(0).choice(n_items, size, replace=False))


def as_matrix(values: ArrayLike, name: str, *, checked_later: bool = False) -> Floats:
    """`values` as a finite (n, d) array: float32 if it came as float32 or float16, otherwise float64.

    `checked_later` is for a caller that looks for NaN and infinities itself.
    """
    matrix = _as_floats(values, name)
    if matrix.shape == (0,):
        matrix = matrix.reshape(0, 0)
    if matrix.ndim != 2:
        raise InvalidInputError(f"{name} must have one row of numbers per item, but has shape {matrix.shape}.")
    if not checked_later:
        require_finite(matrix, name)
    return frozen(matrix)


def as_vector(values: ArrayLike, name: str, length: int | None = None, *, non_negative: bool = False) -> Floats:
    """`values` as a finite float64 array of shape (length,)."""
    vector = as_flat(values, name)
    if length is not None and len(vector) != length:
        raise InvalidInputError(f"{name} has {len(vector)} numbers, but there are {length} items; send one per item.")
    require_finite(vector, name)
    if non_negative and len(vector) and vector.min() < 0:
        row = int(vector.argmin())
        raise InvalidInputError(f"{name} is {vector[row]:g} at row {row}; it must be 0 or more.")
    return vector


def as_flat(values: ArrayLike, name: str) -> Floats:
    """`values` as a flat float64 array, for a caller that looks for NaN and infinities itself."""
    vector = _as_floats(values, name).astype(_DOUBLE, copy=False)
    if vector.ndim != 1:
        raise InvalidInputError(f"{name} must be a flat list of numbers, but has shape {vector.shape}.")
    return frozen(vector)


def as_indices(values: ArrayLike, name: str, n_items: int) -> Indices:
    """`values` as a flat int64 array of positions in [0, n_items)."""
    indices = np.asarray(values)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise InvalidInputError(f"{name} must be a flat list of whole numbers.")
    if indices.size and (indices[indices.argmin()] < 0 or indices[indices.argmax()] >= n_items):  # Quicker than `min`.
        wrong = indices[(indices < 0) | (indices >= n_items)][0]
        raise InvalidInputError(f"{name} holds {wrong}, but the items are numbered 0 to {n_items - 1}.")
    return frozen(indices.astype(np.int64, copy=False))


def require_finite(array: Floats, name: str, first_row: int = 0) -> None:
    """Refuse NaN and infinities, naming the first one's place. `first_row` is the row number of `array[0]`."""
    if array.flags.c_contiguous and math.isfinite(np.vdot(array, array)):  # One pass, at the speed of memory.
        return
    step = max(1, _CHECKED_AT_ONCE * len(array) // max(array.size, 1))
    for start in range(0, len(array), step):
        block = array[start : start + step]
        finite = np.isfinite(block)
        if not finite.all():
            place = tuple(np.argwhere(~finite)[0])
            where = f"row {first_row + start + place[0]}" + (f", column {place[1]}" if array.ndim == 2 else "")
            raise InvalidInputError(f"{name} holds {block[place]} at {where}; every number must be finite.")


def _as_floats(values: ArrayLike, name: str) -> Floats:
    try:
        array = np.asarray(values)
        if array.dtype.hasobject:  # Such as a data frame's column of vectors.
            array = np.asarray(values := array.tolist())
    except ValueError:
        raise InvalidInputError(_describe_ragged(values, name)) from None
    if array.dtype is _SINGLE or array.dtype is _DOUBLE:
        return array
    if array.dtype.kind not in "fiub":
        advice = " Embed texts first, with TextModel." if array.dtype.kind == "U" and name == "features" else ""
        raise InvalidInputError(f"{name} must hold real numbers, not {array.dtype}.{advice}")
    single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    return array.astype(np.float32 if single else np.float64, copy=False)


def _describe_ragged(rows: Any, name: str) -> str:
    lengths = [len(row) if hasattr(row, "__len__") else 1 for row in rows]
    row = next((row for row, length in enumerate(lengths) if length != lengths[0]), None)
    if row is None:
        return f"{name} mixes numbers and lists; send rows of numbers."
    return f"{name} has {lengths[row]} numbers in row {row} but {lengths[0]} in row 0; rows must be equally long."
