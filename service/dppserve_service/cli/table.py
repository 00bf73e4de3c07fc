"""What the commands need from a file's table beside its dataset: its scores, and the chosen rows as they stand."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dppserve.errors import InvalidInputError
from dppserve.runtime import cached_property
from dppserve.tables import Choices, Roles, id_column, number_column, positions, roles_of
from dppserve_service.ingest.reading import open_table
from dppserve_service.ingest.upload import Upload


class UserTable:
    def __init__(self, upload: Upload) -> None:
        self._table = open_table(upload)
        self.names = self._table.names

    @cached_property
    def roles(self) -> Roles:
        """What the rule makes of the columns, with no options. Any fault is named when the file is read with them."""
        with suppress(InvalidInputError):
            return roles_of(self._table.head(), Choices())
        return Roles()

    def named(self, wanted: Collection[str]) -> list[str]:
        """The names in `wanted`, whose entries may be lists with commas; a missing one is refused."""
        return [self.names[column] for column in positions(self.names, wanted, self._table.hint)]

    def find(self, name: str) -> str | None:
        """The column called `name` in any case."""
        return name if name in self.names else next((own for own in self.names if own.lower() == name), None)

    def find_score(self) -> str | None:
        """The column called score, or else a search engine's own: a score before a distance."""
        if found := self.find("score"):
            return found
        return min((self.names[own] for own in self.roles.scores), key=lambda name: "distance" in name, default=None)

    def scores(self, name: str, id_name: str | None = None) -> dict[str, list[Any]]:
        """The request fields `scores` and, with `id_name`, `candidates`."""
        numbers, ids = positions(self.names, [name]), positions(self.names, [id_name] if id_name else [])
        fields: dict[str, list[Any]] = {"scores": []} | ({"candidates": []} if ids else {})
        for batch in self._table.read(numbers, ids, []):
            fields["scores"] += number_column(batch, numbers[0]).tolist()
            for column in ids:
                fields["candidates"] += id_column(batch, column).to_pylist()
        return fields

    def ids(self, name: str) -> list[str]:
        """The cells of one column, as ids."""
        [place] = positions(self.names, [name])
        return [id_ for batch in self._table.read([], [place], []) for id_ in id_column(batch, place).to_pylist()]

    def rows(self, ids: Collection[str], id_place: int | None, columns: list[int]) -> dict[str, list[Any]]:
        """The cells of the items with these ids, which are in the column `id_place` or else are row numbers."""
        keys, wanted = [] if id_place is None else [id_place], pa.array(list(ids), pa.large_string())
        found: dict[str, list[Any]] = {}
        n_read = 0
        for batch in self._table.read([], keys, [], columns):
            own = id_column(batch, keys[0]) if keys else pa.array(range(n_read, n_read + len(batch))).cast(wanted.type)
            chosen = pc.is_in(own, wanted)
            cells = [_plain(batch.columns[column].filter(chosen)) for column in columns]
            found |= {id_: row for id_, *row in zip(own.filter(chosen).to_pylist(), *cells, strict=True)}
            n_read += len(batch)
            if len(found) == len(wanted):
                break
        return found


def _plain(cells: pa.Array) -> list[Any]:
    """Python's own times stop at microseconds and at the year 9999. Bytes, such as an image's, are left out."""
    if "binary" in str(cells.type):
        return [None] * len(cells)
    is_time = pa.types.is_temporal(cells.type) and not pa.types.is_interval(cells.type)
    return (cells.cast(pa.string()) if is_time else cells).to_pylist()
