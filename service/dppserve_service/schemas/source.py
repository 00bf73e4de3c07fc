"""The fields that carry data: inline items, or the id or name of a stored dataset."""

from itertools import chain
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from dppserve_service.schemas.base import Count, Double, Ids, Model, Positive

ColumnName = Annotated[str, Field(min_length=1, max_length=200)]
MAX_NAMED_COLUMNS = 64


def _whole_cells(row: dict[str, Any]) -> dict[str, Any]:
    """A very long list comes from `parse` as an iterator."""
    return {name: list(cell) if isinstance(cell, chain) else cell for name, cell in row.items()}


#: One row of a table: a cell for each column's name.
Row = Annotated[dict[str, Any], AfterValidator(_whole_cells)]


class GraphSpec(Model):
    """An undirected graph as a list of edges."""

    sources: list[Count] = Field(description="One end of each edge: a node number from 0.")
    targets: list[Count] = Field(description="The other end of each edge.")
    weights: list[Double] | None = Field(None, description="One number >= 0 an edge. Default: 1.")
    n_nodes: Count | None = Field(
        None, description="Default: as many as `ids`, or else the highest node number plus one."
    )


class ItemFields(Model):
    """Items as rows of features, and what may come beside any inline data."""

    features: list[list[Double]] | None = Field(None, description="n x d numbers, one row an item.")
    features_base64: str | None = Field(
        None, description="The same as base64 of little-endian numbers, row after row. Needs `dimension`."
    )
    dtype: Literal["float32", "float16", "float64", "int8"] | None = Field(
        None, description="The type of the numbers in `features_base64`. Default: `float32`."
    )
    texts: list[str] | None = Field(None, description="In place of `features`: n strings, for the server to embed.")
    dimension: Positive | None = Field(None, description="Numbers in a row of `features_base64`.")
    ids: Ids | None = Field(None, description='One unique id an item. Default: "0", "1", ...')
    quality: list[Double] | None = Field(None, description="One number >= 0 an item, giving L_ij = q_i S_ij q_j.")
    attributes: dict[ColumnName, list[str]] | None = Field(
        None, max_length=MAX_NAMED_COLUMNS, description="For caps: a name, and one string an item."
    )
    tags: dict[ColumnName, list[list[str]]] | None = Field(
        None, max_length=MAX_NAMED_COLUMNS, description="For caps: a name, and one list of strings an item."
    )
    target_columns: dict[ColumnName, list[Double]] | None = Field(
        None, max_length=MAX_NAMED_COLUMNS, description="For regression coresets: a name, and one number an item."
    )


class InlineFields(ItemFields):
    """Inline data of any kind."""

    kernel_matrix: list[list[Double]] | None = Field(None, description="A precomputed L, n x n.")
    marginal_kernel: list[list[Double]] | None = Field(
        None, description="A precomputed K, n x n, with eigenvalues in [0, 1]. A projection is allowed."
    )
    graph: GraphSpec | None = Field(None, description="A graph whose nodes are the items.")


class SourceFields(InlineFields):
    """Exactly one source: `dataset`, `features`, `features_base64`, `texts`, a matrix or `graph`."""

    dataset: str | None = Field(None, description="The id or name of a stored dataset.")
