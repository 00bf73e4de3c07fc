from .plane import Plane

__all__ = ["Plane"]
