import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from dppserve_service.base.errors import ConflictError, DamagedDataError, StorageFullError
from dppserve_service.base.settings import Settings
from dppserve_service.datasets.content import Content
from dppserve_service.disk import sealed
from dppserve_service.disk.folder import Folder
from dppserve_service.operations import datasets
from dppserve_service.schemas.files import FORMATS
from tests.crashes import ROOT, kill_during_writes
from tests.service.jobs import finished
from tests.service.stored import change, label_sets, npy, open_store, point, sharing, store, upload

ITEMS = {"features": [[1, 2], [3, 4]], "ids": ["a", "b"], "quality": [1, 2], "tags": {"t": [["x"], []]}}


def test_sigkills_lose_no_acknowledged_write(tmp_path):
    counts = kill_during_writes(tmp_path, 10)
    assert (counts["lost"], counts["half-written"], counts["leaked"]) == (0, 0, 0)
    assert counts["acknowledged"] > 0


def test_a_crash_at_any_step_of_a_change_leaves_one_version_or_the_other(context, tmp_path, monkeypatch):
    """A copy of the folder, made before each step that syncs or renames, is what a crash there would leave."""
    original = point(context, "shop", store(context, features=[[row] for row in range(50)]))["dataset"]
    copies = []

    def copying(step):
        return lambda *paths: (
            copies.append(shutil.copytree(context.settings.data_dir, tmp_path / f"copy-{len(copies)}")),
            step(*paths),
        )

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace"):
            patch.setattr(os, name, copying(getattr(os, name)))
        version = change(context, "shop", remove=["0"])["id"]
    found = set()
    for copy in copies:
        with open_store(Settings(data_dir=copy)) as restarted:
            found.add((restarted.open("shop").n_items, frozenset(restarted.ids())))
        assert not any((copy / "staging").iterdir())
    assert found == {(50, frozenset([original])), (49, frozenset([original, version]))}


def test_a_starting_worker_leaves_an_upload_in_progress_alone(context):
    def blocks():
        with open_store(context.settings) as starting:
            yield starting.open(first).take(np.array([1]))

    first = store(context, **ITEMS)
    assert context.store.add_blocks(blocks()).n_items == 1


def test_no_altered_byte_of_a_dataset_goes_unnoticed(context):
    id = store(context, **ITEMS)
    expected = context.store.open(id).content.hash()
    for path in (context.settings.data_dir / "datasets" / id).iterdir():
        intact, n_noticed = path.read_bytes(), 0
        flips = [intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :] for at in range(0, len(intact), 3)]
        for damaged in [*flips, b"", intact[:100], intact[8:], intact * 2]:
            path.unlink()
            path.write_bytes(damaged)
            with open_store(context.settings) as restarted:
                try:
                    dataset = restarted.open(id)
                    assert (dataset.content.hash(), dataset.rows_of(["b", "a"]).tolist()) == (expected, [1, 0])
                except DamagedDataError:
                    n_noticed += 1
        assert n_noticed > len(flips) / 2  # The rest is padding between arrays.
        path.write_bytes(intact)


@pytest.mark.parametrize("harm", ["flip", "truncate", "remove"])
def test_a_dataset_damaged_while_served_is_named_and_can_be_uploaded_again(server, harm):
    client, body = server.client, {"features": [[1, 2], [3, 4]], "ids": [harm, "b"]}
    id = client.post("/v1/datasets", json=body).json()["id"]
    request = {"dataset": id, "size": 1}
    assert client.post("/v1/m-dpp/sample", json=request).status_code == 200
    (part,) = (server.data_dir / "datasets" / id).glob("*.part")
    if harm == "remove":
        part.unlink()
    else:
        part.write_bytes(b"\1" + part.read_bytes()[1:] if harm == "flip" else b"")
    for reply in (client.post("/v1/m-dpp/sample", json=request), client.put("/v1/names/harmed", json={"dataset": id})):
        assert (reply.status_code, reply.json()["code"]) == (409, "damaged_dataset")
        assert id in reply.json()["detail"]
    assert client.post("/v1/datasets", json=body).json()["id"] == id
    assert client.post("/v1/m-dpp/sample", json=request).status_code == 200


def test_a_dataset_with_a_damaged_manifest_is_listed_as_such_and_can_be_deleted(context):
    id = store(context, **ITEMS)
    (context.settings.data_dir / "datasets" / id / "manifest.json").write_text("{}")
    assert datasets.page(context, "", 10) == {"datasets": [], "damaged": [id], "next": None}
    datasets.delete(context, id)
    assert not context.store.ids()


def test_a_damaged_name_is_named_and_can_be_set_again(context):
    id = point(context, "shop", store(context, **ITEMS))["dataset"]
    (context.settings.data_dir / "names" / "shop").write_text("")
    with pytest.raises(DamagedDataError, match="'shop'"):
        context.store.open("shop")
    point(context, "shop", id)
    assert context.store.open("shop").id == id


def test_the_quota_refuses_what_does_not_fit_until_room_is_made(context):
    settings = context.settings.model_copy(update={"max_disk_bytes": 1_000_000})
    first, second = (np.full((150_000, 1), number, np.float32) for number in (1, 2))
    with open_store(settings) as limited:
        context = replace(context, store=limited)
        id = point(context, "shop", upload(context, npy(first), "npy")["id"])["dataset"]
        for refused in (lambda: upload(context, npy(second), "npy"), lambda: store(context, features=second.tolist())):
            with pytest.raises(StorageFullError, match="max_disk_bytes"):
                refused()
        versions = [change(context, "shop", remove=[row])["id"] for row in range(3)]  # They share the first file.
        limited.unname("shop")
        for dataset in (id, versions[-1]):
            datasets.delete(context, dataset)
        assert upload(context, npy(second), "npy")["n_items"] == 150_000


