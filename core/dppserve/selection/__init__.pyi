from .choosing import Selection, select, selection_cost
from .duplicates import Deduplication, deduplicate, deduplication_cost

__all__ = [
    "Deduplication",
    "Selection",
    "deduplicate",
    "deduplication_cost",
    "select",
    "selection_cost",
]
