"""Matrix Market files, read whole by SciPy: a graph's adjacency matrix, or rows of numbers."""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from scipy import io, sparse

from dppserve.errors import DppError, InvalidInputError
from dppserve.runtime import BLOCK_BYTES, as_vector
from dppserve_service.base.limits import MIB
from dppserve_service.datasets.content import Content, require_nodes, require_shape
from dppserve_service.ingest.formats import require_relevant
from dppserve_service.ingest.npy import finite_floats
from dppserve_service.ingest.upload import Upload

_BYTES_AN_ENTRY = 100


def matrix_blocks(upload: Upload) -> Iterator[Content]:
    """Unless `kind` is given, a square sparse matrix is a graph. Rows are numbered from 0, as everywhere."""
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
    require_relevant(upload, kind)
    if kind != "graph":
        require_shape(kind, matrix.shape)
        upload.require_unpacked(4 * n_rows * n_columns, path.stat().st_size)
        rows, step = matrix.tocsr(), max(1, BLOCK_BYTES // (8 * max(n_columns, 1)))
        for values in finite_floats(rows[start : start + step].toarray() for start in range(0, n_rows, step)):
            yield Content(kind, len(values), {"values": values})
        return
    if upload.options.kind is None:
        upload.findings.note("The square matrix was read as a graph. If its rows are items, send kind=features.")
    edges = matrix if symmetry == "general" else sparse.tril(matrix)
    n_nodes, (sources, targets) = n_rows, np.array(edges.coords, np.int64)
    if upload.options.bipartite or n_rows != n_columns:
        n_nodes, targets = n_rows + n_columns, targets + n_rows
        upload.findings.note(f"The rows are the nodes below {n_rows:,}, and the columns those from there on.")
    require_nodes(n_nodes := max(n_nodes, upload.options.n_nodes or 0), upload.settings.max_nodes)
    weights = {} if field == "pattern" else {"weights": as_vector(edges.data, "The weight", non_negative=True)}
    yield Content("graph", n_nodes, {"sources": sources, "targets": targets} | weights)


def _clean_copy(upload: Upload) -> Path:
    """The file without comments and with an end to its last line.

    SciPy passes over what follows a number, such as the rest of 1,5, and crashes if no line's end comes after it.
    """
    with upload.as_text().open(encoding="utf-8-sig", errors="replace") as text:
        banner = text.readline(200).strip()
        while (line := text.readline()) and line.lstrip()[:1] in ("", "%"):
            pass
        pieces = iter(partial(text.read, MIB), "")

        def numbers() -> Iterator[bytes]:
            yield f"{banner}\n".encode()
            for piece in (own.encode() for own in chain([line], pieces, ["\n"]) if own):
                if strays := piece.translate(None, b"0123456789+-.eE \t\n"):
                    raise ValueError(f"it has {strays.decode()[0]!r} where only numbers may stand")
                yield piece

        cleaned = numbers()
        return upload.spool("matrix", lambda _: next(cleaned, b""))
