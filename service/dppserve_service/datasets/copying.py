"""Copying a data folder's datasets, names and jobs into a bucket."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

from dppserve.errors import InvalidInputError
from dppserve_service.base.errors import ConflictError
from dppserve_service.base.settings import Settings
from dppserve_service.datasets.mapped import MANIFEST
from dppserve_service.datasets.names import Names, key_of, mark_of
from dppserve_service.datasets.store import Store
from dppserve_service.disk.folder import Edits, File, Folder
from dppserve_service.disk.mirror import Mirror

_A_JOBS_DOCUMENTS, _A_JOBS_LARGE_FILES = ("job.json", "outcome.json"), ("request.json", "matrix.npy", "result.json")
_NAMES_A_COMMIT = 200


def copy_to_store(data_dir: Path, store_url: str, report: Callable[[str, int, int], None]) -> Counter[str]:
    """Copy what the bucket lacks, and count it. Nothing in the bucket is replaced, so a second run is safe."""
    if not (data_dir / "format.json").is_file():
        raise InvalidInputError(f"{data_dir} is not a data folder: it has no format.json.")
    source = Folder(Settings(data_dir=data_dir))
    with ExitStack() as opened:
        store = opened.enter_context(closing(Store(source, 0)))
        scratch = Path(opened.enter_context(TemporaryDirectory(prefix="dppserve-")))
        target = opened.enter_context(closing(Mirror(Settings(data_dir=scratch, store_url=store_url))))
        target.refresh()
        pointers, theirs = store.names.all(), Names(target).all()
        for name in pointers.keys() & theirs.keys():
            if pointers[name].dataset != theirs[name].dataset:
                raise ConflictError(f"In the bucket, the name {name!r} points elsewhere. Delete it there, or here.")
        copied = Counter(datasets=0, names=0, jobs=0)
        uploaded: dict[str, Path] = {}  # Versions share parts, and so must their copies.
        for done, dataset_id in enumerate(ids := store.ids()):
            report("copying datasets", done, len(ids))
            parts = store.manifest(store.open(dataset_id).id).parts
            copied["datasets"] += _copy(source, target, f"datasets/{dataset_id}", [MANIFEST], parts, uploaded)
        for job in sorted(source.entries("jobs")):
            copied["jobs"] += _copy(source, target, f"jobs/{job}", _A_JOBS_DOCUMENTS, _A_JOBS_LARGE_FILES, {})
        new = [name for name in pointers if name not in theirs]

        def add_names(edits: Edits) -> None:
            for name in [name for name in new[:_NAMES_A_COMMIT] if not target.has(key_of(name))]:
                edits += [(mark_of(name, held), b"") for held in pointers[name].held if target.has(f"datasets/{held}")]
                edits.append((key_of(name), pointers[name].sealed()))

        copied["names"] = len(new)
        while new:
            target.commit(add_names)
            del new[:_NAMES_A_COMMIT]
        target.commit(lambda edits: edits.extend((f"expiring/{name}", b"") for name in source.entries("expiring")))
        target.bucket.shorten_log()
    return copied


def _copy(
    source: Folder, target: Mirror, key: str, small: Sequence[str], large: Sequence[str], uploaded: dict[str, Path]
) -> bool:
    """Commit those of a folder's files that exist, unless the bucket has that folder. `uploaded` is kept up to date."""
    small, large = ([name for name in names if source.has(f"{key}/{name}")] for names in (small, large))
    if is_new := bool(small) and not target.has(key):
        files: dict[str, File] = {name: (source.root / key / name).read_bytes() for name in small}
        for name in large:
            files[name] = uploaded.get(name) or target.objects.link(target.bucket.upload(source.root / key / name))
        target.commit(lambda edits: None if target.has(key) else edits.append((key, files)))
    uploaded.update({name: target.root / key / name for name in large if (target.root / key / name).is_symlink()})
    return is_new
