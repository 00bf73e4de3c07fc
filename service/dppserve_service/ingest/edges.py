"""A table with one edge a row. Nodes are numbered in the order of their labels, so the whole list is held at once."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dppserve.errors import InvalidInputError
from dppserve.tables import Batch, id_column, listed, look_of, number_column, positions, row_from_zero, words_of
from dppserve_service.datasets.content import Content, require_nodes
from dppserve_service.ingest.table import Table, as_texts
from dppserve_service.ingest.upload import Upload

_USUAL_NAMES = ("source", "target", "weight")
_COPIES_HELD = 6
# These match the words of a column's name, joined by spaces.
_ENDS = [
    (r"(source|src)( .*)?", r"(target|dst|dest|destination|tgt)( .*)?"),
    (r"from( .*)?|.* from", r"to( .*)?|.* to"),
    (r"(origin|start)( id| node| station.*)?", r"(dest|destination|end)( id| node| station.*)?"),
    (r"(node|vertex|id|gene|protein|user) ?(1|a)", r"(node|vertex|id|gene|protein|user) ?(2|b)"),
    ("u", "v"),
    ("i", "j"),
    ("head", "tail"),
]
_WHO = r"(user|customer|person|author|actor|member|reviewer|student|visitor) ?(id|name)?"
_WHAT = r"(item|movie|film|product|book|song|track|artist|article|paper|business|course|group|page|tag) ?(id|name)?"
_WEIGHT = r"(.* )?(weights?|w|strength|similarity|affinity|count|frequency|rating|score|value)"
_DISTANCE = r"(.* )?(distances?|dist|length|len|cost|duration|latency|travel time|km|miles|meters|metres|minutes)( .*)?"
_NO_WEIGHT = r"(.* )?(time|timestamp|ts|date|year|at|id|key|index|type|label|sign|layer)( .*)?|unnamed 0|index level 0|"


def ends_of(names: list[str]) -> list[int]:
    """The two columns whose names say that they are an edge's ends, or none."""
    spoken = [" ".join(words_of(name)) for name in names]
    for pair in [*_ENDS, (_WHO, _WHAT)]:
        found = [[column for column, words in enumerate(spoken) if re.fullmatch(end, words)] for end in pair]
        if all(found):  # Of "source" and "source type", the shorter.
            return [min(columns, key=lambda column: len(spoken[column])) for columns in found]
    return []


def table_edges(table: Table, upload: Upload) -> Content:
    """The graph of a file with named columns."""
    options, head = upload.options, table.head()
    columns = positions(head.names, options.columns, head.hint) or _edge_columns(head, upload)
    names = upload.findings.columns = [head.names[column] for column in columns]
    if len(columns) not in (2, 3) or "weight" in [name.lower() for name in names[:2]]:
        raise InvalidInputError(
            "An edge list needs two or three columns: source, target and perhaps weight. "
            f"Name them in columns, from {head.names[:30]}.{head.hint}"
        )
    roles = dict(zip(columns, ("source", "target_node", "weight"), strict=False))
    upload.findings.reading = [{"name": name, "role": roles.get(own, "unused")} for own, name in enumerate(head.names)]
    two_sorts = all(
        re.fullmatch(end, " ".join(words_of(name))) for end, name in zip((_WHO, _WHAT), names, strict=False)
    )
    sorts = ["left", "right"] if table.bipartite else names[:2] if two_sorts or options.bipartite else None
    graph = _graph(
        table.read(columns[2:], columns[:2], []), columns, None if options.bipartite is False else sorts, upload
    )
    if options.format in ("csv", "xlsx") and options.header is None and not options.columns and not ends_of(names):
        table.require_header(head, columns[2:] or columns)
        _require_header(graph, names, upload)
    return graph


def array_edges(blocks: Iterator[NDArray[Any]], upload: Upload) -> Content:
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

    return _graph(batches(), [0, 1, 2], ["left", "right"] if upload.options.bipartite else None, upload)


