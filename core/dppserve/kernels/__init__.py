"""Kernels, and the similarity matrices they define."""

from dppserve.kernels.conditions import Conditions
from dppserve.kernels.kernel import AUTO, Kernel
from dppserve.kernels.scores import higher_is_better, log_quality_from_scores, order_notes
from dppserve.kernels.similarity import Similarity
from dppserve.runtime.arrays import fixed_sample

__all__ = [
    "AUTO",
    "Conditions",
    "Kernel",
    "Similarity",
    "fixed_sample",
    "higher_is_better",
    "log_quality_from_scores",
    "order_notes",
]
