"""Names: one small file each, replaced atomically and read on every use, so that all processes agree at once."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from dppserve.errors import InvalidInputError
from dppserve_service.base.errors import DamagedDataError, NotFoundError
from dppserve_service.disk.folder import NAME, Folder, sync, write_synced
from dppserve_service.disk.sealed import BrokenSealError, seal, unseal

_READ_AT_ONCE = 1 << 14


class Pointer(NamedTuple):
    """Where a name points, and the versions it has moved on from, newest first."""

    dataset: str
    replaced: tuple[str, ...] = ()

    def write(self, stage: Path) -> Path:
        """Write it to a synced file, ready to be moved into place."""
        return write_synced(stage / "name", seal(self._asdict()))


class Names:
    """Reads take no lock. Change a name only in its turn and while `committing`."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder.names
        self._prefix = f"{folder.names}/"

    def path(self, name: str) -> Path:
        """The file of a name that may be created."""
        if not NAME.fullmatch(name):
            raise InvalidInputError(
                f"{name[:100]!r} cannot be a name. Use 1 to 63 letters, digits, dots, dashes and underscores, "
                "starting with a letter or digit."
            )
        return self._folder / name

    def get(self, name: str) -> Pointer:
        try:
            if NAME.fullmatch(name):
                return _parsed(_read(self._prefix + name))
        except FileNotFoundError:
            pass
        except BrokenSealError as error:
            raise DamagedDataError(f"The name {name!r} is damaged: {error}. Point it at its dataset again.") from None
        raise NotFoundError(f"No dataset has the id or name {name[:100]!r}. GET /v1/names lists the names.")

    def all(self) -> dict[str, Pointer]:
        """Every readable name, in order."""
        pointers = {}
        for name in sorted(path.name for path in self._folder.iterdir()):
            with suppress(NotFoundError, DamagedDataError):
                pointers[name] = self.get(name)
        return pointers

    def remove(self, name: str) -> None:
        with suppress(DamagedDataError):
            self.get(name)
        self.path(name).unlink()
        sync(self._folder)


def _read(path: str) -> bytes:
    """A third of the time that `open` takes."""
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
