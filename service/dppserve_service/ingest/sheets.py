"""Excel workbooks, read by calamine. A sheet is written out as CSV, so that both are read by the same rules."""

import csv
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from dppserve.errors import InvalidInputError
from dppserve_service.base.limits import MIB
from dppserve_service.ingest.csv_table import CsvTable
from dppserve_service.ingest.upload import Upload

_BYTES_A_CELL = 64
_CELL_PLACE = re.compile(rb"""\sr=["']([A-Za-z]+)(\d+)""")


def sheet_table(upload: Upload) -> CsvTable:
    """The sheet that `sheet` names, or else the first visible one that holds a table."""
    path, wanted = upload.path, upload.options.sheet
    try:
        _require_room(upload)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = [own.name for own in book.sheets_metadata if wanted or own.visible == SheetVisibleEnum.Visible]
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in names if wanted in (None, name))
            if (sheet := _first_table(sheets)) is None:
                named = f" named {wanted!r}" if wanted else ""
                raise InvalidInputError(f"The workbook has no sheet{named} with cells; it has {names[:30]}.")
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, UnicodeError) as error:
        raise InvalidInputError(f"The file cannot be read as xlsx: {str(error)[:300]}.") from None
    if wanted is None and len(names) > 1:
        upload.note(f"The sheet {sheet.name!r} was read, of {names[:30]}. Name another in sheet.")
    with (text := upload.scratch.folder / "sheet").open("w", encoding="utf-8", newline="") as lines:
        writer, n_characters, packed = csv.writer(lines), 0, path.stat().st_size
        for row in sheet.iter_rows():
            n_characters += writer.writerow(map(_as_typed, row))
            upload.require_unpacked(n_characters, packed)
    upload.text_path = text
    return CsvTable(upload)


def _first_table(sheets: Iterator[CalamineSheet]) -> CalamineSheet | None:
    """A sheet with one row or column is often a cover; failing any other, the largest of those."""
    thin = []
    for sheet in sheets:
        if min(sheet.height, sheet.width) > 1:
            return sheet
        thin += [sheet] * (sheet.start is not None)
    return max(thin, key=lambda sheet: sheet.height, default=None)


def _as_typed(cell: Any) -> Any:
    """Excel keeps every number as a float, the id 1001 too."""
    if isinstance(cell, bool):
        return str(cell).lower()
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e21 else cell


def _require_room(upload: Upload) -> None:
    """calamine makes room for every cell up to the furthest one, and ends the process if it cannot."""
    with zipfile.ZipFile(upload.path) as book:
        upload.require_unpacked(n_bytes := sum(entry.file_size for entry in book.infolist()))
        upload.require_memory("The workbook", 2 * n_bytes)
        for entry in book.infolist():
            n_rows, letters, tail = 0, {b"A"}, b""
            with book.open(entry) as file:
                while chunk := file.read(MIB // 4):
                    if places := _CELL_PLACE.findall(tail + chunk):
                        columns, rows = zip(*places, strict=True)
                        n_rows = max(n_rows, *(int(row[:18]) for row in set(rows)))
                        letters.update(columns)
                    tail = chunk[-32:]
            last = max((own[:8].upper() for own in letters), key=lambda own: (len(own), own))
            n_columns = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(last)))
            what = f"A sheet with cells as far as column {last.decode()} and row {n_rows:,}"
            upload.require_memory(what, _BYTES_A_CELL * n_rows * n_columns)
