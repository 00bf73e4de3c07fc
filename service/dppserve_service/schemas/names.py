"""Names, and changes to the dataset behind one."""

from typing import Annotated

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Count, Ids, Model
from dppserve_service.schemas.datasets import DatasetInfo
from dppserve_service.schemas.source import ItemFields, Row

_IfDataset = Annotated[
    str | None,
    Field(
        description="Refuse with 409 unless the name points at this id now. The empty string: unless the name is new."
    ),
]


class NameRequest(Model):
    model_config = ConfigDict(json_schema_extra={"examples": [{"dataset": "staging"}]})

    dataset: str = Field(description="A dataset's id, or another name, which stands for the id it has now.")
    if_dataset: _IfDataset = None


class NameInfo(Model):
    name: str = Field(description="Usable as `dataset` in any call.")
    dataset: str = Field(description="The id that it points at.")
    previous_versions: list[str] = Field(description="Replaced versions that are still kept, newest first.")


class NameList(Model):
    names: list[NameInfo] = Field(description="In order of name.")


class ChangeRequest(ItemFields):
    """Items to upsert, and ids to remove.

    With features, an upsert adds or replaces whole items. Without, it changes only the columns that it sends.
    """

    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"ids": ["scone"], "features": [[0.1, 1]], "attributes": {"aisle": ["bakery"]}, "remove": ["mate"]}
            ]
        }
    )

    ids: Ids | None = Field(None, description="One id a row. A known id is replaced in place; a new one goes last.")
    rows: list[Row] | None = Field(
        None, description="In place of features: whole items, with the columns of the file that the dataset came from."
    )
    remove: Ids | None = Field(None, description="Ids to remove. One that is not there gives a note.")
    if_dataset: _IfDataset = None


class ChangeAnswer(DatasetInfo):
    """The new version."""

    name: str = Field(description="The name, which now points at this version.")
    dataset: str = Field(description="What it points at: the same as `id`.")
    n_added: Count = Field(description="Upserted items that were new.")
    n_replaced: Count = Field(description="Upserted items that replaced one.")
    n_removed: Count = Field(description="Items removed.")
    notes: list[str] = Field(description="Each part of the change that had no effect, in a sentence.")
