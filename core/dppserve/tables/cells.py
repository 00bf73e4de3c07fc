"""From a table's cells to numbers, vectors and strings. A fault is named by row and column."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats

#: What programs write for a missing number. Among ids and labels only a blank is missing: NA is also Namibia.
GAP_WORDS = ["", "NA", "N/A", "n/a", "na", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", r"\N", "?", "-", "."]
GAP_WORDS += ["#DIV/0!", "#NUM!", "#REF!", "#VALUE!"]
TRUE_WORDS, FALSE_WORDS = ["true", "t", "yes", "y"], ["false", "f", "no", "n"]
NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
NOT_NUMBERS_ADVICE = (
    "Write plain numbers such as -1234.5, without units or marks for thousands, "
    "or name the column in ignore_columns or category_columns."
)

# What stands round the numbers in array([1, 2], dtype=float32), [np.float32(1), np.float32(2)] or ["1", "2"].
_WRAPPING = r"""[A-Za-z_][\w.]*\(|,\s*[a-z_]+=[^,)]*|[\[\](){}"']"""


@dataclass(frozen=True)
class Batch:
    """Some rows of a table: the cells of some columns, by position. `row_name(i)` is how a message calls row i."""

    names: list[str]
    columns: dict[int, pa.Array]
    row_name: Callable[[int], str]
    #: Added to a message that may be due to how the file was split into cells.
    hint: str = ""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def refuse(self, row: int, column: int, fault: str) -> NoReturn:
        raise InvalidInputError(f"Column {self.names[column]!r} at {self.row_name(row)} {fault}")

    def refuse_first(self, faulty: pa.Array, column: int, fault: str) -> None:
        """Refuse the first row where `faulty` is true, if any; `{}` in `fault` stands for its cell."""
        if pc.any(faulty).as_py():
            row = pc.index(faulty, True).as_py()
            self.refuse(row, column, fault.format(repr(self.columns[column][row].as_py())[:100]))


def row_from_zero(first: int, row: int) -> str:
    """A `row_name` for a batch that starts at row `first` of a table without a header line."""
    return f"row {first + row} (from 0)"


def plain_columns(table: pa.Table) -> dict[str, pa.Array]:
    """The columns in Arrow's basic types. The field b of a nested record a becomes the column "a.b"."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    if len(set(table.column_names)) < table.num_columns:
        raise InvalidInputError("Two of the columns have the same name; rename one.")
    whole = (cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks() for cells in table.columns)
    return dict(zip(table.column_names, map(_plain, whole), strict=True))


def _plain(cells: pa.Array) -> pa.Array:
    if isinstance(cells, pa.ExtensionArray):
        return _plain(cells.storage)
    if isinstance(cells, pa.DictionaryArray):
        return _plain(cells.dictionary).take(cells.indices)
    if isinstance(cells, pa.ListViewArray | pa.LargeListViewArray):
        ends = np.cumsum(np.append(0, pc.list_value_length(cells).fill_null(0)), dtype=np.int64)
        return pa.LargeListArray.from_arrays(ends, cells.flatten(), mask=cells.is_null())
    if cells.type == pa.binary(16):
        return pa.array([raw and str(UUID(bytes=raw)) for raw in cells.to_pylist()], pa.string())
    if pa.types.is_decimal(cells.type) or pa.types.is_string_view(cells.type):
        return cells.cast(pa.large_string())  # A decimal is then rounded as the same digits are in CSV or JSON.
    return cells


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def numbers(batch: Batch, column: int) -> Floats:
    """One number a row, with NaN for a gap. True is 1, and a date is its seconds since 1970."""
    cells = batch.columns[column]
    if is_text(cells.type):
        cells = _parsed(batch, column)
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        cells = pc.divide(cells.cast(pa.timestamp("ms"), safe=False).cast(pa.int64()), 1000.0)
    return _floats(batch, column, cells)


def _parsed(batch: Batch, column: int) -> pa.Array:
    if (plain := _cast(batch.columns[column], pa.float64())) is not None:
        return plain
    text = pc.utf8_trim_whitespace(batch.columns[column])
    text = pc.if_else(pc.is_in(text, pa.array(GAP_WORDS)), None, text)
    for kind in (pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
        if (plain := _cast(text, kind)) is not None:
            return plain
    place = pc.index_in(pc.ascii_lower(text), pa.array(TRUE_WORDS + FALSE_WORDS))
    truths = pc.less(place, len(TRUE_WORDS))
    if place.null_count == text.null_count:
        return truths
    if (amounts := _amounts(text)) is not None:
        return amounts
    wrong = pc.and_(place.is_null(), pc.invert(pc.match_substring_regex(text, f"^{NUMBER}$")))
    batch.refuse_first(wrong, column, f"is {{}}, not a number. {NOT_NUMBERS_ADVICE}{batch.hint}")
    return pc.coalesce(truths.cast(pa.int8()).cast(text.type), text).cast(pa.float64())


def _cast(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """None if a cell is not of this kind. Arrow is slow over each that fails, so a few are tried first."""
    with suppress(pa.ArrowInvalid):
        text[:50].cast(kind)
        return text.cast(kind)
    return None


def _amounts(text: pa.Array) -> pa.Array | None:
    """Cells such as $1,200.50 or 45% as numbers, if all have the same sign and no comma can be a decimal mark."""
    sign = "".join(re.findall("[$£€¥₹%]", next(cell.as_py() for cell in text if cell.is_valid))[:1])
    digits, mark = r"(\d{1,3}(,\d{3})+|\d+)(\.\d+)?", re.escape(sign)
    form = rf"^-?{digits} ?{mark}$" + ("" if sign == "%" else rf"|^(-?{mark} ?|{mark}-){digits}$")
    fits = pc.match_substring_regex(text, form)
    doubtful = pc.any(pc.match_substring(text, ",")).as_py() and sign not in ("$", "£")
    if not pc.all(fits).as_py() or (doubtful and not pc.any(pc.match_substring_regex(text, ",.*[,.]")).as_py()):
        return None
    bare = pc.replace_substring_regex(pc.replace_substring(text, "%", "e-2"), r"[^-\d.e]", "")
    return bare.cast(pa.float64())


def _floats(batch: Batch, column: int, cells: pa.Array) -> Floats:
    if pa.types.is_null(cells.type) or pa.types.is_boolean(cells.type):
        cells = cells.cast(pa.float32())
    if not is_number(cells.type):
        batch.refuse(0, column, f"holds {cells.type}, not numbers. {NOT_NUMBERS_ADVICE}")
    values = cells.to_numpy(zero_copy_only=False)
    with np.errstate(invalid="ignore"):
        return values.astype(np.promote_types(values.dtype, np.float32), copy=False)


def number_column(batch: Batch, column: int, *, non_negative: bool = False) -> Floats:
    """One finite float64 a row."""
    values = numbers(batch, column).astype(np.float64)
    if len(wrong := np.flatnonzero(~np.isfinite(values))):
        fault = "is blank" if np.isnan(values[wrong[0]]) else f"holds {values[wrong[0]]}"
        batch.refuse(wrong[0], column, f"{fault}, but must be a finite number. Fill it in or remove the row.")
    if non_negative:
        batch.refuse_first(pa.array(values < 0), column, "is {}, but must be 0 or more.")
    return values


def vectors(batch: Batch, column: int, width: int | None) -> Floats:
    """(rows, width) numbers from lists, or from text that prints them. By default the first row sets `width`."""
    lists = number_lists(batch, column)
    batch.refuse_first(lists.is_null(), column, "is blank, but must be a vector. Fill it in or remove the row.")
    lengths = pc.list_value_length(lists).to_numpy()
    width = width or int(lengths[0])
    if len(wrong := np.flatnonzero((lengths != width) | (lengths == 0))):
        fault = f"has {lengths[wrong[0]]} numbers" + (f", but the first row has {width}." if width else ".")
        batch.refuse(wrong[0], column, fault)
    return _floats(batch, column, lists.flatten()).reshape(-1, width)


def number_lists(batch: Batch, column: int) -> pa.Array:
    """The cells as lists of numbers, of any lengths. The first printed one shows how all are printed."""
    lists = cells = batch.columns[column]
    if is_text(cells.type):
        text = pc.ascii_trim(cells, "[]{} \t\r\n")
        text = pc.if_else(pc.is_in(text, pa.array(GAP_WORDS)), None, text)
        first = next((cell.as_py() for cell in text if cell.is_valid), "")
        if re.search("""[("']""", first):
            text = pc.ascii_trim_whitespace(pc.replace_substring_regex(text, _WRAPPING, ""))
            first = re.sub(_WRAPPING, "", first[:200])
        mark = next((mark for mark in ";|," if mark in first), None)
        lists = pc.split_pattern(text, mark) if mark else pc.ascii_split_whitespace(text)
    elif not is_list(cells.type):
        batch.refuse(0, column, f"holds {cells.type}, not a list of numbers.")
    entries = _plain(lists.flatten())
    if not is_text(entries.type):
        return lists
    entries, lengths = pc.ascii_trim_whitespace(entries), pc.list_value_length(lists).fill_null(0)
    ends = np.cumsum(np.append(0, lengths), dtype=np.int64)
    try:
        return pa.LargeListArray.from_arrays(ends, entries.cast(pa.float64()), mask=lists.is_null())
    except pa.ArrowInvalid:
        place = pc.index(pc.match_substring_regex(entries, f"^{NUMBER}$"), False).as_py()
        entry = entries[place].as_py()[:50]
        cause = "it was cut short when printed; save it with tolist()" if "..." in entry else f"it holds {entry!r}"
        batch.refuse(int(np.searchsorted(ends, place, "right")) - 1, column, f"is not a list of numbers: {cause}.")


def has_blank_id(batch: Batch, column: int) -> bool:
    cells = batch.columns[column]
    return bool(
        pc.any(cells.is_null(nan_is_null=True)).as_py() or (is_text(cells.type) and pc.index(cells, "").as_py() >= 0)
    )


def id_column(batch: Batch, column: int) -> pa.Array:
    """One string a row, none of them blank."""
    cells = batch.columns[column]
    if pa.types.is_floating(cells.type):  # As pandas and R often keep whole numbers.
        values = numbers(batch, column)
        exact = (values == np.floor(values)) & (np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1))
        batch.refuse_first(pa.array(~exact), column, "is {}, but ids must be strings or integers.")
        cells = pa.array(values.astype(np.int64))
    cells = strings(batch, column, cells)
    batch.refuse_first(pc.equal(pc.binary_length(cells), 0), column, "is blank, but must be an id.")
    return cells


def strings(batch: Batch, column: int, cells: pa.Array | None = None) -> pa.Array:
    """The column, or `cells` that come from it, as large strings; a null is the empty string."""
    cells = batch.columns[column] if cells is None else _plain(cells)
    try:
        text = cells.cast(pa.large_string()).fill_null("")
        text.validate(full=True)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        batch.refuse(0, column, f"or later holds {cells.type}, not UTF-8 text. For a text file, send its encoding.")
    return text
