"""Choosing a strategy and a diversity from judged queries."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from dppserve_service.schemas.base import Answer, Count, Double, Id, Model, Positive
from dppserve_service.schemas.query import KernelFields, ScoredFields
from dppserve_service.schemas.rerank import MAX_QUERIES

Strategy = Literal["dpp", "coverage", "mmr"]


class Judgment(Model):
    """How good one item is for one query."""

    id: Id = Field(description="The item. One that is not a candidate still counts towards the ideal list.")
    gain: Double = Field(ge=0, description="Its worth, on any scale: 0 is irrelevant, as is an item with no judgment.")
    intents: list[Id] | None = Field(None, description="The meanings or needs behind the query that it serves.")


class JudgedQuery(ScoredFields):
    """One query's candidates and scores, as re-ranking takes them, and what they are worth."""

    judgments: list[Judgment] = Field(description="One for each item that was judged.")


class EvaluateRequest(KernelFields):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "features": [[1, 0], [1, 0.125], [0, 1]],
                    "ids": ["jaguar-car", "jaguar-dealer", "jaguar-cat"],
                    "kernel": {"type": "cosine"},
                    "size": 2,
                    "queries": [
                        {
                            "scores": [0.9, 0.85, 0.8],
                            "judgments": [
                                {"id": "jaguar-car", "gain": 1, "intents": ["car"]},
                                {"id": "jaguar-dealer", "gain": 1, "intents": ["car"]},
                                {"id": "jaguar-cat", "gain": 1, "intents": ["animal"]},
                            ],
                        }
                    ],
                }
            ]
        }
    )

    queries: list[JudgedQuery] = Field(min_length=1, max_length=MAX_QUERIES, description="The judged queries.")
    size: Positive = Field(10, description="How many results of each list are judged.")
    strategies: list[Strategy] | None = Field(None, min_length=1, max_length=3, description="Default: all three.")
    diversities: list[Annotated[Double, Field(ge=0, le=1)]] | None = Field(
        None, min_length=1, max_length=101, description="Tried with each strategy. Default: 0.1, 0.3, 0.5, 0.7 and 0.9."
    )


class Figure(Model):
    mean: Double = Field(description="Over the queries.")
    difference: Double = Field(description="The mean less that of score order.")
    standard_error: Double | None = Field(description="Of that difference, paired by query. Null for one query.")


class Setting(Model):
    strategy: Strategy = Field(description="As `/v1/rerank` takes it.")
    diversity: Double = Field(description="As `/v1/rerank` takes it; 0 is score order.")
    ndcg: Figure = Field(description="Gains as sent, discounted by log2(1 + place), over those of the ideal list.")
    alpha_ndcg: Figure | None = Field(description="nDCG in which each repeat of an intent counts half as much.")
    intent_recall: Figure | None = Field(description="The share of a query's intents that the list serves.")
    mean_distance: Figure | None = Field(description="The mean over pairs of results of 1 - their similarity.")


class EvaluateAnswer(Answer):
    score_order: Setting = Field(description="The baseline.")
    settings: list[Setting] = Field(description="Each strategy at each diversity.")
    recommended: Setting = Field(description="The best by `metric`, score order included.")
    metric: Literal["alpha_ndcg", "ndcg"] = Field(description="`alpha_ndcg` if any judgment has intents.")
    conclusive: bool = Field(
        description="Whether it beats score order by more than chance explains, at 5%, allowing for all the settings."
    )
    n_queries: Count = Field(description="How many queries have a relevant item, and so were counted.")
