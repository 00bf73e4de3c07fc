"""Uploads. A matrix and its columns go in binary form, and not at all if the server has them already."""

import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
from blake3 import blake3
from numpy.typing import NDArray

from dppserve_client.connection import Connection
from dppserve_client.encoding import as_rows, body_of, exact_type, row_blocks
from dppserve_client.errors import ConflictError, NotFoundError
from dppserve_client.fields import ItemFields

_MATRICES = ("features", "kernel_matrix", "marginal_kernel")
_UPLOAD = "/v1/datasets/upload"
# Loading Arrow takes longer than sending this much as JSON.
_PARQUET_FROM_BYTES = 1 << 20
_ROW_GROUP_BYTES = 32 << 20


async def upload(server: Connection, features: Any, fields: Mapping[str, Any]) -> Any:
    sent = {name: value for name, value in [("features", features), *fields.items()] if value is not None}
    # Anything but one matrix and its columns goes as JSON, for the server to judge.
    kind, *others = [name for name in sent if name not in ItemFields.__annotations__ or name == "texts"] or [""]
    if kind in _MATRICES and not others and len(sent[kind]):
        items = await server.work(_Items, kind, sent[kind], sent)
        if stored := await _stored(server, items):
            return stored
        with tempfile.TemporaryFile() as file:
            if options := await server.work(items.write, file):
                return await server.ask("POST", _UPLOAD, file, options)
    return await server.ask("POST", "/v1/datasets", await server.work(body_of, features, fields))


async def upload_file(server: Connection, path: Path, options: Mapping[str, Any]) -> Any:
    """What a table holds is known only once the server has read it, so only a plain .npy file can be skipped."""
    params = {"filename": path.name} | {name: value for name, value in options.items() if value is not None}
    kind, items = params.get("kind", "features"), None
    is_array = params.get("format", path.suffix.lower()[1:]) == "npy"
    if is_array and kind in _MATRICES and params.keys() <= {"format", "filename", "kind"}:
        with suppress(Exception):  # NumPy's parser fails in many ways. The server will say what is wrong with the file.
            values = await server.work(np.lib.format.open_memmap, path, "r")
            if values.offset + values.nbytes == path.stat().st_size:
                items = await server.work(_Items, kind, values, {})
    if items and (stored := await _stored(server, items)):
        return stored | {"columns": None, "means": None, "scales": None, "notes": []}
    with path.open("rb") as file:
        return await server.ask("POST", _UPLOAD, file, params)


async def _stored(server: Connection, items: "_Items") -> dict[str, Any] | None:
    """The server's copy, unless it is missing or damaged: uploading mends both."""
    with suppress(NotFoundError, ConflictError):
        return await server.ask("GET", f"/v1/datasets/{await server.work(items.content_id)}")
    return None


