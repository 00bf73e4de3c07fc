"""What a dataset holds, as named columns; the hash that identifies it; and the rules that it must meet."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from dppserve.errors import BeyondLimitsError, InvalidInputError
from dppserve.runtime import Floats, frozen
from dppserve_service.datasets.texts import Texts
from dppserve_service.disk.array_file import Fingerprint
from dppserve_service.disk.sealed import hash_of

Kind = Literal["features", "kernel_matrix", "marginal_kernel", "graph"]

# Columns that users name have one of these prefixes. The others are "values", "quality" and "ids", and a
# graph's "sources", "targets" and "weights".
ATTRIBUTE, TAG, TARGET = "attribute:", "tag:", "target:"
#: A file's column as it was typed is "cell:<its position>:<its name>".
CELL = "cell:"

#: A piece of this size stays in the processor's cache between being hashed and being written.
PIECE_BYTES = 1 << 19


@dataclass(frozen=True)
class Content:
    """Columns with one row an item (or one an edge). Without "ids", the ids are the row numbers.

    `encoding` says, in plain JSON, how the features were made from what was sent, so that later items can be made
    alike: "table" for a table's columns, and "text_model" for texts. It counts towards the id only when present.
    """

    kind: Kind
    n_items: int
    numbers: dict[str, NDArray[Any]]
    texts: dict[str, Texts] = field(default_factory=dict)
    encoding: dict[str, Any] | None = None

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Every column as plain arrays: a column of strings is two."""
        texts = {
            f"{key}/{half}": array for key, column in self.texts.items() for half, array in column._asdict().items()
        }
        return {f"{key}/numbers": array for key, array in self.numbers.items()} | texts

    @classmethod
    def of_arrays(
        cls, kind: Kind, n_items: int, arrays: dict[str, NDArray[Any]], encoding: dict[str, Any] | None
    ) -> "Content":
        """The inverse of `arrays`."""
        places = [name.rpartition("/") for name in arrays]
        numbers = {key: arrays[f"{key}/numbers"] for key, _, half in places if half == "numbers"}
        texts = {
            key: Texts(arrays[f"{key}/text"], arrays[f"{key}/starts"]) for key, _, half in places if half == "text"
        }
        return cls(kind, n_items, numbers, texts, encoding)

    def hash(self) -> str:
        """The content id; O(size)."""
        prints = {}
        for name, array in self.arrays().items():
            digest = blake3()
            for block in canonical_blocks(array):
                digest.update(block)
            prints[name] = Fingerprint(array.dtype.str, array.shape, digest.hexdigest())
        return content_id(self.kind, self.n_items, prints, self.encoding)


def content_id(kind: Kind, n_items: int, prints: dict[str, Fingerprint], encoding: dict[str, Any] | None) -> str:
    """The id of content whose arrays have these fingerprints."""
    arrays = sorted((name, *fingerprint) for name, fingerprint in prints.items())
    return hash_of([kind, n_items, arrays, encoding] if encoding else [kind, n_items, arrays])


def canonical_blocks(array: NDArray[Any]) -> Iterator[memoryview]:
    """The bytes of `array` with -0.0 as 0.0, in pieces of PIECE_BYTES."""
    flat = array.reshape(-1)
    step = PIECE_BYTES // flat.itemsize
    for start in range(0, len(flat), step):
        block = flat[start : start + step]
        yield (block + 0.0 if block.dtype.kind == "f" else block).view(np.uint8).data


def narrowed(values: Floats) -> Floats:
    """`values` as float32 if that loses nothing, otherwise as they are."""
    if values.dtype == np.float32:
        return values
    with np.errstate(over="ignore", under="ignore"):
        if (values[:1].astype(np.float32) != values[:1]).any():
            return values
        single = values.astype(np.float32)
    return frozen(single) if np.array_equal(single, values) else values


def require_shape(kind: Kind, shape: tuple[int, ...]) -> None:
    """Refuse rows without numbers, and a kernel that is not square."""
    n_items, dimension = shape
    if kind != "features" and n_items != dimension:
        raise InvalidInputError(f"A {kind} must be square, but this has {n_items} rows of {dimension} numbers.")
    if n_items and not dimension:
        raise InvalidInputError("The rows of features are empty; each item needs at least one number.")


def require_distinct(attributes: list[str], tags: list[str]) -> None:
    """Refuse a name that a cap could not tell the meaning of."""
    if shared := sorted(set(attributes) & set(tags)):
        raise InvalidInputError(f"{shared[0]!r} names both an attribute and a tag; rename one of them.")


def require_nodes(n_nodes: int, limit: int) -> None:
    """Refuse a node number that alone would ask for more memory than a graph may take."""
    if n_nodes > limit:
        raise BeyondLimitsError(
            f"The graph has {n_nodes:,} nodes, but the limit is {limit:,} (max_nodes). "
            "Number the nodes from 0 without gaps, and send their own labels as ids."
        )
