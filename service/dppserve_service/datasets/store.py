"""Datasets and names in the data folder, shared by every process that opens it."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from dppserve_service.base.errors import ConflictError, DamagedDataError, NotFoundError
from dppserve_service.base.settings import Settings
from dppserve_service.datasets.changes import Change, Version, version_after
from dppserve_service.datasets.content import Content
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.manifest import Manifest
from dppserve_service.datasets.mapped import MappedDatasets
from dppserve_service.datasets.names import Names, Pointer
from dppserve_service.datasets.part_writer import write_part
from dppserve_service.datasets.quota import Quota
from dppserve_service.datasets.scratch import Scratch
from dppserve_service.disk.folder import DATASET_ID, Folder, move, sync

# Left in a staging folder, it says that a version may have been put in place without its name having moved.
_UNNAMED = ".unnamed"


class Store:
    """A write is on the disk when its method returns. A `Dataset` stays readable even after it is deleted."""

    def __init__(self, settings: Settings, pinned: Callable[[], set[str]] = set) -> None:
        """`pinned()` gives the ids of versions that must not expire yet."""
        self._pinned = pinned
        self._folder = Folder(settings.data_dir)
        self._keep_versions = settings.keep_versions
        self._quota = Quota(self._folder, settings.max_disk_bytes)
        self._mapped = MappedDatasets(self._folder)
        self.names = Names(self._folder)
        with self._folder.committing():
            for stage in self._folder.abandoned():
                self._undo(stage)
                shutil.rmtree(stage, ignore_errors=True)

    def close(self) -> None:
        self._mapped.close()

    def open(self, reference: str) -> Dataset:
        """The dataset with this id or name. A process's first use checksums it, in O(size); later ones are O(1)."""
        while True:
            dataset_id = self.resolve(reference)
            try:
                return self._mapped.peek(dataset_id) or self._mapped.load(dataset_id)
            except NotFoundError:
                if self.resolve(reference) == dataset_id:  # Otherwise the name moved on and its version expired.
                    raise

    def resolve(self, reference: str) -> str:
        """The id that an id or name stands for."""
        return reference if DATASET_ID.fullmatch(reference) else self.names.get(reference).dataset

    def exists(self, dataset_id: str) -> bool:
        return bool(DATASET_ID.fullmatch(dataset_id)) and (self._folder.datasets / dataset_id).exists()

    def ids(self) -> list[str]:
        """Every stored dataset, in order."""
        return sorted(path.name for path in self._folder.datasets.iterdir() if DATASET_ID.fullmatch(path.name))

    def manifest(self, dataset_id: str) -> Manifest:
        return self._mapped.manifest(dataset_id)

    def add(self, read: Callable[[Scratch], Iterable[Content]]) -> Manifest:
        """Store the blocks that `read` gives. A copy that is there already stays, unless it is damaged."""
        with self._folder.stage() as stage:
            scratch = self._quota.scratch(stage)
            part = write_part(scratch, read(scratch))
            manifest, _held_open = self._stage(stage, part.stem, [], part, None)
            stored = self._intact(manifest.id)
            with self._folder.committing():
                self._publish(stage, manifest, part, stored)
                self._mapped.load(manifest.id)
        return stored or manifest

    def delete(self, dataset_id: str) -> bool:
        """Delete a dataset that no name points at. False if there is none with this id."""
        with self._folder.committing():
            if names := [name for name, pointer in self.names.all().items() if pointer.dataset == dataset_id]:
                raise ConflictError(
                    f"The name {names[0]!r} points at dataset {dataset_id}. Move or delete the name first."
                )
            if found := self.exists(dataset_id):
                self._discard(dataset_id)
        return found

    def point(self, name: str, reference: str) -> tuple[Pointer, list[str]]:
        """Point `name` at a sound dataset. Returns the new pointer and the versions that expired."""
        path = self.names.path(name)
        with self._folder.turn_of(name), self._folder.stage() as stage:
            pointer = self._moved(name, self.open(reference).id)
            record = pointer.write(stage)
            with self._folder.committing():
                self.manifest(pointer.dataset)  # It may have been deleted since it was opened.
                move(record, path)
                return pointer, self._expire(pointer)

    def unname(self, name: str) -> list[str]:
        """Delete a name and the versions that it replaced, which are returned. The dataset that it points at stays."""
        with self._folder.turn_of(name), self._folder.committing():
            with suppress(DamagedDataError):
                self._mark(self.names.get(name).replaced)
            self.names.remove(name)
            return self._expire_marked()

    def expire(self) -> list[str]:
        """Delete the versions that only a job, or a crash, has kept until now, and return their ids."""
        with self._folder.committing():
            return self._expire_marked()

    def change(self, name: str, change: Change) -> tuple[Manifest, Version, list[str]]:
        """Make the next version of `name` and move the name to it. Also returns the versions that expired."""
        with self._folder.turn_of(name), self._folder.stage() as stage:
            parent = self.open(self.names.get(name).dataset)
            version = version_after(parent, change, stage)
            part = write_part(self._quota.scratch(stage), version.blocks)
            manifest, _held_open = self._stage(stage, version.id, version.kept, part, parent.id)
            pointer, stored = self._moved(name, version.id), self._intact(version.id)
            record = pointer.write(stage)
            with self._folder.committing():
                if not self.exists(version.id):
                    (stage / f"{version.id}{_UNNAMED}").touch()
                self._publish(stage, manifest, part, stored)
                move(record, self.names.path(name))
                expired = self._expire(pointer)
                self._mapped.load(version.id)
        return stored or manifest, version, expired

    def _stage(
        self, stage: Path, dataset_id: str, kept: Sequence[Dataset], part: Path, parent: str | None
    ) -> tuple[Manifest, Dataset]:
        """Lay out a dataset's folder. While the returned dataset is held, `load` need not checksum the new part."""
        folder = stage / "dataset"
        folder.mkdir()
        paths = [folder / f"{old.id}.part" for old in kept] + [folder / part.name]
        for path in paths[:-1]:
            path.hardlink_to(self._folder.datasets / str(parent) / path.name)
        if not paths[-1].exists():
            paths[-1].hardlink_to(part)
            sync(part)
        dataset = self._mapped.assemble(dataset_id, [*kept, self._mapped.part(paths[-1], verify=False)])
        manifest = Manifest.of(dataset, paths, parent)
        manifest.write(folder)
        sync(folder)
        return manifest, dataset

    def _intact(self, dataset_id: str) -> Manifest | None:
        try:
            return self.manifest(self.open(dataset_id).id)
        except (NotFoundError, DamagedDataError):
            return None

    def _publish(self, stage: Path, manifest: Manifest, part: Path, stored: Manifest | None) -> None:
        """Put a staged dataset in place, or over a damaged copy file by file, so that it never goes missing."""
        destination = self._folder.datasets / manifest.id
        if not destination.exists():
            self._quota.scratch(stage).require_room(part.stat().st_size)
            (stage / "dataset").rename(destination)
        elif stored is None:
            for path in sorted((stage / "dataset").iterdir(), key=lambda path: path.suffix != ".part"):
                move(path, destination / path.name)
        sync(self._folder.datasets)

    def _moved(self, name: str, dataset_id: str) -> Pointer:
        """The pointer of `name` once it has moved to `dataset_id`."""
        earlier: list[str] = []
        with suppress(NotFoundError, DamagedDataError):
            before = self.names.get(name)
            earlier = list(before.replaced)
            if self.manifest(before.dataset).parent is not None:
                earlier.insert(0, before.dataset)
        return Pointer(dataset_id, tuple(old for old in earlier if old != dataset_id and self.exists(old)))

    def _expire(self, pointer: Pointer) -> list[str]:
        self._mark(pointer.replaced[self._keep_versions :])
        return self._expire_marked()

    def _mark(self, versions: Sequence[str]) -> None:
        """Note on disk that a name is letting go of `versions`, so that those that cannot go yet go later."""
        for version in versions:
            (self._folder.expiring / version).touch()

    def _expire_marked(self) -> list[str]:
        if not (marks := list(self._folder.expiring.iterdir())):
            return []
        held, pinned, expired = self._held(), self._pinned(), []
        for mark in marks:
            if mark.name not in held and self.exists(mark.name):
                if mark.name in pinned:
                    continue
                self._discard(mark.name)
                expired.append(mark.name)
            mark.unlink(missing_ok=True)
        return expired

    def _undo(self, stage: Path) -> None:
        for marker in stage.glob(f"*{_UNNAMED}"):
            if (stage / "name").exists() and marker.stem not in self._held() and self.exists(marker.stem):
                self._discard(marker.stem)

    def _held(self) -> set[str]:
        """The datasets that a name points at or keeps."""
        pointers = self.names.all().values()
        return {held for pointer in pointers for held in (pointer.dataset, *pointer.replaced[: self._keep_versions])}

    def _discard(self, dataset_id: str) -> None:
        self._folder.discard(dataset_id)
        self._mapped.forget(dataset_id)
        (self._folder.expiring / dataset_id).unlink(missing_ok=True)
