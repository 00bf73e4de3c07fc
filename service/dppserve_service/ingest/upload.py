"""A file being read: where its bytes come from, the limits on it, and what there is to say about it."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Protocol

from isal import igzip, isal_zlib

from dppserve.errors import BeyondLimitsError, InvalidInputError
from dppserve.runtime import cached_property
from dppserve_service.base.errors import TooLargeError
from dppserve_service.base.limits import MIB, Limits
from dppserve_service.base.settings import Settings
from dppserve_service.disk.scratch import Scratch
from dppserve_service.schemas.files import FORMATS, FileOptions

MAX_DIMENSION = 1 << 22
NO_ROWS = "The file has no rows of data."
ENCODING_ADVICE = "Save it as UTF-8, or send its encoding: cp1252, latin-1 or utf-16."

_MAX_COLUMNS = 50_000
# How files start that are no text.
_SIGNATURES = {
    b"PK\3\4": "a zip archive, such as .xlsx or .npz",
    b"PAR1": "Parquet",
    b"\x93NUMPY": ".npy",
    b"\x89HDF": "HDF5",
    b"ARROW1": "Arrow or Feather",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"\xd0\xcf\x11\xe0": "an old Excel workbook (.xls), or one with a password",
    b"SQLite format": "an SQLite database",
    b"\x28\xb5\x2f\xfd": "packed by zstd",
    b"\xfd7zXZ": "packed by xz",
    b"BZh91AY": "packed by bzip2",
    b"\x80\4\x95": "a pickle",
    b"\x80\5\x95": "a pickle",
    b"%PDF": "a PDF",
}
_ALWAYS_UNPACKED = 64 * MIB
_MAX_EXPANSION = 500


class Stream(Protocol):
    def read(self, size: int, /) -> bytes:
        """`size` bytes; fewer only at the end."""


@dataclass
class Findings:
    """What the answer says about the reading. `means` and `scales` undo standardising."""

    notes: list[str] = field(default_factory=list)
    columns: list[str] | None = None
    means: list[float] | None = None
    scales: list[float] | None = None
    #: How each of a table's columns was read.
    reading: list[dict[str, Any]] | None = None
    #: What it takes to read more rows in the same way. It is stored, but is no part of the answer.
    for_new_rows: dict[str, Any] | None = None

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)


@dataclass
class Upload:
    """`source` is a local file, or a stream that can be read once, of `length` bytes if that is known."""

    source: Path | Stream
    length: int | None
    options: FileOptions
    settings: Settings
    scratch: Scratch
    findings: Findings = field(default_factory=Findings)

    @cached_property
    def path(self) -> Path:
        """The source as a file that can be read in any order."""
        return self.source if isinstance(self.source, Path) else self.spool(self.source.read)

    @cached_property
    def text_path(self) -> Path:
        """The source as a file of text, unpacked and in UTF-8."""
        path, encoding = self.path, self.options.encoding
        try:
            if _start_of(path).startswith(b"\x1f\x8b"):
                with path.open("rb") as file, igzip.open(file) as unpacked:
                    path = self.spool(unpacked.read, lambda size: self.require_unpacked(size, file.tell()))
            start = _start_of(path)
            for what in (what for signature, what in _SIGNATURES.items() if start.startswith(signature)):
                refuse_format(f"not text but {what}")
            if encoding != "utf-8":
                with path.open(encoding=encoding, newline="") as text:
                    path = self.spool(lambda size: text.read(size).encode())
        except (igzip.BadGzipFile, EOFError, isal_zlib.error) as error:  # type: ignore[misc]
            raise InvalidInputError(f"The gzip file is damaged or cut short: {error}.") from None
        except UnicodeError:
            raise InvalidInputError(f"The file is not {encoding} text. {ENCODING_ADVICE}") from None
        if b"\0" in _start_of(path):
            raise InvalidInputError(f"The file is binary, or text that is not UTF-8. {ENCODING_ADVICE}")
        return path

    def spool(self, read: Callable[[int], bytes], check: Callable[[int], None] = lambda _: None) -> Path:
        """Copy all that `read` gives to a scratch file, passing its growing size to `check`."""
        with (path := self.scratch.folder / os.urandom(8).hex()).open("wb") as file:
            while chunk := read(MIB):
                check(file.tell() + len(chunk))
                self.scratch.require_room(file.tell() + len(chunk))
                file.write(chunk)
        return path

    def note(self, sentence: str) -> None:
        self.findings.note(sentence)

    def require_memory(self, what: str, n_bytes: int) -> None:
        """Refuse `what`, which is held whole, if it takes too much."""
        if n_bytes > (budget := self.settings.memory_budget_bytes):
            raise BeyondLimitsError(f"{what} needs more than {budget:,} bytes (memory_budget_bytes).")

    def require_unpacked(self, n_bytes: int, packed: int | None = None) -> None:
        """Refuse the file if it unpacks to too much, as a whole or in its first `packed` bytes."""
        require_unpacked_size(n_bytes, self.path.stat().st_size if packed is None else packed, self.settings)


def require_unpacked_size(n_bytes: int, packed: int, settings: Settings) -> None:
    """Refuse a file of which `packed` bytes unpack to too much."""
    if n_bytes > (most := settings.max_decompressed_bytes):
        raise TooLargeError(f"The file unpacks to more than {most:,} bytes (max_decompressed_bytes).")
    if n_bytes > max(_ALWAYS_UNPACKED, _MAX_EXPANSION * packed):
        raise TooLargeError(
            f"The file unpacks to more than {_MAX_EXPANSION} times its size, which is allowed only "
            f"up to {_ALWAYS_UNPACKED:,} bytes. Send it as .npy or plain CSV."
        )


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def refuse_format(what: str) -> NoReturn:
    raise InvalidInputError(f"The file is {what}. The formats that are read: {', '.join(FORMATS)}.")


def require_columns(n_columns: int) -> None:
    if n_columns > _MAX_COLUMNS:
        raise TooLargeError(f"The file has more than {_MAX_COLUMNS:,} columns; send it as .npy.")


def require_upload_size(n_bytes: int, limits: Limits) -> None:
    if n_bytes > limits.max_upload_bytes:
        raise TooLargeError(
            f"The file is larger than the limit of {limits.max_upload_bytes:,} bytes (max_upload_bytes)."
        )
