"""From a request's data fields to a `Dataset`."""

from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
import pybase64
from numpy.typing import NDArray

from dppserve.errors import InvalidInputError
from dppserve.runtime import Floats, as_matrix, as_vector, frozen
from dppserve_service.base.waiting import paced
from dppserve_service.datasets.content import (
    ATTRIBUTE,
    TAG,
    TARGET,
    Content,
    Kind,
    narrowed,
    require_distinct,
    require_nodes,
    require_shape,
)
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.ids import are_default
from dppserve_service.datasets.texts import Texts
from dppserve_service.operations.context import Context
from dppserve_service.schemas.source import GraphSpec, InlineFields, ItemFields, SourceFields

_SOURCES = ("dataset", "features", "features_base64", "texts", "kernel_matrix", "marginal_kernel", "graph")
_BESIDE_INLINE = ("dimension", "dtype", "ids", "quality", "attributes", "tags", "target_columns")
_INLINE = frozenset(InlineFields.model_fields)


class EmbeddedTexts(NamedTuple):
    """What stands in a request's `texts` once `plan_with_texts` has embedded them."""

    vectors: Floats
    model_name: str


def open_source(context: Context, request: SourceFields) -> Dataset:
    """The stored or inline data that `request` names."""
    if request.dataset is not None and _INLINE.isdisjoint(request.model_fields_set):
        return context.datasets.open(request.dataset)
    if _source_of(request) != "dataset":
        return Dataset(inline_content(context, request))
    for name in _BESIDE_INLINE:
        if getattr(request, name) is not None:
            raise InvalidInputError(
                f"{name} goes with inline data, not with dataset: a stored dataset keeps what it was uploaded with. "
                "To choose or weigh its items, send candidates and scores."
            )
    return context.datasets.open(cast(str, request.dataset))


def inline_content(context: Context, request: ItemFields) -> Content:
    """The checked columns of a request's inline data."""
    source = _source_of(request)
    sent = getattr(request, source)
    kind, encoding = cast(Kind, source.removesuffix("_base64")), None
    if isinstance(sent, EmbeddedTexts):
        kind, encoding, sent = "features", {"text_model": sent.model_name}, sent.vectors
    if request.dtype is not None and source != "features_base64":
        raise InvalidInputError(f"dtype describes features_base64, not {source}; leave it out.")
    if source == "graph":
        n_items, numbers = _graph(sent, request, context.settings.max_nodes)
    else:
        values = _decoded(request) if source == "features_base64" else narrowed(as_matrix(sent, source))
        require_shape(kind, values.shape)
        n_items, numbers = len(values), {"values": values}
    if request.dimension is not None and n_items and request.dimension != numbers["values"].shape[1]:
        raise InvalidInputError(f"dimension is {request.dimension}, which {source} does not have; leave it out.")
    return Content(kind, n_items, numbers | _numbers(request, n_items), _texts(request, n_items), encoding=encoding)


def columns_alone(request: ItemFields) -> Content:
    """The checked columns of a request that has `ids` but no features."""
    n_items = len(request.ids or ())
    return Content("features", n_items, _numbers(request, n_items), _texts(request, n_items))


def _source_of(request: ItemFields) -> str:
    fields = request.__dict__
    sent = [name for name in _SOURCES if fields.get(name) is not None]
    if len(sent) != 1:
        allowed = ", ".join(name for name in _SOURCES if name in fields)
        raise InvalidInputError(
            f"Send exactly one source of data ({allowed}); this has {' and '.join(sent) or 'none'}."
        )
    return sent[0]


