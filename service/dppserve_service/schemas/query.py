"""The fields that narrow a source to one query. Re-ranking, sampling and probabilities share them."""

from typing import Literal

from pydantic import Field

from dppserve_service.schemas.base import Double, Id, KernelSpec, Model
from dppserve_service.schemas.source import SourceFields


class KernelFields(SourceFields):
    kernel: KernelSpec | None = Field(None, description="How alike two items are. Default: `auto`.")


class CandidateFields(Model):
    candidates: list[Id] | None = Field(
        None, description="Ids of the items to choose from. Of repeated ids the first counts. Default: every item."
    )
    scores: list[Double] | None = Field(
        None, description="One per candidate, on any scale. They are turned into z-scores."
    )
    score_type: Literal["similarity", "distance", "rank"] = Field(
        "similarity",
        description="`similarity`: a higher score is better. `distance`: a lower one is. `rank`: send no `scores`, and "
        "`candidates` best first.",
    )
    diversity: Double | None = Field(
        None,
        ge=0,
        le=1,
        description="0 follows the scores alone and 1 ignores them. Default: 0.5 for re-ranking, 0.2 for sampling "
        "and probabilities, which need it above 0.",
    )
    include: list[Id] | None = Field(
        None,
        description="Ids that must be in the answer; re-ranking pins them first, in this order. One that is not a "
        "candidate is numbered as if it had been added at the end of `candidates`, without a score.",
    )
    exclude: list[Id] | None = Field(
        None, description="Ids that must not be in the answer. They need not be candidates."
    )
    on_missing: Literal["keep", "skip", "error"] = Field(
        "keep",
        description="For ids that the dataset lacks: `keep` them where their scores put them, `skip` them, or `error`.",
    )


class QueryFields(CandidateFields, KernelFields):
    """A source, a kernel, and one query on them."""
