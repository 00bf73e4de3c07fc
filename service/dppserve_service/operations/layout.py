"""Place a dataset's items in two dimensions, thinned when they are many."""

from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.graphs import Graph, GraphLayout, positions_among
from dppserve.kernels import Similarity, best
from dppserve.linalg import Plane
from dppserve.runtime import Cost, Floats, Indices, fixed_sample, require_finite
from dppserve_service.datasets.content import ATTRIBUTE
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan, answer_cost
from dppserve_service.operations.query import known_rows, name_ids
from dppserve_service.operations.similarity import items_of
from dppserve_service.operations.source import open_source
from dppserve_service.schemas.layout import N_HITS, LayoutRequest

#: The rows shown, their places (n, 2), and the answer's fields that depend on the kind of data.
_Drawing = tuple[Indices, Floats, dict[str, Any]]

_NUMBERS_AT_ONCE = 1 << 20


def plan(context: Context, request: LayoutRequest) -> Plan:
    dataset, include, key = open_source(context, request), request.include or [], f"layout/{request.max_items}"
    n, is_graph = dataset.n_items, dataset.kind == "graph"
    if not n:
        raise InvalidInputError("There is nothing to lay out; send at least one item.")
    if request.like is not None and is_graph:
        raise InvalidInputError("like needs features or a matrix; leave it out for a graph.")

    def run() -> dict[str, Any]:
        included = known_rows(dataset, include, "include")
        answer: dict[str, Any] = {"hits": [], "scores": [], "sources": [], "targets": [], "variance_kept": None}
        if request.like is not None:
            query = known_rows(dataset, [request.like], "like")
            hits, answer["scores"] = _most_like(items_of(context, dataset, None).similarity(), query)
            included, answer["hits"] = np.concatenate([included, query, hits]), dataset.ids_of(hits)
        rows, places, described = (_nodes if is_graph else _rows)(context, dataset, key, request.max_items, included)
        attributes = {name: dataset.texts(ATTRIBUTE + name, rows).words() for name in dataset.names(ATTRIBUTE)}
        answer |= {"n_items": n, "indices": rows, "ids": dataset.ids_of(rows), "attributes": attributes, "kernel": None}
        exact = described["method"] == "identity" and len(rows) == n
        return answer | described | {"x": places[:, 0], "y": places[:, 1], "exact": exact}

    n_sampled = min(n, request.max_items)
    n_shown = n_sampled + len(include) + N_HITS * (request.like is not None)
    width = dataset.dimension if dataset.kind in ("features", "graph") else n_sampled
    cost = Plane.place_cost(n_shown, width) + answer_cost(
        n_shown * (1 + len(dataset.names(ATTRIBUTE))), dataset.id_bytes
    )
    if request.like is not None:
        cost += items_of(context, dataset, None).similarity_cost(n)
        cost += Cost(n * (1e-7 + 3e-9 * dataset.dimension), 40 * n + 16 * _NUMBERS_AT_ONCE)
    if not context.cache.holds(dataset, key):
        cost += GraphLayout.cost(n, len(dataset.edges.sources)) if is_graph else Plane.cost(n_sampled, width)
    return Plan(cost, run, "Lower max_items.")


def _most_like(similarity: Similarity, query: Indices) -> tuple[Indices, Floats]:
    """The other items that are most like the one in `query`, best first, and their similarities to it."""
    rows = np.arange(similarity.n_items)
    others = np.delete(rows, query) if len(rows) > 1 else rows
    blocks = np.array_split(others, 1 + similarity.form.data.size // _NUMBERS_AT_ONCE)
    scores = np.concatenate([similarity.correlations(query, block)[0] for block in blocks])
    hits = best(scores, N_HITS)
    return others[hits], scores[hits]


def _rows(context: Context, dataset: Dataset, key: str, max_items: int, included: Indices) -> _Drawing:
    sample = fixed_sample(dataset.n_items, max_items)
    rows, notes = np.union1d(sample, included), _thinning(len(sample), dataset.n_items, "items")
    vectors = _vectors(dataset, rows, sample)
    if dataset.kind == "features" and dataset.dimension <= 2:
        places = np.pad(vectors, [(0, 0), (0, 2 - dataset.dimension)])
        return rows, places, {"method": "identity", "cache": "computed", "notes": notes, "variance_kept": 1.0}
    plane, tier = context.cache.fetch(
        dataset, key, Plane, lambda: Plane.of_rows(vectors[np.searchsorted(rows, sample)]), memory_only=True
    )
    what = f"the {dataset.dimension:,} features" if dataset.kind == "features" else "the items' similarities"
    kept = plane.variance_kept
    notes.append(f"The axes are the first two principal components of {what}: {kept:.0%} of the variance.")
    return rows, plane.place(vectors), {"method": "pca", "cache": tier, "notes": notes, "variance_kept": kept}


def _vectors(dataset: Dataset, rows: Indices, sample: Indices) -> Floats:
    """The features of `rows`; or, from a matrix, their similarities to `sample` on a unit diagonal."""
    if dataset.kind == "features":
        values, positions = dataset.gather(rows)
        return values[positions].astype(np.float64)
    diagonal = dataset.values.diagonal().astype(np.float64)
    roots = np.sqrt(np.where(diagonal > 0, diagonal, 1.0))
    with np.errstate(over="ignore"):
        similarities = dataset.values[np.ix_(rows, sample)] / roots[rows, None] / roots[sample]
    require_finite(similarities, f"{dataset.kind}, scaled to a unit diagonal,")
    return similarities


def _nodes(context: Context, dataset: Dataset, key: str, max_items: int, included: Indices) -> _Drawing:
    def compute() -> GraphLayout:
        graph = Graph.of_edges(*dataset.edges, n_nodes=dataset.n_items, component="largest")
        return GraphLayout.of_graph(graph, max_items)

    layout, tier = context.cache.fetch(dataset, key, GraphLayout, compute)
    if len(outside := included[positions_among(layout.nodes, included) < 0]):
        raise InvalidInputError(
            f"include holds {name_ids(dataset.ids_of(outside))}, outside the largest component. Leave them out."
        )
    nodes = np.union1d(layout.shown, included)
    notes = [*_thinning(len(layout.shown), len(layout.nodes), "nodes"), *layout.notes]
    sources, targets = np.searchsorted(nodes, layout.edges.T)
    described = {"method": "pivot_mds", "cache": tier, "notes": notes, "sources": sources, "targets": targets}
    return nodes, layout.places[positions_among(layout.nodes, nodes)], described


def _thinning(n_shown: int, n_items: int, what: str) -> list[str]:
    note = f"The plot is thinned to a fixed random sample of {n_shown:,} of the {n_items:,} {what}."
    return [note] if n_shown < n_items else []
