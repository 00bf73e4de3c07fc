"""The data folder, and the one way in which processes that share it change it: a commit.

    format.json          the format's version
    datasets/<id>/       a manifest, its parts, and an empty file for each name that holds the dataset
    names/<name>         where a name points
    expiring/<id>        an empty file for a version that no name needs any longer
    jobs/<job>.<id>/     a job on that dataset; <job> alone for one on inline data
    staging/, locks/     work in progress

A *key* is a path in the first five. Nothing is changed in place: it is written under staging/, synced, and renamed to
where readers look, so readers take no lock.
"""

import errno
import math
import os
import secrets
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from dppserve_service.base.errors import DamagedDataError, StorageFullError, StorageUnavailableError
from dppserve_service.base.settings import Settings
from dppserve_service.disk.files import BLOCK_BYTES, Allowance, locked, make_private, remove, sync, try_lock
from dppserve_service.disk.sealed import BrokenSealError, seal, unseal

Result = TypeVar("Result")

#: A small file's bytes, or a large file: one that `keep` returned, or that is in the folder already.
File = bytes | Path
#: What a key becomes: a file, a folder of files, or nothing.
Value = File | dict[str, File] | None
#: The edits of one commit, which are made in order. A crash may leave only the first few made.
Edits = list[tuple[str, Value]]

SECTIONS = ("datasets", "names", "expiring", "jobs")

_NAME_LOCKS = 16
_DRAFT = ".draft"
_UNUSABLE = (errno.ENOENT, errno.ENOTDIR, errno.EEXIST, errno.EROFS, errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE)


class OvertakenError(Exception):
    """Another replica changed a name while this one was preparing to. `in_turn` then starts again."""


