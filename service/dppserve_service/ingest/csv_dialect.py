"""How a CSV file is written: its delimiter, header, decimal mark and cells; and Arrow's refusals in plain words."""

import csv
import io
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from dppserve.errors import InvalidInputError
from dppserve_service.base.errors import TooLargeError
from dppserve_service.base.limits import MIB
from dppserve_service.ingest.table import BLANK_NUMBER, NOT_NUMBERS_ADVICE, Batch
from dppserve_service.ingest.upload import MAX_COLUMNS, Upload

ENCODING_ADVICE = "Save it as UTF-8, or send its encoding: cp1252, latin-1 or utf-16."
TITLE_ADVICE = " If a title stands above the header, send skip_rows; if the columns are not told apart, send delimiter."

_DELIMITERS = {",": ",", ";": ";", "tab": "\t", "|": "|", "space": " "}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?|\d*[.,]\d+)([eE][-+]?\d+)?")
_TOP_BYTES = 4 * MIB
_CELLS_SEEN = 2000
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_ENTRY = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_LIST = rf"^\s*\[\s*{_ENTRY}((,\s*{_ENTRY})*|(\s+{_ENTRY})*)\s*\]\s*$"
_UNEVEN_ROW = re.compile(r"Row #(\d+): Expected (\d+) columns, got (\d+)")
_BAD_CELL = re.compile(
    r"column #(\d+): Row #(\d+): CSV conversion error to \w+: invalid (?:value '(.*)'|UTF8)", re.DOTALL
)


@dataclass(frozen=True)
class Header:
    """`n_lines` stand above the data, which begins with `first_rows`."""

    delimiter: str
    names: list[str]
    n_lines: int
    first_rows: list[list[str]]


