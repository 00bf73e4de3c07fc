from .coresets import ColumnSelector, ColumnSubset, Coreset, CoresetProblem, CoresetSampler, Estimate, coreset, estimate
from .errors import (
    BeyondLimitsError,
    DppError,
    ImpossibleConditionError,
    InvalidInputError,
    InvalidKernelError,
    RankError,
)
from .graphs.band import Band
from .graphs.forest import Forest
from .graphs.graph import Graph
from .graphs.reconstruction import reconstruct
from .kernels import Filter, Kernel, Similarity
from .laws.dpp import DPP
from .laws.law import Law
from .learning.fitting import fit_kernel
from .learning.observations import Observation
from .reranking import Blend, Cap, Evaluation, JudgedQuery, Judgment, Labels, Quota, Reranking, Slot, evaluate, rerank
from .runtime.blocks import Workspace
from .selection import Deduplication, Selection, deduplicate, select
from .tables.frames import Encoded, encode
from .text import TextModel

__all__ = [
    "DPP",
    "Band",
    "BeyondLimitsError",
    "Blend",
    "Cap",
    "ColumnSelector",
    "ColumnSubset",
    "Coreset",
    "CoresetProblem",
    "CoresetSampler",
    "Deduplication",
    "DppError",
    "Encoded",
    "Estimate",
    "Evaluation",
    "Filter",
    "Forest",
    "Graph",
    "ImpossibleConditionError",
    "InvalidInputError",
    "InvalidKernelError",
    "JudgedQuery",
    "Judgment",
    "Kernel",
    "Labels",
    "Law",
    "Observation",
    "Quota",
    "RankError",
    "Reranking",
    "Selection",
    "Similarity",
    "Slot",
    "TextModel",
    "Workspace",
    "coreset",
    "deduplicate",
    "encode",
    "estimate",
    "evaluate",
    "fit_kernel",
    "reconstruct",
    "rerank",
    "select",
]
