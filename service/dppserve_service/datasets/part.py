"""Reading a part: one immutable file of arrays, then a sealed footer that places them, then the footer's length."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from dppserve_service.datasets.content import Content, Fingerprint, content_id
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.ids import IdIndex
from dppserve_service.disk.sealed import BrokenSealError, unseal

LENGTH_BYTES = 8
#: The hash table over the ids. It has a checksum like any array, but is no part of the content id.
ID_SLOTS = "ids/slots"

_LONGEST_FOOTER = 1 << 20


def read_part(path: Path, *, verify: bool = True) -> Dataset:
    """Map the part at `path`, whose content id becomes the dataset's. `verify` checks every byte, in O(size)."""
    if path.stat().st_size <= LENGTH_BYTES:
        raise BrokenSealError(f"{path.name} is cut short")
    mapped = np.asarray(np.memmap(path, np.uint8, "r"))
    length = min(int.from_bytes(mapped[-LENGTH_BYTES:].tobytes(), "little"), _LONGEST_FOOTER)
    footer = unseal(mapped[-LENGTH_BYTES - length : -LENGTH_BYTES].tobytes(), f"the end of {path.name}")
    if footer["bytes"] + length + LENGTH_BYTES != len(mapped):
        raise BrokenSealError(f"{path.name} has the wrong length")
    arrays, prints = {}, {}
    for name, (offset, *fingerprint) in footer["arrays"].items():
        prints[name] = Fingerprint(*fingerprint)
        arrays[name] = array_at(mapped, offset, prints[name])
        if verify and digest_of(arrays[name]) != prints[name].digest:
            raise BrokenSealError(f"{name.rpartition('/')[0]!r} in {path.name} does not match its checksum")
    prints.pop(ID_SLOTS, None)
    content = Content.of_arrays(footer["kind"], footer["n_items"], arrays)
    index = IdIndex(content.texts["ids"], arrays[ID_SLOTS], footer["salt"]) if ID_SLOTS in arrays else None
    return Dataset(content, index, content_id(content.kind, content.n_items, prints))


def array_at(mapped: NDArray[np.uint8], offset: int, fingerprint: Fingerprint) -> NDArray[Any]:
    """A view of the array that starts `offset` bytes into a part."""
    dtype = np.dtype(fingerprint.dtype)
    return mapped[offset : offset + prod(fingerprint.shape) * dtype.itemsize].view(dtype).reshape(fingerprint.shape)


def digest_of(array: NDArray[Any]) -> str:
    """The BLAKE3 hash of an array's bytes as they are."""
    return blake3(array.reshape(-1).view(np.uint8).data).hexdigest()
