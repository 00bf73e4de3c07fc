"""CSV files, split by Arrow. Every cell is read as text, so that ids such as 007 and NA stay as typed."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from dppserve.errors import InvalidInputError
from dppserve.tables import Batch, Column, is_text
from dppserve_service.base.limits import MIB
from dppserve_service.ingest.csv_dialect import GROUPED_NUMBER, TITLE_ADVICE, Dialect, explain, is_number
from dppserve_service.ingest.table import Positions, Table
from dppserve_service.ingest.upload import ENCODING_ADVICE, Upload

_MOST_ROWS_OF_SPACES = 10_000
_HINT = f"{TITLE_ADVICE} For decimal commas, send decimal=,"


class CsvTable(Table):
    def __init__(self, upload: Upload) -> None:
        super().__init__(upload)
        self._dialect, self._is_utf8 = Dialect(upload), _is_utf8(upload.text_path)
        if not self._is_utf8 and not upload.options.columns:
            raise InvalidInputError(f"The file is not UTF-8 text. {ENCODING_ADVICE}")
        self.names = self._dialect.names

    def batches(self, wanted: Positions) -> Iterator[Batch]:
        last, after_blank = None, False
        for batch in self._split():
            blank = np.zeros(len(batch), bool)
            if all(pc.any(_blank(cells)).as_py() for cells in batch.columns.values()):
                blank = np.asarray(reduce(pc.and_, map(_blank, batch.columns.values())))
            for row in np.flatnonzero(np.append(after_blank, blank[:-1]) & ~blank)[:1]:
                if len(self.names) == 1 and self._is_utf8 and is_number(batch.columns[0][row].as_py()):
                    batch[0].refuse(row, "follows a blank row, which may be a missing number. Fill it in or remove it.")
                self.upload.note("Rows in which every cell is blank were left out.")
            after_blank = blank[-1]
            if not blank.all():
                self._check_cells(last := batch.only(~blank))
                yield last if self._is_utf8 else replace(last, columns={own: _checked(last[own]) for own in wanted})
        if last is not None:
            self._check_last_row(last.only(slice(-1, None)))

    def read(self, numbers: Positions, ids: Positions, labels: Positions, others: Positions = ()) -> Iterator[Batch]:
        """With points as decimal marks, and without spaces around ids and labels."""
        options, has_commas = self.upload.options, self._dialect.has_decimal_commas(numbers)
        words = {*ids, *labels}.difference(numbers) if options.trim is not False else ()
        # Spaces round the cells of a column that is only guessed to hold ids do not stop the reading.
        named_ids = ids if options.id_column or options.kind == "graph" else ()
        for batch in super().read(numbers, ids, labels, others):
            cells = {own: self._trimmed(batch[own], own in named_ids) for own in words}
            for own in numbers if has_commas else ():
                fault = "is {}, but the decimal mark is a comma. Remove any marks for thousands, or send decimal=."
                if pc.any(pc.match_substring(text := batch.columns[own], ".")).as_py():
                    text = pc.if_else(
                        pc.match_substring_regex(text, GROUPED_NUMBER), pc.replace_substring(text, ".", ""), text
                    )
                    batch[own].refuse_first(pc.match_substring_regex(text, r"\d\.\d"), fault)
                cells[own] = pc.replace_substring(text, ",", ".")
            yield replace(batch, columns=batch.columns | cells)

    def require_header(self, numbers: Positions) -> None:
        self._dialect.require_names(numbers)

    def _split(self) -> Iterator[Batch]:
        """Every row but those of nothing but spaces."""
        dialect, names, skipped = self._dialect, list(map(str, range(len(self.names)))), list[int]()

        def judge_uneven(row: csv.InvalidRow) -> str:
            if row.text.strip(' \t"' + dialect.delimiter) or len(skipped) >= _MOST_ROWS_OF_SPACES:
                return "error"
            skipped.append(row.number - len(skipped))
            return "skip"

        block, first = max(MIB, min(8 * MIB, 8192 * len(names)), 256 * len(names)), dialect.n_lines + 1
        # On one thread Arrow knows the number of the row that it refuses.
        reading = csv.ReadOptions(use_threads=False, block_size=block, skip_rows=dialect.n_lines, column_names=names)
        parsing = csv.ParseOptions(delimiter=dialect.delimiter, quote_char=dialect.quotes and '"')
        parsing.newlines_in_values, parsing.ignore_empty_lines = True, len(names) > 1
        if self._is_utf8:  # pyarrow cannot hand over any other row, and prints a traceback if it has to.
            parsing.invalid_row_handler = judge_uneven
        converting = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False)
        try:
            with pa.OSFile(str(self.upload.text_path)) as file:
                for cells in filter(len, csv.open_csv(file, reading, parsing, converting)):
                    rows = np.arange(first, first := first + len(cells))
                    rows += np.searchsorted(skipped, rows, "right")
                    columns = dict(enumerate(cells.columns))
                    yield Batch(self.names, columns, rows, "row {} (from 1, with the header)", _HINT)
        except pa.ArrowInvalid as error:
            also = "" if self._is_utf8 else f" Also, the file is not UTF-8 text. {ENCODING_ADVICE}"
            raise InvalidInputError(explain(str(error), self.names, block) + also) from None

    def _trimmed(self, column: Column, is_id: bool) -> pa.Array:
        """The cells without spaces around them. Only `trim` may change an id."""
        bare = pc.utf8_trim_whitespace(column.cells) if is_text(column.cells.type) else column.cells
        if self.upload.options.trim is None and not bare.equals(column.cells):
            if is_id:
                fault = "is {}, with spaces around it. Send trim=true to remove them, or trim=false to keep them."
                column.refuse_first(pc.not_equal(bare, column.cells), fault)
            self.upload.note(f"Spaces around the values of column {column.name!r} were removed (trim).")
        return bare

    def _check_cells(self, batch: Batch) -> None:
        """Refuse cells that show that the file was split wrongly."""
        options = self.upload.options
        may_swallow = self._dialect.delimiter == "\t" and self._dialect.quotes and options.quotes is None
        for position, cells in batch.columns.items():
            if position and not self.names[position] and not options.columns and not pc.all(_blank(cells)).as_py():
                fault = "has values but no name. Name it, or choose the others with columns."
                raise InvalidInputError(f"Column {position + 1} {fault}{TITLE_ADVICE}")
            if may_swallow and pc.any(has_tabs := pc.match_substring(cells, "\t")).as_py():
                fault = "starts with a quotation mark that runs over tabs and lines."
                advice = "Send quotes=false if the mark is part of the text, or quotes=true."
                batch[position].refuse_first(pc.and_(has_tabs, pc.match_substring(cells, "\n")), f"{fault} {advice}")

    def _check_last_row(self, row: Batch) -> None:
        """Arrow lets an open quotation take in the rest of the file; and a remark would be an item with only gaps."""
        first, *others = cells = [own.cast(pa.binary())[0].as_py().strip() for own in row.columns.values()]
        if self._dialect.quotes and re.search(rb"[\r\n]", cells[-1]):
            end = np.memmap(self.upload.text_path, mode="r")[-MIB:].tobytes()
            if not end.rstrip(b" \t\r\n" + self._dialect.delimiter.encode()).endswith(b'"'):
                row[len(others)].refuse(0, "opens a quotation mark that is never closed.")
        if len(others) > 1 and not any(others) and re.search(rb"[#:*]|\S+ \S+ \S", first[:200]):
            row[0].refuse(0, "looks like a remark under the table, not an item; remove that row.")


def _blank(cells: pa.Array) -> pa.Array:
    """Dashes count as nothing, since rows of them rule off a header."""
    return pc.equal(pc.binary_length(pc.ascii_ltrim(cells, " \t-")), 0)


def _checked(column: Column) -> pa.Array:
    """The cells as bytes unless they are UTF-8, so that only a column that is used is refused."""
    return column.cells if _is_valid(column.cells) else column.cells.cast(pa.binary())


def _is_utf8(path: Path) -> bool:
    with pa.memory_map(str(path)) as file:
        bounds = pa.py_buffer(np.array([0, file.size()], np.int64))
        return _is_valid(pa.Array.from_buffers(pa.large_string(), 1, [None, bounds, file.read_buffer()]))


def _is_valid(text: pa.Array) -> bool:
    with suppress(pa.ArrowInvalid):
        text.validate(full=True)
        return True
    return False
