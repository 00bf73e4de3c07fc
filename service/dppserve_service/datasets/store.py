"""Datasets and names, shared by every process that opens the same folder."""

import re
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from dppserve.errors import DppError
from dppserve_service.base.errors import ConflictError, DamagedDataError, NotFoundError
from dppserve_service.datasets.changes import Change, Version, version_after
from dppserve_service.datasets.content import Content
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.mapped import MANIFEST, Manifest, MappedDatasets
from dppserve_service.datasets.names import NAME, Names, Pointer, key_of, mark_of
from dppserve_service.datasets.part import write_part
from dppserve_service.disk.files import BLOCK_BYTES
from dppserve_service.disk.folder import Edits, File, Folder, OvertakenError
from dppserve_service.disk.scratch import Scratch

_DATASET_ID = re.compile(r"[0-9a-f]{64}")
_KEEP_OPEN_SECONDS = 0.5


class Store:
    """A write is durable when its method returns. A `Dataset` stays readable even after it is deleted."""

    def __init__(self, folder: Folder, keep_versions: int, ready_names: Sequence[str] = ()) -> None:
        self._folder, self._keep_versions = folder, keep_versions
        self._mapped = MappedDatasets(folder)
        self.names = Names(folder)
        #: Told the id of each dataset that this process removes from the folder.
        self.on_deleted: Callable[[str], None] = lambda dataset_id: None
        folder.on_removed = self._removed
        if not folder.replica:  # Nothing in a bucket is older than this version, or left half made by a crash.
            folder.commit(self.names.upgrade)
            self.expire()
        self._awaited = dict.fromkeys(ready_names, "It is being fetched and checked.")
        self._closed = threading.Event()
        if ready_names:
            threading.Thread(target=self._keep_open, args=[ready_names], name="ready-names", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._mapped.close()

    def unready(self) -> str | None:
        """Why this process should not be sent requests, if there is a reason."""
        awaited = (f"Waiting for {name!r} (ready_names). {cause}" for name, cause in self._awaited.copy().items())
        return self._folder.trouble() or next(awaited, None)

    def open(self, reference: str) -> Dataset:
        """The dataset with this id or name. A process's first use checksums it, in O(size); later ones are O(1)."""
        while True:
            dataset_id = self.resolve(reference)
            try:
                return self._mapped.peek(dataset_id) or self._mapped.load(dataset_id)
            except NotFoundError:
                self._folder.refresh()
                # Otherwise it has just arrived, or the name has moved on and its version has expired.
                if self.resolve(reference) == dataset_id and not self.exists(dataset_id):
                    raise

    def resolve(self, reference: str) -> str:
        """The id that an id or name stands for."""
        return reference if _DATASET_ID.fullmatch(reference) else self.pointer(reference).dataset

    def pointer(self, name: str) -> Pointer:
        if (pointer := self.names.find(name)) is None:
            self._folder.refresh()
            if (pointer := self.names.find(name)) is None:
                raise _no_such_name(name)
        return pointer

    def require_readable(self) -> None:
        """Call before a listing, which would otherwise pass for an empty one."""
        if self._folder.trouble():
            self._folder.refresh()

    def exists(self, dataset_id: str) -> bool:
        return bool(_DATASET_ID.fullmatch(dataset_id)) and self._folder.has(f"datasets/{dataset_id}")

    def ids(self) -> list[str]:
        """Every stored dataset, in order."""
        return sorted(filter(_DATASET_ID.fullmatch, self._folder.entries("datasets")))

    def manifest(self, dataset_id: str) -> Manifest:
        return self._mapped.manifest(dataset_id)

    def add(self, write: Callable[[Scratch], tuple[Path, dict[str, Any] | None]]) -> Manifest:
        """Store the part that `write` makes, with its `reading`. A copy that is there stays, unless it is damaged."""
        with self._folder.stage() as stage:
            part, reading = write(Scratch(stage, self._folder.require_room))
            self._folder.refresh()
            with suppress(NotFoundError, DamagedDataError):
                if self.exists(part.stem):
                    return self.manifest(self.open(part.stem).id)
            return self._publish(part.stem, part, reading)

    def add_blocks(self, blocks: Iterable[Content]) -> Manifest:
        return self.add(lambda scratch: (write_part(scratch, blocks), None))

    def delete(self, dataset_id: str) -> bool:
        """Delete a dataset that no name points at, and its jobs. False if there is none with this id."""

        def decide(edits: Edits) -> bool:
            for name, pointer in self.names.holders(dataset_id):
                if pointer.dataset == dataset_id:
                    raise ConflictError(
                        f"The name {name!r} points at dataset {dataset_id}. Move or delete the name first."
                    )
            if found := self.exists(dataset_id):
                keys = [*self._folder.jobs_on(dataset_id), f"datasets/{dataset_id}", f"expiring/{dataset_id}"]
                edits += [(key, None) for key in keys]
            return found

        return self._folder.commit(decide)

    def point(self, name: str, reference: str, if_dataset: str | None = None) -> Pointer:
        """Point `name` at a sound dataset. With `if_dataset`, only if it points there now."""

        def decide(dataset_id: str, edits: Edits) -> Pointer:
            self._require_at(name, if_dataset)
            self.manifest(dataset_id)  # It may have been deleted since it was opened.
            return self._move(edits, name, dataset_id)

        return self._folder.in_turn(key_of(name), lambda: self._folder.commit(partial(decide, self.open(reference).id)))

    def unname(self, name: str) -> None:
        """Delete a name and the versions that it replaced. The dataset that it points at stays."""

        def decide(edits: Edits) -> None:
            if not self._folder.has(key_of(name)):
                raise _no_such_name(name)
            before = self.names.find_if_sound(name)
            self._rewrite(edits, name, None, before.replaced if before else ())
            edits += [(mark_of(name, before.dataset), None)] if before else []

        if not NAME.fullmatch(name):
            raise _no_such_name(name)
        self._folder.in_turn(key_of(name), lambda: self._folder.commit(decide))

    def change(
        self, name: str, change_of: Callable[[Dataset], Change], if_dataset: str | None = None
    ) -> tuple[Manifest, Version]:
        """Make the next version of `name`, by the change that `change_of` gives for its dataset, and move it there."""

        def attempt() -> tuple[Manifest, Version]:
            self._require_at(name, if_dataset)
            with self._folder.stage() as stage:
                parent = self.open(name)
                if if_dataset not in (None, parent.id):
                    raise OvertakenError
                version = version_after(parent, change_of(parent), stage)
                if version.blocks is None:
                    return self.manifest(parent.id), version
                part = write_part(Scratch(stage, self._folder.require_room), version.blocks)
                return self._publish(version.id, part, parent.reading, parent, version.kept, name), version

        if not NAME.fullmatch(name):
            raise _no_such_name(name)
        return self._folder.in_turn(key_of(name), attempt)

    def expire(self) -> None:
        """Delete the versions that only a job, or a crash, has kept until now."""
        if not all(map(self._folder.jobs_on, self._folder.entries("expiring"))):
            self._folder.commit(lambda edits: self._expire(edits, self._folder.entries("expiring")))

    def _require_at(self, name: str, if_dataset: str | None) -> None:
        if if_dataset is not None and (now := getattr(self.names.find(name), "dataset", "")) != if_dataset:
            raise ConflictError(
                f"The name {name!r} {f'points at {now}' if now else 'does not exist'}, but if_dataset is "
                f"{if_dataset[:100]!r}. Nothing was changed."
            )

    def _keep_open(self, names: Sequence[str]) -> None:
        """Fetch each of these names' datasets, now and whenever it moves, so that no request has to."""
        while not self._closed.is_set():
            for name in names:
                try:
                    self.open(name)
                    self._awaited.pop(name, None)
                except (DppError, OSError) as error:
                    if name in self._awaited:
                        self._awaited[name] = str(error)
            self._closed.wait(_KEEP_OPEN_SECONDS)

    def _publish(
        self,
        dataset_id: str,
        part: Path,
        reading: dict[str, Any] | None,
        parent: Dataset | None = None,
        kept: Sequence[Dataset] = (),
        name: str | None = None,
    ) -> Manifest:
        """Commit the dataset that the parts `kept` from a `parent` and a new `part` make, and move `name` to it."""
        # While this is held, opening the dataset need not checksum its new part.
        dataset = self._mapped.assemble(dataset_id, [*kept, self._mapped.part(part, verify=False)], reading)
        manifest, repairs = Manifest.of(dataset, parent.id if parent else None), self._is_damaged(dataset_id)
        shared = self._folder.root / f"datasets/{manifest.parent}"
        files: dict[str, File] = {file: shared / file for file in manifest.parts[:-1]}
        if part.name not in files:
            files[part.name] = self._folder.keep(part)

        def decide(edits: Edits) -> Manifest:
            if name and getattr(self.names.find(name), "dataset", None) != manifest.parent:
                raise OvertakenError
            if is_new := not self.exists(dataset_id):
                self._folder.require_room(dataset.parts[-1].file_bytes + 2 * BLOCK_BYTES, take=True)
                if name:  # If a crash comes before the name has moved, the version goes.
                    edits.append((f"expiring/{dataset_id}", b""))
            if is_new or repairs:
                edits.append((f"datasets/{dataset_id}", files | {MANIFEST: manifest.sealed()}))
            if name:
                self._move(edits, name, dataset_id)
            return manifest if is_new or repairs else self.manifest(dataset_id)

        stored = self._folder.commit(decide, follows=shared / f"{parent.parts[-1].id}.part" if parent else None)
        with suppress(DppError):  # Another process may have deleted it already.
            self.open(dataset_id)
        return stored

    def _is_damaged(self, dataset_id: str) -> bool:
        try:
            if self.exists(dataset_id):
                self.open(dataset_id)
        except (NotFoundError, DamagedDataError) as error:
            return isinstance(error, DamagedDataError)
        return False

    def _move(self, edits: Edits, name: str, dataset_id: str) -> Pointer:
        """Point `name` at `dataset_id`. It keeps the last few versions that it had, but never an upload."""
        earlier: list[str] = []
        if before := self.names.find_if_sound(name):
            earlier = list(before.replaced)
            with suppress(NotFoundError, DamagedDataError):
                earlier[:0] = [before.dataset] if self.manifest(before.dataset).parent else []
        earlier = [version for version in earlier if version != dataset_id and self.exists(version)]
        after = Pointer(dataset_id, tuple(earlier[: self._keep_versions]))
        edits.append((mark_of(name, dataset_id), b""))
        self._rewrite(edits, name, after, earlier[self._keep_versions :])
        edits.append((f"expiring/{dataset_id}", None))
        if before and before.dataset not in (dataset_id, *earlier):
            edits.append((mark_of(name, before.dataset), None))
        return after

    def _rewrite(self, edits: Edits, name: str, pointer: Pointer | None, let_go: Sequence[str]) -> None:
        """Write or remove a name's file. The versions that it lets go are marked first, so no crash strands them."""
        edits += [(f"expiring/{version}", b"") for version in let_go]
        edits.append((key_of(name), pointer.sealed() if pointer else None))
        edits += [(mark_of(name, version), None) for version in let_go]
        self._expire(edits, let_go, name)

    def _expire(self, edits: Edits, versions: Sequence[str], former_holder: str | None = None) -> None:
        """Delete those of `versions` that no name holds. One that a job uses stays marked as expiring."""
        for version in versions:
            if all(name == former_holder for name, _ in self.names.holders(version)):
                if self._folder.jobs_on(version):
                    continue
                edits.append((f"datasets/{version}", None))
            edits.append((f"expiring/{version}", None))

    def _removed(self, key: str) -> None:
        if _DATASET_ID.fullmatch(dataset_id := key.removeprefix("datasets/")):
            self._mapped.forget(dataset_id)
            self.on_deleted(dataset_id)


def _no_such_name(name: str) -> NotFoundError:
    return NotFoundError(f"No dataset has the id or name {name[:100]!r}. GET /v1/names lists the names.")
