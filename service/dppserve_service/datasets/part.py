"""A part: one immutable array file that holds items, named by their content id.

It is written block by block: each byte is hashed on its way to the disk, and the heap holds one block.
"""

import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from dppserve.errors import BeyondLimitsError
from dppserve.runtime import frozen
from dppserve_service.datasets.content import PIECE_BYTES, Content, canonical_blocks, content_id, narrowed
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.hashing import slot_count
from dppserve_service.datasets.ids import IdIndex, are_default
from dppserve_service.datasets.texts import Texts
from dppserve_service.disk.array_file import ALIGNMENT, Fingerprint, Placed, digest_of, footer_of, read_arrays
from dppserve_service.disk.scratch import Scratch
from dppserve_service.disk.sealed import BrokenSealError

MAX_ITEMS = 2**31 - 2

_VALUES, _ID_TEXT, _ID_STARTS = "values/numbers", "ids/text", "ids/starts"
# The hash table over the ids. It has a checksum like any array, but does not count towards the content id.
_ID_SLOTS = "ids/slots"
_WRITE_BACK_BYTES = 8 << 20


def read_part(path: Path, *, verify: bool = True) -> Dataset:
    """Map the part at `path`, whose content id becomes the dataset's. `verify` checks every byte, in O(size)."""
    if not (size := path.stat().st_size):
        raise BrokenSealError(f"{path.name} is empty")
    footer, arrays, prints = read_arrays(np.asarray(np.memmap(path, np.uint8, "r")), path.name, verify=verify)
    prints.pop(_ID_SLOTS, None)
    content = Content.of_arrays(footer["kind"], footer["n_items"], arrays, footer.get("encoding"))
    index = IdIndex(content.texts["ids"], arrays[_ID_SLOTS], footer["salt"]) if _ID_SLOTS in arrays else None
    part = Dataset(content, index, content_id(content.kind, content.n_items, prints, content.encoding))
    part.file_bytes = size
    return part


def write_part(scratch: Scratch, blocks: Iterable[Content]) -> Path:
    """Write `blocks`, one or more with the same columns, and return the file. The last one's `encoding` counts."""
    path = scratch.folder / secrets.token_hex(8)
    with path.open("w+b") as file, ExitStack() as spools:
        writer, sent = _Writer(file, scratch, spools), 0
        for block in blocks:
            writer.append(block)
            if file.tell() - sent >= _WRITE_BACK_BYTES:
                sent = _start_writing_back(file, sent)
        part_id = writer.finish(block)
    return path.rename(scratch.folder / f"{part_id}.part")


