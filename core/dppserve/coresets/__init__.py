"""Coresets: small weighted samples whose cost stands in for that of all the data."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
