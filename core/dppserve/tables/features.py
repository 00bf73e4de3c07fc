"""What the library's calls take as `features`: an array, a sparse matrix or a data frame."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Any, TypeVar, cast

from dppserve.runtime.arrays import Floats, as_matrix, as_vector
from dppserve.runtime.cost import workspace_budget

Call = TypeVar("Call", bound=Callable[..., Any])


def as_features(features: Any, *, checked_later: bool = False) -> Floats:
    """`features` as an (n, d) array, as by `as_matrix`. A frame is read by `encode`."""
    if hasattr(features, "toarray"):
        n_bytes = 8 * features.shape[0] * features.shape[-1]
        advice = "Reduce its columns first, such as with a truncated SVD."
        workspace_budget(advice).require("Making the sparse matrix dense", n_bytes=n_bytes)
        features = features.toarray()
    return as_matrix(read_frame(features)[0], "features", checked_later=checked_later)


def read_frame(features: Any, query: Any = None) -> tuple[Any, Any, list[str]]:
    """A frame's features, a `query` (a record, or numbers) in the same terms, and notes. Others stay as they are."""
    if not hasattr(features, "columns"):
        return features, query, []
    from dppserve.tables.frames import encode  # Arrow is slow to load.

    encoded = encode(features)
    if isinstance(query, Mapping):
        query = encoded.encode([query])[0]
    elif query is not None:
        query = encoded.encoding.read_numbers(as_vector(query, "query")[None])[0]
    return encoded.features, query, encoded.notes


def noting_frames(call: Call) -> Call:
    """For a call whose result has `notes`: if its features are a frame, the notes say how that was read."""

    @wraps(call)
    def with_notes(features: Any, *arguments: Any, **options: Any) -> Any:
        if not hasattr(features, "columns"):
            return call(features, *arguments, **options)
        features, query, notes = read_frame(features, options.get("query"))
        result = call(features, *arguments, **options | ({} if query is None else {"query": query}))
        changed = {"notes": type(result.notes)([*notes, *result.notes])}
        return result._replace(**changed) if hasattr(result, "_replace") else replace(result, **changed)

    return cast(Call, with_notes)
