"""The file format of datasets and cached results alike: arrays, then a sealed footer, then the footer's length.

The footer gives each array's offset, type, shape and checksum, and whatever else the writer has to say.
"""

import mmap
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from dppserve_service.disk.sealed import BrokenSealError, seal, unseal

ALIGNMENT = 64
#: The file behind each mapping of a stored dataset, so that another process can be told where an array lies.
STORED_AT: WeakKeyDictionary[mmap.mmap, Path] = WeakKeyDictionary()

_LENGTH_BYTES = 8


class Fingerprint(NamedTuple):
    """An array's type, shape and BLAKE3 hash."""

    dtype: str
    shape: tuple[int, ...]
    digest: str


class Placed(NamedTuple):
    """An array that starts `offset` bytes into its file."""

    offset: int
    fingerprint: Fingerprint

    def view(self, content: NDArray[np.uint8]) -> NDArray[Any]:
        dtype, shape = np.dtype(self.fingerprint.dtype), self.fingerprint.shape
        return content[self.offset : self.offset + prod(shape) * dtype.itemsize].view(dtype).reshape(shape)


def footer_of(about: dict[str, Any], arrays: dict[str, Placed], n_bytes: int) -> bytes:
    """What ends a file whose first `n_bytes` hold `arrays`."""
    places = {name: [offset, *fingerprint] for name, (offset, fingerprint) in arrays.items()}
    footer = seal({**about, "bytes": n_bytes, "arrays": places})
    return footer + len(footer).to_bytes(_LENGTH_BYTES, "little")


def pieces_of(about: dict[str, Any], arrays: dict[str, NDArray[Any]], most: int) -> Iterator[memoryview]:
    """The file that holds `arrays`, in pieces of at most `most` bytes. A C-ordered array is not copied."""
    placed, end = {}, 0
    for name, array in arrays.items():
        if padding := bytes(-end % ALIGNMENT):
            yield memoryview(padding)
        content, digest = _bytes_of(array), blake3()
        for start in range(0, len(content), most):
            digest.update(piece := content[start : start + most])
            yield piece
        placed[name] = Placed(end + len(padding), Fingerprint(array.dtype.str, array.shape, digest.hexdigest()))
        end += len(padding) + len(content)
    yield memoryview(footer_of(about, placed, end))


def read_arrays(
    content: NDArray[np.uint8], what: str, *, verify: bool = True
) -> tuple[dict[str, Any], dict[str, NDArray[Any]], dict[str, Fingerprint]]:
    """A file's footer, views of its arrays, and their fingerprints. `verify` checks every array, in O(size).

    `what` is what an error calls the file.
    """
    length = int.from_bytes(content[-_LENGTH_BYTES:].tobytes(), "little")
    footer = unseal(content[-_LENGTH_BYTES - length : -_LENGTH_BYTES].data, f"the end of {what}")
    if footer["bytes"] + length + _LENGTH_BYTES != len(content):
        raise BrokenSealError(f"{what} has the wrong length")
    arrays, fingerprints = {}, {}
    for name, (offset, *fingerprint) in footer["arrays"].items():
        fingerprints[name] = Fingerprint(*fingerprint)
        arrays[name] = Placed(offset, fingerprints[name]).view(content)
        if verify and digest_of(arrays[name]) != fingerprints[name].digest:
            raise BrokenSealError(f"{name!r} in {what} does not match its checksum")
    return footer, arrays, fingerprints


def mapping_of(owner: Any) -> mmap.mmap | None:
    """The mapped file that an array lies in, if any."""
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, mmap.mmap) else None


def digest_of(array: NDArray[Any]) -> str:
    """The BLAKE3 hash of an array's bytes as they are."""
    return blake3(_bytes_of(array)).hexdigest()


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return np.asarray(array).ravel().view(np.uint8).data
