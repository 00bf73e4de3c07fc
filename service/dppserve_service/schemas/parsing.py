"""From JSON to a request model, without holding up other threads.

pydantic keeps the GIL for a whole document, and makes a Python object of every number. So a large body is parsed a
piece at a time: a matrix into an array, and any other long list into an iterator that pydantic then reads.
"""

import re
from contextlib import suppress
from itertools import chain
from typing import Annotated, Any, TypeVar

import numpy as np
import orjson
import simdjson
from numpy.typing import NDArray
from pydantic import BaseModel, FailFast, TypeAdapter, ValidationError
from pydantic_core import from_json

from dppserve.errors import InvalidInputError
from dppserve.runtime import Cost, lean
from dppserve_service.base.errors import MalformedJsonError, TooLargeError, invalid_input
from dppserve_service.schemas.base import Double

Request = TypeVar("Request", bound=BaseModel)

SEND_A_FILE = "Send large data as a file to /v1/datasets/upload, and name it in `dataset`."

_PIECE_BYTES = 32 << 10
_WHOLE_BYTES = 1 << 20  # pydantic reads this much in 5 to 30 ms.
_BYTES_PER_VALUE = 120
_MOST_FAULTS_LISTED = 1000
_DEEPEST_CUT = 8  # No request has long lists below this level.
_MATRICES = (b'"features"', b'"kernel_matrix"', b'"marginal_kernel"')
_NESTED_LIST = re.compile(rb"\[\s*+\[")
# What stands before a list, an object or base64: spaces and, inside an object, a key.
_BEFORE_VALUE = re.compile(rb'\s*+(?:"features_base64"\s*+:\s*+(?=")|(?:("[^"\\]{0,999}+")\s*+:\s*+)?(?=[\[{]))')
_ROWS = TypeAdapter(Annotated[list[Annotated[list[Double], FailFast()]], FailFast()])
_QUOTE, _BACKSLASH, _COMMA, _OPENING, _CLOSING = b'"\\,{}'
_TO_BRACE = 0x20  # Setting this bit turns [ and ] into { and }.
_STRIDE = 64


def parsing_cost(n_bytes: int) -> Cost:
    return Cost(n_bytes / 100e6, 4 * n_bytes)


def parse(model: type[Request], body: bytes, memory_budget: int) -> Request:
    """Validate `body`. An empty one stands for `{}`."""
    body = body.removeprefix(b"\xef\xbb\xbf") or b"{}"  # A byte order mark.
    try:
        if len(body) <= _PIECE_BYTES or (len(body) <= _WHOLE_BYTES and not _NESTED_LIST.search(body)):
            return model.__pydantic_validator__.validate_json(body)
        fields = _Reader(body, memory_budget).document()
        matrices = {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}
        return model.model_validate(fields | {name: [[0]] for name in matrices}).model_copy(update=matrices)
    except ValidationError as error:
        if error.error_count() > _MOST_FAULTS_LISTED:
            raise InvalidInputError(f"The body has {error.error_count():,} unknown or unusable fields.") from None
        raise invalid_input(error.errors(include_url=False)) from None


def compile_parsing() -> None:
    _Reader(b"{}", 1000).document()


class _Reader:
    """Parses JSON in pieces. A *cut* is the comma or closing bracket that follows a member of a list or an object."""

    def __init__(self, body: bytes, memory_budget: int) -> None:
        self._body, self._text, self._room = body, np.frombuffer(body, np.uint8), memory_budget

    def document(self) -> dict[str, Any]:
        before = _BEFORE_VALUE.match(self._body)
        if before is None or not self._body.startswith(b"{", before.end()):
            raise InvalidInputError("The body must be a JSON object.")
        fields, end = self._container(before.end(), 0)
        _loaded(before[0] + b"{}" + self._body[end:], end)  # Only spaces may stand around it.
        return fields

    def _container(self, opening: int, depth: int) -> tuple[Any, int]:
        """The list or object that opens at this position, and the position after it."""
        body, cut, pieces = self._body, opening, list[Any]()
        while cut == opening or body.startswith(b",", cut):
            start = cut + 1
            cut, _ = self._cut(start, _PIECE_BYTES, _PIECE_BYTES)
            if cut < 0 and depth < _DEEPEST_CUT and (before := _BEFORE_VALUE.match(body, start)):
                value, end = self._long_value(None if depth else before[1], before.end(), depth + 1)
                cut, _ = self._cut(end)
                shell = _loaded(self._enclosed(opening, before[0] + b"[]" + body[end:cut], cut), start)
                pieces.append(dict.fromkeys(shell, value) if isinstance(shell, dict) else [value])
            else:
                cut = cut if cut >= 0 else self._cut(start)[0]
                pieces.append(_loaded(self._enclosed(opening, self._text[start:cut].data, cut), start))
            if not pieces[-1] and (len(pieces) > 1 or body.startswith(b",", cut)):
                raise _malformed("expected a value", start)
        if isinstance(pieces[0], dict):
            return {key: value for piece in pieces for key, value in piece.items()}, cut + 1
        # Each step of this generator gives other threads their turn, and frees the piece before.
        members = chain.from_iterable(pieces.pop(0) for _ in range(len(pieces)))
        return members if cut - opening > _WHOLE_BYTES else list(members), cut + 1

    def _long_value(self, field: bytes | None, opening: int, depth: int) -> tuple[Any, int]:
        if self._body.startswith(b'"', opening):  # Base64 needs no parser, unless its slashes are escaped.
            end = self._body.find(b'"', opening + 1) + 1 or len(self._body)
            if depth == 1 and self._body.find(b"\\", opening, end) < 0:
                return str(self._text[opening + 1 : end - 1].data, "latin-1"), end
            return _loaded(self._body[opening:end], opening), end
        if field in _MATRICES and self._body.startswith(b"[", opening):
            return self._matrix(from_json(field), opening)
        return self._container(opening, depth)

    def _matrix(self, field: str, opening: int) -> tuple[Any, int]:
        """`_container`, for rows of numbers."""
        cut, room, parser = opening, self._room, simdjson.Parser()
        numbers, n_rows, width = bytearray(), 0, 0
        while cut == opening or self._body.startswith(b",", cut):
            start, self._room = cut + 1, room - len(numbers)
            cut, depth = self._cut(start, 3 * _PIECE_BYTES)
            piece = self._enclosed(opening, self._text[start:cut].data, cut)
            try:
                lengths, values = (depth == 1 and _plain_rows(parser, piece)) or _checked_rows(_loaded(piece, start))
            except ValidationError as error:
                fault: dict[str, Any] = dict(error.errors()[0])
                raise invalid_input([fault | {"loc": (field, n_rows + fault["loc"][0], *fault["loc"][1:])}]) from None
            if not lengths and (n_rows or self._body.startswith(b",", cut)):
                raise _malformed("expected a row", start)
            width = width if n_rows or not lengths else lengths[0]
            if set(lengths) - {width}:
                row = next(row for row, length in enumerate(lengths) if length != width)
                raise InvalidInputError(
                    f"{field} has {lengths[row]} numbers in row {n_rows + row} but {width} in row 0; "
                    "rows must be equally long."
                )
            numbers += values
            n_rows += len(lengths)
        return np.frombuffer(numbers).reshape(n_rows, width) if n_rows else [], cut + 1

    def _cut(self, start: int, enough: int = 0, most: int = 1 << 62) -> tuple[int, int]:
        """The position and depth that `_find_cut` gives. The values before it are counted against the memory budget."""
        cut, depth, n_values = _find_cut(self._text, start, enough, most)
        self._room -= n_values * _BYTES_PER_VALUE
        if self._room < 0:
            raise TooLargeError(f"The body holds more values than fit in memory_budget_bytes. {SEND_A_FILE}")
        return cut, depth

    def _enclosed(self, opening: int, members: bytes | memoryview, cut: int) -> bytes:
        """Some members, in the brackets of their container."""
        first, last = self._body[opening : opening + 1], self._body[cut : cut + 1]
        return b"".join([first, members, last.replace(b",", b"]" if first == b"[" else b"}")])


