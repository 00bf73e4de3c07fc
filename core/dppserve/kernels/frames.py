"""Calls on a data frame: its features, the kernel that suits them, and notes on how it was read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from dppserve import tables
from dppserve.kernels.kernel import AUTO, Kernel
from dppserve.runtime.arrays import as_vector

Call = TypeVar("Call", bound=Callable[..., Any])


class ReadFrame(NamedTuple):
    features: Any
    kernel: Kernel | None
    query: Any
    notes: list[str]


def kernel_for_table(kernel: Kernel, reading: Sequence[Mapping[str, Any]]) -> Kernel:
    """`kernel`, with `auto` as `gaussian` if the columns in `reading` are numbers and categories.

    Categories can make a table as wide as an embedding, but under the cosine all rows of one category would be alike.
    """
    roles = {column["role"] for column in reading}
    has_categories = "category" in roles and not roles & {"vector", "text"}
    return replace(kernel, type="gaussian") if has_categories and kernel.type == "auto" else kernel


def read_frame(features: Any, kernel: Kernel | None = None, query: Any = None) -> ReadFrame:
    """A frame's features, with a `query` (a record, or numbers) in the same terms. Anything else stays as it is."""
    if not hasattr(features, "columns"):
        return ReadFrame(features, kernel, query, [])
    encoded = tables.encode(features)
    if isinstance(query, Mapping):
        query = encoded.encode([query])[0]
    elif query is not None:
        query = encoded.encoding.read_numbers(as_vector(query, "query")[None])[0]
    return ReadFrame(encoded.features, kernel_for_table(kernel or AUTO, encoded.reading), query, encoded.notes)


def taking_frames(*, sets_kernel: bool) -> Callable[[Call], Call]:
    """Lets a call take a frame as its features. Its result's `notes` then say how that was read."""

    def decorate(call: Call) -> Call:
        @wraps(call)
        def on_frame(features: Any, *arguments: Any, **options: Any) -> Any:
            if not hasattr(features, "columns"):
                return call(features, *arguments, **options)
            frame = read_frame(features, options.get("kernel"), options.get("query"))
            if sets_kernel:
                options["kernel"] = frame.kernel
            if frame.query is not None:
                options["query"] = frame.query
            result: Any = call(frame.features, *arguments, **options)
            changed = {"notes": type(result.notes)([*frame.notes, *result.notes])}
            return result._replace(**changed) if hasattr(result, "_replace") else replace(result, **changed)

        return cast(Call, on_frame)

    return decorate