class _Items:
    """`values` of shape (n, d) of a `kind`, with ids, quality and named columns."""

    def __init__(self, kind: str, values: Any, columns: Mapping[str, Any]) -> None:
        self._kind, self._values = kind, as_rows(values)
        self._type = exact_type(self._values)
        ids, quality = columns.get("ids"), columns.get("quality")
        self._ids = None if ids is None else [_id_text(id_) for id_ in ids]
        self._quality = None if quality is None else np.asarray(quality, np.float64)
        self._attributes = {name: list(words) for name, words in (columns.get("attributes") or {}).items()}
        self._tags = {name: list(rows) for name, rows in (columns.get("tags") or {}).items()}
        if any(isinstance(row, str) for rows in self._tags.values() for row in rows):
            raise ValueError("tags takes one list of strings an item; one string an item belongs in attributes.")
        targets = columns.get("target_columns") or {}
        self._targets = {name: np.asarray(column, np.float64) for name, column in targets.items()}

    def content_id(self) -> str:
        """The id that the server gives this content, in O(size)."""
        numbers = {f"target:{name}": column for name, column in self._targets.items()}
        if self._quality is not None:
            numbers["quality"] = self._quality
        texts = {f"attribute:{name}": _text_arrays(words) for name, words in self._attributes.items()}
        for name, rows in self._tags.items():
            text, starts = _text_arrays([tag for row in rows for tag in row])
            texts[f"tag:{name}"] = text, starts[np.cumsum([0, *map(len, rows)])]
        if self._ids is not None and self._ids != list(map(str, range(len(self._values)))):
            texts["ids"] = _text_arrays(self._ids)
        arrays = {f"{key}/numbers": column for key, column in numbers.items()}
        for key, (text, starts) in texts.items():
            arrays |= {f"{key}/text": text, f"{key}/starts": starts}
        prints = [_fingerprint(name, array, array.dtype) for name, array in arrays.items()]
        prints.append(_fingerprint("values/numbers", self._values, self._type))
        return blake3(orjson.dumps([self._kind, len(self._values), sorted(prints)])).hexdigest()

    def write(self, file: IO[bytes]) -> dict[str, Any] | None:
        """Write the content to `file` and return the options to upload it with; None if JSON suits it better."""
        labels = [name for named in (self._attributes, self._tags, self._targets) for name in named]
        if not labels and self._ids is None and self._quality is None:
            np.save(file, self._values, allow_pickle=False)
            return {"format": "npy", "kind": self._kind}
        # A file's reader takes a blank for a missing value, and one name for one column.
        words = chain(self._ids or (), *(chain.from_iterable(rows) for rows in self._tags.values()))
        if self._values.nbytes < _PARQUET_FROM_BYTES or not all(words) or len(set(labels)) < len(labels):
            return None
        if not find_spec("pyarrow"):  # It is an extra of the client.
            return None
        return self._write_parquet(file, "_" * (1 + max(map(len, labels), default=0)))

    def _write_parquet(self, file: IO[bytes], unused: str) -> dict[str, Any]:
        """No label starts with `unused`, so it keeps the names of the other columns apart from theirs."""
        import pyarrow as pa
        from pyarrow import parquet

        own: dict[str, Any] = {"id_column": self._ids, "quality_column": self._quality}
        own = {option: column for option, column in own.items() if column is not None}
        columns = {unused + option: column for option, column in own.items()} | self._attributes | self._targets
        columns |= {name: pa.array(rows, pa.list_(pa.string())) for name, rows in self._tags.items()}
        for name, column in columns.items():
            if len(column) != len(self._values):
                raise ValueError(
                    f"{name.removeprefix(unused).removesuffix('_column')!r} has {len(column)} entries, "
                    f"but there are {len(self._values)} items."
                )
        table, width, start = pa.table(columns), self._values.shape[1], 0
        schema = table.schema.append(pa.field(unused, pa.list_(pa.from_numpy_dtype(self._type), width)))
        with parquet.ParquetWriter(file, schema, compression="none", use_dictionary=False) as writer:
            for block in row_blocks(self._values, _ROW_GROUP_BYTES):
                rows = pa.FixedSizeListArray.from_arrays(np.ascontiguousarray(block, self._type).ravel(), width)
                writer.write_table(table.slice(start, len(block)).append_column(unused, rows))
                start += len(block)
        return {option: unused + option for option in own} | {
            "format": "parquet",
            "kind": self._kind,
            "columns": [unused],
            "attribute_columns": list(self._attributes),
            "tag_columns": list(self._tags),
            "target_columns": list(self._targets),
        }


def _id_text(id_: object) -> str:
    if not isinstance(id_, str | int | np.integer) or isinstance(id_, bool):
        raise ValueError(f"ids holds {id_!r}, but an id must be a string or an integer.")
    return str(id_)


def _text_arrays(words: Iterable[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The words in UTF-8, each ended by a zero byte, and where each starts."""
    try:
        text = np.frombuffer("\0".join([*words, ""]).encode(), np.uint8)
    except TypeError as error:
        raise ValueError(f"Attributes and tags must be strings: {error}.") from None
    return text, np.concatenate([[0], np.flatnonzero(text == 0) + 1]).astype("<i8")


def _fingerprint(name: str, array: NDArray[Any], dtype: np.dtype[Any]) -> tuple[str, str, tuple[int, ...], str]:
    digest = blake3()
    for block in row_blocks(np.atleast_1d(array)):
        # Adding zero turns -0.0 into 0.0.
        digest.update((np.ascontiguousarray(block, dtype) + 0).reshape(-1).view(np.uint8).data)
    return name, dtype.str, array.shape, digest.hexdigest()
