"""Storing, listing and reading datasets."""

from typing import Literal

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Count, Double, Ids, Model
from dppserve_service.schemas.files import ColumnReading
from dppserve_service.schemas.source import InlineFields


class DatasetRequest(InlineFields):
    """Exactly one of `features`, `features_base64`, `texts`, `kernel_matrix`, `marginal_kernel` and `graph`."""

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "features": [[1, 0], [0.9, 0.1], [0, 1]],
                    "ids": ["tea", "mate", "cake"],
                    "attributes": {"aisle": ["drinks", "drinks", "bakery"]},
                }
            ]
        }
    )


class DatasetInfo(Model):
    id: str = Field(description="The content hash; for a version made by a change, the hash of its parent and change.")
    kind: Literal["features", "kernel_matrix", "marginal_kernel", "graph"] = Field(description="What it holds.")
    n_items: Count = Field(description="Rows, or a graph's nodes.")
    dimension: Count | None = Field(description="Numbers in a row; null for a graph.")
    precision: str | None = Field(description="`float32` if that holds every number exactly, otherwise `float64`.")
    n_edges: Count | None = Field(description="A graph's edges, as sent; otherwise null.")
    has_quality: bool = Field(description="Whether its items have a `quality`.")
    attributes: list[str] = Field(description="The names of its attributes.")
    tags: list[str] = Field(description="The names of its tags.")
    target_columns: list[str] = Field(description="The names of its target columns.")
    size_bytes: Count = Field(description="Its files on disk, those shared with other versions included.")
    created_at: str = Field(description="When it was first stored, in RFC 3339 form.")
    parent: str | None = Field(description="The dataset that a change made it from; otherwise null.")
    filename: str | None = Field(description="As sent with its first upload; otherwise null.")
    reading: list[ColumnReading] | None = Field(description="How each column of an uploaded table was read.")


class UploadedDataset(DatasetInfo):
    columns: list[str] | None = Field(description="The file's columns that are the features or edges, in order.")
    means: list[Double] | None = Field(description="With `standardize`, what was subtracted from each feature.")
    scales: list[Double] | None = Field(description="With `standardize`, what each feature was then divided by.")
    notes: list[str] = Field(description="Each choice that the reader made, in a sentence.")


class DatasetPage(Model):
    datasets: list[DatasetInfo] = Field(description="In order of id.")
    damaged: list[str] = Field(description="The ids on this page whose description cannot be read.")
    next: str | None = Field(description="Send it as `after` for the next page; null on the last.")


class RowsRequest(Model):
    model_config = ConfigDict(json_schema_extra={"examples": [{"dataset": "staging", "ids": ["tea"]}]})

    dataset: str = Field(description="The id or name of a stored dataset.")
    ids: Ids = Field(description="The items to give back.")


class RowsAnswer(Model):
    columns: list[str] = Field(
        description="After `keep_rows`, the file's columns but for vectors. Otherwise id and what is stored beside it."
    )
    rows: list[list[str]] = Field(description="The cells of each item, in the order asked for.")
