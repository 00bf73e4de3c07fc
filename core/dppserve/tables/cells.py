"""From a table's cells to numbers, vectors and strings. A fault is named by row and column."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn
from unicodedata import normalize
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats, Indices

#: What programs write for a missing number. Among ids and labels only a blank is missing: NA is also Namibia.
GAP_WORDS = ["", "NA", "N/A", "n/a", "na", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None", r"\N", "?", "-", "."]
GAP_WORDS += ["#DIV/0!", "#NUM!", "#REF!", "#VALUE!"]
BOOLEAN_WORDS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"

_ADVICE = (
    "Write plain numbers such as -1234.5, without units or marks for thousands, "
    "or name the column in ignore_columns or category_columns."
)
# What stands round the numbers in array([1, 2], dtype=float32), [np.float32(1), np.float32(2)] or ["1", "2"].
_WRAPPING = r"""[A-Za-z_][\w.]*\(|,\s*[a-z_]+=[^,)]*|[\[\](){}"']"""


@dataclass(frozen=True)
class Batch:
    """Some rows of a table: the cells of some columns, by position. A message calls row i `place.format(rows[i])`."""

    names: list[str]
    columns: dict[int, pa.Array]
    rows: Indices
    place: str = "row {} (from 0)"
    #: Added to a message that may be due to how the file was split into cells.
    hint: str = ""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> "Column":
        return Column(self.names[position], self.columns[position], self)

    def only(self, kept: Any) -> "Batch":
        """The rows of a slice, or those where a NumPy mask is true."""
        if isinstance(kept, slice):
            return replace(self, columns={at: own[kept] for at, own in self.columns.items()}, rows=self.rows[kept])
        if kept.all():
            return self
        places = pa.array(np.flatnonzero(kept).tolist(), pa.int64())  # Given an array, Arrow would import numpy.ma.
        return replace(self, columns={at: own.take(places) for at, own in self.columns.items()}, rows=self.rows[kept])

    def positions(self, wanted: Iterable[str]) -> list[int]:
        """Where the `wanted` columns are. An entry that is not itself a column's name is split at commas."""
        counts, position_of = Counter(self.names), {name: column for column, name in enumerate(self.names)}
        split = [name for own in wanted for name in ([own] if own in counts else map(str.strip, own.split(",")))]
        for name, times in Counter(split).items():
            if name not in counts:
                raise InvalidInputError(f"The table has no column {name!r}; it has {self.names[:30]}.{self.hint}")
            if counts[name] > 1:
                raise InvalidInputError(f"The table has more than one column {name!r}; rename all but one.")
            if times > 1:
                raise InvalidInputError(f"A list of columns names {name!r} twice.")
        return [position_of[name] for name in split]

    def at_most_one(self, name: str | None, option: str) -> list[int]:
        """`positions` for an `option` that names one column, or none."""
        if len(found := self.positions([name] if name else [])) > 1:
            raise InvalidInputError(f"{option} names one column.")
        return found


@dataclass(frozen=True)
class Column:
    """One column of a batch, and the ways to read it."""

    name: str
    cells: pa.Array
    batch: Batch

    def refuse(self, row: int, fault: str) -> NoReturn:
        raise InvalidInputError(f"Column {self.name!r} at {self.batch.place.format(self.batch.rows[row])} {fault}")

    def refuse_first(self, faulty: Any, fault: str) -> None:
        """Refuse the first row where `faulty` is true, if any; `{}` in `fault` stands for its cell."""
        for row in np.flatnonzero(faulty)[:1].tolist():
            self.refuse(row, fault.format(repr(self.cells[row].as_py())[:100]))

    def numbers(self) -> Floats:
        """One number a row, with NaN for a gap. True is 1, and a date is its seconds since 1970."""
        cells = self._parsed() if is_text(self.cells.type) else self.cells
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            cells = pc.divide(cells.cast(pa.timestamp("ms"), safe=False).cast(pa.int64()), 1000.0)
        return self._floats(cells)

    def finite_numbers(self, *, non_negative: bool = False) -> Floats:
        """One float64 a row."""
        values = self.numbers().astype(np.float64)
        self.refuse_first(np.isnan(values), "is blank, but must be a finite number. Fill it in or remove the row.")
        self.refuse_first(np.isinf(values), "holds {}, but must be a finite number. Mend it or remove the row.")
        if non_negative:
            self.refuse_first(values < 0, "is {}, but must be 0 or more.")
        return values

    def vectors(self, width: int) -> Floats:
        """(rows, width) numbers from lists, or from text that prints them. If `width` is 0, the first row sets it."""
        lists = self.number_lists()
        self.refuse_first(lists.is_null(), "is blank, but must be a vector. Fill it in or remove the row.")
        lengths = pc.list_value_length(lists).to_numpy()
        width = width or int(lengths[0])
        for row in np.flatnonzero((lengths != width) | (lengths == 0)).tolist():
            self.refuse(row, f"has {lengths[row]} numbers" + (f", but the first row has {width}." if width else "."))
        return self._floats(lists.flatten()).reshape(-1, width)

    def number_lists(self) -> pa.Array:
        """The cells as lists of numbers, of any lengths. The first printed one shows how all are printed."""
        lists = self.cells
        if is_text(lists.type):
            text = _without_gaps(pc.ascii_trim(lists, "[]{} \t\r\n"))
            if re.search("""[("']""", first := _first_filled(text)):
                text = pc.ascii_trim_whitespace(pc.replace_substring_regex(text, _WRAPPING, ""))
                first = re.sub(_WRAPPING, "", first[:200])
            mark = next((mark for mark in ";|," if mark in first), None)
            lists = pc.split_pattern(text, mark) if mark else pc.ascii_split_whitespace(text)
        elif not is_list(lists.type):
            self.refuse(0, f"holds {lists.type}, not a list of numbers.")
        if not is_text((entries := _plain(lists.flatten())).type):
            return lists
        entries = pc.ascii_trim_whitespace(entries)
        with suppress(pa.ArrowInvalid):
            return _grouped(entries.cast(pa.float64()), lists)
        place = pc.index(pc.match_substring_regex(entries, f"^{NUMBER}$"), False).as_py()
        entry = entries[place].as_py()[:50]
        cause = "it was cut short when printed; save it with tolist()" if "..." in entry else f"it holds {entry!r}"
        self.refuse(pc.list_parent_indices(lists)[place].as_py(), f"is not a list of numbers: {cause}.")

    def has_blank(self) -> bool:
        has_null = pc.any(self.cells.is_null(nan_is_null=True)).as_py()
        return bool(has_null or (is_text(self.cells.type) and pc.index(self.cells, "").as_py() >= 0))

    def ids(self) -> pa.Array:
        """One string a row, none of them blank."""
        cells = self.cells
        if pa.types.is_floating(cells.type):  # As pandas and R often keep whole numbers.
            values = self.numbers()
            exact = (values == np.floor(values)) & (np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1))
            self.refuse_first(~exact, "is {}, but ids must be strings or integers.")
            cells = pa.array(values.astype(np.int64))
        self.refuse_first(pc.equal(pc.binary_length(cells := self.strings(cells)), 0), "is blank, but must be an id.")
        return cells

    def strings(self, cells: pa.Array | None = None) -> pa.Array:
        """The column, or `cells` that come from it, as large strings; a null is the empty string."""
        cells = self.cells if cells is None else _plain(cells)
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            (text := cells.cast(pa.large_string()).fill_null("")).validate(full=True)
            return text
        self.refuse(0, f"or later holds {cells.type}, not UTF-8 text. For a text file, send its encoding.")

    def _parsed(self) -> pa.Array:
        if (plain := _cast(self.cells, pa.float64())) is not None:
            return plain
        text = _without_gaps(pc.utf8_trim_whitespace(self.cells))
        for kind in (pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC")):
            if (plain := _cast(text, kind)) is not None:
                return plain
        place = pc.index_in(pc.ascii_lower(text), pa.array(list(BOOLEAN_WORDS)))
        truths = pa.array(BOOLEAN_WORDS.values(), pa.int8()).take(place)
        if place.null_count == text.null_count:
            return truths
        if (amounts := _amounts(text)) is not None:
            return amounts
        wrong = pc.and_(place.is_null(), pc.invert(pc.match_substring_regex(text, f"^{NUMBER}$")))
        self.refuse_first(wrong, f"is {{}}, not a number. {_ADVICE}{self.batch.hint}")
        return pc.coalesce(truths.cast(text.type), text).cast(pa.float64())

    def _floats(self, cells: pa.Array) -> Floats:
        if pa.types.is_null(cells.type) or pa.types.is_boolean(cells.type):
            cells = cells.cast(pa.float32())
        if not is_number(cells.type):
            self.refuse(0, f"holds {cells.type}, not numbers. {_ADVICE}")
        values = cells.to_numpy(zero_copy_only=False)
        with np.errstate(invalid="ignore"):
            return values.astype(np.promote_types(values.dtype, np.float32), copy=False)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def labels_in(cell: str) -> dict[str, str]:
    """The labels in a cell, as typed, by what they have in common with their other spellings.

    A closing full stop and Unicode's forms make no difference. Nor does case, except in short codes such as Aa and AA.
    """
    labels = {}
    for typed in map(str.strip, cell.split("|")):
        label = normalize("NFKC", typed).removesuffix(".")
        labels[label.casefold() if len(label) > 3 else label] = typed
    return labels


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
        return _grouped(cells.flatten(), cells)
    if cells.type == pa.binary(16):
        return pa.array([raw and str(UUID(bytes=raw)) for raw in cells.to_pylist()], pa.string())
    if pa.types.is_decimal(cells.type) or pa.types.is_string_view(cells.type):
        return cells.cast(pa.large_string())  # A decimal is then rounded as the same digits are in CSV or JSON.
    return cells


def _grouped(entries: pa.Array, like: pa.Array) -> pa.Array:
    """`entries` in lists as long as those of `like`."""
    ends = np.cumsum(np.append(0, pc.list_value_length(like).fill_null(0)), dtype=np.int64)
    return pa.LargeListArray.from_arrays(ends, entries, mask=like.is_null())


def _without_gaps(text: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_in(text, pa.array(GAP_WORDS)), None, text)


def _first_filled(text: pa.Array) -> str:
    return next((cell.as_py() for cell in text if cell.is_valid), "")


def _cast(text: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """None if a cell is not of this kind. Arrow is slow over each that fails, so a few are tried first."""
    with suppress(pa.ArrowInvalid):
        text[:50].cast(kind)
        return text.cast(kind)
    return None


def _amounts(text: pa.Array) -> pa.Array | None:
    """Cells such as $1,200.50 or 45% as numbers, if all have the same sign and no comma can be a decimal mark."""
    sign = "".join(re.findall("[$£€¥₹%]", _first_filled(text))[:1])
    digits, mark = r"(\d{1,3}(,\d{3})+|\d+)(\.\d+)?", re.escape(sign)
    form = rf"^-?{digits} ?{mark}$" + ("" if sign == "%" else rf"|^(-?{mark} ?|{mark}-){digits}$")
    fits = pc.match_substring_regex(text, form)
    doubtful = pc.any(pc.match_substring(text, ",")).as_py() and sign not in ("$", "£")
    if not pc.all(fits).as_py() or (doubtful and not pc.any(pc.match_substring_regex(text, ",.*[,.]")).as_py()):
        return None
    return pc.replace_substring_regex(pc.replace_substring(text, "%", "e-2"), r"[^-\d.e]", "").cast(pa.float64())
