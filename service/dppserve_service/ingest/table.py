"""Named columns, read in batches, and their cells as checked numbers and strings. A fault names its row and column."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NoReturn, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats
from dppserve_service.datasets.texts import Texts

Rows = TypeVar("Rows")

_READ_AHEAD = 3
BLANK_NUMBER = "is blank, but must be a number. Fill it in or remove the row."
NOT_NUMBERS_ADVICE = "Name the columns of numbers in columns, and others in id_column or attribute_columns."

_FLOATS = (pa.float64(), pa.float32())


@dataclass(frozen=True)
class Batch:
    """Some rows of the columns asked for, by position in the file. `row_name(i)` is how a message calls row i."""

    names: list[str]
    columns: dict[int, pa.Array]
    row_name: Callable[[int], str]

    def refuse(self, row: int, column: int, fault: str) -> NoReturn:
        raise InvalidInputError(f"Column {self.names[column]!r} at {self.row_name(row)} {fault}")

    def refuse_first(self, faulty: pa.Array, column: int, fault: str) -> None:
        """Refuse the first row where `faulty` is true, if any; `{}` in `fault` stands for its cell."""
        if pc.any(faulty).as_py():
            row = pc.index(faulty, True).as_py()
            self.refuse(row, column, fault.format(repr(self.columns[column][row].as_py())[:100]))


class Table(Protocol):
    names: list[str]
    #: Added to a message about a missing column: why the names may not be what the user expects.
    hint: str

    def default_columns(self, taken: set[int]) -> list[int]:
        """The columns that hold data, but for those `taken`."""

    def batches(self, numbers: list[int], ids: list[int], labels: list[int]) -> Iterator[Batch]:
        """The rows, in batches that are not empty and take a few megabytes."""


def positions(table: Table, wanted: list[str]) -> list[int]:
    """Where the columns are. An entry that is not itself a column's name is split at commas."""
    counts, position_of = Counter(table.names), {name: column for column, name in enumerate(table.names)}
    names = [name for entry in wanted for name in ([entry] if entry in counts else map(str.strip, entry.split(",")))]
    for name, times in Counter(names).items():
        if name not in counts:
            raise InvalidInputError(f"The file has no column {name!r}; it has {table.names[:30]}.{table.hint}")
        if counts[name] > 1:
            raise InvalidInputError(f"The file has more than one column {name!r}; rename all but one.")
        if times > 1:
            raise InvalidInputError(f"A list of columns names {name!r} twice.")
    return [position_of[name] for name in names]


def row_from_zero(first: int, row: int) -> str:
    """A `row_name` for a batch that starts at row `first` of a file without a header line."""
    return f"row {first + row} (from 0)"


def read_ahead(batches: Iterator[Rows]) -> Iterator[Rows]:
    """`batches`, read on another thread while those before are checked and written."""
    with ThreadPoolExecutor(1, "read-ahead") as thread:
        coming = deque(thread.submit(next, batches, None) for _ in range(_READ_AHEAD))
        while (batch := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, batches, None))
            yield batch
    pa.default_memory_pool().release_unused()


class NumberReader:
    """Joins columns of numbers and of lists of numbers into rows, holding each list to the length of its first."""

    def __init__(self, columns: list[int]) -> None:
        self._columns = columns
        self._widths: dict[int, int] = {}

    def read(self, batch: Batch) -> Floats:
        """(rows, numbers), all finite."""
        pieces = [self._piece(batch, column) for column in self._columns]
        values = pieces[0] if len(pieces) == 1 else np.hstack(pieces)
        if not (finite := np.isfinite(values)).all():
            row, place = np.argwhere(~finite)[0]
            owners = np.repeat(self._columns, [self._widths.get(column, 1) for column in self._columns])
            batch.refuse(row, owners[place], f"holds {values[row, place]}; every number must be finite.")
        return values

    def _piece(self, batch: Batch, column: int) -> Floats:
        cells, width = batch.columns[column], 1
        if cells.null_count:
            batch.refuse_first(cells.is_null(), column, BLANK_NUMBER)
        if cells.type in _FLOATS:
            return cells.to_numpy()[:, None]
        if is_list(cells.type):
            lengths = pc.list_value_length(cells).to_numpy()
            width = self._widths.setdefault(column, int(lengths[0]))
            if len(wrong := np.flatnonzero((lengths != width) | (lengths == 0))):
                fault = f"has {lengths[wrong[0]]} numbers" + (f", but the first row has {width}." if width else ".")
                batch.refuse(wrong[0], column, fault)
            cells = cells.flatten()
            if cells.null_count:
                batch.refuse(pc.index(cells.is_null(), True).as_py() // width, column, "has a blank among its numbers.")
        if pa.types.is_decimal(cells.type):
            cells = cells.cast(pa.string()).cast(pa.float64())  # Rounded as the same digits are in CSV or JSON.
        if not (pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type) or pa.types.is_boolean(cells.type)):
            batch.refuse(0, column, f"holds {cells.type}, not numbers. {NOT_NUMBERS_ADVICE}")
        values = cells.to_numpy(zero_copy_only=False)
        with np.errstate(invalid="ignore"):
            return values.astype(np.promote_types(values.dtype, np.float32), copy=False).reshape(-1, width)


def number_column(batch: Batch, column: int, *, non_negative: bool = False) -> Floats:
    """One float64 a row."""
    values = NumberReader([column]).read(batch)
    if values.shape[1] != 1:
        batch.refuse(0, column, "holds a list, but must hold one number.")
    if non_negative:
        batch.refuse_first(pa.array(values[:, 0] < 0), column, "is {}, but must be 0 or more.")
    return values[:, 0].astype(np.float64)


def id_column(batch: Batch, column: int) -> pa.Array:
    """One string a row, none of them blank."""
    if pa.types.is_floating(batch.columns[column].type):
        batch.refuse(0, column, "holds floating-point numbers, but ids must be strings or integers.")
    cells = strings(batch, column, batch.columns[column])
    batch.refuse_first(pc.equal(pc.binary_length(cells), 0), column, "is blank, but must be an id.")
    return cells


def tag_column(batch: Batch, column: int, separator: str) -> Texts:
    """The tags of each row, from lists or from text. A blank is no tag."""
    cells = batch.columns[column]
    if is_list(cells.type):
        words = strings(batch, column, cells.flatten())
    else:
        cells = pc.split_pattern(strings(batch, column, cells), separator)
        words = pc.utf8_trim_whitespace(cells.flatten())
    filled = pc.greater(pc.binary_length(words), 0)
    rows = np.repeat(np.arange(len(cells)), pc.list_value_length(cells).fill_null(0).to_numpy())
    counts = np.bincount(rows[filled.to_numpy(zero_copy_only=False)], minlength=len(cells))
    return as_texts(words.filter(filled), batch.names[column]).grouped(counts)


def strings(batch: Batch, column: int, cells: pa.Array) -> pa.Array:
    """`cells` as text; a null is the empty string."""
    try:
        text = cells.cast(pa.large_string()).fill_null("")
        text.validate(full=True)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        batch.refuse(0, column, f"or later holds {cells.type}, which cannot be read as one UTF-8 string.")
    return text


def as_texts(cells: pa.Array, name: str) -> Texts:
    """One word a row, from large strings without nulls."""
    _, offsets, letters = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(cells) + 1, 8 * cells.offset) if len(cells) else np.zeros(1, np.int64)
    return Texts.of_unterminated(np.frombuffer(letters or b"", np.uint8), bounds, f"Column {name!r}")


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))
