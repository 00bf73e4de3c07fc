"""Chosen items as rows of a table."""

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Ids, Model


class RowsRequest(Model):
    model_config = ConfigDict(json_schema_extra={"examples": [{"dataset": "staging", "ids": ["tea"]}]})

    dataset: str = Field(description="The id or name of a stored dataset.")
    ids: Ids = Field(description="The items to give back.")


class RowsAnswer(Model):
    columns: list[str] = Field(
        description="After `keep_rows`, the file's columns but for vectors. Otherwise id and what is stored beside it."
    )
    rows: list[list[str]] = Field(description="The cells of each item, in the order asked for.")
