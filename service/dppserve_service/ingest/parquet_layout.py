"""What a Parquet file's footer promises, learnt without reading its data."""

import io
from typing import NamedTuple

import pyarrow as pa
from pyarrow import parquet


class Chunk(NamedTuple):
    """One column of one row group. `by_differences`: a value may be stored as what it adds to the one before."""

    n_values: int
    least_bytes: int
    by_differences: bool = False


class RowGroup(NamedTuple):
    number: int
    n_rows: int
    chunks: dict[int, Chunk]


def row_groups(file: parquet.ParquetFile, leaves: list[int], file_bytes: int) -> list[RowGroup]:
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
        chunks = dict.fromkeys(leaves, Chunk(group.num_rows, 4 * group.num_rows))
        for leaf in variable:
            probe.require_describable(reader, number, leaf)
            chunk = group.column(leaf)
            n_values, by_differences = max(chunk.num_values, 0), any("DELTA" in name for name in chunk.encodings)
            chunks[leaf] = Chunk(n_values, max(4 * n_values, chunk.total_uncompressed_size), by_differences)
        groups.append(RowGroup(number, group.num_rows, chunks))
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
