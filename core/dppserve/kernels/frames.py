"""A data frame's features, the kernel that suits them, and notes on how it was read."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from numpy.typing import ArrayLike

from dppserve import tables
from dppserve.kernels.kernel import Kernel, as_kernel
from dppserve.kernels.search import TableRow
from dppserve.runtime.arrays import Floats, as_vector


class ReadFrame(NamedTuple):
    features: Any
    kernel: Kernel | None
    query: Any
    notes: list[str]
    reading: Sequence[Mapping[str, Any]] = ()


def kernel_for_table(kernel: Kernel, reading: Sequence[Mapping[str, Any]]) -> Kernel:
    """`kernel`, with `auto` as `gaussian` if the columns in `reading` are numbers and categories.

    Categories can make a table as wide as an embedding, but under the cosine all rows of one category would be alike.
    """
    roles = {column["role"] for column in reading}
    has_categories = "category" in roles and not roles & {"vector", "text"}
    return replace(kernel, type="gaussian") if has_categories and kernel.type == "auto" else kernel


def query_of_numbers(encoding: "tables.Encoding", numbers: ArrayLike) -> Floats | TableRow:
    """Numbers that must be scaled as the table's columns were are a row of it. Any others are a vector."""
    sent = as_vector(numbers, "query")[None]
    features = encoding.read_numbers(sent)
    return sent[0] if features is sent else TableRow(features[0])


def read_frame(features: Any, kernel: Kernel | None = None, query: Any = None) -> ReadFrame:
    """A frame's features, with a `query` (a record, or numbers) in the same terms. Anything else stays as it is."""
    checked = as_kernel(kernel)
    if not hasattr(features, "columns"):
        return ReadFrame(features, kernel, query, [])
    encoded = tables.encode(features)
    if isinstance(query, Mapping):
        query = TableRow(encoded.encode([query])[0])
    elif query is not None:
        query = query_of_numbers(encoded.encoding, query)
    return ReadFrame(
        encoded.features, kernel_for_table(checked, encoded.reading), query, encoded.notes, encoded.reading
    )
