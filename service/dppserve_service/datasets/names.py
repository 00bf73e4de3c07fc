"""Names: one small file each, replaced atomically and read on every use, so that all processes agree at once.

Each dataset that a name holds has an empty file for that name in its own folder, so that nobody has to read every
name to learn whether a dataset is still needed. Such a mark counts only while the name's own file agrees.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from dppserve.errors import InvalidInputError
from dppserve_service.base.errors import DamagedDataError
from dppserve_service.disk.folder import Edits, Folder
from dppserve_service.disk.sealed import BrokenSealError, seal, unseal

#: Shorter than an id, so that a reference is never both.
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")

_MARK = "name-"
_READ_AT_ONCE = 1 << 14


class Pointer(NamedTuple):
    """Where a name points, and the versions it has moved on from and still keeps, newest first."""

    dataset: str
    replaced: tuple[str, ...] = ()

    @property
    def held(self) -> tuple[str, ...]:
        return self.dataset, *self.replaced

    def sealed(self) -> bytes:
        return seal(self._asdict())


class Names:
    """Reads take no lock. The methods that take `edits` are steps of a commit."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._prefix = f"{folder.root}/"

    def find(self, name: str) -> Pointer | None:
        try:
            return _parsed(_read(self._prefix + key_of(name))) if NAME.fullmatch(name) else None
        except FileNotFoundError:
            return None
        except BrokenSealError as error:
            raise DamagedDataError(f"The name {name!r} is damaged: {error}. Point it at its dataset again.") from None

    def find_if_sound(self, name: str) -> Pointer | None:
        with suppress(DamagedDataError):
            return self.find(name)
        return None

    def all(self) -> dict[str, Pointer]:
        """Every readable name, in order."""
        names = sorted(map(_name_in, self._folder.entries("names")))
        return {name: pointer for name in names if (pointer := self.find_if_sound(name))}

    def holders(self, dataset_id: str) -> Iterator[tuple[str, Pointer]]:
        """The names that point at a dataset or keep it."""
        with suppress(FileNotFoundError), os.scandir(f"{self._prefix}datasets/{dataset_id}") as files:
            for name in (_name_in(file.name.removeprefix(_MARK)) for file in files if file.name.startswith(_MARK)):
                if (pointer := self.find_if_sound(name)) and dataset_id in pointer.held:
                    yield name, pointer

    def upgrade(self, edits: Edits) -> None:
        """Add what version 0.1 did not write: the marks, and file names that need no capitals."""
        for file_name in self._folder.entries("names"):
            name = _name_in(file_name)
            with suppress(OSError, BrokenSealError, InvalidInputError):
                text = _read(f"{self._prefix}names/{file_name}")
                if key_of(name) != f"names/{file_name}":
                    edits += [(key_of(name), text), (f"names/{file_name}", None)]
                held = [dataset_id for dataset_id in _parsed(text).held if self._folder.has(f"datasets/{dataset_id}")]
                edits += [(mark, b"") for each in held if not self._folder.has(mark := mark_of(name, each))]


@lru_cache(maxsize=1024)
def key_of(name: str) -> str:
    """The key of a name's file. `Shop` is written `+shop`, since some disks would not tell it from `shop`."""
    if not NAME.fullmatch(name):
        raise InvalidInputError(
            f"{name[:100]!r} cannot be a name. Use 1 to 63 letters, digits, dots, dashes and underscores, "
            "starting with a letter or digit."
        )
    return "names/" + re.sub("[A-Z]", r"+\g<0>", name).lower()


def mark_of(name: str, dataset_id: str) -> str:
    """The key of the file which says that a name holds a dataset."""
    return f"datasets/{dataset_id}/{_MARK}{key_of(name).removeprefix('names/')}"


def _name_in(file_name: str) -> str:
    return re.sub(r"\+(.)", lambda escaped: escaped[1].upper(), file_name)


def _read(path: str) -> bytes:
    """A file's bytes, in a third of the time that `open` takes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        text = chunk = os.read(descriptor, _READ_AT_ONCE)
        while len(chunk) == _READ_AT_ONCE:
            text += (chunk := os.read(descriptor, _READ_AT_ONCE))
        return text
    finally:
        os.close(descriptor)


@lru_cache(maxsize=1024)
def _parsed(text: bytes) -> Pointer:
    record = unseal(text, "its file")
    return Pointer(record["dataset"], tuple(record["replaced"]))
