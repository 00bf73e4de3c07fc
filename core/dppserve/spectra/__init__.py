"""Reducing any kernel to a `Spectrum`."""

from dppserve.spectra.decomposition import decompose

__all__ = ["decompose"]