def _loaded(piece: bytes, start: int) -> Any:
    if b'"' not in piece and b"." in piece:  # orjson is quicker, but would round an id beyond 64 bits.
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(piece)
    try:
        return from_json(piece, cache_strings="keys")
    except ValueError as error:
        raise _malformed(str(error), start) from None


def _malformed(cause: str, start: int) -> MalformedJsonError:
    return MalformedJsonError(f"The body is not usable JSON: {cause}, in the part from byte {start:,} on.")


def _plain_rows(parser: Any, piece: bytes) -> tuple[list[int], bytes] | None:
    """Each row's length and all the numbers as float64, unless the rows hold anything else."""
    with suppress(ValueError, TypeError, RuntimeError):
        rows = parser.parse(piece)
        return list(map(len, rows)), bytes(rows.as_buffer(of_type="d"))
    return None


def _checked_rows(rows: Any) -> tuple[list[int], bytes]:
    """Likewise but slowly, with pydantic to name any fault."""
    rows = _ROWS.validate_python(rows)
    return list(map(len, rows)), np.fromiter(chain.from_iterable(rows), np.float64).tobytes()


@lean
def _find_cut(text: NDArray[np.uint8], start: int, enough: int, most: int) -> tuple[int, int, int]:
    """The first cut `enough` bytes or more after `start`, or else the end of the container or the text.

    After `most` bytes it settles for the last cut that it passed, or -1. It also gives the deepest nesting that it saw,
    and about how many values stand before the cut.
    """
    cut, depth, deepest, n_values, n_before_cut = -1, 0, 0, 1, 0
    in_string = escaped = False
    for first in range(start, len(text), _STRIDE):
        if first - start > most:
            return cut, deepest, n_before_cut
        if not escaped and first + _STRIDE <= len(text):
            n_marks = n_commas = np.uint8(0)
            for step in range(_STRIDE):  # With no branch, this takes a few vector instructions.
                byte = text[np.uint64(first + step)]
                is_bracket = (byte | _TO_BRACE == _OPENING) | (byte | _TO_BRACE == _CLOSING)
                n_marks = np.uint8(n_marks + (is_bracket | (byte == _QUOTE) | (byte == _BACKSLASH)))
                n_commas = np.uint8(n_commas + (byte == _COMMA))
            if not n_marks and (in_string or depth or first - start < enough):
                n_values += 0 if in_string else int(n_commas)
                if n_commas and not in_string and not depth:
                    cut, n_before_cut = first + _STRIDE - 1, n_values
                    while text[cut] != _COMMA:
                        cut -= 1
                continue
        for at in range(first, min(first + _STRIDE, len(text))):
            byte = text[np.uint64(at)]
            if in_string or byte == _QUOTE:
                in_string, escaped = in_string != (byte == _QUOTE and not escaped), byte == _BACKSLASH and not escaped
            elif byte | _TO_BRACE == _OPENING:
                depth, deepest, n_values = depth + 1, max(deepest, depth + 1), n_values + 1
            elif byte | _TO_BRACE == _CLOSING:
                if not depth:
                    return at, deepest, n_values
                depth -= 1
            elif byte == _COMMA:
                n_values += 1
                if not depth:
                    cut, n_before_cut = at, n_values
                    if at - start >= enough:
                        return at, deepest, n_values
    return len(text), deepest, n_values
