"""Re-ranking: a list that is relevant and varied, by one of three strategies, under the caller's rules."""

from dppserve.kernels import Labels
from dppserve.reranking.cost import rerank_cost
from dppserve.reranking.ranking import Reranking, rerank
from dppserve.reranking.rules import Blend, Cap, Quota, Slot

__all__ = ["Blend", "Cap", "Labels", "Quota", "Reranking", "Slot", "rerank", "rerank_cost"]
