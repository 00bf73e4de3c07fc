from .conditions import Conditions
from .kernel import AUTO, Kernel
from .scores import higher_is_better, log_quality_from_scores, order_notes
from .similarity import Similarity

__all__ = ["AUTO", "Conditions", "Kernel", "Similarity", "higher_is_better", "log_quality_from_scores", "order_notes"]
