"""CSV files, parsed by Arrow. Every column's type is stated, so that ids such as 007 and NA stay as typed."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from isal import igzip, isal_zlib
from pyarrow import csv

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Indices
from dppserve_service.base.limits import MIB
from dppserve_service.ingest.csv_dialect import (
    ENCODING_ADVICE,
    TITLE_ADVICE,
    decimal_mark,
    explain,
    parsed,
    read_header,
    require_names,
    trimmed,
)
from dppserve_service.ingest.table import Batch, read_ahead
from dppserve_service.ingest.upload import Upload

_MOST_ROWS_OF_SPACES = 10_000


class CsvTable:
    hint = TITLE_ADVICE

    def __init__(self, upload: Upload) -> None:
        self._upload, self._path = upload, _plain_text(upload)
        self._header = read_header(self._path, upload)
        self.names = self._header.names
        self._must_be_blank: list[int] = []
        self._rows_of_spaces: list[int] = []

    def default_columns(self, taken: set[int]) -> list[int]:
        free = [column for column in range(len(self.names)) if column not in taken]
        self._must_be_blank = [column for column in free if not self.names[column]]
        named = [column for column in free if self.names[column]]
        require_names([self.names[column] for column in named], self._upload)
        return named

    def batches(self, numbers: list[int], ids: list[int], labels: list[int]) -> Iterator[Batch]:
        options, first_row = self._upload.options, next(iter(self._header.first_rows), [])
        lists = {column for column, cell in enumerate(first_row) if "[" in cell[:2]}
        if both := set(numbers) & {*ids, *labels}:
            raise InvalidInputError(
                f"Column {self.names[min(both)]!r} is named both as numbers and as text; choose one."
            )
        types = dict.fromkeys(range(len(self.names)), pa.binary()) | dict.fromkeys([*ids, *labels], pa.string())
        types |= {column: pa.string() if column in lists else pa.float64() for column in numbers}
        decimal = decimal_mark(self._header, numbers, self._upload)
        for batch in self._filled_rows(read_ahead(self._read(types, decimal))):
            for column in self._must_be_blank:
                if not pc.all(_blank(batch.columns[column])).as_py():
                    raise InvalidInputError(
                        f"Column {column + 1} has values but no name. Name it, or choose the others with columns."
                        f"{TITLE_ADVICE}"
                    )
            cells = {column: parsed(batch, column) for column in lists.intersection(numbers)}
            if options.trim is not False:
                cells |= {column: trimmed(batch, column, column in ids, self._upload) for column in {*ids, *labels}}
            yield replace(batch, columns=batch.columns | cells)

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
                last = Batch(self.names, dict(enumerate(columns)), partial(self._row_name, n_read + kept))
                n_filled += len(kept)
                if n_filled <= n_read + kept[-1]:
                    self._explain_gap(
                        last, np.flatnonzero(n_read + kept != np.arange(n_filled - len(kept), n_filled))[0]
                    )
                yield last
            n_read += len(rows)
        if last is not None:
            self._require_closed_quote(last)

    def _read(self, types: dict[int, pa.DataType], decimal: str) -> Iterator[pa.RecordBatch]:
        block = max(MIB, 256 * len(self.names))
        names, is_utf8 = [str(column) for column in types], _is_utf8(self._path)
        try:
            with pa.OSFile(str(self._path)) as file:
                # On one thread Arrow knows the number of the row that it refuses.
                reading = csv.ReadOptions(
                    use_threads=False, block_size=block, skip_rows=self._header.n_lines, column_names=names
                )
                parsing = csv.ParseOptions(
                    delimiter=self._header.delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=len(names) > 1,
                    # pyarrow cannot hand over a row that is not UTF-8, and prints a traceback if it has to.
                    invalid_row_handler=self._judge_uneven_row if is_utf8 else None,
                )
                converting = csv.ConvertOptions(
                    column_types=dict(zip(names, types.values(), strict=True)),
                    null_values=[""],
                    decimal_point=decimal,
                )
                yield from csv.open_csv(file, reading, parsing, converting)
        except pa.ArrowInvalid as error:
            cause = explain(str(error), self.names, self._header.n_lines, decimal, block)
            if not is_utf8 and ENCODING_ADVICE not in cause:
                cause += f" Also, the file is not UTF-8 text. {ENCODING_ADVICE}"
            raise InvalidInputError(cause) from None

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
        if len(self.names) == 1:
            batch.refuse(row_after, 0, "follows a blank row, which may be a missing number. Fill it in or remove it.")
        self._upload.findings.note("Rows in which every cell is blank were left out.")

    def _require_closed_quote(self, last: Batch) -> None:
        """Arrow lets an open quotation run to the end of the file, taking every later row with it."""
        cells = last.columns[len(self.names) - 1]
        if cells.type != pa.float64() and re.search(rb"[\r\n]", cells.cast(pa.binary())[-1].as_py().strip()):
            with self._path.open("rb") as file:
                file.seek(max(0, self._path.stat().st_size - MIB))
                if not file.read().rstrip(b" \t\r\n" + self._header.delimiter.encode()).endswith(b'"'):
                    last.refuse(len(cells) - 1, len(self.names) - 1, "opens a quotation mark that is never closed.")


def _blank(cells: pa.Array) -> pa.Array:
    return cells.is_null() if cells.type == pa.float64() else pc.equal(pc.binary_length(cells), 0)


def _is_utf8(path: Path) -> bool:
    with pa.memory_map(str(path)) as file:
        bounds = pa.py_buffer(np.array([0, file.size()], np.int64))
        try:
            pa.Array.from_buffers(pa.large_string(), 1, [None, bounds, file.read_buffer()]).validate(full=True)
        except pa.ArrowInvalid:
            return False
    return True


def _plain_text(upload: Upload) -> Path:
    """The file, unpacked and in UTF-8."""
    path, encoding = upload.as_file(), upload.options.encoding
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    try:
        if packed:
            with path.open("rb") as file, igzip.open(file) as unpacked:
                path = upload.spool("unpacked", unpacked.read, lambda size: upload.require_unpacked(size, file.tell()))
        if encoding != "utf-8":
            with path.open(encoding=encoding, newline="") as text:
                path = upload.spool("decoded", lambda size: text.read(size).encode())
    except (igzip.BadGzipFile, EOFError, isal_zlib.error) as error:  # type: ignore[misc]
        raise InvalidInputError(f"The gzip file is damaged or cut short: {error}.") from None
    except UnicodeError:
        raise InvalidInputError(f"The file is not {encoding} text. {ENCODING_ADVICE}") from None
    return path