def test_a_full_disk_refuses_writes_and_loses_nothing(tmp_path):
    """Runs on a real 2 MB file system, which only the child process sees."""
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -t tmpfs -o size=2m small "$0" && "$@"']
    if not shutil.which("unshare") or subprocess.run([*private, tmp_path, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a private file system")
    subprocess.run([*private, tmp_path, sys.executable, "-m", "tests.full_disk", tmp_path], cwd=ROOT, check=True)


def test_altered_files_are_read_soundly_or_refused():
    ran = subprocess.run([sys.executable, "-m", "tests.reader_fuzz", "1000"], cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert set(json.loads(ran.stdout)) >= {f"{a} {b}" for a in FORMATS for b in ("read", "refused")}


def test_the_data_folder_is_private_and_holds_nothing_of_inline_data(server):
    assert {path.stat().st_mode & 0o777 for path in (server.data_dir, *server.data_dir.glob("*/"))} == {0o700}
    features = np.random.default_rng(12).normal(size=(2000, 20))
    answer = server.client.post("/v1/inclusion-probabilities", json={"features": features.tolist(), "size": 5})
    assert answer.json()["cache"] == "computed"
    assert not list(server.data_dir.rglob(Content("features", 2000, {"values": features}).hash()))


def test_a_data_folder_that_vanishes_is_named_and_the_server_is_not_ready_until_it_is_back(start_server, tmp_path):
    server = start_server()
    client, body = server.client, {"features": [[1]]}
    id = client.post("/v1/datasets", json=body).json()["id"]
    client.put("/v1/names/shop", json={"dataset": id})
    server.data_dir.rename(tmp_path / "unmounted")
    replies = [client.get(path) for path in ("/readyz", "/v1/datasets", f"/v1/datasets/{id}", "/v1/names/shop")]
    for reply in [*replies, client.post("/v1/datasets", json=body), client.delete("/v1/names/shop")]:
        assert (reply.status_code, "data_dir" in reply.json()["detail"]) == (503, True)
    (tmp_path / "unmounted").rename(server.data_dir)
    assert client.get("/readyz").status_code == client.get("/v1/datasets/shop").status_code == 200


@pytest.mark.parametrize("was_used", [False, True])
def test_a_read_only_data_folder_is_named_without_a_traceback(tmp_path, was_used):
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount -o bind,ro "$0" "$0" && "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a private file system")
    if was_used:
        Folder(Settings(data_dir=tmp_path))
    serve = [sys.executable, "-m", "dppserve_service", "serve", "--port", "0", "--data-dir", tmp_path]
    ran = subprocess.run([*private, *serve], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (ran.returncode > 0, "Read-only file system" in ran.stderr, "Traceback" in ran.stderr) == (True, True, False)


def test_a_folder_in_a_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sealed, "FORMAT", 2)
        Folder(Settings(data_dir=tmp_path))
    with pytest.raises(DamagedDataError, match="has format 2"):
        Folder(Settings(data_dir=tmp_path))


def test_a_data_folder_in_format_1_opens(context, tmp_path):
    """The folder is kept as version 0.1 wrote it, and must never be written again."""
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "data-folder-1", tmp_path / "old")
    with open_store(Settings(data_dir=folder)) as old:
        assert len([old.open(id) for id in old.ids()]) == 4
        shop = old.open("shop")
        rows = shop.rows_of(["a-longer-id-0", "a-longer-id-1", "a-longer-id-2", "a-longer-id-39", "né"])
        assert (shop.n_items, len(shop.parts), rows.tolist()) == (40, 2, [-1, 0, 1, 38, 39])
        assert shop.values[rows[1:]].tolist() == [[1, 0.5], [-2, -2], [39, 0.5], [0.1, 7]]
        assert (shop.quality(rows).tolist(), shop.column("price")[-1]) == ([1, 1, 3, 1, 4], 9.5)
        assert label_sets(shop, "aisle", rows[1:]) == sharing([["odd"], ["new"], ["odd"], ["new"]])
        assert label_sets(shop, "genres", rows[1:]) == sharing([["x"], ["y"], [], ["x", "y"]])
        roads = old.open("roads")
        assert (roads.ids_of(roads.edges.targets), roads.edges.weights.tolist()) == (["b", "c"], [1, 2.5])
        reopened = replace(context, store=old)
        assert store(reopened, kernel_matrix=[[2, 1], [1, 2]]) == old.resolve("kernel")
        assert old.resolve("Old-Kernel") == old.resolve("kernel")
        with pytest.raises(ConflictError, match="'roads' points at"):
            old.delete(roads.id)
        assert change(reopened, "shop", remove=["né"])["n_items"] == 39


def test_the_jobs_and_cache_of_a_data_folder_in_format_1_are_taken_over(start_server, tmp_path):
    """It holds a job that succeeded, one cancelled and two queued; and results on stored and on inline data."""
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "data-folder-1", tmp_path / "old")
    ids = sorted(path.name.partition(".")[0] for path in (folder / "jobs").iterdir())
    (result,) = (json.loads(path.read_text()) for path in folder.glob("jobs/*/result.json"))
    assert len(list(folder.glob("cache/*/"))) == 2
    server = start_server(data_dir=folder, keep_job_seconds=1e10)
    done, cancelled, *queued = (finished(server.client, id) for id in ids)
    assert (done["result"], cancelled["status"]) == (result, "cancelled")
    assert [sorted(job["result"]["samples"][0]["ids"]) for job in queued] == [["0", "1"]] * 2
    assert [path.name for path in folder.glob("cache/*/")] == [done["dataset"]]
    assert server.metric('dppserve_cache_faults_total{tier="disk"}') == 0
