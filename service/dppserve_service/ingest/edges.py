"""A table with one edge a row. Nodes are numbered in the order of their labels, so the whole list is held at once."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from dppserve.errors import InvalidInputError
from dppserve.tables import Batch, Look, listed, spoken
from dppserve_service.datasets.content import Content, require_nodes
from dppserve_service.ingest.table import Table, as_texts
from dppserve_service.ingest.upload import NO_ROWS, Upload

_USUAL_NAMES, _SIDES = ["source", "target", "weight"], ["left", "right"]
_COPIES_HELD = 6
# These match a column's name once it is `spoken`.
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
_NO_END = r"(edge )?id|unnamed 0|index level 0|"
_NO_WEIGHT = r"(.* )?(time|timestamp|ts|date|year|at|id|key|index|type|label|sign|layer)( .*)?|unnamed 0|index level 0|"


def ends_of(names: list[str]) -> list[int]:
    """The two columns whose names say that they are an edge's ends, or none."""
    words = list(map(spoken, names))
    for pair in [*_ENDS, (_WHO, _WHAT)]:
        found = [[column for column, own in enumerate(words) if re.fullmatch(end, own)] for end in pair]
        if all(found):  # Of "source" and "source type", the shorter.
            return [min(columns, key=lambda column: len(words[column])) for columns in found]
    return []


def table_edges(table: Table) -> Content:
    """The graph of a file with named columns."""
    upload, options, head = table.upload, table.upload.options, table.head
    columns = head.positions(options.columns) or _edge_columns(head, upload)
    names = upload.findings.columns = [head.names[column] for column in columns]
    if len(columns) not in (2, 3) or "weight" in [name.lower() for name in names[:2]]:
        raise InvalidInputError(
            "An edge list needs two or three columns: source, target and perhaps weight. "
            f"Name them in columns, from {head.names[:30]}.{head.hint}"
        )
    roles = dict(zip(columns, ("source", "target_node", "weight"), strict=False))
    upload.findings.reading = [{"name": name, "role": roles.get(own, "unused")} for own, name in enumerate(head.names)]
    named_apart = re.fullmatch(_WHO, spoken(names[0])) and re.fullmatch(_WHAT, spoken(names[1]))
    bipartite = bool(table.bipartite or named_apart) if options.bipartite is None else options.bipartite
    sorts = [] if not bipartite else _SIDES if table.bipartite else names[:2]
    graph = _graph(table.read(columns[2:], columns[:2], []), columns, sorts, upload)
    if options.format in ("csv", "xlsx") and options.header is None and not options.columns and not ends_of(names):
        table.require_header(columns[2:] or columns)
        # An edge between named nodes looks like a header, and would be lost as one.
        if "ids" in graph.texts and set(names[:2]) & set(graph.texts["ids"].words()):
            raise InvalidInputError(
                f"The first row, {names}, names a node, so it may be an edge rather than a header. "
                "Send header=false if it is an edge, or header=true."
            )
        upload.note(f"The first row, {names}, was read as the header. If it is an edge, send header=false.")
    return graph


def array_edges(blocks: Iterator[NDArray[Any]], upload: Upload) -> Content:
    """The graph of an array whose rows are source, target and perhaps weight."""

    def batches(first: int = 0) -> Iterator[Batch]:
        for block in blocks:
            if block.shape[1] not in (2, 3):
                raise InvalidInputError(f"An edge list has 2 or 3 columns {_USUAL_NAMES}, not {block.shape[1]}.")
            cells = dict(enumerate(map(pa.array, block.T.astype(np.float64))))
            batch = Batch(_USUAL_NAMES, cells, np.arange(first, first := first + len(block)))
            for end in (0, 1):
                nodes = batch[end].finite_numbers(non_negative=True)
                batch[end].refuse_first((nodes % 1 > 0) | (nodes >= 2**53), "is {}, not a node number.")
            yield batch

    return _graph(batches(), [0, 1, 2], _SIDES if upload.options.bipartite else [], upload)


