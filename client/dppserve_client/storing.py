"""Uploading and listing datasets."""

import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np

from dppserve_client.answers import DatasetInfo
from dppserve_client.encoding import as_rows, body_of
from dppserve_client.errors import ConflictError, NotFoundError
from dppserve_client.fields import ItemFields
from dppserve_client.flows import Ask, Flow, Request
from dppserve_client.items import Items

_MATRICES = ("features", "kernel_matrix", "marginal_kernel")
_UPLOAD = "/v1/datasets/upload"


class DatasetList(TypedDict):
    datasets: list[DatasetInfo]
    damaged: list[str]


def upload(ask: Ask, features: Any, fields: Mapping[str, Any]) -> Flow[Any]:
    sent = {name: value for name, value in [("features", features), *fields.items()] if value is not None}
    # Anything but one matrix and its columns goes as it is, for the server to judge.
    kind, *others = [name for name in sent if name not in ItemFields.__annotations__] or [""]
    if kind in _MATRICES and not others and len(sent[kind]):
        items = yield lambda: Items(kind, as_rows(sent[kind]), cast(ItemFields, sent))
        if stored := (yield from _stored(ask, items)):
            return stored
        with tempfile.TemporaryFile() as file:
            if options := (yield partial(items.write, file)):
                return (yield from ask(Request("POST", _UPLOAD, file, options)))
    body = yield partial(body_of, features, fields)
    return (yield from ask(Request("POST", "/v1/datasets", body)))


def upload_file(ask: Ask, path: Path, options: Mapping[str, Any]) -> Flow[Any]:
    """What a table holds is known only once the server has read it, so only a plain .npy file can be skipped."""
    params = {"filename": path.name} | {name: value for name, value in options.items() if value is not None}
    kind = params.get("kind", "features")
    is_array = params.get("format", path.suffix.lower()[1:]) == "npy"
    if is_array and kind in _MATRICES and params.keys() <= {"format", "filename", "kind"}:
        items = yield partial(_items_in, path, kind)
        if items and (stored := (yield from _stored(ask, items))):
            return stored | {"columns": None, "means": None, "scales": None, "notes": []}
    with path.open("rb") as file:
        return (yield from ask(Request("POST", _UPLOAD, file, params)))


def list_all(ask: Ask) -> Flow[DatasetList]:
    found, after = DatasetList(datasets=[], damaged=[]), ""
    while after is not None:
        page = yield from ask(Request("GET", "/v1/datasets", params={"after": after}))
        found["datasets"] += page["datasets"]
        found["damaged"] += page["damaged"]
        after = page["next"]
    return found


def _items_in(path: Path, kind: str) -> Items | None:
    """None for a file that NumPy cannot map; the server will say what is wrong with it."""
    with suppress(Exception):  # The header is a Python literal, and its parsers fail in many ways.
        values = np.lib.format.open_memmap(path, "r")
        if values.offset + values.nbytes == path.stat().st_size:
            return Items(kind, as_rows(values), {})
    return None


def _stored(ask: Ask, items: Items) -> Flow[dict[str, Any] | None]:
    """The server's copy, unless it is missing or damaged: uploading mends both."""
    dataset_id = yield items.content_id
    with suppress(NotFoundError, ConflictError):
        return (yield from ask(Request("GET", f"/v1/datasets/{dataset_id}")))
    return None
