"""Parquet files, read by Arrow a few pages at a time, once the footer shows that they are within the limits."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from dppserve.errors import DppError, InvalidInputError
from dppserve.runtime import BLOCK_BYTES
from dppserve.tables import Batch, pandas_index, plain_columns
from dppserve_service.base.limits import MIB
from dppserve_service.ingest.table import Positions, Table
from dppserve_service.ingest.upload import Upload, require_columns


class _Chunk(NamedTuple):
    """One column of one row group. `by_differences`: a value may be stored as what it adds to the one before."""

    n_values: int
    least_bytes: int
    by_differences: bool = False


class _RowGroup(NamedTuple):
    number: int
    n_rows: int
    chunks: dict[int, _Chunk]


class ParquetTable(Table):
    def __init__(self, upload: Upload) -> None:
        super().__init__(upload)
        with self._opened() as file:
            require_columns(len(file.schema))
            self.indexes, self._counted = pandas_index(file.schema_arrow)
            self.names = [*plain_columns(pa.Table.from_batches([], file.schema_arrow)), *self._counted]

    def batches(self, wanted: Positions) -> Iterator[Batch]:
        names, first, n_bytes = {self.names[column]: column for column in wanted}, 0, 0
        with self._opened() as file:
            paths = (accumulate(path, "{}.{}".format) for path in file.reader.column_paths)
            leaves = [leaf for leaf, starts in enumerate(paths) if not names.keys().isdisjoint(starts)] or [0]
            groups = _row_groups(file, leaves, self.upload.path.stat().st_size)
            self.upload.require_unpacked(sum(chunk.least_bytes for group in groups for chunk in group.chunks.values()))
            for group, size in zip(groups, self._batch_sizes(leaves, groups), strict=True):
                for part in filter(len, file.reader.iter_batches(size, [group.number], leaves, use_threads=False)):
                    cells = plain_columns(pa.Table.from_batches([part]))
                    self.upload.require_unpacked(n_bytes := n_bytes + sum(own.nbytes for own in cells.values()))
                    rows = np.arange(first, first := first + len(part))
                    cells |= {name: pa.array(index.start + index.step * rows) for name, index in self._counted.items()}
                    yield Batch(self.names, {column: cells[name] for name, column in names.items()}, rows)

    def _batch_sizes(self, leaves: list[int], groups: list[_RowGroup]) -> list[int]:
        """For each row group, the rows that make a block, and that fit even if each repeats its longest strings."""
        budget, sizes = self.upload.settings.memory_budget_bytes // 16, []
        with self._opened(read_dictionary=leaves) as file:
            for group in groups:
                chunks = group.chunks.items()
                repeated = sum(_longest_repeatable(file, group, leaf) * chunk.n_values for leaf, chunk in chunks)
                n_values = sum(chunk.n_values for _, chunk in chunks)
                share = min(BLOCK_BYTES / max(8 * n_values, 1), budget / max(repeated, 1))
                sizes.append(int(max(1, min(group.n_rows * share, MIB))))
        return sizes

    @contextmanager
    def _opened(self, **options: Any) -> Iterator[parquet.ParquetFile]:
        try:
            with parquet.ParquetFile(
                self.upload.path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True, **options
            ) as file:
                yield file
        except (DppError, MemoryError):
            raise
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, OverflowError) as error:
            cause = str(error).replace(str(self.upload.path), "the file")[:300].rstrip(". \n")
            raise InvalidInputError(f"The file cannot be read as Parquet: {cause}.") from None


def _longest_repeatable(file: parquet.ParquetFile, group: _RowGroup, leaf: int) -> int:
    """The bytes of the longest value that a few bits of a column can stand for. `file` must keep its dictionaries."""
    column, chunk, cells = file.schema.column(leaf), group.chunks[leaf], None
    if column.physical_type != "BYTE_ARRAY":
        return max(0, column.length) if column.physical_type == "FIXED_LEN_BYTE_ARRAY" else 0
    if not chunk.by_differences:
        first = file.reader.iter_batches(1, [group.number], [leaf], use_threads=False)
        cells = next((rows.column(0) for rows in first), None)
    while cells is not None and pa.types.is_nested(cells.type):
        cells = cells.field(0) if pa.types.is_struct(cells.type) else cells.values
    if not isinstance(cells, pa.DictionaryArray):
        return chunk.least_bytes
    return pc.max(pc.binary_length(cells.dictionary)).as_py() or 0


def _row_groups(file: parquet.ParquetFile, leaves: list[int], file_bytes: int) -> list[_RowGroup]:
    """The row groups that have rows, with their chunks of the columns `leaves`."""
    columns = {leaf: file.schema.column(leaf) for leaf in leaves}
    variable = [
        leaf for leaf, column in columns.items() if column.max_repetition_level or column.physical_type == "BYTE_ARRAY"
    ]
    groups, probe = [], _Probe(file_bytes)
    reader = parquet.ParquetFile(probe, metadata=file.metadata, pre_buffer=False).reader
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        if group.num_rows < 0:
            raise ValueError(f"row group {number} has {group.num_rows} rows")
        if group.num_rows == 0:
            continue
        chunks = dict.fromkeys(leaves, _Chunk(group.num_rows, 4 * group.num_rows))
        for leaf in variable:
            probe.require_describable(reader, number, leaf)
            chunk = group.column(leaf)
            n_values, by_differences = max(chunk.num_values, 0), any("DELTA" in name for name in chunk.encodings)
            chunks[leaf] = _Chunk(n_values, max(4 * n_values, chunk.total_uncompressed_size), by_differences)
        groups.append(_RowGroup(number, group.num_rows, chunks))
    return groups


class _Probe(io.RawIOBase):
    """`RowGroupMetaData.column` aborts the process on a damaged description, where pyarrow's reader raises.

    So a reader goes first, on this stand-in, which has the file's length and none of its content. Once the reader
    asks for a chunk's bytes, it has accepted the chunk's description.
    """

    def __init__(self, length: int) -> None:
        self._length, self._asked = length, False

    def require_describable(self, reader: parquet.ParquetReader, group: int, leaf: int) -> None:
        self._asked = False
        try:
            reader.read_row_group(group, [leaf], use_threads=False)
        except (pa.ArrowException, OSError):
            if not self._asked:
                raise
        if not self._asked:
            raise ValueError(f"row group {group} has a column without data")

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._length

    def read(self, size: int = -1) -> bytes:
        self._asked = True
        return b""
