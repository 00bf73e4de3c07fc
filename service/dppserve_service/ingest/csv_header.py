"""The top of a CSV file: its delimiter and the names of its columns."""

import csv
import io
import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from dppserve.errors import InvalidInputError
from dppserve_service.base.errors import TooLargeError
from dppserve_service.base.limits import MIB
from dppserve_service.ingest.upload import MAX_COLUMNS, Upload

ENCODING_ADVICE = "Save it as UTF-8, or send its encoding: cp1252, latin-1 or utf-16."
TITLE_ADVICE = " If a title stands above the header, send skip_rows; if the columns are not told apart, send delimiter."

_DELIMITERS = {",": ",", ";": ";", "tab": "\t", "|": "|", "space": " "}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?|\d*[.,]\d+)([eE][-+]?\d+)?")
_TOP_BYTES = 4 * MIB
_CELLS_SEEN = 2000
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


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
