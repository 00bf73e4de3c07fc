from .decomposition import decompose
from .spectrum import Spectrum
from .subsets import Sets
from .tall import Rotation

__all__ = ["Rotation", "Sets", "Spectrum", "decompose"]
