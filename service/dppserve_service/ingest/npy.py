"""NumPy's .npy files. The header is checked against the limits before any room is made for what it promises."""

import io
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dppserve.errors import InvalidInputError
from dppserve.runtime import BLOCK_BYTES, Floats, require_finite
from dppserve_service.base.errors import TooLargeError
from dppserve_service.datasets.content import PIECE_BYTES, require_shape
from dppserve_service.ingest.upload import MAX_DIMENSION, Upload, require_upload_size

_LONGEST_HEADER = 10_000

_Read = Callable[[int], bytes]


def npy_blocks(upload: Upload) -> Iterator[NDArray[Any]]:
    """The rows of a 2-D array in blocks, of the file's own type."""
    with ExitStack() as files:
        source = upload.source
        read = files.enter_context(source.open("rb")).read if isinstance(source, Path) else source.read
        header_bytes, shape, by_columns, dtype = _header(read)
        n_bytes = shape[0] * shape[1] * dtype.itemsize
        require_upload_size(n_bytes, upload.settings)
        if upload.length is not None:
            _require_length(upload.length - header_bytes, n_bytes)
        if upload.options.kind != "graph":
            require_shape(upload.options.kind or "features", shape)
        if shape[1] > MAX_DIMENSION:
            raise TooLargeError(f"The array has {shape[1]:,} columns, but the limit is {MAX_DIMENSION:,}.")
        upload.scratch.require_room(4 * shape[0] * shape[1])
        if by_columns and n_bytes:
            path = upload.spool("columns", read)
            _require_length(path.stat().st_size, n_bytes)
            whole = np.memmap(path, dtype, "r", shape=shape, order="F")
            step = max(1, BLOCK_BYTES // (shape[1] * dtype.itemsize))
            yield from (np.ascontiguousarray(whole[start : start + step]) for start in range(0, shape[0], step))
        elif n_bytes:
            yield from _row_blocks(read, n_bytes, shape[1], dtype)


def finite_floats(blocks: Iterator[NDArray[Any]]) -> Iterator[Floats]:
    """`blocks` as float32 where every value of their type fits it, otherwise as float64."""
    n_rows = 0
    for block in blocks:
        with np.errstate(invalid="ignore"):
            values = block.astype(np.promote_types(block.dtype, np.float32), copy=False)
        require_finite(values, "The array", n_rows)
        n_rows += len(values)
        yield values


def _row_blocks(read: _Read, n_bytes: int, width: int, dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    row_bytes = width * dtype.itemsize
    step = max(1, PIECE_BYTES // row_bytes) * row_bytes
    for start in range(0, n_bytes, step):
        wanted = min(step, n_bytes - start)
        chunk = read(wanted)
        if len(chunk) < wanted:
            _require_length(start + len(chunk), n_bytes)
        yield np.frombuffer(chunk, dtype).reshape(-1, width)
    _require_length(n_bytes + len(read(1)), n_bytes)


def _header(read: _Read) -> tuple[int, tuple[int, int], bool, np.dtype[Any]]:
    """The header's length, and the array's shape, whether it is in Fortran order, and its type."""
    magic = read(npy.MAGIC_LEN)
    if len(magic) < npy.MAGIC_LEN or not magic.startswith(npy.MAGIC_PREFIX):
        raise InvalidInputError(
            "This is not an .npy file. Send what numpy.save writes (not savez) as the raw body: "
            "with curl, --data-binary @FILE."
        )
    old = magic[len(npy.MAGIC_PREFIX)] == 1
    length = read(2 if old else 4)
    if int.from_bytes(length, "little") > _LONGEST_HEADER:
        raise InvalidInputError(
            f"The .npy header is longer than {_LONGEST_HEADER:,} bytes, which no array of numbers needs."
        )
    header = length + read(int.from_bytes(length, "little"))
    try:
        shape, by_columns, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(io.BytesIO(header))
    except Exception:  # The header is a Python literal, and its parsers fail in many ways.
        raise InvalidInputError("The .npy header cannot be read. Write the file again with numpy.save.") from None
    if dtype.kind not in "fiub" or dtype.itemsize > 8:
        raise InvalidInputError(f"The array must hold real numbers of up to 64 bits, not {dtype}.")
    if len(shape) != 2 or min(shape) < 0:
        raise InvalidInputError(f"The array has shape {shape}, but must be 2-D, one row an item; reshape it.")
    return len(magic) + len(header), (int(shape[0]), int(shape[1])), by_columns, dtype


def _require_length(found: int, promised: int) -> None:
    if found < promised:
        raise InvalidInputError(
            f"The .npy file is cut short: its header promises {promised:,} bytes of numbers, but {found:,} follow."
        )
    if found > promised:
        raise InvalidInputError(f"The .npy file goes on after its array of {promised:,} bytes; send one array a file.")
