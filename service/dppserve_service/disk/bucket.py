"""An S3-compatible bucket, and the log of commits that it holds.

    log/<n>              the n-th commit. Only one writer can create it, which puts all commits in one order
    snapshots/<n>        what the first n commits add up to, so that older ones can go
    objects/<id>-<size>  a large file. Each upload gets a new id, so deleting one never harms a later upload

In the log, what a key becomes is null, a small file's text, [name] for an object, or a folder: {file name: value}.
"""

import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from itertools import chain, repeat, takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

from dppserve.errors import InvalidInputError
from dppserve.runtime import in_order
from dppserve_service.base.errors import StorageUnavailableError
from dppserve_service.disk.sealed import BrokenSealError, seal, unseal

try:
    from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
    from obstore.store import S3Store
except ImportError:
    raise InvalidInputError("store_url is set, but obstore is missing. Run pip install '.[s3]'.") from None

#: A commit stays in the log for this long, so a replica that looked more recently than this has missed none.
LOG_KEPT_SECONDS = 3600

_CALL_SECONDS, _TRANSFER_SECONDS = 5, 120
_LOOK_AFTER_SECONDS = 0.1
_SMALL_BYTES, _PIECE_BYTES = 1 << 20, 8 << 20
_AT_ONCE = 8
# A snapshot is read and written a line at a time, since one long parse would hold up every request.
_EDITS_A_LINE = 100


class Commit(NamedTuple):
    """`token` is random. A replica that has the object `follows` will soon want this commit's objects too."""

    token: str
    edits: list[tuple[str, Any]]
    follows: str | None = None

    def objects(self) -> set[str]:
        return objects_in(value for _, value in self.edits)


