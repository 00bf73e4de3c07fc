"""What the library's calls take as `features`: an array, a sparse matrix or a data frame."""

from typing import Any

from dppserve.runtime.arrays import Floats, as_matrix
from dppserve.runtime.cost import workspace_budget


def as_features(features: Any, *, checked_later: bool = False) -> Floats:
    """`features` as an (n, d) array, as by `as_matrix`. A frame is read by `encode`."""
    if hasattr(features, "toarray"):
        n_bytes = 8 * features.shape[0] * features.shape[-1]
        advice = "Reduce its columns first, such as with a truncated SVD."
        workspace_budget(advice).require("Making the sparse matrix dense", n_bytes=n_bytes)
        features = features.toarray()
    elif hasattr(features, "columns"):
        from dppserve.tables.frames import encode  # Arrow is slow to load.

        features = encode(features).features
    return as_matrix(features, "features", checked_later=checked_later)