def _start_writing_back(file: IO[bytes], start: int) -> int:
    """On Linux this sends the pages from `start` on to the disk without waiting, so the final sync has little left."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
    return file.tell()


class _Array:
    """An array that grows along its first axis, in a file."""

    def __init__(self, file: IO[bytes], like: NDArray[Any]) -> None:
        self.file, self.dtype, self.row_shape = file, like.dtype, like.shape[1:]
        self.n_rows = self.n_bytes = 0
        self._digest = blake3()

    def extend(self, rows: NDArray[Any]) -> None:
        for block in canonical_blocks(rows.astype(self.dtype, copy=False)):
            self._digest.update(block)
            self.n_bytes += self.file.write(block)
        self.n_rows += len(rows)

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(self.dtype.str, (self.n_rows, *self.row_shape), self._digest.hexdigest())


class _Writer:
    """The values go straight to the start of the part. Other columns wait in files of their own, then follow."""

    def __init__(self, file: IO[bytes], scratch: Scratch, spools: ExitStack) -> None:
        self._file, self._scratch, self._spools = file, scratch, spools
        self._arrays: dict[str, _Array] = {}
        self._n_items = 0
        self._default_ids = True

    def append(self, block: Content) -> None:
        if "ids" in block.texts and self._default_ids:
            self._default_ids = are_default(block.texts["ids"], self._n_items)
        self._n_items += block.n_items
        if self._n_items > MAX_ITEMS:
            raise BeyondLimitsError(f"A dataset may hold at most {MAX_ITEMS:,} items.")
        for key, rows in block.numbers.items():
            self._extend(f"{key}/numbers", self._in_stored_precision(rows) if key == "values" else rows)
        for key, (text, starts) in block.texts.items():
            before = self._arrays.get(f"{key}/text")
            self._extend(f"{key}/starts", starts if before is None else starts[1:] + before.n_rows)
            self._extend(f"{key}/text", text)

    def finish(self, last: Content) -> str:
        """Add the other columns, the id table and the footer. Returns the content id."""
        placed = {}
        for name, array in self._arrays.items():
            if name in (_ID_TEXT, _ID_STARTS) and self._default_ids:
                continue
            placed[name] = Placed(0 if name == _VALUES else self._align(), array.fingerprint())
            if name != _VALUES:
                array.file.seek(0)
                shutil.copyfileobj(array.file, self._file, PIECE_BYTES)
                array.file.close()
        prints = {name: array.fingerprint for name, array in placed.items()}
        salt = 0 if self._default_ids else self._add_id_table(placed)
        about = {"kind": last.kind, "n_items": self._n_items, "salt": salt, "encoding": last.encoding}
        self._file.write(footer_of(about, placed, self._file.tell()))
        return content_id(last.kind, self._n_items, prints, last.encoding)

    def _extend(self, name: str, rows: NDArray[Any]) -> None:
        self._scratch.require_room(sum(array.n_bytes for array in self._arrays.values()) + rows.nbytes)
        if name not in self._arrays:
            self._arrays[name] = _Array(self._file if name == _VALUES else self._spool(), rows)
        self._arrays[name].extend(rows)

    def _in_stored_precision(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Values are float32 until one of them needs float64; then those before it are written again."""
        before = self._arrays.get(_VALUES)
        if before is not None and before.dtype == np.float64:
            return rows
        rows = narrowed(rows)
        if before is not None and rows.dtype == np.float64:
            del self._arrays[_VALUES]
            with self._scratch.unnamed_file() as single:
                self._file.seek(0)
                shutil.copyfileobj(self._file, single, PIECE_BYTES)
                single.seek(0)
                self._file.seek(0)
                row_bytes = 4 * rows.shape[1]
                while chunk := single.read(max(1, PIECE_BYTES // row_bytes) * row_bytes):
                    self._extend(
                        _VALUES, np.frombuffer(chunk, np.float32).reshape(-1, rows.shape[1]).astype(np.float64)
                    )
        return rows

    def _add_id_table(self, placed: dict[str, Placed]) -> int:
        """Build the table in place in the file, and return its salt."""
        table = Placed(self._align(), Fingerprint("<i4", (slot_count(self._n_items),), ""))
        n_bytes = 4 * slot_count(self._n_items)
        # Real zeros, not a hole: a full disk then raises here, where a write through the map would end the process.
        for start in range(0, n_bytes, PIECE_BYTES):
            self._file.write(bytes(min(PIECE_BYTES, n_bytes - start)))
        self._file.flush()
        mapped = np.asarray(np.memmap(self._file.name, np.uint8, "r+"))
        ids = Texts(*(frozen(placed[name].view(mapped)) for name in (_ID_TEXT, _ID_STARTS)))
        index = IdIndex.of(ids, table.view(mapped))
        placed[_ID_SLOTS] = Placed(table.offset, table.fingerprint._replace(digest=digest_of(index.slots)))
        return index.salt

    def _align(self) -> int:
        self._file.write(bytes(-self._file.tell() % ALIGNMENT))
        return self._file.tell()

    def _spool(self) -> IO[bytes]:
        return self._spools.enter_context(SpooledTemporaryFile(PIECE_BYTES, dir=str(self._scratch.folder)))
