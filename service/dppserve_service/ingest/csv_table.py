"""CSV files, split by Arrow. Every cell is read as text, so that ids such as 007 and NA stay as typed."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dppserve.errors import InvalidInputError
from dppserve.runtime import Indices
from dppserve.tables import Batch, is_text
from dppserve_service.base.limits import MIB
from dppserve_service.ingest.csv_dialect import (
    TITLE_ADVICE,
    decimal_mark,
    explain,
    is_number,
    read_header,
    require_names,
)
from dppserve_service.ingest.table import Table
from dppserve_service.ingest.upload import ENCODING_ADVICE, Upload

_MOST_ROWS_OF_SPACES = 10_000


class CsvTable(Table):
    hint = f"{TITLE_ADVICE} For decimal commas, send decimal=,"

    def __init__(self, upload: Upload) -> None:
        self._upload, self._path = upload, upload.as_text()
        self._header, self._is_utf8 = read_header(self._path, upload), _is_utf8(self._path)
        if not self._is_utf8 and not upload.options.columns:
            raise InvalidInputError(f"The file is not UTF-8 text. {ENCODING_ADVICE}")
        self.names = self._header.names
        self._decimal: str | None = None
        self._rows_of_spaces: list[int] = []

    def batches(self, wanted: Collection[int]) -> Iterator[Batch]:
        self._rows_of_spaces = []
        unnamed = (
            [] if self._upload.options.columns else [own for own, name in enumerate(self.names) if own and not name]
        )
        for batch in self._filled_rows(self._read()):
            for column in unnamed:
                if not pc.all(_blank(batch.columns[column])).as_py():
                    raise InvalidInputError(
                        f"Column {column + 1} has values but no name. Name it, or choose the others with columns."
                        f"{TITLE_ADVICE}"
                    )
            if self._header.delimiter == "\t" and self._header.quotes and self._upload.options.quotes is None:
                self._refuse_swallowed_rows(batch)
            cells = {own: batch.columns[own] if self._is_utf8 else _checked(batch.columns[own]) for own in wanted}
            yield replace(batch, columns=cells)

    def tidied(self, batch: Batch, numbers: Collection[int], ids: Collection[int], labels: Collection[int]) -> Batch:
        self._decimal = self._decimal or decimal_mark(self._header, list(numbers), self._upload)
        # Spaces round the cells of a column that is only guessed to hold ids do not stop the reading.
        cells, ids_are_meant = {}, bool(self._upload.options.id_column) or self._upload.options.kind == "graph"
        for column in numbers if self._decimal == "," else ():
            fault = "is {}, but the decimal mark is a comma. Remove any marks for thousands, or send decimal=."
            batch.refuse_first(pc.match_substring_regex(batch.columns[column], r"\d\.\d"), column, fault)
            cells[column] = pc.replace_substring(batch.columns[column], ",", ".")
        for column in {*ids, *labels}.difference(numbers) if self._upload.options.trim is not False else ():
            if is_text(batch.columns[column].type):
                cells[column] = self._trimmed(batch, column, column in ids and ids_are_meant)
        return replace(batch, columns=batch.columns | cells)

    def require_header(self, head: Batch, numbers: Sequence[int]) -> None:
        require_names([self.names[column] for column in numbers], not self.names[0], self._upload)

    def _trimmed(self, batch: Batch, column: int, is_id: bool) -> pa.Array:
        """The cells without spaces around them. Only `trim` may change an id."""
        cells = batch.columns[column]
        bare = pc.utf8_trim_whitespace(cells)
        if self._upload.options.trim is None and not bare.equals(cells):
            if is_id:
                fault = "is {}, with spaces around it. Send trim=true to remove them, or trim=false to keep them."
                batch.refuse_first(pc.not_equal(bare, cells), column, fault)
            self._upload.findings.note(
                f"Spaces around the values of column {self.names[column]!r} were removed (trim)."
            )
        return bare

    def _filled_rows(self, batches: Iterator[pa.RecordBatch]) -> Iterator[Batch]:
        """Batches without the rows in which every cell is blank."""
        n_read = n_filled = 0
        last = None
        for rows in batches:
            columns, kept = rows.columns, np.arange(len(rows))
            if all(pc.any(_blank(cells)).as_py() for cells in columns):
                filled = pc.invert(reduce(pc.and_, map(_blank, columns)))
                columns, kept = rows.filter(filled).columns, kept[filled.to_numpy(zero_copy_only=False)]
            if len(kept):
                last = Batch(self.names, dict(enumerate(columns)), partial(self._row_name, n_read + kept), self.hint)
                n_filled += len(kept)
                if n_filled <= n_read + kept[-1]:
                    self._explain_gap(
                        last, np.flatnonzero(n_read + kept != np.arange(n_filled - len(kept), n_filled))[0]
                    )
                yield last
            n_read += len(rows)
        if last is not None:
            self._require_closed_quote(last)
            self._refuse_footer(last)

    def _read(self) -> Iterator[pa.RecordBatch]:
        block, names = (
            max(MIB, min(8 * MIB, 8192 * len(self.names)), 256 * len(self.names)),
            [str(column) for column in range(len(self.names))],
        )
        try:
            with pa.OSFile(str(self._path)) as file:
                # On one thread Arrow knows the number of the row that it refuses.
                reading = csv.ReadOptions(
                    use_threads=False, block_size=block, skip_rows=self._header.n_lines, column_names=names
                )
                parsing = csv.ParseOptions(
                    delimiter=self._header.delimiter,
                    quote_char=self._header.quotes and '"',
                    newlines_in_values=True,
                    ignore_empty_lines=len(names) > 1,
                    # pyarrow cannot hand over a row that is not UTF-8, and prints a traceback if it has to.
                    invalid_row_handler=self._judge_uneven_row if self._is_utf8 else None,
                )
                converting = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False)
                yield from csv.open_csv(file, reading, parsing, converting)
        except pa.ArrowInvalid as error:
            also = "" if self._is_utf8 else f" Also, the file is not UTF-8 text. {ENCODING_ADVICE}"
            raise InvalidInputError(explain(str(error), self.names, block) + also) from None

    def _judge_uneven_row(self, row: csv.InvalidRow) -> str:
        if row.text.strip(' \t"' + self._header.delimiter) or len(self._rows_of_spaces) >= _MOST_ROWS_OF_SPACES:
            return "error"
        self._rows_of_spaces.append(row.number)
        return "skip"

    def _row_name(self, data_rows: Indices, row: int) -> str:
        number = self._header.n_lines + int(data_rows[row]) + 1
        for skipped in self._rows_of_spaces:
            number += skipped <= number
        return f"row {number} (from 1, with the header)"

    def _explain_gap(self, batch: Batch, row_after: int) -> None:
        if len(self.names) == 1 and self._is_utf8 and is_number(batch.columns[0][row_after].as_py()):
            batch.refuse(row_after, 0, "follows a blank row, which may be a missing number. Fill it in or remove it.")
        self._upload.findings.note("Rows in which every cell is blank were left out.")

    def _require_closed_quote(self, last: Batch) -> None:
        """Arrow lets an open quotation run to the end of the file, taking every later row with it."""
        cells = last.columns[len(self.names) - 1]
        if self._header.quotes and re.search(rb"[\r\n]", cells.cast(pa.binary())[-1].as_py().strip()):
            with self._path.open("rb") as file:
                file.seek(max(0, self._path.stat().st_size - MIB))
                if not file.read().rstrip(b" \t\r\n" + self._header.delimiter.encode()).endswith(b'"'):
                    last.refuse(len(cells) - 1, len(self.names) - 1, "opens a quotation mark that is never closed.")

    def _refuse_footer(self, last: Batch) -> None:
        """A remark under the table would be taken for an item that has nothing but gaps."""
        first, *others = (cells[-1:].cast(pa.binary())[0].as_py().strip() for cells in last.columns.values())
        if len(others) > 1 and not any(others) and re.search(rb"[#:*]|\S+ \S+ \S", first[:200]):
            last.refuse(len(last) - 1, 0, "looks like a remark under the table, not an item; remove that row.")

    def _refuse_swallowed_rows(self, batch: Batch) -> None:
        for column, cells in batch.columns.items():
            if pc.any(has_tabs := pc.match_substring(cells, "\t")).as_py():
                fault = (
                    "starts with a quotation mark that runs over tabs and lines. Send quotes=false if the mark is "
                    "part of the text, or quotes=true."
                )
                batch.refuse_first(pc.and_(has_tabs, pc.match_substring(cells, "\n")), column, fault)


def _blank(cells: pa.Array) -> pa.Array:
    """Dashes count as nothing, since rows of them rule off a header."""
    return pc.equal(pc.binary_length(pc.ascii_ltrim(cells, " \t-")), 0)


def _checked(cells: pa.Array) -> pa.Array:
    """The cells as bytes unless they are UTF-8, so that only a column that is used is refused."""
    try:
        cells.validate(full=True)
    except pa.ArrowInvalid:
        return cells.cast(pa.binary())
    return cells


def _is_utf8(path: Path) -> bool:
    with pa.memory_map(str(path)) as file:
        bounds = pa.py_buffer(np.array([0, file.size()], np.int64))
        try:
            pa.Array.from_buffers(pa.large_string(), 1, [None, bounds, file.read_buffer()]).validate(full=True)
        except pa.ArrowInvalid:
            return False
    return True