def _decoded(request: ItemFields) -> Floats:
    text, dimension, dtype = request.features_base64 or "", request.dimension, np.dtype(request.dtype or "float32")
    if dimension is None:
        raise InvalidInputError("features_base64 needs dimension, the count of numbers in a row.")
    try:
        raw = pybase64.b64decode(text, validate=True)
    except ValueError:
        raise InvalidInputError(
            "features_base64 is not base64. Use the standard alphabet (+ and /) with = padding and no line breaks."
        ) from None
    if len(raw) % (dtype.itemsize * dimension) or dimension >= 2**31:
        raise InvalidInputError(
            f"features_base64 holds {len(raw):,} bytes, which are not whole rows of dimension {dimension:,} "
            f"at {dtype.itemsize} bytes a number. Send little-endian {dtype}, or the dtype that they have."
        )
    rows = np.frombuffer(raw, dtype.newbyteorder("<")).reshape(len(raw) // (dtype.itemsize * dimension), dimension)
    return narrowed(as_matrix(rows, "features_base64"))


def _graph(graph: GraphSpec, request: ItemFields, max_nodes: int) -> tuple[int, dict[str, NDArray[Any]]]:
    for name in ("quality", "dimension"):
        if getattr(request, name) is not None:
            raise InvalidInputError(f"{name} has no meaning for a graph; leave it out.")
    for name, column in [("targets", graph.targets), ("weights", graph.weights)]:
        if column is not None and len(column) != len(graph.sources):
            raise InvalidInputError(
                f"graph.{name} has {len(column)} entries, but graph.sources has {len(graph.sources)}; send one an edge."
            )
    edges = {"sources": _array(graph.sources, np.int64), "targets": _array(graph.targets, np.int64)}
    named = max(int(ends.max(initial=-1)) for ends in edges.values()) + 1
    n_nodes = graph.n_nodes if graph.n_nodes is not None else named if request.ids is None else len(request.ids)
    require_nodes(n_nodes, max_nodes)
    for name, ends in edges.items():
        if (outside := np.flatnonzero(ends >= n_nodes)).size:
            raise InvalidInputError(
                f"graph.{name} has node {ends[outside[0]]} at edge {outside[0]}, but there are {n_nodes} nodes, "
                "numbered from 0. Raise n_nodes, or send more ids."
            )
    if graph.weights is not None:
        edges["weights"] = as_vector(_array(graph.weights), "graph.weights", non_negative=True)
    return n_nodes, edges


def _numbers(request: ItemFields, n_items: int) -> dict[str, NDArray[Any]]:
    numbers = {}
    if request.quality is not None:
        numbers["quality"] = as_vector(_array(request.quality), "quality", n_items, non_negative=True)
    for name, targets in (request.target_columns or {}).items():
        numbers[TARGET + name] = as_vector(_array(targets), f"target_columns[{name!r}]", n_items)
    return numbers


def _texts(request: ItemFields, n_items: int) -> dict[str, Texts]:
    texts = {}
    if request.ids is not None:
        _require_length(request.ids, "ids", n_items)
        ids = Texts.of(request.ids, "ids")
        if not are_default(ids):
            texts["ids"] = ids
    attributes, tags = request.attributes or {}, request.tags or {}
    require_distinct(list(attributes), list(tags))
    for name, words in attributes.items():
        _require_length(words, f"attributes[{name!r}]", n_items)
        texts[ATTRIBUTE + name] = Texts.of(words, f"attributes[{name!r}]")
    for name, lists in tags.items():
        _require_length(lists, f"tags[{name!r}]", n_items)
        counts = np.fromiter(map(len, paced(lists)), np.int64, n_items)
        texts[TAG + name] = Texts.of(list(chain.from_iterable(paced(lists))), f"tags[{name!r}]").grouped(counts)
    return texts


def _array(numbers: list[Any], dtype: type = np.float64) -> NDArray[Any]:
    """`np.array`, in steps between which other threads can run."""
    return frozen(np.fromiter(paced(numbers), dtype, len(numbers)))


def _require_length(column: list[Any], name: str, n_items: int) -> None:
    if len(column) != n_items:
        raise InvalidInputError(f"{name} has {len(column)} entries, but there are {n_items} items; send one per item.")