class Bucket:
    """A call raises FileNotFoundError for a missing object, and StorageUnavailableError for any other failure."""

    def __init__(self, url: str) -> None:
        #: While this says why the bucket does not answer, `require_reachable` raises and transfers give up.
        self.outage: str | None = None
        self._url = url
        self._calls, self._transfers = _client(url, _CALL_SECONDS), _client(url, _TRANSFER_SECONDS)

    def require_reachable(self) -> None:
        if self.outage:
            raise StorageUnavailableError(self.outage)

    def require_conditional_puts(self) -> None:
        """Refuse a server that would let two writers make the same commit."""
        self.keys("snapshots")  # Unlike a put, this fails if the bucket is missing.
        self.create("format.json", seal({}))
        self._document(self.get("format.json"), "format.json")
        if self.create("format.json", seal({})):
            raise StorageUnavailableError(f"The server of {self._url} ignores If-None-Match, so writes could be lost.")

    def get(self, key: str) -> bytes:
        with self._naming_failure():
            return bytes(self._calls.get(key).bytes())

    def create(self, key: str, content: bytes) -> bool:
        """Write an object, unless there is one. False if there is."""
        with self._naming_failure(missing_too=True), suppress(AlreadyExistsError, PreconditionError):
            return bool(self._calls.put(key, content, mode="create"))
        return False

    def keys(self, folder: str) -> dict[str, float]:
        """The names in a folder, with the times at which they were written."""
        with self._naming_failure(missing_too=True):
            listed = chain.from_iterable(self._calls.list(folder))
            return {each["path"].rpartition("/")[2]: each["last_modified"].timestamp() for each in listed}

    def delete(self, folder: str, names: Sequence[str]) -> None:
        with suppress(FileNotFoundError), self._naming_failure():
            self._calls.delete([f"{folder}/{name}" for name in names])

    def upload(self, path: Path) -> str:
        """Make an object of a file, and return its name."""
        name = f"{secrets.token_hex(16)}-{path.stat().st_size}"
        with self._naming_failure(missing_too=True):
            if size_of(name) <= _SMALL_BYTES:
                self._calls.put(f"objects/{name}", path.read_bytes())
            else:
                # S3 allows an object 10,000 pieces.
                pieces: Any = {"chunk_size": max(_PIECE_BYTES, size_of(name) // 9000), "max_concurrency": _AT_ONCE}
                list(self._side_by_side(lambda _: self._transfers.put(f"objects/{name}", path, **pieces), [0]))
        return name

    def download(self, name: str, file: IO[bytes]) -> None:
        key, size = f"objects/{name}", size_of(name)

        def piece(start: int) -> Any:
            return self._transfers.get_range(key, start=start, end=min(start + _PIECE_BYTES, size))

        with self._naming_failure():
            if size <= _SMALL_BYTES:
                file.write(self.get(key))
            else:
                file.writelines(self._side_by_side(piece, range(0, size, _PIECE_BYTES)))

    def append(self, number: int, commit: Commit) -> bool:
        """Try to make `commit` the log's `number`-th. False if another took that place."""
        for _ in range(5):
            threads = ThreadPoolExecutor(1, "bucket")
            put = threads.submit(self.create, f"log/{number:016}", seal(commit._asdict()))
            threads.shutdown(wait=False)
            # SeaweedFS keeps the loser of a race waiting for seconds, so look meanwhile whether the place is taken.
            while True:
                if (has_answer := bool(wait([put], _LOOK_AFTER_SECONDS).done)) and put.result():
                    return True
                if found := self.commit(number):  # It may be this very commit, if an answer was lost.
                    return found.token == commit.token
                if has_answer:
                    break
            time.sleep(_LOOK_AFTER_SECONDS)  # S3 also refuses a put while another to the same key is under way.
        raise StorageUnavailableError(f"The bucket {self._url} neither takes a commit nor shows the one in its way.")

    def commit(self, number: int) -> Commit | None:
        with suppress(FileNotFoundError):
            return Commit(**self._document(self.get(key := f"log/{number:016}"), key))
        return None

    def commits_after(self, number: int) -> Iterator[list[Commit]]:
        """Runs of commits, in order, up to the last. Mostly there is none or one, so the first two go singly."""
        for width in chain((1, 1), repeat(2 * _AT_ONCE)):
            numbers = range(number + 1, number + 1 + width)
            with ThreadPoolExecutor(width) as threads:
                found = map(self.commit, numbers) if width == 1 else threads.map(self.commit, numbers)
                run: list[Any] = list(takewhile(bool, found))
            if run:
                yield run
            if len(run) < width:
                return
            number += width

    def newest_snapshot(self) -> int:
        return max(map(int, self.keys("snapshots")), default=0)

    def state(self) -> tuple[int, str, dict[str, Any]]:
        """The number and token of the last commit, and what each key is after it."""
        while True:
            state: dict[str, Any] = {}
            token, number = "", self.newest_snapshot()
            with suppress(FileNotFoundError), self._naming_failure():  # A newer snapshot has replaced it.
                key = f"snapshots/{number:016}"
                for line in bytes(self._transfers.get(key).bytes()).splitlines() if number else ():
                    token, edits, _ = Commit(**self._document(line, key))
                    state.update(edits)
                for token, edits, _ in chain.from_iterable(self.commits_after(number)):  # noqa: B007
                    _fold(state, edits)
                    number += 1
                if self.newest_snapshot() <= number:  # Otherwise the log may have been cut under this reading.
                    return number, token, state

    def shorten_log(self) -> None:
        """Write a snapshot if there are commits since the last, and delete what that makes needless."""
        log = self.keys("log")
        if (newest := self.newest_snapshot()) < max(map(int, log), default=0):
            newest, token, state = self.state()
            edits = list(state.items())
            starts = range(0, len(edits) + 1, _EDITS_A_LINE)
            lines = (seal(Commit(token, edits[start : start + _EDITS_A_LINE])._asdict()) for start in starts)
            with self._naming_failure(missing_too=True):
                self._transfers.put(f"snapshots/{newest:016}", b"".join(lines))
        oldest = time.time() - LOG_KEPT_SECONDS
        self.delete("log", [name for name, written in log.items() if int(name) < newest and written < oldest])
        self.delete("snapshots", [name for name in self.keys("snapshots") if int(name) < newest])

    def _side_by_side(self, transfer: Callable[[int], Any], pieces: Sequence[int]) -> Iterator[Any]:
        """Each piece's result, in order. An outage ends the wait long before a transfer's own timeout."""
        threads = ThreadPoolExecutor(_AT_ONCE, "bucket")
        futures = in_order(lambda piece: threads.submit(transfer, piece), pieces, _AT_ONCE, self.require_reachable)
        try:
            with closing(futures):
                yield from (future.result() for future in futures)
        finally:
            threads.shutdown(wait=False)

    def _document(self, text: bytes, key: str) -> dict[str, Any]:
        try:
            return unseal(text, key)
        except BrokenSealError as error:
            raise StorageUnavailableError(f"The bucket {self._url} cannot be used: {error}.") from None

    @contextmanager
    def _naming_failure(self, *, missing_too: bool = False) -> Iterator[None]:
        try:
            yield
        except (BaseError, FileNotFoundError) as error:
            if isinstance(error, FileNotFoundError) and not missing_too:
                raise
            cause = str(error).partition("\n\nDebug source")[0].partition("<?xml")
            code = cause[2].partition("<Code>")[2].partition("<")[0]
            raise StorageUnavailableError(f"The bucket {self._url} cannot be used now: {cause[0]}{code}.") from None


def size_of(name: str) -> int:
    """The bytes in an object."""
    return int(name.rpartition("-")[2])


def objects_in(values: Iterable[Any]) -> set[str]:
    """The objects that some values in the log refer to."""
    files = (file for value in values for file in (value.values() if isinstance(value, dict) else [value]))
    return {file[0] for file in files if isinstance(file, list)}


def _fold(state: dict[str, Any], edits: list[tuple[str, Any]]) -> None:
    """Do to `state` what the edits do to a data folder. A key such as jobs/<job>/<file> is kept in its folder."""
    for key, value in edits:
        parent, _, name = key.rpartition("/")
        within, name = (state.get(parent, {}), name) if "/" in parent else (state, key)
        if value is None:
            within.pop(name, None)
        else:
            within[name] = within.get(name, {}) | value if isinstance(value, dict) else value


def _client(url: str, seconds: int) -> S3Store:
    """The endpoint, region and credentials come from the AWS_* variables."""
    if not re.fullmatch(r"s3://[^/:@?#]+(/[^?#]*)?", url):
        raise InvalidInputError(
            "store_url must look like s3://bucket/prefix. Put a server's address in AWS_ENDPOINT_URL."
        )
    endpoints = [value for name, value in os.environ.items() if name.startswith("AWS_ENDPOINT")]
    options: Any = {"timeout": timedelta(seconds=seconds), "connect_timeout": timedelta(seconds=_CALL_SECONDS)}
    if any(endpoint.startswith("http://") for endpoint in endpoints):
        options["allow_http"] = True
    retries: Any = {"max_retries": 3, "retry_timeout": timedelta(seconds=seconds / 2)}
    try:
        return S3Store.from_url(url, client_options=options, retry_config=retries)
    except (BaseError, ValueError) as error:
        raise InvalidInputError(f"store_url or an AWS_ variable is unusable: {str(error).splitlines()[0]}") from None
