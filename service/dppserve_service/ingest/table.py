"""What every file with named columns has in common."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

import numpy as np
import orjson
import pyarrow as pa

from dppserve.errors import InvalidInputError
from dppserve.runtime import cached_property
from dppserve.tables import Batch, Column, head_rows
from dppserve_service.base.limits import MIB
from dppserve_service.datasets.texts import Texts
from dppserve_service.ingest.upload import NO_ROWS, Upload

_READ_AHEAD = 3
_MOST_HEAD_BYTES = 32 * MIB

Positions = Collection[int]


class Table(ABC):
    """A file's columns go by their positions in `names`."""

    names: list[str]
    #: The columns that are a pandas index.
    indexes: Sequence[str] = ()
    #: Whether the file says that an edge's two ends are different sorts of thing.
    bipartite = False

    def __init__(self, upload: Upload) -> None:
        self.upload = upload
        # The first batches with all their columns, whether they are the whole file, and the reading that gave them.
        self._held, self._holds_all = list[Batch](), False
        self._rest: Iterator[Batch] | None = None

    @abstractmethod
    def batches(self, wanted: Positions) -> Iterator[Batch]:
        """At least the `wanted` columns as the file has them, in batches that are not empty and take a few MB."""

    def require_header(self, numbers: Positions) -> None:  # noqa: B027
        """Refuse names that may not be a header at all."""

    @cached_property
    def head(self) -> Batch:
        """The first rows of every column: as many in any format, unless they are very large."""
        self._rest = self.batches(range(len(self.names)))
        self.hold(_MOST_HEAD_BYTES, n_rows := head_rows(len(self.names)))
        if not self._held:
            raise InvalidInputError(NO_ROWS)
        first = [batch.only(slice(n_rows)) for batch in self._held]
        if len({tuple(cells.type for cells in batch.columns.values()) for batch in first}) > 1 or len(first) == 1:
            return first[0]
        columns = {column: pa.concat_arrays([own.columns[column] for own in first]) for column in first[0].columns}
        return replace(first[0], columns=columns, rows=np.concatenate([own.rows for own in first])).only(slice(n_rows))

    def hold(self, n_bytes: int, n_rows: float = math.inf) -> None:
        """Read on after `head` until this much is held. A file that is held whole is never read again."""
        for batch in self._rest or ():
            self._held.append(batch)
            n_bytes -= sum(cells.get_total_buffer_size() for cells in batch.columns.values())
            if n_bytes < 0 or sum(map(len, self._held)) >= n_rows:
                return
        self._holds_all = self._rest is not None

    def read(self, numbers: Positions, ids: Positions, labels: Positions, others: Positions = ()) -> Iterator[Batch]:
        """These columns. Each batch is read on another thread while those before are checked and written."""
        if self._holds_all:
            yield from self._held
            return
        wanted, rest, self._rest = {*numbers, *ids, *labels, *others}, self._rest, None
        batches = chain(self._held, rest) if rest and len(wanted) == len(self.names) else self.batches(wanted)
        self._held = []
        with ThreadPoolExecutor(1, "read-ahead") as thread:
            coming = deque(thread.submit(next, batches, None) for _ in range(_READ_AHEAD))
            while (batch := coming.popleft().result()) is not None:
                coming.append(thread.submit(next, batches, None))
                yield batch
        pa.default_memory_pool().release_unused()

    def close(self) -> None:
        """Let go of the file, which `head` leaves open."""
        self._rest = None


def as_texts(cells: pa.Array, name: str) -> Texts:
    """One word a row, from large strings without nulls."""
    _, offsets, letters = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(cells) + 1, 8 * cells.offset) if len(cells) else np.zeros(1, np.int64)
    return Texts.of_unterminated(np.frombuffer(letters or b"", np.uint8), bounds, f"Column {name!r}")


def shown(column: Column) -> pa.Array:
    """The cells as text. A list or record is JSON, and bytes, such as an image's, are left out."""
    cells = column.cells
    if "binary" in str(cells.type) and not pa.types.is_nested(cells.type):
        cells = pa.nulls(len(cells))
    elif pa.types.is_nested(cells.type) or pa.types.is_interval(cells.type):
        cells = pa.array([None if own is None else orjson.dumps(own, default=str) for own in cells.to_pylist()])
    return column.strings(cells)
