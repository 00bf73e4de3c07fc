from .decomposition import decompose
from .determinants import Sets
from .spectrum import Spectrum
from .tall import Rotation

__all__ = ["Rotation", "Sets", "Spectrum", "decompose"]
