"""How a CSV file is written: its delimiter, header and decimal mark; and Arrow's refusals in plain words."""

import csv
import io
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice

from dppserve.errors import InvalidInputError
from dppserve.tables import GAP_WORDS
from dppserve_service.base.limits import MIB
from dppserve_service.ingest.upload import ENCODING_ADVICE, NO_ROWS, Upload, require_columns

TITLE_ADVICE = " If a title stands above the header, send skip_rows; if the columns are not told apart, send delimiter."

_NUMBER = re.compile(r"[-+]?(\d+[.,]?|\d*[.,]\d+)([eE][-+]?\d+)?")
_TOP_BYTES = 4 * MIB
_CELLS_SEEN = 2000
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_UNEVEN_ROW = re.compile(r"Row #(\d+): Expected (\d+) columns, got (\d+)")


@dataclass(frozen=True)
class Header:
    """`n_lines` stand above the data, which begins with `first_rows`."""

    delimiter: str
    quotes: bool
    names: list[str]
    n_lines: int
    first_rows: list[list[str]]


def read_header(upload: Upload) -> Header:
    options = upload.options
    with upload.text_path.open("rb") as file:
        top = io.TextIOWrapper(io.BytesIO(file.read(_TOP_BYTES)), "utf-8-sig", "replace", newline="")
    n_above = sum(1 for _ in islice(top, options.skip_rows))
    while (line := top.readline()) and line.strip(',;|" \t\r\n') in ("", "sep="):  # Excel's hint of a delimiter.
        n_above += 1
    lines, known = [line, *islice(top, 20)], "," if options.format == "xlsx" else options.delimiter
    delimiter = {"tab": "\t", "space": " "}.get(known, known) if known else _delimiter_of(*lines)
    if (quotes := options.quotes) is None:
        quotes = delimiter != "\t" or _uses_quotes(lines := [*lines, *top])
    rows = csv.reader(chain(lines, top), delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE)
    try:
        first = next(rows, [])
    except csv.Error as error:
        raise InvalidInputError(f"The first row cannot be read ({error}); is a quotation mark left open?") from None
    n_header, following = rows.line_num, []
    with suppress(csv.Error):  # A very long cell, which Arrow reads.
        for row in islice((row for row in rows if "".join(row).strip()), 1 + _CELLS_SEEN // (len(first) + 1)):
            following.append(row)
    require_columns(len(first))
    if not first:
        raise InvalidInputError(NO_ROWS)
    if options.header is False:
        return Header(delimiter, quotes, [str(column) for column in range(len(first))], n_above, [first, *following])
    if any("\ufffd" in name for name in first):
        raise InvalidInputError(f"The header is not UTF-8 text. {ENCODING_ADVICE}")
    # R's write.table gives the column of row names no place in the header.
    from_r = len(first) > 1 and following and (delimiter in "\t " or line.startswith('"'))
    if from_r and all(len(row) == len(first) + 1 and row[-1] for row in following):
        first = ["", *first]
    return Header(delimiter, quotes, [name.strip() for name in first], n_above + n_header, following)


def require_names(names: list[str], beside_index: bool, upload: Upload) -> None:
    """Refuse a header that has only numbers above the columns of numbers: it is more likely the first row of data."""
    names = [name for name in names if name not in GAP_WORDS]
    if upload.options.header is not None or not names or not all(map(is_number, names)):
        return
    first = int(names[0]) if re.fullmatch("[0-9]{1,4}", names[0]) else 0
    if (len(names) > 3 or beside_index) and names == [str(first + place) for place in range(len(names))]:
        upload.note(f"The first row, {first}, {first + 1}, ..., was read as the header; see header.")
        return
    raise InvalidInputError(
        f"The first row holds numbers ({', '.join(names[:3])[:100]}), so it may be data rather than a header. "
        "Send header=false if it is data, or header=true."
    )


def decimal_mark(header: Header, numbers: Collection[int], upload: Upload) -> str:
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
    upload.note("Commas in numbers were read as decimal marks.")
    return ","


def is_number(cell: str) -> bool:
    """Whether `cell` is a number, or starts a list of them."""
    return bool(re.match(rf"[\[{{(]\s*[-.\d]|{_NUMBER.pattern}($|[\s,;]+[-+.\d])", cell[:100]))


def _uses_quotes(lines: list[str]) -> bool:
    """Files with tabs often have none: a mark may then stay open, though every line has all its tabs."""
    lines = [line for line in lines if line.strip() and line[-1] in "\r\n"]
    return len({line.count("\t") for line in lines}) > 1 or not any(line.count('"') % 2 for line in lines)


def _delimiter_of(line: str, *following: str) -> str:
    """A tab or semicolon goes before a comma, which names and decimal numbers may also hold."""
    unquoted, cells = "".join(line.split('"')[::2]), "".join(following[:1])[:100_000].split()
    if found := next((mark for mark in "\t;,|" if mark in unquoted), None):
        return found
    for mark in "\t;":  # Under a title, the rows must not pass for one column of text.
        alike = [own for own in following if 0 < own.count(mark) == following[-1].count(mark)]
        if 2 * len(alike) > max(len(following), 4) and not is_number(alike[0].lstrip('"')):
            return mark
    spaced = 1 < len(line.split()) == len(cells) < 2 * sum(bool(_NUMBER.fullmatch(cell[:100])) for cell in cells)
    return " " if spaced or '" "' in line else ","


def explain(refusal: str, names: list[str], block_bytes: int) -> str:
    """Arrow's `refusal`, with the likely cause and the option that deals with it."""
    if found := _UNEVEN_ROW.search(refusal):
        row, expected, got = found.groups()
        return (
            f"Row {row} (from 1, with the header) has {got} columns, but the first row, {names[:10]}, has {expected}."
            f"{TITLE_ADVICE} A comma inside a cell, such as a decimal comma, needs quotes or another delimiter. "
            "If quotation marks are part of the text, send quotes=false."
        )
    if "Empty CSV" in refusal or "Could not skip" in refusal:
        return NO_ROWS
    if "straddl" in refusal:
        return f"A row is longer than {block_bytes:,} bytes, or a quotation mark is never closed."
    return f"The file cannot be read as CSV: {refusal[:300]}."
