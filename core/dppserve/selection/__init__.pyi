from .choosing import Selection, select, selection_cost
from .duplicates import Deduplication, deduplicate, deduplication_cost, require_telling_columns

__all__ = [
    "Deduplication",
    "Selection",
    "deduplicate",
    "deduplication_cost",
    "require_telling_columns",
    "select",
    "selection_cost",
]
