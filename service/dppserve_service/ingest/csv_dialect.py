"""How a CSV file is written: its delimiter, header and decimal mark; and Arrow's refusals in plain words."""

import csv
import io
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from dppserve.errors import InvalidInputError
from dppserve.tables import GAP_WORDS
from dppserve_service.base.limits import MIB
from dppserve_service.ingest.upload import ENCODING_ADVICE, NO_ROWS, Upload, require_columns

TITLE_ADVICE = " If a title stands above the header, send skip_rows; if the columns are not told apart, send delimiter."
# As in 1.200,50, where the comma shows that the points mark thousands.
GROUPED_NUMBER = r"^\s*[-+]?\d{1,3}(\.\d{3})+,\d+\s*$"

_MAY_BE_DATA = "so it may be data rather than a header. Send header=false if it is data, or header=true."
_NUMBER = re.compile(r"[-+]?(\d+[.,]?|\d*[.,]\d+)([eE][-+]?\d+)?")
_TOP_BYTES = 4 * MIB
_CELLS_SEEN = 2000
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_UNEVEN_ROW = re.compile(r"Row #(\d+): Expected (\d+) columns, got (\d+)")


class Dialect:
    """The `delimiter`, whether there are `quotes`, the columns' `names`, and the `n_lines` above the data."""

    def __init__(self, upload: Upload) -> None:
        self._upload, options = upload, upload.options
        with upload.text_path.open("rb") as file:
            top = io.TextIOWrapper(io.BytesIO(file.read(_TOP_BYTES)), "utf-8-sig", "replace", newline="")
        self.n_lines = sum(1 for _ in islice(top, options.skip_rows))
        while (line := top.readline()) and line.strip(',;|" \t\r\n') in ("", "sep="):  # Excel's hint of a delimiter.
            self.n_lines += 1
        lines, known = [line, *islice(top, 20)], "," if options.format == "xlsx" else options.delimiter
        self.delimiter = {"tab": "\t", "space": " "}.get(known, known) if known else _delimiter_of(*lines)
        self.quotes = options.quotes is not False
        if options.quotes is None and self.delimiter == "\t":
            self.quotes = _uses_quotes(lines := [*lines, *top])
        quoting: Any = csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE
        rows = csv.reader(chain(lines, top), delimiter=self.delimiter, quoting=quoting)
        try:
            if not (first := next(rows, [])):
                raise InvalidInputError(NO_ROWS)
        except csv.Error as error:
            raise InvalidInputError(f"The first row cannot be read ({error}); is a quotation mark left open?") from None
        require_columns(len(first))
        self.n_lines += 0 if options.header is False else rows.line_num
        self._first_rows = [first] if options.header is False else []
        with suppress(csv.Error):  # A very long cell, which Arrow reads.
            self._first_rows += islice((row for row in rows if "".join(row).strip()), 1 + _CELLS_SEEN // len(first))
        self.names = [str(column) if options.header is False else name.strip() for column, name in enumerate(first)]
        if any("\ufffd" in name for name in self.names):
            raise InvalidInputError(f"The header is not UTF-8 text. {ENCODING_ADVICE}")
        if options.header is None and self._starts_with_a_text():
            raise InvalidInputError(f"The first row is like those below it ({line.strip()[:100]!r}), {_MAY_BE_DATA}")
        # R's write.table gives the column of row names no place in the header.
        from_r = len(first) > 1 and self._first_rows and (self.delimiter in "\t " or line.startswith('"'))
        if from_r and all(len(row) == len(first) + 1 and row[-1] for row in self._first_rows):
            self.names.insert(0, "")

    def _starts_with_a_text(self) -> bool:
        """Whether the first row has a sentence, and either nothing else or a label that later rows have too."""
        if not any(len(name.split()) > 3 for name in self.names):
            return False
        below = [{row[at] for row in self._first_rows if at < len(row)} for at in range(len(self.names))]
        if len(self.names) == 1:  # A form's question may stand above numbers, or above a few answers.
            return 2 * len(below[0]) > len(self._first_rows) and not any(map(is_number, below[0]))
        return 0 < sum(name in cells for name, cells in zip(self.names, below, strict=True) if name) < len(below)

    def require_names(self, numbers: Collection[int]) -> None:
        """Refuse a header that has only numbers above the columns of `numbers`: it is more likely a row of data."""
        names = [self.names[column] for column in numbers if self.names[column] not in GAP_WORDS]
        if self._upload.options.header is not None or not names or not all(map(is_number, names)):
            return
        first = int(names[0]) if re.fullmatch("[0-9]{1,4}", names[0]) else 0
        if (len(names) <= 3 and self.names[0]) or names != [str(first + place) for place in range(len(names))]:
            raise InvalidInputError(f"The first row holds numbers ({', '.join(names[:3])[:100]}), {_MAY_BE_DATA}")
        self._upload.note(f"The first row, {first}, {first + 1}, ..., was read as the header; see header.")

    def has_decimal_commas(self, numbers: Collection[int]) -> bool:
        """As the first rows of the columns of `numbers` show. A later cell with the other mark is refused."""
        if self._upload.options.decimal is not None:
            return self._upload.options.decimal == ","
        cells = [row[column].strip() for row in self._first_rows for column in numbers if column < len(row)]
        marked = [cell for cell in cells if _NUMBER.fullmatch(cell[:100]) and ("." in cell or "," in cell)]
        marked += [cell for cell in cells if re.match(GROUPED_NUMBER, cell[:100])]
        telling = next((cell for cell in marked if not _THOUSANDS.fullmatch(cell)), "")
        # Files with semicolons or tabs are often from places where 1.234 is a whole number.
        if marked and not telling and self.delimiter in ";\t":
            raise InvalidInputError(
                f"In numbers such as {marked[0]!r} the mark may be for decimals or for thousands. "
                "Send the decimal mark as decimal=. or decimal=, and remove any marks for thousands."
            )
        if "," in telling:
            self._upload.note("Commas in numbers were read as decimal marks.")
        return "," in telling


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
