from .route import Preparation
from .spectral import Ensemble

__all__ = ["Ensemble", "Preparation"]
