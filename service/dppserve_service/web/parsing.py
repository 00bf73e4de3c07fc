"""From a JSON body to a request model.

pydantic holds the GIL for a whole document, and makes a Python object of every number. So a large matrix is cut out
of the body and read a few rows at a time into an array, which takes its place in the validated request.
"""

import re
import secrets
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any, TypeVar

import numpy as np
import simdjson
from numpy.typing import NDArray
from pydantic import BaseModel, FailFast, TypeAdapter, ValidationError
from pydantic_core import from_json

from dppserve.errors import InvalidInputError
from dppserve.runtime import Cost
from dppserve_service.base.errors import TooLargeError, invalid_input
from dppserve_service.schemas.base import Double

Request = TypeVar("Request", bound=BaseModel)

SMALL_BYTES = 256 << 10
SEND_A_FILE = "Send large data as a file to /v1/datasets/upload, and name it in `dataset`."

_PIECE_BYTES = 32 << 10
_BYTES_PER_VALUE = 120
_MOST_FAULTS_LISTED = 1000
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_SPACE = rb"[ \t\r\n]*"
_MATRIX_START = re.compile(rb'"(features|kernel_matrix|marginal_kernel)"%b:%b\[(?=%b\[)' % (_SPACE, _SPACE, _SPACE))
_MATRIX_END = re.compile(rb"\]%b\]" % _SPACE)
_ROW_END = re.compile(rb"\]%b,(?=%b\[)" % (_SPACE, _SPACE))
_ROWS = TypeAdapter(Annotated[list[Annotated[list[Double], FailFast()]], FailFast()])


def parsing_cost(n_bytes: int) -> Cost:
    return Cost(n_bytes / 100e6, 4 * n_bytes)


def parse(model: type[Request], body: bytes, memory_budget: int) -> Request:
    """Validate `body`. An empty one stands for `{}`."""
    if body.startswith(_BYTE_ORDER_MARK):
        body = body[len(_BYTE_ORDER_MARK) :]
    # Searching all of a small body would slow down every request by id.
    may_hold_matrix = len(body) > SMALL_BYTES or (len(body) > _PIECE_BYTES and _MATRIX_START.search(body, 0, 256))
    if may_hold_matrix and (request := _around_matrix(model, body, memory_budget)) is not None:
        return request
    if len(body) > SMALL_BYTES:
        _require_room(body, memory_budget)
    try:
        return model.model_validate_json(body or b"{}")
    except ValidationError as error:
        raise _refusal(error) from None


def _around_matrix(model: type[Request], body: bytes, memory_budget: int) -> Request | None:
    """The request, if its body has a matrix that can be read apart from the rest."""
    start = _find_matrix(body)
    if start is None or (field := start[1].decode()) not in model.model_fields:
        return None
    try:
        read = _read_matrix(field, body, start.end(), memory_budget)
    except InvalidInputError:
        if _is_top_level(body[: start.end()], memory_budget):
            raise
        return None
    if read is None:
        return None
    matrix, end = read
    # The name might have been a key of some inner object. This number shows where the matrix really stood.
    token = secrets.randbits(48)
    rest = body[: start.end()] + b"[%d]]" % token + body[end:]
    _require_room(rest, memory_budget)
    try:
        request = model.model_validate_json(rest)
    except ValidationError as error:
        if error.error_count() == 1 and error.errors()[0]["type"] == "json_invalid":
            return None  # Only the whole body gives the right line and column.
        raise _refusal(error) from None
    if getattr(request, field) != [[token]]:
        return None
    return request.model_copy(update={field: matrix})


def _is_top_level(opening: bytes, memory_budget: int) -> bool:
    """Whether the list that opens at the end of `opening` is a field of the outermost object."""
    _require_room(opening, memory_budget)
    try:
        from_json(opening + b"]}")
    except ValueError:
        return False
    return True


def _find_matrix(body: bytes) -> re.Match[bytes] | None:
    for offset in range(0, len(body), _PIECE_BYTES):
        quote = body.find(b'"', offset, offset + _PIECE_BYTES)
        if quote >= 0 and (start := _MATRIX_START.search(body, quote, offset + _PIECE_BYTES + 256)):
            return start
    return None


def _read_matrix(field: str, body: bytes, start: int, memory_budget: int) -> tuple[NDArray[np.float64], int] | None:
    """The rows that begin at `start`, and where they end. None if they are not well-formed JSON."""
    numbers, n_rows, width, end = bytearray(), 0, None, None
    while end is None:
        cut = _ROW_END.search(body, start + _PIECE_BYTES)
        if (end := _MATRIX_END.search(body, start, cut.end() if cut else len(body))) is not None:
            cut = end
        if cut is None:
            return None
        piece = b"[" + body[start : cut.start()] + b"]]"
        _require_room(piece, memory_budget - len(numbers))
        try:
            lengths, values = _read_rows(piece)
        except ValidationError as error:
            fault: dict[str, Any] = dict(error.errors(include_input=False)[0])
            if fault["type"] == "json_invalid":
                return None
            raise invalid_input([fault | {"loc": (field, n_rows + fault["loc"][0], *fault["loc"][1:])}]) from None
        width = lengths[0] if width is None else width
        if set(lengths) != {width}:
            row = next(row for row, length in enumerate(lengths) if length != width)
            raise InvalidInputError(
                f"{field} has {lengths[row]} numbers in row {n_rows + row} but {width} in row 0; "
                "rows must be equally long."
            )
        numbers += values
        n_rows, start = n_rows + len(lengths), cut.end()
    return np.frombuffer(numbers, np.float64).reshape(n_rows, width or 0), start


def _read_rows(piece: bytes) -> tuple[list[int], bytes]:
    """Each row's length, and all the numbers as float64. pydantic judges whatever is not plainly rows of numbers."""
    with suppress(ValueError, TypeError, RuntimeError):
        document: Any = simdjson.Parser().parse(piece)
        if piece.count(b"[") == len(document) + 1:
            return list(map(len, document)), bytes(document.as_buffer(of_type="d"))
    rows = _ROWS.validate_json(piece)
    return list(map(len, rows)), np.fromiter(chain.from_iterable(rows), np.float64).tobytes()


def _require_room(text: bytes, room: int) -> None:
    if len(text) * _BYTES_PER_VALUE > room:
        starts = range(0, len(text), _PIECE_BYTES)
        values = sum(text.count(mark, start, start + _PIECE_BYTES) for start in starts for mark in (b",", b"[", b"{"))
        if values * _BYTES_PER_VALUE > room:
            raise TooLargeError(f"The body holds more values than fit in memory_budget_bytes. {SEND_A_FILE}")


def _refusal(error: ValidationError) -> InvalidInputError:
    if error.error_count() > _MOST_FAULTS_LISTED:
        return InvalidInputError(f"The body has {error.error_count():,} unknown or unusable fields; see /docs.")
    return invalid_input(error.errors(include_input=False, include_url=False))
