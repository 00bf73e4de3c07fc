"""The fields that narrow a source to one query. Re-ranking, sampling and probabilities share them."""

from typing import Literal, Self

from pydantic import Field, model_validator

from dppserve_service.schemas.base import Double, Id, Ids, KernelSpec, Model, Positive
from dppserve_service.schemas.source import Row, SourceFields

MAX_FILTERS, MAX_BOOSTS = 64, 256


class KernelFields(SourceFields):
    kernel: KernelSpec | None = Field(None, description="How alike two items are. Default: `auto`.")


class FilterSpec(Model):
    """A condition on one attribute or tag."""

    attribute: str = Field(description="The name of one of the data's `attributes` or `tags`.")
    any_of: list[Id] | None = Field(None, description="An item must have one of these values.")
    none_of: list[Id] | None = Field(None, description="An item must have none of these values.")

    @model_validator(mode="after")
    def _names_values(self) -> Self:
        if self.any_of is None and self.none_of is None:
            raise ValueError("a filter needs any_of, none_of or both")
        return self


class BoostSpec(Model):
    """A lift for some items: those in `ids`, or those with a `value` of an `attribute`."""

    by: Double = Field(
        ge=-1e100, le=1e100, description="Added to their standardised score; below 0 it holds them back."
    )
    ids: list[Id] | None = Field(None, description="The items. They need not be candidates.")
    attribute: str | None = Field(None, description="In place of `ids`: one of the data's `attributes` or `tags`.")
    value: Id | None = Field(None, description="The value of `attribute` that the items have.")

    @model_validator(mode="after")
    def _names_items(self) -> Self:
        if (self.attribute is None, self.value is None) != (self.ids is not None,) * 2:
            raise ValueError("a boost needs either ids, or attribute and value")
        return self


class Candidates(Model):
    """The items that a call may choose from."""

    candidates: Ids | None = Field(
        None, description="Ids of the items to choose from. Of repeated ids the first counts. Default: every item."
    )
    filter: list[FilterSpec] | None = Field(
        None,
        max_length=MAX_FILTERS,
        description="Only items that meet all of these are candidates. Indices stay positions in what was sent.",
    )


class ScoredFields(Candidates):
    """The candidates of one query, with their scores."""

    scores: list[Double] | None = Field(
        None, description="One per candidate, on any scale. They are turned into z-scores."
    )
    score_type: Literal["similarity", "distance", "rank"] = Field(
        "similarity",
        description="`similarity`: a higher score is better. `distance`: a lower one is. `rank`: send no `scores`, and "
        "`candidates` best first.",
    )
    query: list[Double] | None = Field(
        None, description="In place of `scores`: a vector, whose cosine with each item is that item's score."
    )
    query_row: Row | None = Field(
        None,
        description="In place of `query`: an item with the columns of the file that the dataset came from. "
        "An item's score is 1 / (1 + its distance from that).",
    )
    query_text: str | None = Field(None, description="In place of `query`: a text, for the server to embed.")
    fetch: Positive = Field(
        200, description="With `query` and no `candidates`: how many of the best items, after `filter`, are candidates."
    )
    boosts: list[BoostSpec] | None = Field(
        None, max_length=MAX_BOOSTS, description="Lifts in standard deviations of the scores. They add up."
    )
    include: list[Id] | None = Field(
        None,
        description="Ids that must be in the answer; re-ranking pins them first, in this order. One that is not a "
        "candidate is numbered as if it had been added at the end of `candidates`, without a score.",
    )
    exclude: Ids | None = Field(None, description="Ids that must not be in the answer. They need not be candidates.")
    on_missing: Literal["keep", "skip", "error"] = Field(
        "keep",
        description="For ids that the dataset lacks: `keep` them where their scores put them, `skip` them, or `error`.",
    )

    @property
    def has_query(self) -> bool:
        return self.query is not None or self.query_row is not None


class CandidateFields(ScoredFields):
    diversity: Double | None = Field(
        None,
        ge=0,
        le=1,
        description="0 follows the scores alone and 1 ignores them. Default: 0.5 for re-ranking, 0.2 for sampling "
        "and probabilities, which need it above 0.",
    )


class QueryFields(CandidateFields, KernelFields):
    """A source, a kernel, and one query on them."""
