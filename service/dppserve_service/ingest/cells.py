"""From a batch's cells to checked numbers and strings. A fault is named by row and column."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppserve.runtime.arrays import Floats
from dppserve_service.datasets.texts import Texts
from dppserve_service.ingest.rows import side_by_side
from dppserve_service.ingest.table import Batch

BLANK_NUMBER = "is blank, but must be a number. Fill it in or remove the row."
NOT_NUMBERS_ADVICE = "Name the columns of numbers in columns, and others in id_column or attribute_columns."

_FLOATS = (pa.float64(), pa.float32())


class NumberReader:
    """Joins columns of numbers and of lists of numbers into rows, holding each list to the length of its first."""

    def __init__(self, columns: list[int]) -> None:
        self._columns = columns
        self._widths: dict[int, int] = {}

    def read(self, batch: Batch) -> Floats:
        """(rows, numbers), all finite."""
        values = side_by_side([self._piece(batch, column) for column in self._columns])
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
