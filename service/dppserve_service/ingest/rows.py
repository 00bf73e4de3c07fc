"""Columns of numbers, side by side as rows."""

import numpy as np

from dppserve.runtime.arrays import Floats, frozen
from dppserve.runtime.compiled import lean

_AT_ONCE = 8


def side_by_side(pieces: list[Floats]) -> Floats:
    """`np.hstack` of (n, width) arrays; several times faster for single columns, which it writes 8 at a time."""
    if len(pieces) == 1:
        return pieces[0]
    if any(piece.shape[1] > 1 for piece in pieces):
        return np.hstack(pieces)
    rows = np.empty((len(pieces[0]), len(pieces)), np.result_type(*{piece.dtype for piece in pieces}))
    columns = [frozen(piece[:, 0].astype(rows.dtype, copy=False)) for piece in pieces]
    columns += columns[-1:] * (-len(columns) % _AT_ONCE)
    for first in range(0, len(pieces), _AT_ONCE):
        _interleave(tuple(columns[first : first + _AT_ONCE]), rows, first)
    return rows


@lean
def _interleave(columns: tuple[Floats, ...], rows: Floats, first: int) -> None:
    count = min(_AT_ONCE, rows.shape[1] - first)
    for row in range(len(rows)):
        for k in range(_AT_ONCE):
            if k < count:
                rows[row, np.uint64(first + k)] = columns[k][row]
