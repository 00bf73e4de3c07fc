import os
import threading
from contextlib import closing

import numpy as np
import pytest

from dppserve.runtime.blocks import BLOCK_BYTES, Task, allocate, for_blocks, map_blocks
from dppserve.runtime.cost import Cost
from dppserve_service.base.settings import Settings
from dppserve_service.process.cluster import parcels
from dppserve_service.process.cluster.leases import Lease, own_version, run_blocks
from dppserve_service.process.workspaces import Workspaces
from tests.cluster import DaskCluster, Holder, Pair, add_rows, refuse_last, write_late
from tests.servers import free_port, wait_until
from tests.service.jobs import finished, submit
from tests.service.stored import npy, upload

ROW_BYTES = BLOCK_BYTES // 100
ON_CLUSTER = 'dppserve_cluster_stages_total{ran_on="cluster"}'
ON_SERVER = 'dppserve_cluster_stages_total{ran_on="server"}'


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    with closing(DaskCluster(tmp_path_factory.mktemp("dask"))) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    running_cluster.replace_dead_workers()
    return running_cluster


@pytest.fixture
def workspaces(cluster, context):
    with closing(Workspaces(Settings(data_dir=context.settings.data_dir, dask_scheduler=cluster.address))) as opened:
        yield opened


def ignore(stage, done, total):
    pass


def added(n_rows=2000, pause=0.0):
    """The processes that add two arrays, as they finish their blocks. The sums are checked at the end."""
    left, right = np.random.default_rng(0).random((2, n_rows, 8))
    sums = allocate(left.shape)
    yield from map_blocks("adding", add_rows, n_rows, ROW_BYTES, Holder(Pair(left, right)), sums, pause)
    assert np.array_equal(sums, left + right)


def test_workers_get_places_in_files_and_write_in_place(cluster, context, workspaces):
    features = np.random.default_rng(0).random((20_000, 8), np.float32)
    stored = context.store.open(upload(context, npy(features), "npy")["id"]).values
    holder = Holder(Pair(stored[::-1, 1::2], np.asfortranarray(features[:, :4])))
    with workspaces.for_job(ignore).active():
        sums = allocate((20_000, 4), np.float32)
        processes = set(map_blocks("adding", add_rows, 20_000, ROW_BYTES, holder, sums))
    assert processes == {os.getpid(), *(worker.pid for worker in cluster.workers)}
    assert np.array_equal(sums, features[::-1, 1::2] + features[:, :4])

    data_dir = context.settings.data_dir
    parcel = parcels.Parcel(Task(add_rows, (holder, sums)), data_dir, data_dir / "staging")
    assert len(parcel.content) < 2000
    assert parcel.places[0].path.startswith(str(data_dir / "datasets"))
    del parcel, sums
    assert [path.name for path in (data_dir / "staging").rglob("*") if path.is_file()] == ["owner"]


def test_only_heavy_requests_use_the_cluster(workspaces):
    for seconds, n_processes in [(0.01, 1), (1, 1), (10, 3)]:
        with workspaces.for_request(np.inf, Cost(seconds)).active():
            assert len(set(added(pause=0.01))) == n_processes


def test_a_worker_killed_in_the_middle_changes_nothing(cluster, workspaces):
    victim, survivor = cluster.workers
    processes = []
    with workspaces.for_job(ignore).active():
        for process in added(4000, pause=0.02):
            processes.append(process)
            if process == victim.pid:
                victim.kill()
    assert (victim.wait(), processes[-1], processes.count(os.getpid())) == (-9, survivor.pid, 1)


@pytest.mark.parametrize("n_rows", [300, 20_000])
def test_a_write_to_an_array_that_is_not_shared_is_not_lost(workspaces, n_rows):
    ones, sums = np.ones(n_rows), np.zeros(n_rows)
    with workspaces.for_job(ignore).active():
        for_blocks("adding", add_rows, n_rows, ROW_BYTES, Holder(Pair(ones, ones)), sums)
    assert (sums == 2).all()


