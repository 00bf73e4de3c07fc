"""What every file with named columns has in common."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from dppserve.errors import InvalidInputError
from dppserve.tables import Batch, head_rows
from dppserve_service.base.limits import MIB
from dppserve_service.datasets.texts import Texts

_READ_AHEAD = 3
_MOST_HEAD_BYTES = 32 * MIB


class Table(ABC):
    """A file's columns go by their positions in `names`."""

    names: list[str]
    #: Added to a message about a missing column: why the names may not be what the user expects.
    hint = ""
    #: The columns that are a pandas index.
    indexes: Sequence[str] = ()
    #: Whether the file says that an edge's two ends are different sorts of thing.
    bipartite = False
    # The batches that `head` has read and those after them, for a first reading that wants every column.
    _begun: Iterator[Batch] | None = None

    @abstractmethod
    def batches(self, wanted: Collection[int]) -> Iterator[Batch]:
        """The `wanted` columns as the file has them, in batches that are not empty and take a few megabytes."""

    def tidied(self, batch: Batch, numbers: Collection[int], ids: Collection[int], labels: Collection[int]) -> Batch:
        """`batch` without its format's ways of writing these columns."""
        return batch

    def require_header(self, head: Batch, numbers: Sequence[int]) -> None:  # noqa: B027
        """Refuse names that may not be a header at all."""

    def read(
        self, numbers: Collection[int], ids: Collection[int], labels: Collection[int], others: Collection[int] = ()
    ) -> Iterator[Batch]:
        """Tidied batches. Each is read on another thread while those before are checked and written."""
        wanted, begun, self._begun = {*numbers, *ids, *labels, *others}, self._begun, None
        batches = begun if begun and len(wanted) == len(self.names) else self.batches(wanted)
        with ThreadPoolExecutor(1, "read-ahead") as thread:
            coming = deque(thread.submit(next, batches, None) for _ in range(_READ_AHEAD))
            while (batch := coming.popleft().result()) is not None:
                coming.append(thread.submit(next, batches, None))
                yield self.tidied(batch, numbers, ids, labels)
        pa.default_memory_pool().release_unused()

    def close(self) -> None:
        """Let go of the file."""
        self._begun = None

    def head(self) -> Batch:
        """The first rows of every column: as many in any format, unless they are very large."""
        n_rows, first, n_bytes = head_rows(len(self.names)), list[Batch](), 0
        batches = self.batches(range(len(self.names)))
        for batch in batches:
            first.append(batch)
            n_bytes += sum(cells.nbytes for cells in batch.columns.values())
            if sum(map(len, first)) >= n_rows or n_bytes > _MOST_HEAD_BYTES:
                break
        self._begun = chain(first, batches)
        if not first:
            raise InvalidInputError("The file has no rows of data.")
        columns = {}
        for column in first[0].columns:
            pieces = [batch.columns[column][:n_rows] for batch in first]
            alike = len(pieces) > 1 and len({piece.type for piece in pieces}) == 1
            columns[column] = pa.concat_arrays(pieces)[:n_rows] if alike else pieces[0]
        n_rows = min(map(len, columns.values()))
        starts = [(batch, row) for batch in first for row in range(min(len(batch), n_rows))]
        columns = {column: cells[:n_rows] for column, cells in columns.items()}
        return replace(first[0], columns=columns, row_name=lambda row: starts[row][0].row_name(starts[row][1]))


def as_texts(cells: pa.Array, name: str) -> Texts:
    """One word a row, from large strings without nulls."""
    _, offsets, letters = cells.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(cells) + 1, 8 * cells.offset) if len(cells) else np.zeros(1, np.int64)
    return Texts.of_unterminated(np.frombuffer(letters or b"", np.uint8), bounds, f"Column {name!r}")
