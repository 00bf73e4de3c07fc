"""How to read a file, and how it was read."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, field_validator
from pydantic.json_schema import SkipJsonSchema

from dppserve_service.schemas.base import Count, Double, Model

Format = Literal["npy", "csv", "parquet", "jsonl", "xlsx", "edgelist", "mtx", "word2vec", "lines"]
FORMATS = get_args(Format)

# Left out of the schema, so that generated clients keep plain types for these options.
_Unset = SkipJsonSchema[None]
_INT64 = Field(ge=0, lt=2**53, json_schema_extra={"format": "int64"})


class FileOptions(Model):
    """Each option overrides one choice of the reader. Lists of columns may be repeated, or separated by commas."""

    format: Format | _Unset = Field(None, description="The file's format; text may be gzipped. Default: by `filename`.")
    filename: str | None = Field(None, max_length=255, description="Its extension stands in for `format`.")
    kind: Literal["features", "kernel_matrix", "marginal_kernel", "graph"] | _Unset = Field(
        None, description="What the rows are. Default: `features`; `graph` for an edgelist or a square sparse mtx."
    )
    id_column: str | None = Field(
        None, description="The column of ids, kept as typed; empty for row numbers. Default: one such as `id`."
    )
    columns: list[str] = Field(
        [],
        description="The features. Default: a column of vectors alone, or else every number, boolean and category. "
        "For a graph: source, target and, if there is one, weight.",
    )
    ignore_columns: list[str] = Field([], description="Columns that play no part.")
    category_columns: list[str] = Field([], description="Features whose values are labels, even if they are numbers.")
    text_column: str | None = Field(
        None, description="The column of text to embed. Default: the text of a table that has little else."
    )
    attribute_columns: list[str] = Field([], description="Columns with one string an item, for caps and filters.")
    tag_columns: list[str] = Field([], description="Columns with several strings an item, for caps and filters.")
    tag_separator: str = Field("|", min_length=1, max_length=8, description="What divides the tags in one cell.")
    target_columns: list[str] = Field([], description="Columns of numbers to keep as targets for regression coresets.")
    quality_column: str | None = Field(None, description="The column of qualities, each >= 0.")
    standardize: bool | _Unset = Field(
        None,
        description="Whether to give each number mean 0 and standard deviation 1. "
        "Default: a table's columns are put on one scale if their units evidently differ.",
    )
    gaps: Literal["flag", "fill", "refuse"] = Field(
        "flag", description="A missing number gets its column's mean; `flag` also adds a feature that marks it."
    )
    bipartite: bool | None = Field(
        None, description="Whether sources and targets are different nodes. Default: as with users and items."
    )
    n_nodes: Annotated[int, _INT64] | None = Field(
        None, description="Read a graph's labels as node numbers below this, so that nodes without edges are kept."
    )
    delimiter: Literal[",", ";", "|", "tab", "space"] | None = Field(
        None, description="CSV: what divides columns. Default: the comma, semicolon, bar or tab in the first row."
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="CSV: the decimal mark. Default: the one that the first rows show; 1.234 alone may not tell."
    )
    encoding: Literal["utf-8", "utf-16", "cp1252", "latin-1"] = Field("utf-8", description="Of a file of text.")
    quotes: bool | None = Field(
        None, description="CSV: whether quotation marks enclose cells. Default: unless a file with tabs has stray ones."
    )
    sheet: str | None = Field(None, description="xlsx: the sheet's name. Default: the first that holds a table.")
    skip_rows: Annotated[int, _INT64] = Field(0, description="CSV: lines to pass over before the header.")
    header: bool | None = Field(
        None,
        description="CSV: whether the first row names the columns; if not, they are 0, 1, ... "
        "Default: it does, but one that looks like data is refused.",
    )
    trim: bool | None = Field(
        None,
        description="CSV: whether to remove spaces around ids and labels. "
        "Default: they are removed from labels, and an id that has any is refused.",
    )
    keep_rows: bool = Field(False, description="Also store the cells as they are, for `POST /v1/rows` to give back.")

    @field_validator("format", mode="before")
    @classmethod
    def _name_unknown_format(cls, format: Any) -> Any:
        if format is not None and format not in FORMATS:
            raise ValueError(f"{str(format)[:50]!r} cannot be read; the formats are {', '.join(FORMATS)}")
        return format


class UploadOptions(FileOptions):
    name: str | None = Field(None, description="A name to point at the dataset.")


class ColumnReading(Model):
    name: str = Field(description="As in the file. The field b of a nested record a is `a.b`.")
    role: str = Field(
        description="A feature is a `number`, `boolean`, `date`, `category`, `vector` or `text`. Otherwise `id`, "
        "`quality`, `target`, `attribute`, `tag`, `score` or `unused`; in a graph `source`, `target_node` or `weight`."
    )
    reason: str | None = Field(None, description="Why the reader left it out of the features.")
    n_gaps: Count | None = Field(None, description="A feature's missing cells.")
    mean: Double | None = Field(None, description="What was subtracted from a number, if anything changed.")
    scale: Double | None = Field(None, description="What it was then divided by.")
    levels: list[str] | None = Field(None, description="The values of a category that each have a feature.")
