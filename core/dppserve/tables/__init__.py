"""One rule from a table to features, for data frames and for uploaded files alike.

`__init__.pyi` lists the names. Each is imported on first use, since Arrow is slow to load.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
