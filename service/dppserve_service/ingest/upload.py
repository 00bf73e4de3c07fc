"""A file being read: where its bytes come from, the limits on it, and what there is to say about it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from dppserve_service.base.errors import TooLargeError
from dppserve_service.base.limits import MIB, Limits
from dppserve_service.disk.scratch import Scratch
from dppserve_service.schemas.files import FileOptions

MAX_COLUMNS = 50_000
MAX_DIMENSION = 1 << 22

_ALWAYS_UNPACKED = 64 * MIB
_MAX_EXPANSION = 500


class Stream(Protocol):
    def read(self, size: int, /) -> bytes:
        """`size` bytes; fewer only at the end."""

    def read1(self, size: int, /) -> bytes | memoryview:
        """Up to `size` bytes, as they come; none only at the end."""


@dataclass
class Findings:
    """What the answer says about the reading. `means` and `scales` undo standardising."""

    notes: list[str] = field(default_factory=list)
    columns: list[str] | None = None
    means: list[float] | None = None
    scales: list[float] | None = None

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)


@dataclass(frozen=True)
class Upload:
    """`source` is a local file, or a stream that can be read once, of `length` bytes if that is known."""

    source: Path | Stream
    length: int | None
    options: FileOptions
    limits: Limits
    scratch: Scratch
    findings: Findings

    def as_file(self) -> Path:
        """The source as a file that can be read in any order."""
        if isinstance(self.source, Path):
            return self.source
        return self.spool("received", self.source.read1)

    def spool(
        self, name: str, read: Callable[[int], bytes | memoryview], check: Callable[[int], None] = lambda _: None
    ) -> Path:
        """Copy all that `read` gives to a scratch file, passing its growing size to `check`."""
        path = self.scratch.folder / name
        with path.open("wb") as file:
            while chunk := read(MIB):
                check(file.tell() + len(chunk))
                self.scratch.require_room(file.tell() + len(chunk))
                file.write(chunk)
        return path

    def require_unpacked(self, n_bytes: int, packed: int) -> None:
        """Refuse a file of which `packed` bytes unpack to too much."""
        if n_bytes > self.limits.max_decompressed_bytes:
            raise TooLargeError(
                f"The file unpacks to more than {self.limits.max_decompressed_bytes:,} bytes (max_decompressed_bytes)."
            )
        if n_bytes > max(_ALWAYS_UNPACKED, _MAX_EXPANSION * packed):
            raise TooLargeError(
                f"The file unpacks to more than {_MAX_EXPANSION} times its size, which is allowed only "
                f"up to {_ALWAYS_UNPACKED:,} bytes. Send it as .npy or plain CSV."
            )


def require_upload_size(n_bytes: int, limits: Limits) -> None:
    if n_bytes > limits.max_upload_bytes:
        raise TooLargeError(
            f"The file is larger than the limit of {limits.max_upload_bytes:,} bytes (max_upload_bytes)."
        )
