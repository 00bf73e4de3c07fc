"""A table with one edge a row. Nodes are numbered in the order of their labels, so the whole list is held at once."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dppserve.errors import BeyondLimitsError, InvalidInputError
from dppserve_service.datasets.content import Content, require_nodes
from dppserve_service.ingest.csv_dialect import require_names
from dppserve_service.ingest.table import (
    Batch,
    Table,
    as_texts,
    id_column,
    number_column,
    positions,
    row_from_zero,
)
from dppserve_service.ingest.upload import Upload

_USUAL_NAMES = ("source", "target", "weight")
_COPIES_HELD = 6


def table_edges(table: Table, upload: Upload) -> Iterator[Content]:
    """The graph of a CSV or Parquet file."""
    columns = _edge_columns(table, upload)
    names = upload.findings.columns = [table.names[column] for column in columns]
    for graph in _graph(table.batches(columns[2:], columns[:2], []), columns, upload):
        options = upload.options
        if options.format == "csv" and options.header is None and not options.columns:
            _require_header(graph, names, upload)
        yield graph


def array_edges(blocks: Iterator[NDArray[Any]], upload: Upload) -> Iterator[Content]:
    """The graph of an array whose rows are source, target and perhaps weight."""

    def batches() -> Iterator[Batch]:
        first = 0
        for block in blocks:
            if block.shape[1] not in (2, 3):
                raise InvalidInputError(f"An edge list has 2 or 3 columns {_USUAL_NAMES}, not {block.shape[1]}.")
            cells = {column: pa.array(block[:, column].astype(np.float64)) for column in range(block.shape[1])}
            batch = Batch(list(_USUAL_NAMES), cells, partial(row_from_zero, first))
            for end in (0, 1):
                nodes = number_column(batch, end, non_negative=True)
                batch.refuse_first(pa.array((nodes % 1 > 0) | (nodes >= 2**53)), end, "is {}, not a node number.")
                cells[end] = pa.array(nodes.astype(np.int64))
            first += len(block)
            yield batch

    return _graph(batches(), [0, 1, 2], upload)


def _edge_columns(table: Table, upload: Upload) -> list[int]:
    columns = positions(table, upload.options.columns)
    if not columns:
        columns = table.default_columns(set())
        by_name = {table.names[column].lower(): column for column in columns}
        if "source" in by_name and "target" in by_name:
            columns = [by_name.pop(name) for name in _USUAL_NAMES if name in by_name]
            if by_name:
                upload.findings.note(f"The columns {list(by_name)[:20]} were not read; name a weight third in columns.")
    if len(columns) not in (2, 3) or "weight" in [table.names[column].lower() for column in columns[:2]]:
        raise InvalidInputError(
            "An edge list needs two or three columns: source, target and perhaps weight. "
            f"Name them in columns, from {table.names[:30]}.{table.hint}"
        )
    return columns


def _graph(batches: Iterator[Batch], columns: list[int], upload: Upload) -> Iterator[Content]:
    sources, targets, weights, n_bytes = [], [], [], 0
    for batch in batches:
        sources.append(id_column(batch, columns[0]))
        targets.append(id_column(batch, columns[1]))
        weights += [
            number_column(batch, column, non_negative=True) for column in columns[2:] if column in batch.columns
        ]
        n_bytes += sources[-1].nbytes + targets[-1].nbytes
        if _COPIES_HELD * n_bytes > upload.limits.memory_budget_bytes:
            raise BeyondLimitsError(
                f"The edge list needs more than {upload.limits.memory_budget_bytes:,} bytes (memory_budget_bytes)."
            )
    if not sources:
        return
    ends = pa.concat_arrays(sources + targets).dictionary_encode()
    labels, n_nodes, texts = ends.dictionary, upload.options.n_nodes, {}
    if n_nodes is None:
        if upload.options.format == "csv":
            _check_spelling(labels, upload)
        # By length first, so that numbers come in numeric order, and 0 to n - 1 are their own rows.
        keys = pa.table({"length": pc.binary_length(labels), "label": labels})
        order = pc.sort_indices(keys, [("length", "ascending"), ("label", "ascending")])
        n_nodes, node_of = len(labels), np.argsort(order.to_numpy())
        texts["ids"] = as_texts(labels.take(order), "source or target")
    else:
        node_of = _node_numbers(labels, n_nodes)
    require_nodes(n_nodes, upload.limits.max_nodes)
    numbers = dict(zip(("sources", "targets"), node_of[ends.indices.to_numpy()].reshape(2, -1), strict=True))
    yield Content("graph", n_nodes, numbers | ({"weights": np.concatenate(weights)} if weights else {}), texts)


def _check_spelling(labels: pa.Array, upload: Upload) -> None:
    """Labels are text, so among numbered nodes a number spelt another way, or a mark for a gap, is one more node."""
    whole = pc.ascii_is_decimal(labels)
    others = labels.filter(pc.invert(whole))
    if len(others) in (0, len(labels)):
        return
    bare = pc.replace_substring_regex(others, r"^(\d+)\.0+$", r"\1")
    twice = pc.is_in(bare, labels.filter(whole))
    if pc.any(twice).as_py() and pc.all(pc.ascii_is_decimal(bare)).as_py():
        first = pc.index(twice, True).as_py()
        raise InvalidInputError(
            f"The nodes {bare[first].as_py()[:100]!r} and {others[first].as_py()[:100]!r} may be one node or two. "
            "Write node numbers without decimals, or rename one of them."
        )
    if 2 * len(others) <= len(labels):
        named = [label[:50] for label in others[:3].to_pylist()]
        upload.findings.note(f"Most node labels are whole numbers; the others, such as {named}, are nodes too.")


def _node_numbers(labels: pa.Array, n_nodes: int) -> NDArray[np.int64]:
    plain = pc.match_substring_regex(labels, "^(0|[1-9][0-9]{0,17})$")
    numbers = pc.if_else(plain, labels, str(n_nodes)).cast(pa.int64()).to_numpy()
    if len(wrong := np.flatnonzero(numbers >= n_nodes)):
        raise InvalidInputError(
            f"The node {labels[wrong[0]].as_py()[:100]!r} is not a number below n_nodes ({n_nodes}). "
            "Leave n_nodes out to use the labels as ids."
        )
    return numbers


def _require_header(graph: Content, names: list[str], upload: Upload) -> None:
    """An edge between named nodes looks like a header, and would be lost as one."""
    if [name.lower() for name in names[:2]] == list(_USUAL_NAMES[:2]):
        return
    require_names(names[2:], upload)
    if "ids" in graph.texts and set(names[:2]) & set(graph.texts["ids"].words()):
        raise InvalidInputError(
            f"The first row, {names}, names a node, so it may be an edge rather than a header. "
            "Send header=false if it is an edge, or header=true."
        )
    upload.findings.note(f"The first row, {names}, was read as the header. If it is an edge, send header=false.")