def _edge_columns(head: Batch, upload: Upload) -> list[int]:
    """The ends by their names, or else the first two columns; and a weight only where nothing speaks against it."""
    ignored = positions(head.names, upload.options.ignore_columns, head.hint)
    spoken = {column: " ".join(words_of(name)) for column, name in enumerate(head.names) if column not in ignored}
    free = [
        column for column, words in spoken.items() if not re.fullmatch(r"(edge )?id|unnamed 0|index level 0|", words)
    ]
    ends = ends_of([head.names[column] if column in spoken else "" for column in range(len(head.names))])
    if not ends and len(free) not in (2, 3):
        return free
    ends = ends or free[:2]
    others = [column for column in spoken if column not in ends and head.names[column]]
    numeric = [column for column in others if look_of(head, column).sort == "number"]
    distances = [column for column in numeric if re.fullmatch(_DISTANCE, spoken[column])]
    weights = [column for column in others if spoken[column] == "weight"][:1]
    # Beside source and target, as Gephi names them, only a column named weight is one.
    if not weights and (upload.options.format == "edgelist" or [spoken[end] for end in ends] != ["source", "target"]):
        possible = [own for own in numeric if own not in distances and not re.fullmatch(_NO_WEIGHT, spoken[own])]
        possible = [column for column in possible if not _counts_seconds(head, column)]
        weights = [own for own in possible if re.fullmatch(_WEIGHT, spoken[own]) or len(others) == 1][:1]
        if distances and not weights:
            source, target, distance = (head.names[column] for column in (*ends, distances[0]))
            raise InvalidInputError(
                f"Column {distance!r} looks like a distance, but a weight is a closeness: the longest edge would be "
                f"the strongest tie. Send columns={source},{target} for no weights, or save a closeness such as "
                "1 / distance as weight."
            )
        for column in weights:
            upload.findings.note(
                f"Column {head.names[column]!r} was read as the weight, which is higher for closer nodes."
            )
    if unread := [head.names[column] for column in others if column not in weights]:
        upload.findings.note(f"Not read: {listed(unread)}. To use a closeness as the weight, name it third in columns.")
    return ends + weights


def _counts_seconds(head: Batch, column: int) -> bool:
    look = look_of(head, column)
    return look.whole and look.values.min() > 1e8


def _graph(batches: Iterator[Batch], columns: list[int], sorts: list[str] | None, upload: Upload) -> Content:
    """With `sorts`, the names of two sorts of node, a source and a target are never one node."""
    sources, targets, weights, n_bytes = [], [], [], 0
    for batch in batches:
        sources.append(id_column(batch, columns[0]))
        targets.append(id_column(batch, columns[1]))
        weights += [
            number_column(batch, column, non_negative=True) for column in columns[2:] if column in batch.columns
        ]
        n_bytes += sources[-1].nbytes + targets[-1].nbytes
        upload.require_memory("The edge list", _COPIES_HELD * n_bytes)
    if not sources:
        raise InvalidInputError("The file has no rows of data.")
    both, n_nodes, texts = [pa.concat_arrays(sources), pa.concat_arrays(targets)], upload.options.n_nodes, {}
    if sorts and n_nodes is None and pc.any(pc.is_in(*both)).as_py():
        both = [pc.binary_replace_slice(own, 0, 0, f"{sort}:") for own, sort in zip(both, sorts, strict=True)]
        upload.findings.note(
            f"The two ends are different sorts of node, so their ids start with {sorts[0] + ':'!r} and "
            f"{sorts[1] + ':'!r}. If equal labels are one node, send bipartite=false."
        )
    ends = pa.concat_arrays(both).dictionary_encode()
    labels = ends.dictionary
    if n_nodes is None:
        if upload.options.format in ("csv", "edgelist"):
            _check_spelling(labels, upload)
        # By length first, so that numbers come in numeric order, and 0 to n - 1 are their own rows.
        keys = pa.table({"length": pc.binary_length(labels), "label": labels})
        order = pc.sort_indices(keys, [("length", "ascending"), ("label", "ascending")])
        n_nodes, node_of = len(labels), np.argsort(order.to_numpy())
        texts["ids"] = as_texts(labels.take(order), "source or target")
    else:
        node_of = _node_numbers(labels, n_nodes)
    require_nodes(n_nodes, upload.settings.max_nodes)
    numbers = dict(zip(("sources", "targets"), node_of[ends.indices.to_numpy()].reshape(2, -1), strict=True))
    return Content("graph", n_nodes, numbers | ({"weights": np.concatenate(weights)} if weights else {}), texts)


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
    if "ids" in graph.texts and set(names[:2]) & set(graph.texts["ids"].words()):
        raise InvalidInputError(
            f"The first row, {names}, names a node, so it may be an edge rather than a header. "
            "Send header=false if it is an edge, or header=true."
        )
    upload.findings.note(f"The first row, {names}, was read as the header. If it is an edge, send header=false.")