class Folder:
    """Creates what is missing, removes what killed processes left, and refuses a folder in another format.

    This class keeps everything in the folder itself. Its subclass `Mirror` keeps it in a bucket, and gives meaning to
    the members that do nothing here.
    """

    #: Tells this folder from those of the other replicas on a bucket.
    replica: str | None = None
    #: Since when every commit of other replicas has been arriving here.
    in_touch_since = math.inf

    def __init__(self, settings: Settings, root: Path | None = None) -> None:
        self._data_dir = settings.data_dir.absolute()
        self.root = (root or self._data_dir).absolute()
        self.staging, self.locks = self._data_dir / "staging", self._data_dir / "locks"
        #: Told each key that this process removes.
        self.on_removed: Callable[[str], None] = lambda key: None
        self._allowance = Allowance(self.locks / "usage", settings.max_disk_bytes, self._recount)
        self._create()

    def close(self) -> None:
        pass

    def trouble(self) -> str | None:
        """Why the folder cannot be read, if so."""
        if all(map(self.has, ("format.json", *SECTIONS))):
            return None
        return f"The data folder {self.root} (data_dir), or a part of it, has vanished. Restore it, or restart."

    def refresh(self) -> None:
        """Make sure that the folder shows every commit made so far. Call it before saying that something is missing."""
        if trouble := self.trouble():
            raise StorageUnavailableError(trouble)

    def has(self, key: str) -> bool:
        return os.access(f"{self.root}/{key}", os.F_OK)

    def entries(self, key: str) -> list[str]:
        """The file names in a folder, in no order."""
        with self._naming_failure():
            return os.listdir(f"{self.root}/{key}")  # noqa: PTH208  A Path for each would cost several times as much.

    def fetch(self, path: Path, *, again: bool = False) -> None:
        """Make a large file readable. `again` says that the local copy is damaged."""

    def size(self, path: Path) -> int:
        """The bytes in a file, which need not be fetched."""
        return path.stat().st_size

    def note_use(self, path: Path) -> None:
        """Keep a large file that is in use from being evicted."""

    def jobs_on(self, dataset_id: str) -> list[str]:
        """The keys of the jobs that use a dataset."""
        return [f"jobs/{name}" for name in self.entries("jobs") if name.endswith(dataset_id)]

    def in_turn(self, key: str, attempt: Callable[[], Result]) -> Result:
        """`attempt()`, while no other writer on this folder changes the name at `key`."""
        with self._naming_failure(), locked(self.locks / f"names-{zlib.crc32(key.encode()) % _NAME_LOCKS}"):
            return attempt()

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """A folder to write in during the `with` block. It holds a lock, which shows that its process lives."""
        stage = self.staging / secrets.token_hex(8)
        with self._naming_failure(), ExitStack() as held:
            held.callback(remove, stage)
            with self._committing():
                stage.mkdir()
                held.enter_context(locked(stage / "owner"))
            yield stage

    def require_room(self, n_bytes: int, *, take: bool = False) -> None:
        """Refuse `n_bytes` more of datasets if they would pass `max_disk_bytes`."""
        if (free := self._allowance.free(n_bytes, take=take)) < n_bytes:
            raise self._full(n_bytes, free)

    def keep(self, staged: Path) -> Path:
        """Make a large file in a stage durable, which is too slow to do inside a commit."""
        sync(staged)
        return staged

    def commit(self, decide: Callable[[Edits], Result], *, follows: Path | None = None) -> Result:
        """Make the edits that `decide` appends to the list it is given. They are durable when this returns.

        No other commit comes between what `decide` reads and its edits. It must be quick, may be called again, and may
        raise to refuse. Replicas that use the large file `follows` fetch this commit's files ahead of need.
        """
        with self._committing():
            result = decide(edits := Edits())
            self._apply(edits)
        return result

    def _create(self) -> None:
        with self._naming_failure():
            for folder in (self._data_dir, self.root, self.staging, self.locks, *map(self.root.joinpath, SECTIONS)):
                make_private(folder)
        with self._committing():
            self._clear_staging()
            if not self.has("format.json"):
                self._apply([("format.json", seal({}))])
                self._sync(self.root.parent)
            try:
                unseal((self.root / "format.json").read_bytes(), str(self.root / "format.json"))
            except BrokenSealError as error:
                raise DamagedDataError(f"The data folder cannot be used: {error}.") from None

    @contextmanager
    def _committing(self) -> Iterator[None]:
        with self._naming_failure(), locked(self.locks / "commit"):
            yield

    @contextmanager
    def _naming_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _UNUSABLE:
                raise
            raise StorageUnavailableError(
                f"The data folder {self._data_dir} (data_dir) is unusable: {error.strerror}. It must exist, and this "
                "user must be able to write in it."
            ) from error

    def _full(self, n_bytes: int, free: int) -> StorageFullError:
        return StorageFullError(
            f"This needs {n_bytes:,} bytes or more, but only {max(free, 0):,} of the {self._allowance.limit:,} "
            "allowed for datasets are free (max_disk_bytes). Delete datasets or raise the limit."
        )

    def _sync(self, path: Path) -> None:
        sync(path)

    def _apply(self, edits: Edits) -> None:
        """Every new file is written before any is put in place, so a full disk changes nothing."""
        drafts = [self.staging / (secrets.token_hex(8) + _DRAFT) for _ in edits]
        try:
            for draft, (_, value) in zip(drafts, edits, strict=True):
                self._write(draft, value)
            for draft, (key, value) in zip(drafts, edits, strict=True):
                self._swap(self.root / key, draft, value)
        finally:
            for draft in drafts:
                remove(draft)
        for key in [key for key, value in edits if value is None]:
            self.on_removed(key)

    def _write(self, path: Path, value: Value) -> None:
        if isinstance(value, Path) and value.is_relative_to(self.staging):
            value.rename(path)
        elif isinstance(value, Path):
            os.link(value, path, follow_symlinks=False)
        elif isinstance(value, dict):
            path.mkdir()
            for name, file in value.items():
                self._write(path / name, file)
        elif value is not None:
            path.write_bytes(value)
        if value and not isinstance(value, Path):
            self._sync(path)

    def _swap(self, path: Path, draft: Path, value: Value) -> None:
        """Put `draft` at `path`, or move `path` out of sight. Empty files only mark things, and are not synced."""
        if value is None:
            try:
                is_mark = path.rename(draft).is_file() and not draft.stat().st_size
            except FileNotFoundError:
                return
        elif isinstance(value, dict) and path.exists():  # A repair: file by file, so that it never goes missing.
            for name in value:
                self._swap(path / name, draft / name, value[name])
            return
        else:
            draft.replace(path)
            is_mark = value == b""
        if not is_mark:
            self._sync(path.parent)

    def _recount(self, n_bytes: int) -> int:
        """The bytes that datasets take, in whole blocks, counting a file once however many versions share it."""
        sizes = {}
        for dataset_id in self.entries("datasets"):
            with (
                suppress(FileNotFoundError, NotADirectoryError),
                os.scandir(self.root / "datasets" / dataset_id) as files,
            ):
                sizes.update({file.inode(): file.stat().st_size for file in files})
        return sum(-(-size // BLOCK_BYTES) * BLOCK_BYTES for size in sizes.values())

    def _clear_staging(self) -> None:
        for path in list(self.staging.iterdir()):
            with suppress(FileNotFoundError, NotADirectoryError), (path / "owner").open("r+b") as owner:
                if not try_lock(owner):
                    continue
            if path.is_dir() or path.suffix == _DRAFT:
                remove(path)
