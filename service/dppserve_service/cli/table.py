"""What the commands need from a CSV or Parquet file beside its dataset: which columns are text, scores, whole rows."""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dppserve_service.base.limits import Limits
from dppserve_service.disk.scratch import Scratch
from dppserve_service.ingest.csv_table import CsvTable
from dppserve_service.ingest.parquet_table import ParquetTable
from dppserve_service.ingest.table import Table, id_column, is_list, number_column, positions
from dppserve_service.ingest.upload import Findings, Upload
from dppserve_service.schemas.files import FileOptions

# Numbers in any dress, lists of them, and the usual words for a missing one. The reader takes or refuses each by name.
_DRESS = r"[-+−()%\p{Sc}\s\pZ]*"
_MEANT_AS_NUMBER = rf"(?i)^{_DRESS}([.,]?\d[\d.,'’\s\pZ]*(e[-+]?\d+)?{_DRESS}|\[\s*[-.\d].*|#?n/?a|nan|null|inf|\?|)$"
_DOTTED_DATE = r"^\d\d?\.\s?\d\d?\.\s?\d{2,4}$"


class UserTable:
    """Any unpacked copy of the file is kept under `folder`."""

    def __init__(self, path: Path, options: FileOptions, limits: Limits, folder: Path) -> None:
        scratch = Scratch(Path(tempfile.mkdtemp(dir=folder)))
        upload = Upload(path, path.stat().st_size, options, limits, scratch, Findings())
        self._table: Table = CsvTable(upload) if options.format == "csv" else ParquetTable(upload)
        self.names = self._table.names

    def named(self, wanted: Sequence[str]) -> list[str]:
        """The names in `wanted`, whose entries may be lists with commas; a missing one is refused."""
        return [self.names[column] for column in positions(self._table, list(wanted))]

    def find(self, name: str) -> str | None:
        """The column called `name` in any case."""
        return name if name in self.names else next((own for own in self.names if own.lower() == name), None)

    def split(self, taken: Collection[str]) -> tuple[list[str], list[str]]:
        """The names of the other columns of numbers, and of text, judged by most cells of the first block of rows."""
        others = {column for column, name in enumerate(self.names) if name in taken}
        # pandas and R write row labels first, without a name.
        text = [0] if not self.names[0] and 0 not in others else []
        free = self._table.default_columns({*others, *text})
        if free and (batch := next(self._table.batches([], [], free), None)):
            text += [column for column in free if _is_text(batch.columns[column])]
        numbers = self._table.default_columns({*others, *text})
        return [self.names[column] for column in numbers], [self.names[column] for column in text]

    def scores(self, name: str, id_name: str | None = None) -> dict[str, list[Any]]:
        """The request fields `scores` and, with `id_name`, `candidates`."""
        numbers, ids = positions(self._table, [name]), positions(self._table, [id_name] if id_name else [])
        fields: dict[str, list[Any]] = {"scores": []} | ({"candidates": []} if ids else {})
        for batch in self._table.batches(numbers, ids, []):
            fields["scores"] += number_column(batch, numbers[0]).tolist()
            for column in ids:
                fields["candidates"] += id_column(batch, column).to_pylist()
        return fields

    def rows(self, ids: Collection[str], id_name: str | None, columns: list[int]) -> dict[str, list[Any]]:
        """The cells of the items with these ids, as they stand in the file."""
        keys, wanted = positions(self._table, [id_name] if id_name else []), pa.array(list(ids), pa.large_string())
        found: dict[str, list[Any]] = {}
        n_read = 0
        for batch in self._table.batches([], keys, columns):
            n_rows = len(next(iter(batch.columns.values())))
            own = id_column(batch, keys[0]) if keys else pa.array(range(n_read, n_read + n_rows)).cast(wanted.type)
            chosen = pc.is_in(own, wanted)
            cells = [_plain(batch.columns[column].filter(chosen)) for column in columns]
            found |= {id_: row for id_, *row in zip(own.filter(chosen).to_pylist(), *cells, strict=True)}
            n_read += n_rows
            if len(found) == len(wanted):
                break
        return found


def _is_text(cells: pa.Array) -> bool:
    if cells.type in (pa.string(), pa.large_string()):
        filled = cells.filter(pc.greater(pc.binary_length(cells), 0))[:1000]
        numbers = pc.and_not(*(pc.match_substring_regex(filled, form) for form in (_MEANT_AS_NUMBER, _DOTTED_DATE)))
        return not len(filled) or pc.mean(numbers).as_py() < 0.5
    kind = cells.type.value_type if is_list(cells.type) else cells.type
    return not any(
        is_(kind) for is_ in (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean)
    )


def _plain(cells: pa.Array) -> list[Any]:
    """Python's own times stop at microseconds and at the year 9999."""
    is_time = pa.types.is_temporal(cells.type) and not pa.types.is_interval(cells.type)
    return (cells.cast(pa.string()) if is_time else cells).to_pylist()
