from .dpp import SAMPLING_DIVERSITY as SAMPLING_DIVERSITY
from .items import FeatureItems as FeatureItems
from .items import Items as Items
from .items import MarginalItems as MarginalItems
from .items import MatrixItems as MatrixItems
from .law import Law as Law
from .warm_up import compile_sampling as compile_sampling

__all__ = ["SAMPLING_DIVERSITY", "FeatureItems", "Items", "Law", "MarginalItems", "MatrixItems", "compile_sampling"]
