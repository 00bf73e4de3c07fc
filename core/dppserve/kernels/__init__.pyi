from .conditions import Conditions
from .frames import kernel_for_table
from .kernel import AUTO, Kernel
from .labels import Filter, Labels
from .scores import higher_is_better, log_factors_of, order_notes
from .search import best, cosines, cosines_cost, require_query_alone
from .similarity import Similarity

__all__ = [
    "AUTO",
    "Conditions",
    "Filter",
    "Kernel",
    "Labels",
    "Similarity",
    "best",
    "cosines",
    "cosines_cost",
    "higher_is_better",
    "kernel_for_table",
    "log_factors_of",
    "order_notes",
    "require_query_alone",
]
