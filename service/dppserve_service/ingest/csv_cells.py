"""What only CSV cells need: lists written as text, stray spaces, and Arrow's refusals in the user's terms."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from dppserve_service.ingest.cells import BLANK_NUMBER, NOT_NUMBERS_ADVICE
from dppserve_service.ingest.csv_header import ENCODING_ADVICE, TITLE_ADVICE
from dppserve_service.ingest.table import Batch
from dppserve_service.ingest.upload import Upload

_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_LIST = rf"^\s*\[\s*{_NUMBER}((,\s*{_NUMBER})*|(\s+{_NUMBER})*)\s*\]\s*$"
_UNEVEN_ROW = re.compile(r"Row #(\d+): Expected (\d+) columns, got (\d+)")
_BAD_CELL = re.compile(
    r"column #(\d+): Row #(\d+): CSV conversion error to \w+: invalid (?:value '(.*)'|UTF8)", re.DOTALL
)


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
