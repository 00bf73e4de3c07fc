"""Tables in memory, such as pandas and polars frames, as features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats, frozen
from dppserve.runtime.cost import workspace_budget
from dppserve.tables.cells import Batch, plain_columns
from dppserve.tables.encoding import Encoding, Gaps, RawReader, fit
from dppserve.tables.looks import head_rows
from dppserve.tables.rule import Choices, roles_of
from dppserve.text import TextModel

_DEEPEST_RECORD = 8
_default_model = cache(TextModel)


@dataclass(frozen=True)
class Encoded:
    """`features` (n, d), the `ids` if a column holds them, and in `reading` how each column was read."""

    features: Floats
    ids: list[str] | None
    reading: list[dict[str, Any]]
    notes: list[str]
    encoding: Encoding
    text_model: TextModel

    def encode(self, table: Any) -> Floats:
        """The features of more rows, on the same scales and with the same categories."""
        return self.encoding.read(batch_of(table)[0], self.text_model)


def encode(
    table: Any,
    *,
    columns: list[str] | None = None,
    ignore_columns: list[str] | None = None,
    category_columns: list[str] | None = None,
    text_column: str | None = None,
    id_column: str | None = None,
    standardize: bool | None = None,
    gaps: Gaps = "flag",
    text_model: TextModel | None = None,
) -> Encoded:
    """The features of a pandas, polars or Arrow table, or of a list of records, as an upload would read them.

    The options are those of an upload, and each overrides one of the rule's choices. It takes O(n d).

    >>> encode([{"id": "a", "age": 20, "income": 9e4}, {"id": "b", "age": 60, "income": 3e4}]).features.tolist()
    [[-1.0, 1.0], [1.0, -1.0]]
    """
    if gaps not in ("flag", "fill", "refuse"):
        raise InvalidInputError(f"gaps is {gaps!r}, but must be 'flag', 'fill' or 'refuse'.")
    batch, indexes = batch_of(table)
    if not len(batch):
        raise InvalidInputError("The table has no rows.")
    choices = Choices(columns or (), ignore_columns or (), category_columns or (), text_column, id_column, (), indexes)
    roles = roles_of(head := batch.only(slice(head_rows(len(batch.names)))), choices)
    if roles.ids and id_column is None:
        guessed = batch[roles.ids[0]]
        if guessed.has_blank() or len(guessed.cells.unique()) < len(batch):
            roles = roles_of(head, replace(choices, guess_ids=False))
    ids = batch[roles.ids[0]].ids().to_pylist() if roles.ids else None
    reader = RawReader(roles.features, gaps, text_model or _default_model())
    encoding, notes = fit(reader, raw := reader.read(batch), standardize)
    advice = "Leave out columns with many different values."
    workspace_budget(advice).require("Encoding the table", n_bytes=8 * len(raw) * encoding.dimension)
    features = frozen(encoding.transform(reader.codes.values())(raw))
    return Encoded(features, ids, encoding.account(batch.names, roles), roles.notes + notes, encoding, reader.model)


def batch_of(table: Any) -> tuple[Batch, list[str]]:
    """All of a table's rows, and the names of the columns that are a pandas index."""
    indexes: list[str] = []
    if isinstance(table, list) and all(isinstance(row, Mapping) for row in table):
        records = [flat_record(row) for row in table]
        columns = {name: column_of([row.get(name) for row in records]) for name in record_names(records)}
    else:
        arrow = _arrow_table(table)
        indexes, counted = pandas_index(arrow.schema)
        columns = plain_columns(arrow) | {name: pa.array(rows) for name, rows in counted.items()}
    n_rows = len(next(iter(columns.values()), ()))
    return Batch(list(columns), dict(enumerate(columns.values())), np.arange(n_rows)), indexes


def _arrow_table(table: Any) -> pa.Table:
    try:
        if not hasattr(table, "iloc"):
            return pa.table(table)
        frame = table.set_axis(list(map(str, table.columns)), axis=1)
        # Arrow refuses a column that mixes numbers and text, and pandas' own sparse columns.
        for name, kind in frame.dtypes.items():
            if hasattr(kind, "fill_value"):
                frame[name] = frame[name].sparse.to_dense()
            elif kind == np.dtype(object) and len({isinstance(cell, str) for cell in frame[name].dropna()}) > 1:
                frame[name] = frame[name].astype("string")
        return pa.Table.from_pandas(frame, nthreads=1)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InvalidInputError(f"The table cannot be read: {error}") from None


def pandas_index(schema: pa.Schema) -> tuple[list[str], dict[str, range]]:
    """The names of a frame's index columns, and the values of any that pandas describes in place of storing it."""
    names, counted = [], {}
    for index in (schema.pandas_metadata or {}).get("index_columns", []):
        if isinstance(index, str):
            names.append(index)
        elif index["name"] is not None or (index["start"], index["step"]) != (0, 1):
            name = "__index_level_0__" if index["name"] is None else str(index["name"])
            if name not in schema.names:
                names.append(name)
                counted[name] = range(index["start"], index["stop"], index["step"])
    return names, counted


def flat_record(record: Mapping[str, Any], depth: int = 0) -> Mapping[str, Any]:
    """`record` with the field b of a nested record a as "a.b"."""
    if depth == _DEEPEST_RECORD or dict not in map(type, record.values()):
        return record
    flat: dict[str, Any] = {}
    for name, value in record.items():
        inner = flat_record(value, depth + 1) if isinstance(value, dict) else None
        flat |= {name: value} if inner is None else {f"{name}.{key}": cell for key, cell in inner.items()}
    return flat


def record_names(records: Sequence[Mapping[str, Any]]) -> list[str]:
    """Every field's name. The fullest record sets their order, since some programs leave out a field that is null."""
    fullest = sorted(records, key=len, reverse=True)[:1]
    return list(dict.fromkeys(chain(*fullest, *records)))


def column_of(values: list[Any]) -> pa.Array:
    """Python values as a column; as text if they are of several types, or too large."""
    try:
        return pa.array(values)
    except (pa.ArrowException, OverflowError, UnicodeError):
        texts = [None if value is None else str(value).encode(errors="replace") for value in values]
        return pa.array(texts, pa.string())
