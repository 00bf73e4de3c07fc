"""What CSV and Parquet files have in common: named columns, and the part that each plays."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NoReturn, Protocol, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from dppserve.errors import InvalidInputError
from dppserve_service.schemas.files import FileOptions
from dppserve_service.schemas.source import MAX_NAMED_COLUMNS

Rows = TypeVar("Rows")

_READ_AHEAD = 3


@dataclass(frozen=True)
class Batch:
    """Some rows of the columns asked for, by position in the file. `row_name(i)` is how a message calls row i."""

    names: list[str]
    columns: dict[int, pa.Array]
    row_name: Callable[[int], str]

    def refuse(self, row: int, column: int, fault: str) -> NoReturn:
        raise InvalidInputError(f"Column {self.names[column]!r} at {self.row_name(row)} {fault}")

    def refuse_first(self, faulty: pa.Array, column: int, fault: str) -> None:
        """Refuse the first row where `faulty` is true, if any; `{}` in `fault` stands for its cell."""
        if pc.any(faulty).as_py():
            row = pc.index(faulty, True).as_py()
            self.refuse(row, column, fault.format(repr(self.columns[column][row].as_py())[:100]))


class Table(Protocol):
    names: list[str]
    #: Added to a message about a missing column: why the names may not be what the user expects.
    hint: str

    def default_columns(self, taken: set[int]) -> list[int]:
        """The columns that hold data, but for those `taken`."""

    def batches(self, numbers: list[int], ids: list[int], labels: list[int]) -> Iterator[Batch]:
        """The rows, in batches that are not empty and take a few megabytes."""


@dataclass(frozen=True)
class Roles:
    """Positions of columns. `ids` and `quality` have one at most."""

    values: list[int]
    ids: list[int]
    quality: list[int]
    targets: list[int]
    attributes: list[int]
    tags: list[int]

    @classmethod
    def of(cls, table: Table, options: FileOptions) -> "Roles":
        ids, quality = (
            [] if name is None else positions(table, [name]) for name in (options.id_column, options.quality_column)
        )
        named = [
            positions(table, names)
            for names in (options.target_columns, options.attribute_columns, options.tag_columns)
        ]
        if len(ids) > 1 or len(quality) > 1:
            raise InvalidInputError("id_column and quality_column each name one column.")
        if max(map(len, named)) > MAX_NAMED_COLUMNS:
            raise InvalidInputError(f"A dataset may have {MAX_NAMED_COLUMNS} each of attributes, tags and targets.")
        taken = {column for columns in (ids, quality, *named) for column in columns}
        values = positions(table, options.columns) or table.default_columns(taken)
        if not values:
            raise InvalidInputError(f"No column is left for the numbers; name them in columns.{table.hint}")
        return cls(values, ids, quality, *named)


def positions(table: Table, wanted: list[str]) -> list[int]:
    """Where the columns are. An entry that is not itself a column's name is split at commas."""
    counts, position_of = Counter(table.names), {name: column for column, name in enumerate(table.names)}
    names = [name for entry in wanted for name in ([entry] if entry in counts else map(str.strip, entry.split(",")))]
    for name, times in Counter(names).items():
        if name not in counts:
            raise InvalidInputError(f"The file has no column {name!r}; it has {table.names[:30]}.{table.hint}")
        if counts[name] > 1:
            raise InvalidInputError(f"The file has more than one column {name!r}; rename all but one.")
        if times > 1:
            raise InvalidInputError(f"A list of columns names {name!r} twice.")
    return [position_of[name] for name in names]


def row_from_zero(first: int, row: int) -> str:
    """A `row_name` for a batch that starts at row `first` of a file without a header line."""
    return f"row {first + row} (from 0)"


def read_ahead(batches: Iterator[Rows]) -> Iterator[Rows]:
    """`batches`, read on another thread while those before are checked and written."""
    with ThreadPoolExecutor(1, "read-ahead") as thread:
        coming = deque(thread.submit(next, batches, None) for _ in range(_READ_AHEAD))
        while (batch := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, batches, None))
            yield batch
    pa.default_memory_pool().release_unused()
