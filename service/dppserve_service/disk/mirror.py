"""A data folder that mirrors a bucket, so that replicas need share no disk.

It is laid out like any data folder and read by the same code, so a warm request never waits for the network. A commit
is first appended to the bucket's log and then made here; a thread replays the commits of other replicas.
"""

import logging
import math
import random
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson
import psutil

from dppserve_service.base.errors import OverloadedError, StorageUnavailableError
from dppserve_service.base.settings import Settings
from dppserve_service.base.waiting import wait_for_storage
from dppserve_service.disk.bucket import LOG_KEPT_SECONDS, Bucket, Commit, size_of
from dppserve_service.disk.files import locked, make_private, note_use, remove
from dppserve_service.disk.folder import SECTIONS, Edits, Folder, OvertakenError, Result, Value
from dppserve_service.disk.objects import Objects

# Besides a data folder's own sections, a mirror has turns/<name>: the replica that is next to change that name.
_SECTIONS = (*SECTIONS, "turns", "links")
# Says which commit of which log the folder shows. While it is missing, the folder shows none.
_POSITION = "position.json"

_POLL_SECONDS = 0.25
# How often a replica makes sure that the log it follows is still the bucket's, and has not been cut ahead of it.
_CHECK_SECONDS = 60
# An object that nothing uses at two sweeps in a row is deleted, so an upload must be committed well within this time.
_SWEEP_SECONDS = 600
_COMMITS_A_SNAPSHOT = 1000
_MOST_PREFETCHED_BYTES = 16 << 20
_TURN_SECONDS = 3
_MOST_TRIES_A_CHANGE, _MOST_TRIES_A_COMMIT = 30, 300
_BUSY = "Other replicas are writing so much that this write found no turn. Try again shortly."

logger = logging.getLogger("dppserve")


