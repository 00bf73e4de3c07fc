"""Choosing items to label or keep: representative subsets, well-spread subsets and de-duplication."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
