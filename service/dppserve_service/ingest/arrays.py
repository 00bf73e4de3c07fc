"""Arrays of numbers: NumPy's .npy, and Matrix Market. Limits are checked before room is made for what they promise."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dppserve.errors import DppError, InvalidInputError
from dppserve.runtime import BLOCK_BYTES, as_vector, require_finite
from dppserve_service.base.errors import TooLargeError
from dppserve_service.base.limits import MIB
from dppserve_service.datasets.content import PIECE_BYTES, Content, Kind, require_nodes, require_shape
from dppserve_service.ingest.upload import MAX_DIMENSION, NO_ROWS, Upload, require_upload_size

_LONGEST_HEADER = 10_000
_BYTES_AN_ENTRY = 100

_Read = Callable[[int], bytes]


def array_blocks(upload: Upload) -> Iterator[Content]:
    """The file's items in one or more blocks, or its graph."""
    if upload.options.format == "mtx":
        return _matrix_market(upload)
    if (kind := upload.options.kind or "features") != "graph":
        return _items(_npy_rows(upload, kind), kind)
    from dppserve_service.ingest.edges import array_edges  # Arrow is slow to load.

    return iter([array_edges(_npy_rows(upload, kind), upload)])


def _items(blocks: Iterator[NDArray[Any]], kind: Kind) -> Iterator[Content]:
    """`blocks` as float32 where every value of their type fits it, otherwise as float64."""
    n_rows = 0
    for block in blocks:
        with np.errstate(invalid="ignore"):
            values = block.astype(np.promote_types(block.dtype, np.float32), copy=False)
        require_finite(values, "The array", n_rows)
        n_rows += len(values)
        yield Content(kind, len(values), {"values": values})
    if not n_rows:
        raise InvalidInputError(NO_ROWS)


def _npy_rows(upload: Upload, kind: Kind) -> Iterator[NDArray[Any]]:
    """The rows of a 2-D array in blocks, of the file's own type."""
    with upload.source.open("rb") if isinstance(upload.source, Path) else nullcontext(upload.source) as source:
        header_bytes, (n_rows, width), by_columns, dtype = _npy_header(source.read)
        row_bytes = width * dtype.itemsize
        require_upload_size(n_bytes := n_rows * row_bytes, upload.settings)
        if upload.length is not None:
            _require_length(upload.length - header_bytes, n_bytes)
        if kind != "graph":
            require_shape(kind, (n_rows, width))
        if width > MAX_DIMENSION:
            raise TooLargeError(f"The array has {width:,} columns, but the limit is {MAX_DIMENSION:,}.")
        upload.scratch.require_room(4 * n_rows * width)
        if by_columns and n_bytes:
            _require_length((path := upload.spool(source.read)).stat().st_size, n_bytes)
            whole, step = np.memmap(path, dtype, "r", shape=(n_rows, width), order="F"), BLOCK_BYTES // row_bytes + 1
            yield from (np.ascontiguousarray(whole[start : start + step]) for start in range(0, n_rows, step))
        elif n_bytes:
            for start in range(0, n_bytes, step := max(1, PIECE_BYTES // row_bytes) * row_bytes):
                if len(chunk := source.read(wanted := min(step, n_bytes - start))) < wanted:
                    _require_length(start + len(chunk), n_bytes)
                yield np.frombuffer(chunk, dtype).reshape(-1, width)
            _require_length(n_bytes + len(source.read(1)), n_bytes)


def _npy_header(read: _Read) -> tuple[int, tuple[int, int], bool, np.dtype[Any]]:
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
        raise InvalidInputError(f"The .npy header is longer than {_LONGEST_HEADER:,} bytes, which no array needs.")
    header = length + read(int.from_bytes(length, "little"))
    try:
        shape, by_columns, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(BytesIO(header))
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


def _matrix_market(upload: Upload) -> Iterator[Content]:
    """Unless `kind` is given, a square sparse matrix is a graph. Rows are numbered from 0, as everywhere."""
    from scipy import io, sparse

    try:
        path = _clean_copy(upload)
        # By its path: given an open file, SciPy can end the process.
        n_rows, n_columns, n_entries, layout, field, symmetry = io.mminfo(path)
        if field == "complex" or n_entries > 2 * path.stat().st_size:
            raise ValueError("it holds complex numbers" if field == "complex" else "it is cut short")
        if symmetry != "general" and n_rows != n_columns:
            raise ValueError(f"it is {symmetry}, but not square")
        upload.require_memory("The matrix", _BYTES_AN_ENTRY * n_entries)
        matrix = sparse.coo_array(io.mmread(path, spmatrix=False))
    except DppError:
        raise
    except (ValueError, OverflowError, RuntimeError, OSError) as error:
        raise InvalidInputError(f"The file cannot be read as Matrix Market: {str(error)[:300].rstrip('.')}.") from None
    kind = upload.options.kind or ("graph" if layout == "coordinate" and n_rows == n_columns else "features")
    if kind != "graph":
        require_shape(kind, matrix.shape)
        upload.require_unpacked(4 * n_rows * n_columns, path.stat().st_size)
        rows, step = matrix.tocsr(), max(1, BLOCK_BYTES // (8 * max(n_columns, 1)))
        return _items((rows[start : start + step].toarray() for start in range(0, n_rows, step)), kind)
    if upload.options.kind is None:
        upload.note("The square matrix was read as a graph. If its rows are items, send kind=features.")
    edges = matrix if symmetry == "general" else sparse.tril(matrix)
    n_nodes, (sources, targets) = n_rows, np.array(edges.coords, np.int64)
    if upload.options.bipartite or n_rows != n_columns:
        n_nodes, targets = n_rows + n_columns, targets + n_rows
        upload.note(f"The rows are the nodes below {n_rows:,}, and the columns those from there on.")
    require_nodes(n_nodes := max(n_nodes, upload.options.n_nodes or 0), upload.settings.max_nodes)
    weights = {} if field == "pattern" else {"weights": as_vector(edges.data, "The weight", non_negative=True)}
    return iter([Content("graph", n_nodes, {"sources": sources, "targets": targets} | weights)])


def _clean_copy(upload: Upload) -> Path:
    """A Matrix Market file without comments, and with an end to its last line.

    SciPy passes over what follows a number, such as the rest of 1,5, and crashes if no line's end comes after it.
    """

    def checked(piece: str) -> bytes:
        if strays := piece.encode().translate(None, b"0123456789+-.eE \t\n"):
            raise ValueError(f"it has {strays.decode()[0]!r} where only numbers may stand")
        return piece.encode()

    with upload.text_path.open(encoding="utf-8-sig", errors="replace") as text:
        banner = text.readline(200).strip() + "\n"
        sizes = next((line for line in text if line.lstrip()[:1] not in ("", "%")), "\n")
        pieces = chain([banner.encode()], map(checked, chain([sizes], iter(lambda: text.read(MIB), ""), "\n")))
        return upload.spool(lambda _: next(pieces, b""))