def test_a_blocks_error_reaches_the_caller(workspaces):
    with workspaces.for_job(ignore).active(), pytest.raises(ZeroDivisionError, match="900"):
        for_blocks("failing", refuse_last, 1000, ROW_BYTES, 1000)


def test_nothing_is_written_in_place_over_a_network_file_system(workspaces, monkeypatch, caplog):
    monkeypatch.setattr(parcels, "_INCOHERENT", ("",))
    with workspaces.for_job(ignore).active():
        assert set(added()) == {os.getpid()}
    assert "file system" in caplog.text


def test_a_task_that_dask_gave_up_on_cannot_write_after_its_pass(context, workspaces, tmp_path):
    staging, gate = context.settings.data_dir / "staging", tmp_path / "gate"
    marks = workspaces.for_job(ignore).allocate((3,), np.int8)
    parcel = parcels.Parcel(Task(write_late, (marks, gate)), staging.parent, staging)
    with closing(Lease(staging)) as lease:

        def straggle():
            with pytest.raises(FileNotFoundError):
                run_blocks(parcel.content, lease.path, own_version(), [(1, 2), (2, 3)])

        (straggler := threading.Thread(target=straggle)).start()
        wait_until((tmp_path / "begun").exists)
        lease.revoke()
        lease.wait_for_tasks(gate.touch)
        assert marks.tolist() == [0, 1, 0]
        straggler.join()


def test_without_a_scheduler_the_server_does_the_work(context, caplog):
    settings = Settings(data_dir=context.settings.data_dir, dask_scheduler=f"tcp://127.0.0.1:{free_port()}")
    with closing(Workspaces(settings)) as workspaces, workspaces.for_job(ignore).active():
        assert set(added()) == set(added()) == {os.getpid()}
    assert "does not answer" in caplog.text


def test_jobs_on_the_cluster_give_the_answers_of_threads_even_if_a_worker_is_killed(cluster, start_server, client):
    server = start_server(dask_scheduler=cluster.address)
    features = np.random.default_rng(0).normal(size=(100_000, 32)).astype(np.float32)
    for each in (client, server.client):
        dataset = each.post("/v1/datasets/upload?format=npy", content=npy(features)).json()["id"]

    def check(call, meanwhile=lambda job: None, **fields):
        before, request = server.metric(ON_CLUSTER), {"dataset": dataset, **fields}
        meanwhile(job := submit(server.client, call, request))
        result, expected = finished(server.client, job)["result"], client.post(call, json=request).json()
        assert result | {"cache": None} == expected | {"cache": None}
        assert server.metric(ON_CLUSTER) > before
        assert server.metric(ON_SERVER) == 0, server.log

    def kill_a_worker(job):
        victim = cluster.workers[0]
        address = next(address for address, pid in cluster.client.run(os.getpid).items() if pid == victim.pid)
        wait_until(lambda: cluster.client.processing()[address])
        victim.kill()
        assert victim.wait() == -9

    check("/v1/m-dpp/sample", size=10, n_samples=20, seed=1)
    check("/v1/inclusion-probabilities", size=10, include=["5"])
    check("/v1/coreset", size=50, clusters=4, seed=1)
    targets = (features[:, 0] > features[:, 1] * features[:, 2]).astype(float).tolist()
    check("/v1/coreset", size=50, objective="logistic_regression", targets=targets, seed=1)
    kernel = {"type": "gaussian", "approximation": "fourier", "rank": 128}
    check("/v1/m-dpp/sample", kill_a_worker, size=20, kernel=kernel, n_samples=3000, seed=2)


def test_the_server_finishes_a_pass_when_every_worker_is_killed(cluster, workspaces, caplog):
    with workspaces.for_job(ignore).active():
        for process in added(4000, pause=0.02):
            if process != os.getpid():
                for worker in cluster.workers:
                    worker.kill()
    assert (process, "no workers" in caplog.text) == (os.getpid(), True)


def test_the_server_finishes_a_pass_when_the_scheduler_is_killed(cluster, workspaces):
    """Last, since the cluster does not come back."""
    with workspaces.for_job(ignore).active():
        for process in added(4000, pause=0.02):
            if process != os.getpid():
                cluster.scheduler.kill()
    assert process == os.getpid()
