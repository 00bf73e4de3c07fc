"""What a dataset holds, as named columns, and the hash that identifies it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import orjson
from blake3 import blake3
from numpy.typing import NDArray

from dppserve.runtime.arrays import Floats, frozen
from dppserve_service.datasets.texts import Texts

Kind = Literal["features", "kernel_matrix", "marginal_kernel", "graph"]

# Columns that users name have one of these prefixes. The others are "values", "quality", "ids" and the three of EDGES.
ATTRIBUTE, TAG, TARGET = "attribute:", "tag:", "target:"
EDGES = ("sources", "targets", "weights")

CACHED_BYTES = 1 << 19


@dataclass(frozen=True)
class Content:
    """Columns with one row an item (for EDGES, one an edge). Without "ids", the ids are the row numbers."""

    kind: Kind
    n_items: int
    numbers: dict[str, NDArray[Any]]
    texts: dict[str, Texts] = field(default_factory=dict)

    def arrays(self) -> dict[str, NDArray[Any]]:
        """Every column as plain arrays: a column of strings is two."""
        texts = {
            f"{key}/{half}": array for key, column in self.texts.items() for half, array in column._asdict().items()
        }
        return {f"{key}/numbers": array for key, array in self.numbers.items()} | texts

    @classmethod
    def of_arrays(cls, kind: Kind, n_items: int, arrays: dict[str, NDArray[Any]]) -> "Content":
        """The inverse of `arrays`."""
        places = [name.rpartition("/") for name in arrays]
        numbers = {key: arrays[f"{key}/numbers"] for key, _, half in places if half == "numbers"}
        texts = {
            key: Texts(arrays[f"{key}/text"], arrays[f"{key}/starts"]) for key, _, half in places if half == "text"
        }
        return cls(kind, n_items, numbers, texts)

    def hash(self) -> str:
        """The content id; O(size)."""
        prints = {}
        for name, array in self.arrays().items():
            digest = blake3()
            for block in canonical_blocks(array):
                digest.update(block)
            prints[name] = Fingerprint(array.dtype.str, array.shape, digest.hexdigest())
        return content_id(self.kind, self.n_items, prints)


class Fingerprint(NamedTuple):
    """An array's type, shape and BLAKE3 hash."""

    dtype: str
    shape: tuple[int, ...]
    digest: str


def content_id(kind: Kind, n_items: int, prints: dict[str, Fingerprint]) -> str:
    """The id of content whose arrays have these fingerprints."""
    return hash_of([kind, n_items, sorted((name, *fingerprint) for name, fingerprint in prints.items())])


def hash_of(value: Any) -> str:
    """The BLAKE3 hash of a JSON value."""
    return blake3(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()


def canonical_blocks(array: NDArray[Any]) -> Iterator[memoryview]:
    """The bytes of `array` with -0.0 as 0.0, in pieces that stay in the processor's cache."""
    flat = array.reshape(-1)
    step = CACHED_BYTES // flat.itemsize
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
