from .conditions import Conditions
from .frames import kernel_for_table, query_of_numbers
from .kernel import AUTO, Kernel
from .labels import Filter, Labels
from .rounded import ROUNDED_GAIN, ceilings_cost, cosine_ceilings, rounded_blocks
from .scores import higher_is_better, log_factors_of, order_notes
from .search import TableRow, best, query_scores, require_query_alone, scoring_cost
from .similarity import Similarity

__all__ = [
    "AUTO",
    "ROUNDED_GAIN",
    "Conditions",
    "Filter",
    "Kernel",
    "Labels",
    "Similarity",
    "TableRow",
    "best",
    "ceilings_cost",
    "cosine_ceilings",
    "higher_is_better",
    "kernel_for_table",
    "log_factors_of",
    "order_notes",
    "query_of_numbers",
    "query_scores",
    "require_query_alone",
    "rounded_blocks",
    "scoring_cost",
]
