"""Re-ranking: a list that is relevant and varied, by one of three strategies, under the caller's rules."""

from dppserve.kernels import Labels
from dppserve.reranking.cost import RuleLoad, rerank_cost
from dppserve.reranking.evaluation import (
    DIVERSITIES,
    STRATEGIES,
    Evaluation,
    JudgedQuery,
    Judgment,
    evaluate,
    evaluation_cost,
)
from dppserve.reranking.ranking import Reranking, rerank
from dppserve.reranking.rules import Blend, Cap, Quota, Slot

__all__ = [
    "DIVERSITIES",
    "STRATEGIES",
    "Blend",
    "Cap",
    "Evaluation",
    "JudgedQuery",
    "Judgment",
    "Labels",
    "Quota",
    "Reranking",
    "RuleLoad",
    "Slot",
    "evaluate",
    "evaluation_cost",
    "rerank",
    "rerank_cost",
]
