"""Replicas with folders of their own on one bucket. test_names.py runs on a bucket too."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial

import numpy as np
import pytest

from dppserve.errors import InvalidInputError
from dppserve_service.base.errors import DamagedDataError, NotFoundError, StorageFullError, StorageUnavailableError
from dppserve_service.base.settings import Settings
from dppserve_service.disk import bucket as bucket_module
from dppserve_service.disk.mirror import Mirror
from dppserve_service.jobs import job as job_module
from dppserve_service.jobs.job import REQUEST, RESULT
from dppserve_service.operations import datasets, jobs
from dppserve_service.operations.context import open_context, require_usable
from dppserve_service.operations.prepare import plan_prepare
from dppserve_service.schemas.prepare import PrepareRequest
from tests.crashes import ROOT
from tests.link import Link, other_host
from tests.servers import Server, wait_until
from tests.service.jobs import finished, submit
from tests.service.stored import change, disk_bytes, npy, point, store, upload


@pytest.fixture
def url(s3):
    return s3.new_url()


@pytest.fixture
def link(s3):
    with closing(Link(s3.port)) as link:
        yield link


@pytest.fixture
def replica(tmp_path, s3, url):
    """`replica(folder)` is a context on that folder. With `through`, it reaches the bucket by that `Link`."""

    def opened(folder, through=None, environment=(), **settings):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (s3.environment(through and through.port) | dict(environment)).items():
                patch.setenv(name, value)
            return contexts.enter_context(
                open_context(Settings(**{"data_dir": tmp_path / folder, "store_url": url} | settings))
            )

    with ExitStack() as contexts:
        yield opened


def catalogue(context, name="shop", n_items=1000, seed=0):
    values = np.random.default_rng(seed).random((n_items, 4), np.float32)
    return point(context, name, upload(context, npy(values), "npy")["id"])["dataset"]


def add_item(context, id, name="shop"):
    return change(context, name, ids=[id], features=[[1, 2, 3, 4]])["id"]


def contents(context):
    """Everything that a replica shows."""
    opened = map(context.store.open, context.store.ids())
    items = {dataset.id: (dataset.ids_of(np.arange(dataset.n_items)), dataset.kind) for dataset in opened}
    return items, context.store.names.all()


def test_what_one_replica_writes_another_can_use_at_once_and_follows_unasked(replica):
    one, other = replica("one"), replica("other")
    original = catalogue(one, n_items=700_000)  # Large enough to travel in pieces.
    np.testing.assert_array_equal(other.store.open("shop").values, one.store.open(original).values)
    version = add_item(one, "a")
    wait_until(lambda: other.store.resolve("shop") == version)
    add_item(one, "b")
    add_item(other, "c")
    assert replica("new").store.open("shop").rows_of(list("abc")).tolist() == [700_000, 700_001, 700_002]


def test_deleting_reaches_the_bucket_and_every_replicas_folder_and_cache(replica, s3, url, tmp_path):
    one, other = replica("one"), replica("other")
    original = catalogue(one)
    versions = [add_item(one, id) for id in "abc"]
    for dataset in (original, *versions):
        plan_prepare(other, PrepareRequest(), dataset).run()
    assert len(list(tmp_path.glob("other/cache/*/"))) == len(s3.keys(url, "objects")) == 4
    datasets.delete(one, original)
    assert replica("new").store.open("shop").n_items == 1003  # The upload's file stays while versions use it.
    one.store.unname("shop")
    datasets.delete(one, versions[-1])
    assert s3.keys(url, "objects") == []
    wait_until(lambda: not [*tmp_path.glob("*/bucket/objects/*"), *tmp_path.glob("*/cache/*/")])
    with pytest.raises(NotFoundError):
        other.store.open(versions[0])


def test_changes_through_different_replicas_are_all_kept_and_each_gets_turns(replica, link, s3, url):
    link.delay = 0.003
    replicas = [replica(folder, link) for folder in "abc"]
    catalogue(replicas[0])
    with ThreadPoolExecutor(6) as threads:
        steps = [f"{number}-{step}" for step in range(10) for number in range(3)]
        list(threads.map(lambda id: add_item(replicas[int(id[0])], id), steps))
    new = replica("new")
    assert sorted(new.store.open("shop").ids_of(np.arange(1000, 1030))) == sorted(steps)
    assert len(new.store.ids()) == len(s3.keys(url, "objects")) == 5


@pytest.mark.parametrize("fault", ["cut", "frozen", "deaf"])
def test_in_an_outage_cached_data_answers_and_a_write_is_refused_whole(replica, link, monkeypatch, fault):
    monkeypatch.setattr(bucket_module, "_CALL_SECONDS", 1)
    writer, reader = replica("writer"), replica("reader", link)
    catalogue(writer), catalogue(writer, "never-used", seed=1)
    reader.store.open("shop")
    version = add_item(writer, "a")
    wait_until(lambda: reader.store.resolve("shop") == version)  # Its new part came with it.
    link.cut() if fault == "cut" else setattr(link, fault, True)
    refused = [
        partial(add_item, reader, "b"),
        partial(store, reader, features=[[1]]),
        partial(reader.store.unname, "shop"),
    ]
    for call in [*refused, partial(reader.store.open, "never-used"), partial(reader.store.open, "perhaps-new")]:
        with pytest.raises(StorageUnavailableError, match="s3://"):
            call()
    restarted = replica("reader", link)
    assert (reader.store.open("shop").n_items, restarted.store.open("shop").n_items) == (1001, 1001)
    assert (restarted.store.unready(), "s3://" in replica("empty", link).store.unready()) == (None, True)
    link.mend()

    def writes_again():
        with suppress(StorageUnavailableError):
            return add_item(reader, "b")

    wait_until(writes_again)
    assert contents(replica("new")) == contents(reader)


def test_a_commit_whose_answer_is_lost_keeps_its_files_and_is_not_made_twice(replica, link, monkeypatch):
    monkeypatch.setattr(bucket_module, "_CALL_SECONDS", 1)
    context, append = replica("one", link), bucket_module.Bucket.append
    catalogue(context)
    with monkeypatch.context() as patch, pytest.raises(StorageUnavailableError):
        patch.setattr(bucket_module.Bucket, "append", lambda *sent: setattr(link, "deaf", True) or append(*sent))
        add_item(context, "a")
    link.mend()
    made = replica("new").store.open("shop")
    wait_until(lambda: context.store.resolve("shop") == made.id)
    assert (made.n_items, add_item(replica("another"), "a")) == (1001, made.id)


def test_the_folder_is_a_bounded_cache_that_can_be_lost_or_damaged(replica, tmp_path):
    writer, reader = replica("writer"), replica("reader", max_disk_bytes=400_000)
    for number in range(5):
        catalogue(writer, f"shop{number}", 10_000, number)  # 160 kB each.
    for number in [*range(5), 0]:
        assert np.array_equal(reader.store.open(f"shop{number}").values, writer.store.open(f"shop{number}").values)
        assert disk_bytes(tmp_path / "reader" / "bucket" / "objects") <= 400_000
    with pytest.raises(StorageFullError, match="max_disk_bytes"):
        reader.store.open(catalogue(writer, "large", 30_000))
    for copy in tmp_path.glob("writer/bucket/objects/*"):
        copy.unlink()
        copy.write_bytes(b"damaged")
    expected = contents(writer)
    (tmp_path / "writer").rename(tmp_path / "gone")
    wait_until(lambda: writer.store.unready() is None)
    assert contents(writer) == expected


def test_a_damaged_object_is_named_and_can_be_uploaded_again(replica, s3, url):
    catalogue(replica("writer"))
    ((key,), reader) = s3.keys(url, "objects"), replica("reader")
    s3.objects(url).put(key, b"\1" + bytes(s3.objects(url).get(key).bytes())[1:])
    with pytest.raises(DamagedDataError):
        reader.store.open("shop")
    catalogue(reader)
    assert (replica("new").store.open("shop").n_items, key in s3.keys(url, "objects")) == (1000, False)


def test_a_short_log_and_a_sweep_lose_nothing_even_for_a_replica_that_was_away(
    replica, link, s3, url, tmp_path, monkeypatch
):
    writer, away = replica("writer"), replica("away", link)
    catalogue(writer), away.store.open("shop")
    link.cut()
    wait_until(lambda: away.store._folder.bucket.outage)
    for step in range(6):
        add_item(writer, f"new-{step}")
    s3.objects(url).put("objects/of-a-writer-that-died-1", b"x")
    with closing(Mirror(Settings(data_dir=tmp_path / "tidier", store_url=url))) as tidier:
        with monkeypatch.context() as patch:
            patch.setattr(bucket_module, "LOG_KEPT_SECONDS", -60)
            tidier.bucket.shorten_log()
        shutil.rmtree(tidier.root / "datasets")  # A damaged cache must not be believed.
        (tidier.root / "datasets").mkdir()
        counts = [tidier.objects.sweep() or len(s3.keys(url, "objects")) for _ in range(2)]
    assert (counts, len(s3.keys(url, "log")), len(s3.keys(url, "snapshots"))) == ([6, 5], 1, 1)
    link.mend()
    wait_until(lambda: not away.store._folder.bucket.outage)
    add_item(away, "last")
    assert (new := replica("new")).store.open("shop").n_items == 1007
    assert contents(new) == contents(away)


def test_a_job_goes_to_another_replica_only_once_its_own_stops_renewing(replica, monkeypatch):
    one, other = replica("one"), replica("other")
    catalogue(one)
    id = jobs.plan_submit("/v1/datasets/{id}/prepare", plan_prepare, one, PrepareRequest(), id="shop").run()["id"]
    with one.jobs.claim(own := one.jobs.find(id)) as run:
        own.note_progress("halfway", 1, 2)
        one.jobs.renew(own)
        wait_until(lambda: (jobs.describe(other, id)[0]["progress"] or {}).get("stage") == "halfway")
        with other.jobs.claim(theirs := other.jobs.find(id)) as too_soon:
            assert (run.number, too_soon) == (1, None)
        monkeypatch.setattr(job_module, "LEASE_SECONDS", 0)
        with other.jobs.claim(theirs) as taken_over:
            with theirs.open(REQUEST, theirs.submission().digests[REQUEST]) as request:
                assert (taken_over.number, PrepareRequest.model_validate_json(request.read())) == (2, PrepareRequest())
            wait_until(lambda: not one.jobs.is_own(own))
            assert other.jobs.succeed(theirs, b"{}") and not one.jobs.succeed(own, b"[]")
    with own.open(RESULT, own.outcome().digest) as result:
        assert result.read() == b"{}"


def test_readiness_waits_until_the_chosen_names_are_local(replica, tmp_path):
    writer, reader = replica("writer"), replica("reader", ready_names="shop,second")
    catalogue(writer)
    wait_until(lambda: "'second' (ready_names). No dataset has" in reader.store.unready())
    catalogue(writer, "second", seed=1), catalogue(writer, "not-chosen", seed=2)
    wait_until(lambda: reader.store.unready() is None)
    assert len(list(tmp_path.glob("reader/bucket/objects/*"))) == 2


def test_a_wrong_url_bucket_or_key_is_named(replica, tmp_path, s3):
    for url in ("bucket/prefix", "http://127.0.0.1:1/bucket", "s3://key:secret@bucket/prefix"):
        with pytest.raises(InvalidInputError, match="s3://bucket/prefix") as refusal:
            require_usable(Settings(data_dir=tmp_path, store_url=url))
        assert "secret" not in str(refusal.value)
    lost = replica("one", store_url="s3://no-such-bucket/prefix")
    assert "NoSuchBucket" in lost.store.unready()
    with pytest.raises(StorageUnavailableError):
        datasets.page(lost, "", 10)
    assert "SignatureDoesNotMatch" in replica("two", environment={"AWS_SECRET_ACCESS_KEY": "wrong"}).store.unready()


def test_one_command_copies_a_folder_in_format_1_into_a_bucket(replica, s3, url, tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "fixtures" / "data-folder-1", tmp_path / "old")
    command = [sys.executable, "-m", "dppserve_service", "copy-to-store", "--data-dir", folder, "--store-url", url]
    said = [subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout for _ in range(2)]
    assert [line.split(" that")[0] for line in said] == [
        "Copied 4 datasets, 4 names and 4 jobs",
        "Copied 0 datasets, 0 names and 0 jobs",
    ]
    on_bucket, on_folder = replica("old"), replica("old", store_url=None)
    assert contents(on_bucket) == contents(on_folder)
    assert len(s3.keys(url, "objects")) == 4 + 4  # The versions' common part is there once; the rest are the jobs'.
    for path in (folder / "jobs").iterdir():
        (fields, result), (expected, original) = (
            jobs.describe(each, path.name[:32]) for each in (on_bucket, on_folder)
        )
        assert fields == expected
        if original:
            with result, original:
                assert result.read() == original.read()
    assert change(on_bucket, "shop", remove=["né"])["n_items"] == 39


def test_over_http_waiting_for_a_frozen_bucket_holds_up_no_cached_answer(
    replica, start_server, link, s3, url, monkeypatch
):
    catalogue(writer := replica("writer")), catalogue(writer, "cold", seed=1), catalogue(writer, "for-a-job", seed=2)
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.environment(link.port)["AWS_ENDPOINT_URL"])
    client = start_server(store_url=url).client
    assert finished(client, submit(client, "/v1/m-dpp/sample", {"dataset": "for-a-job", "size": 2}))["result"]

    def sample(name):
        return client.post("/v1/m-dpp/sample", json={"dataset": name, "size": 3, "n_samples": 2000})

    sample("shop").raise_for_status()
    link.frozen = True
    with ThreadPoolExecutor(12) as threads:
        waiting = [threads.submit(sample, "cold") for _ in range(6)]
        waiting += [threads.submit(client.post, "/v1/names/shop/changes", json={"remove": [row]}) for row in range(6)]
        time.sleep(0.3)
        assert (sample("shop").status_code, any(each.done() for each in waiting)) == (200, False)
        assert {(each.result().status_code, each.result().json()["code"]) for each in waiting} == {
            (503, "storage_unavailable")
        }
    assert client.get("/readyz").status_code == 200


def test_a_replica_on_another_host_rides_out_a_pulled_cable_to_the_bucket(replica, s3, url, tmp_path, monkeypatch):
    catalogue(writer := replica("writer"))
    with other_host() as host, closing(Link(s3.port, address=host.near[1])) as gateway:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host.near[1]}:{gateway.port}")
        monkeypatch.setenv("NO_PROXY", host.near[1])
        settings = {"host": host.far[0], "api_keys": "key", "store_url": url, "ready_names": "shop"}
        with closing(Server(tmp_path / "far", launcher=host.launcher, **settings)) as server:
            server.client.headers["authorization"] = "Bearer key"
            sample = partial(server.client.post, "/v1/m-dpp/sample", json={"dataset": "shop", "size": 2})
            remove = partial(server.client.post, "/v1/names/shop/changes", json={"remove": ["0"]})
            host.set_cable(1, "down")
            before, meanwhile = writer.store.resolve("shop"), add_item(writer, "a")
            assert (remove().status_code, sample().json()["dataset"]) == (503, before)
            host.set_cable(1, "up")
            wait_until(lambda: sample().json()["dataset"] == meanwhile, 60)
            assert remove().json()["parent"] == meanwhile