def read_header(path: Path, upload: Upload) -> Header:
    options = upload.options
    with path.open("rb") as file:
        top = io.StringIO(file.read(_TOP_BYTES).decode("utf-8-sig", errors="replace"), newline="")
    n_above = sum(1 for _ in islice(top, options.skip_rows))
    start = top.tell()
    while (line := top.readline()) and not line.strip(',;|" \t\r\n'):
        n_above, start = n_above + 1, top.tell()
    if "\0" in line or line.startswith(("PK\3\4", "PAR1")):
        raise InvalidInputError(f"The file is not UTF-8 text. If it is CSV, and not another format: {ENCODING_ADVICE}")
    delimiter = _DELIMITERS[options.delimiter] if options.delimiter else _delimiter_of(line)
    top.seek(start)
    rows = csv.reader(top, delimiter=delimiter)
    try:
        first = next(rows, [])
    except csv.Error as error:
        raise InvalidInputError(f"The first row cannot be read ({error}); is a quotation mark left open?") from None
    n_header, following = rows.line_num, []
    with suppress(csv.Error):  # A very long cell, which Arrow reads.
        for row in islice((row for row in rows if "".join(row).strip()), 1 + _CELLS_SEEN // (len(first) + 1)):
            following.append(row)
    if len(first) > MAX_COLUMNS:
        raise TooLargeError(f"The file has more than {MAX_COLUMNS:,} columns; send it as .npy.")
    if not first:
        raise InvalidInputError("The file has no rows.")
    if options.header is False:
        return Header(delimiter, [str(column) for column in range(len(first))], n_above, [first, *following])
    if any("\ufffd" in name for name in first):
        raise InvalidInputError(f"The header is not UTF-8 text. {ENCODING_ADVICE}")
    return Header(delimiter, [name.strip() for name in first], n_above + n_header, following)


def require_names(names: list[str], upload: Upload) -> None:
    """Refuse a header that has only numbers above the columns of numbers: it is more likely the first row of data."""
    if upload.options.header is not None or not names or not all(map(_is_number, names)):
        return
    if len(names) > 3 and names == [str(column) for column in range(len(names))]:
        upload.findings.note("The first row, 0, 1, 2, ..., was read as the header. If it is data, send header=false.")
        return
    raise InvalidInputError(
        f"The first row holds numbers ({', '.join(names[:3])[:100]}), so it may be data rather than a header. "
        "Send header=false if it is data, or header=true."
    )


def decimal_mark(header: Header, numbers: list[int], upload: Upload) -> str:
    """The mark that the first rows of the columns of `numbers` show. A later cell with the other one is refused."""
    if upload.options.decimal is not None:
        return upload.options.decimal
    cells = [row[column].strip() for row in header.first_rows for column in numbers if column < len(row)]
    marked = [cell for cell in cells if _NUMBER.fullmatch(cell[:100]) and ("." in cell or "," in cell)]
    telling = next((cell for cell in marked if not _THOUSANDS.fullmatch(cell)), None)
    # Files with semicolons or tabs are often from places where 1.234 is a whole number.
    if marked and telling is None and header.delimiter in ";\t":
        raise InvalidInputError(
            f"In numbers such as {marked[0]!r} the mark may be for decimals or for thousands. "
            "Send the decimal mark as decimal=. or decimal=, and remove any marks for thousands."
        )
    if telling is None or "." in telling:
        return "."
    upload.findings.note("Commas in numbers were read as decimal marks.")
    return ","


def _is_number(name: str) -> bool:
    return (name.startswith("[") and name[1:2] in "-. 0123456789") or bool(_NUMBER.fullmatch(name[:100]))


def _delimiter_of(line: str) -> str:
    """A tab or semicolon goes before a comma, which names and decimal numbers may also hold."""
    unquoted = "".join(line.split('"')[::2])
    return next((mark for mark in "\t;,|" if mark in unquoted), ",")


def parsed(batch: Batch, column: int) -> pa.Array:
    """Cells such as "[0.1, 0.2]" or "[0.1 0.2]" as lists of numbers."""
    cells = batch.columns[column]
    batch.refuse_first(pc.invert(pc.match_substring_regex(cells, _LIST)), column, "is {}, not a list of numbers.")
    words = pc.ascii_split_whitespace(pc.replace_substring(pc.ascii_trim(cells, "[] \t\r\n\f"), ",", " "))
    return words.cast(pa.list_(pa.float64()))


def trimmed(batch: Batch, column: int, is_id: bool, upload: Upload) -> pa.Array:
    """The cells without spaces around them. Only `trim` may change an id."""
    cells = batch.columns[column]
    bare = pc.utf8_trim_whitespace(cells)
    if upload.options.trim is None and not bare.equals(cells):
        if is_id:
            fault = "is {}, with spaces around it. Send trim=true to remove them, or trim=false to keep them."
            batch.refuse_first(pc.not_equal(bare, cells), column, fault)
        upload.findings.note(f"Spaces around the values of column {batch.names[column]!r} were removed (trim).")
    return bare


def explain(refusal: str, names: list[str], n_header_lines: int, decimal: str, block_bytes: int) -> str:
    """Arrow's `refusal`, with the likely cause and the option that deals with it."""
    if found := _UNEVEN_ROW.search(refusal):
        row, expected, got = found.groups()
        return (
            f"Row {row} (from 1, with the header) has {got} columns, but the first row, {names[:10]}, has {expected}."
            f"{TITLE_ADVICE} A comma inside a cell, such as a decimal comma, needs quotes or another delimiter."
        )
    if found := _BAD_CELL.search(refusal):
        place, cell = f"Column {names[int(found[1])]!r} at row {found[2]} (from 1, with the header)", found[3]
        if cell is None:
            return f"{place} is not UTF-8 text. {ENCODING_ADVICE}"
        if not cell.strip():
            return f"{place} {BLANK_NUMBER}"
        return f"{place} is {cell[:100]!r}, not a number. {_advice(cell, int(found[2]) - n_header_lines, decimal)}"
    if "Empty CSV" in refusal or "Could not skip" in refusal:
        return "The file has no rows of data."
    if "straddl" in refusal:
        return f"A row is longer than {block_bytes:,} bytes, or a quotation mark is never closed."
    return f"The file cannot be read as CSV: {refusal[:300]}."


def _advice(cell: str, data_row: int, decimal: str) -> str:
    if re.fullmatch(r"[-+]?[\d.,' \u00a0\u202f]*\d[.,]?\d*([eE][-+]?\d+)?", cell[:100]):
        other = "," if decimal == "." else "."
        way_out = f" If {other!r} is the decimal mark, send decimal={other}" if other in cell else ""
        return f"Remove any marks for thousands.{way_out}"
    return f"Write plain numbers such as -1234.5. {NOT_NUMBERS_ADVICE}" + (TITLE_ADVICE if data_row <= 3 else "")
