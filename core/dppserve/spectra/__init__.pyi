from .decomposition import decompose
from .spectrum import Spectrum
from .subsets import Subsets
from .tall import Rotation

__all__ = ["Rotation", "Spectrum", "Subsets", "decompose"]