class Mirror(Folder):
    """Nothing here is synced to disk: after the machine restarts, the folder is built again from the log."""

    replica: str

    def __init__(self, settings: Settings) -> None:
        self.url = str(settings.store_url)
        self.bucket = Bucket(self.url)
        super().__init__(settings, settings.data_dir / "bucket")
        self.replica = f"{socket.gethostname()}:{self.root}"
        self.objects = Objects(self.bucket, self, settings.max_disk_bytes)
        self.in_touch_since, self._checked_at = time.time(), -math.inf
        # The objects that this process has uploaded and no commit may refer to, with their stages and times.
        self._uncommitted: dict[str, tuple[Path, float]] = {}
        self._closed = threading.Event()
        with self._committing():
            if self._position().get("url") != self.url:
                self._replace_all({})
        if any(settings.data_dir.glob("datasets/*")):
            logger.warning("With store_url, the data folder's own datasets are not served. See dppserve copy-to-store.")
        self._poll()
        self._follower = self._every(_POLL_SECONDS, self._poll)
        self._every(_SWEEP_SECONDS, self._tidy)

    def close(self) -> None:
        self._closed.set()
        self._follower.join(1)

    def trouble(self) -> str | None:
        return None if self.has(_POSITION) else self.bucket.outage or f"The bucket {self.url} is being read."

    def refresh(self) -> None:
        self.bucket.require_reachable()
        wait_for_storage()
        with self._naming_failure():
            self._catch_up()

    def in_turn(self, key: str, attempt: Callable[[], Result]) -> Result:
        """A replica that is overtaken claims the next turn, or one with a queue of changes would overtake it always."""
        turn, own = key.replace("names/", "turns/"), self.replica.encode()

        def attempts() -> Result:
            for _ in range(_MOST_TRIES_A_CHANGE):
                self.refresh()
                while self._owner_of(turn) not in (None, own):
                    time.sleep(0.01)
                    self.refresh()
                with suppress(OvertakenError):
                    return attempt()
                self.commit(lambda edits: None if self._owner_of(turn) else edits.append((turn, own)))
            raise OverloadedError(_BUSY)

        return super().in_turn(key, attempts)

    @contextmanager
    def stage(self) -> Iterator[Path]:
        self.bucket.require_reachable()
        with super().stage() as stage:
            try:
                yield stage
            finally:
                unused = [name for name, (owner, _) in self._uncommitted.copy().items() if owner == stage]
                for name in unused:
                    del self._uncommitted[name]
                self.objects.forget(unused)
                self._delete_objects(unused)

    def require_room(self, n_bytes: int, *, take: bool = False) -> None:
        """The bucket has no limit, but each dataset must fit in the folder while it is used."""
        if n_bytes > self._allowance.limit:
            raise self._full(n_bytes, self._allowance.limit)

    def keep(self, staged: Path) -> Path:
        name = self.objects.upload(staged)
        self._uncommitted[name] = staged.parent, time.time()
        return self.objects.link(name)

    def fetch(self, path: Path, *, again: bool = False) -> None:
        if path.is_symlink() and (again or not path.exists()):
            self.bucket.require_reachable()
            wait_for_storage()
            try:
                self.objects.download(name := path.readlink().name, again=again)
            except FileNotFoundError:
                return self.refresh()  # If it has just been deleted, the caller now finds that its folder is gone.
            if not self.objects.n_users(name):
                self.objects.forget([name])

    def size(self, path: Path) -> int:
        return size_of(path.readlink().name) if path.is_symlink() else super().size(path)

    def note_use(self, path: Path) -> None:
        note_use(path)

    def commit(self, decide: Callable[[Edits], Result], *, follows: Path | None = None) -> Result:
        self.refresh()
        asked = time.monotonic()
        # The commit lock is not held over the network, so other replicas' commits go on arriving.
        with self._naming_failure(), locked(self.locks / "append"):
            waited = time.monotonic() - asked
            for _ in range(_MOST_TRIES_A_COMMIT):
                self.bucket.require_reachable()
                with self._committing():
                    began, number, result = time.monotonic(), self._number() + 1, decide(edits := Edits())
                    commit = self._as_commit(edits, follows)
                    unused = self._unused_after(commit)
                if not edits:
                    return result
                if self._append(number, commit):
                    break
                self.refresh()
            else:
                raise OverloadedError(_BUSY)
            self._replay(number, [commit])
            # A replica with a queue of commits would win every place in the log, so now and then it leaves a gap.
            if waited > (took := time.monotonic() - began) / 2 and random.random() < 0.25:
                time.sleep(min(4 * took, 1))
        self._delete_objects(unused)
        if number % _COMMITS_A_SNAPSHOT == 0:
            threading.Thread(target=self._tidy, args=[False], daemon=True).start()
        return result

    def _as_commit(self, edits: Edits, follows: Path | None) -> Commit:
        """`edits` as the log holds them. Changing a name ends this replica's turn at it."""
        turns = [key.replace("names/", "turns/") for key, _ in edits if key.startswith("names/")]
        ended = [turn for turn in turns if self.has(turn) and self._owner_of(turn) in (None, self.replica.encode())]
        encoded = [(key, _encoded(value)) for key, value in edits] + [(turn, None) for turn in ended]
        return Commit(secrets.token_hex(8), encoded, follows.readlink().name if follows else None)

    def _append(self, number: int, commit: Commit) -> bool:
        # Unless the bucket says no, the commit may have been made, so its objects must not be deleted as unused.
        names = commit.objects() & self._uncommitted.copy().keys()
        if any(time.time() - self._uncommitted[name][1] > _SWEEP_SECONDS / 2 for name in names):
            raise StorageUnavailableError("The upload waited too long for its commit. Send it again.")
        uploads, checked_at = {name: self._uncommitted.pop(name) for name in names}, self._checked_at
        if not self.bucket.append(number, commit):
            self._uncommitted.update(uploads)
            return False
        if time.time() - checked_at > LOG_KEPT_SECONDS / 2:
            raise StorageUnavailableError("The server lost touch with the bucket, and cannot be sure of this write.")
        return True

    def _delete_objects(self, names: list[str]) -> None:
        if names and not self.bucket.outage:
            with suppress(StorageUnavailableError):  # A sweep finds them later.
                self.bucket.delete("objects", names)

    def _owner_of(self, turn: str) -> bytes | None:
        """The replica that has claimed a turn, unless its claim has lapsed."""
        with suppress(FileNotFoundError):
            if time.time() - (self.root / turn).stat().st_mtime < _TURN_SECONDS:
                return (self.root / turn).read_bytes()
        return None

    def _every(self, seconds: float, task: Callable[[], None]) -> threading.Thread:
        def repeat() -> None:
            while not self._closed.wait(seconds):
                task()

        (thread := threading.Thread(target=repeat, name="bucket-upkeep", daemon=True)).start()
        return thread

    def _poll(self) -> None:
        """Catch up, and note for every other thread whether that works."""
        try:
            if self.bucket.outage:
                self.bucket.newest_snapshot()  # Any call would show that it answers again.
                self.bucket.outage = None
            with self._naming_failure():
                self._catch_up()
        except (StorageUnavailableError, OSError) as error:
            if self.in_touch_since < math.inf:
                logger.warning("%s Cached datasets go on answering, but nothing can be written.", error)
            self.bucket.outage, self.in_touch_since, self._checked_at = str(error), math.inf, -math.inf
        else:
            if self.in_touch_since == math.inf:
                logger.info("The bucket answers again.")
                self.in_touch_since = time.time()

    def _catch_up(self) -> None:
        """Replay the commits that the folder lacks. If the log no longer has them, build the folder again."""
        began = time.time()
        check = began - self._checked_at > _CHECK_SECONDS or not self.has(_POSITION)
        if check and not self._is_sound():
            self._reload()
        number = self._number()
        for commits in self.bucket.commits_after(number):
            self._prefetch(commits)
            self._replay(number + 1, commits)
            number += len(commits)
        if check:
            if self.bucket.newest_snapshot() > number and self.bucket.commit(number + 1) is None:
                self._reload()
            self._checked_at = began

    def _is_sound(self) -> bool:
        """Whether this machine built the folder, since it last started, from the log that the bucket has now."""
        if (position := self._position()).get("origin") != self._origin():
            return False
        last = self.bucket.commit(position["number"])
        return position["token"] == (last.token if last else "")

    def _reload(self) -> None:
        before = self._position()
        self.bucket.require_conditional_puts()
        number, token, state = self.bucket.state()
        self._create()
        with self._committing():
            if self._position() in (before, {}):  # Otherwise another thread or worker was quicker.
                self._replace_all(state)
                self._save_position(number, token)

    def _replace_all(self, state: dict[str, Any]) -> None:
        """Make the folder show `state`. Downloaded objects stay if they are still used."""
        before = {f"datasets/{name}" for name in self.entries("datasets")}
        for key in (_POSITION, *_SECTIONS):
            remove(self.root / key)
        for key in (*_SECTIONS, "objects"):
            make_private(self.root / key)
        for key, value in state.items():
            self._write(self.root / key, self._decoded(value))
        self.objects.forget(set(self.entries("objects")) - set(self.entries("links")))
        for key in before - state.keys():
            self.on_removed(key)

    def _replay(self, first: int, commits: list[Commit]) -> None:
        """Make a run of the log's commits here. If a kill cuts one short, it is safe to make again."""
        with self._committing():
            for number, commit in enumerate(commits, first):
                if self._number() != number - 1:  # Another thread or worker was quicker.
                    continue
                unused = self._unused_after(commit)
                try:
                    self._apply([(key, self._decoded(value)) for key, value in commit.edits])
                except FileNotFoundError:  # Someone has deleted part of the folder, so it must be built again.
                    remove(self.root / _POSITION)
                    raise
                self._save_position(number, commit.token)
                self.objects.forget(unused)

    def _unused_after(self, commit: Commit) -> list[str]:
        """The objects whose last users the next commit removes or replaces."""
        paths = [self.root / key for key, _ in commit.edits]
        files = {file for path in paths for file in (path.iterdir() if path.is_dir() else [path])}
        going = Counter(file.readlink().name for file in files if file.is_symlink())
        coming = commit.objects()
        return [name for name, count in going.items() if name not in coming and self.objects.n_users(name) == count]

    def _prefetch(self, commits: list[Commit]) -> None:
        """Download the small changes to catalogues in use, so that no request waits for them or meets an outage."""
        wanted: set[str] = set()
        for commit in commits:
            if commit.follows and (commit.follows in wanted or self.objects.path(commit.follows).exists()):
                new = (name for name in commit.objects() if not self.objects.n_users(name))
                wanted.update(name for name in new if size_of(name) <= _MOST_PREFETCHED_BYTES)
        with ThreadPoolExecutor(8) as threads:
            for download in [threads.submit(self.objects.download, name) for name in wanted]:
                # In an outage the commits wait, and the version that is here goes on answering.
                if isinstance(error := download.exception(), StorageUnavailableError):
                    raise error

    def _tidy(self, sweep: bool = True) -> None:
        with suppress(StorageUnavailableError, OSError):
            self.bucket.shorten_log()
            if sweep:
                self.objects.sweep()

    def _decoded(self, value: Any) -> Any:
        """The inverse of `_encoded`."""
        if isinstance(value, dict):
            return {name: self._decoded(file) for name, file in value.items()}
        return self.objects.link(value[0]) if isinstance(value, list) else value if value is None else value.encode()

    def _number(self) -> int:
        if (number := self._position().get("number")) is None:
            raise StorageUnavailableError(f"The local copy of {self.url} is being built again. Try again shortly.")
        return number

    def _position(self) -> dict[str, Any]:
        with suppress(OSError, orjson.JSONDecodeError):
            return orjson.loads((self.root / _POSITION).read_bytes())
        return {}

    def _save_position(self, number: int, token: str) -> None:
        position = {"url": self.url, "origin": self._origin(), "number": number, "token": token}
        self._apply([(_POSITION, orjson.dumps(position))])

    def _origin(self) -> list[int]:
        """This changes if the machine restarts or the folder is copied; either may leave files or links missing."""
        with suppress(FileNotFoundError):
            return [int(psutil.boot_time()), self.root.stat().st_ino]
        return []

    def _sync(self, path: Path) -> None:
        pass


def _encoded(value: Value) -> Any:
    """A key's value as the log holds it."""
    if isinstance(value, dict):
        return {name: _encoded(file) for name, file in value.items()}
    if isinstance(value, Path):  # From `keep`, a link that a reload may have removed; otherwise a dataset's part.
        return [value.name if value.parent.name == "links" else value.readlink().name]
    return value if value is None else value.decode()
