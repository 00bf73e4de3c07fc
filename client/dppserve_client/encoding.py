"""From arrays to JSON that the server reads back as the very same numbers."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import orjson
import pybase64
from numpy.typing import NDArray

_BLOCK_BYTES = 1 << 20


def body_of(data: Any, fields: Mapping[str, Any]) -> bytes:
    """A request body. Features go as base64 float32 if that loses nothing; a field that is None is left out."""
    body = _checked(fields, "")
    if isinstance(data, str):
        body["dataset"] = data
    elif data is not None:
        features = as_rows(data)
        if features.shape[1] and exact_type(features) == np.float32:
            raw = np.ascontiguousarray(features, "<f4").data
            body |= {"features_base64": pybase64.b64encode_as_string(raw), "dimension": features.shape[1]}
        else:
            body["features"] = features
    return orjson.dumps(body, default=_plain)


def as_rows(data: Any) -> NDArray[Any]:
    """`data` as a 2-D array of numbers, without a copy if it is one."""
    rows = np.asarray(data)
    if rows.ndim != 2 or rows.dtype.kind not in "fiub":
        raise ValueError(
            f"The data must be 2-D numbers, one row an item, not {rows.dtype} of shape {rows.shape}. "
            "Send strings as texts=, and any other table by upload_file."
        )
    return rows


def exact_type(rows: NDArray[Any]) -> np.dtype[Any]:
    """float32 if it holds every number exactly, otherwise float64."""
    with np.errstate(over="ignore", under="ignore"):
        fits = np.can_cast(rows.dtype, np.float32) or all(
            np.array_equal(block.astype(np.float32), block) for block in row_blocks(rows)
        )
    return np.dtype("<f4" if fits else "<f8")


def row_blocks(array: NDArray[Any], n_bytes: int = _BLOCK_BYTES) -> Iterable[NDArray[Any]]:
    """Views of about `n_bytes`, so that a mapped array is never copied whole."""
    step = max(1, n_bytes // max(array[:1].nbytes, 1))
    return (array[start : start + step] for start in range(0, len(array), step))


def _checked(fields: Mapping[str, Any], within: str) -> dict[str, Any]:
    """JSON has no NaN: it would go as null, which means unset. In a list the server refuses it, with its place."""
    body = {}
    for name, value in fields.items():
        if isinstance(value, float | np.floating) and not math.isfinite(value):
            raise ValueError(f"{within}{name} is {value}, but must be finite.")
        if value is not None:
            body[name] = _checked(value, f"{within}{name}.") if isinstance(value, Mapping) else value
    return body


def _plain(value: Any) -> Any:
    if not hasattr(value, "__array__"):
        return list(value)
    array = np.asarray(value)
    if array.dtype.kind == "b" and array.ndim:  # No field takes a list of booleans.
        array = array.astype(np.uint8)
    if array.dtype.kind != "f" or not array.ndim:
        return array.tolist()
    # The shortest digits of a float32 would be read as another float64.
    return orjson.Fragment(orjson.dumps(np.ascontiguousarray(array, np.float64), option=orjson.OPT_SERIALIZE_NUMPY))