def _edge_columns(head: Batch, upload: Upload) -> list[int]:
    """The ends by their names, or else the first two columns; and a weight only where nothing speaks against it."""
    ignored = head.positions(upload.options.ignore_columns)
    names = ["" if column in ignored else name for column, name in enumerate(head.names)]
    free = [column for column, name in enumerate(names) if not re.fullmatch(_NO_END, spoken(name))]
    if not (ends := ends_of(names)) and len(free) not in (2, 3):
        return free
    ends = ends or free[:2]
    others = {column: Look(head[column]) for column, name in enumerate(names) if name and column not in ends}
    weights = [column for column, look in others.items() if look.is_named("weight")][:1]
    # Beside source and target, as Gephi names them, only a column named weight is one.
    from_gephi = upload.options.format != "edgelist" and [spoken(names[end]) for end in ends] == ["source", "target"]
    if not weights and not from_gephi:
        weights = [column for column, look in others.items() if _may_be_weight(look, len(others) == 1)][:1]
        distances = [look.name for look in others.values() if look.sort == "number" and look.is_named(_DISTANCE)]
        if weights:
            upload.note(f"Column {names[weights[0]]!r} was read as the weight, which is higher for closer nodes.")
        elif distances:
            raise InvalidInputError(
                f"Column {distances[0]!r} looks like a distance, but a weight is a closeness: the longest edge would "
                f"be the strongest tie. Send columns={names[ends[0]]},{names[ends[1]]} for no weights, or save a "
                "closeness such as 1 / distance as weight."
            )
    if unread := [names[column] for column in others if column not in weights]:
        upload.note(f"Not read: {listed(unread)}. To use a closeness as the weight, name it third in columns.")
    return ends + weights


def _may_be_weight(look: Look, alone: bool) -> bool:
    counts_seconds = look.whole and look.values.min() > 1e8
    ruled_out = look.sort != "number" or counts_seconds or look.is_named(_DISTANCE) or look.is_named(_NO_WEIGHT)
    return not ruled_out and (alone or look.is_named(_WEIGHT))


def _graph(batches: Iterator[Batch], columns: list[int], sorts: list[str], upload: Upload) -> Content:
    """With `sorts`, the names of two sorts of node, a source and a target are never one node."""
    sources, targets, weights, n_bytes = [], [], [], 0
    for batch in batches:
        sources.append(batch[columns[0]].ids())
        targets.append(batch[columns[1]].ids())
        weights += [batch[own].finite_numbers(non_negative=True) for own in columns[2:] if own in batch.columns]
        n_bytes += sources[-1].nbytes + targets[-1].nbytes
        upload.require_memory("The edge list", _COPIES_HELD * n_bytes)
    if not sources:
        raise InvalidInputError(NO_ROWS)
    both, n_nodes, texts = [pa.concat_arrays(sources), pa.concat_arrays(targets)], upload.options.n_nodes, {}
    if sorts and n_nodes is None and pc.any(pc.is_in(*both)).as_py():
        both = [pc.binary_replace_slice(own, 0, 0, f"{sort}:") for own, sort in zip(both, sorts, strict=True)]
        upload.note(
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
    with suppress(pa.ArrowInvalid):  # Unless all the others are numbers, the labels are names.
        numbered, spelt = (own.cast(pa.float64()).to_numpy() for own in (labels.filter(whole), others))
        for place in np.flatnonzero(np.isin(spelt, numbered)):
            raise InvalidInputError(
                f"The nodes '{spelt[place]:.0f}' and {others[place].as_py()[:100]!r} may be one node or two. "
                "Write node numbers as plain digits, or rename one of them."
            )
    if 2 * len(others) <= len(labels):
        named = [label[:50] for label in others[:3].to_pylist()]
        upload.note(f"Most node labels are whole numbers; the others, such as {named}, are nodes too.")


def _node_numbers(labels: pa.Array, n_nodes: int) -> NDArray[np.int64]:
    plain = pc.match_substring_regex(labels, "^(0|[1-9][0-9]{0,17})$")
    numbers = pc.if_else(plain, labels, str(n_nodes)).cast(pa.int64()).to_numpy()
    if len(wrong := np.flatnonzero(numbers >= n_nodes)):
        raise InvalidInputError(
            f"The node {labels[wrong[0]].as_py()[:100]!r} is not a number below n_nodes ({n_nodes}). "
            "Leave n_nodes out to use the labels as ids."
        )
    return numbers
