import os
from contextlib import closing

import numpy as np
import pytest

from dppserve.runtime.arrays import frozen
from dppserve.runtime.blocks import BLOCK_BYTES, Task, for_blocks, map_blocks
from dppserve.runtime.cost import Cost
from dppserve_service.base.settings import Settings
from dppserve_service.operations import datasets
from dppserve_service.process.cluster import Parcel
from dppserve_service.process.workspaces import Workspaces
from tests.cluster import DaskCluster, Holder, Pair, mark_rows, refuse_last, sum_rows
from tests.servers import free_port, wait_until
from tests.service.jobs import finished, submit
from tests.service.stored import npy, upload

ROW_BYTES = BLOCK_BYTES // 100
ON_CLUSTER = 'dppserve_cluster_stages_total{ran_on="cluster"}'
ON_SERVER = 'dppserve_cluster_stages_total{ran_on="server"}'


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory, s3):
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


def added(n_rows=2000, pause=0.01):
    """The processes that sum two arrays, as they finish their blocks. The total is checked at the end."""
    left, right = map(frozen, np.random.default_rng(0).random((2, n_rows, 8)))
    total = 0
    for process, of_block in map_blocks("adding", sum_rows, n_rows, ROW_BYTES, Holder(Pair(left, right)), pause):
        total += of_block
        yield process
    assert total == pytest.approx(left.sum() + right.sum())


def test_workers_read_a_stored_dataset_from_the_store(cluster, either_context):
    context, features = either_context, np.random.default_rng(0).integers(9, size=(4000, 8)).astype(np.float32)
    dataset = context.store.open(upload(context, npy(features), "npy")["id"])
    holder = Holder(Pair(dataset.values[::-1, 1::2], dataset.values[:, :4]))
    settings = context.settings.model_copy(update={"dask_scheduler": cluster.address})
    with closing(Workspaces(settings)) as workspaces, workspaces.for_job(ignore).active():
        processes, sums = zip(*map_blocks("adding", sum_rows, 4000, ROW_BYTES, holder), strict=True)
    assert set(processes) == {os.getpid(), *(worker.pid for worker in cluster.workers)}
    assert list(sums) == (features[::-1, 1::2] + features[:, :4]).reshape(40, -1).sum(axis=1).tolist()
    parcel = Parcel(Task(sum_rows, (holder,)))
    assert (len(parcel.content) < 2000, parcel.arrays) == (True, [])

    def copies():
        return list(cluster.folder.glob("data-*/*/bucket/objects/*"))

    assert len(copies()) == (2 if settings.store_url else 0)
    datasets.delete(context, dataset.id)
    wait_until(lambda: not copies(), what="the deletion to reach the workers")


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


def test_a_pass_stays_on_the_cluster_when_the_only_copy_of_its_arrays_is_lost(cluster, workspaces, caplog):
    """Every few seconds Dask drops the copies that no task waits for."""

    def only_holder():
        cluster.client.amm.run_once()
        (holders,) = (addresses for key, addresses in cluster.client.who_has().items() if "run_blocks" not in key)
        return len(holders) == 1 and not any(cluster.client.processing().values()) and holders[0]

    with workspaces.for_job(ignore).active():
        processes = added(4000)
        assert next(processes) == os.getpid() != next(processes)
        address = wait_until(only_holder)
        victim = cluster.workers_by_address()[address]
        victim.kill()
        victim.wait()
        assert os.getpid() not in list(processes), caplog.text


@pytest.mark.parametrize(("length", "answer"), [(1000, True), (1001, None), (1001, True)])
def test_a_pass_that_writes_runs_on_the_server(workspaces, caplog, length, answer):
    """Only the last looks like one that does not. It is sent, fails there and comes back."""
    marks = np.zeros(length, int)
    with workspaces.for_job(ignore).active():
        list(map_blocks("marking", mark_rows, 1000, ROW_BYTES, marks, answer))
    assert (marks[:1000:100] == os.getpid()).all()
    assert ("read-only" in caplog.text) == (length == 1001 and answer is True)


def test_a_pass_that_is_quicker_to_run_than_to_send_stays(workspaces):
    large = np.broadcast_to(np.ones(1), (1000, 10**7))
    with workspaces.for_job(ignore).active():
        sums = map_blocks("adding", sum_rows, 1000, ROW_BYTES, Holder(Pair(large[:, :1], large[:, :1]), large))
        assert {process for process, _ in sums} == {os.getpid()}


def test_a_blocks_error_reaches_the_caller(workspaces):
    with workspaces.for_job(ignore).active(), pytest.raises(ZeroDivisionError, match="900"):
        for_blocks("failing", refuse_last, 1000, ROW_BYTES, 1000)


def test_without_a_scheduler_the_server_does_the_work(context, caplog):
    settings = Settings(data_dir=context.settings.data_dir, dask_scheduler=f"tcp://127.0.0.1:{free_port()}")
    with closing(Workspaces(settings)) as workspaces, workspaces.for_job(ignore).active():
        assert set(added()) == set(added()) == {os.getpid()}
    assert "does not answer" in caplog.text


def test_jobs_on_the_cluster_give_the_answers_of_threads_even_if_a_worker_is_killed(cluster, start_server, client, s3):
    server = start_server(dask_scheduler=cluster.address, store_url=s3.new_url())
    features = np.random.default_rng(0).normal(size=(50_000, 128)).astype(np.float32)
    for each in (client, server.client):
        dataset = each.post("/v1/datasets/upload?format=npy", content=npy(features)).json()["id"]

    def check(call, meanwhile=lambda job: None, **fields):
        before, request = server.metric(ON_CLUSTER), {"dataset": dataset, **fields}
        meanwhile(job := submit(server.client, call, request))
        result, expected = finished(server.client, job)["result"], client.post(call, json=request).json()
        assert result | {"cache": None} == expected | {"cache": None}
        assert server.metric(ON_CLUSTER) > before
        assert server.metric(ON_SERVER) == 0, [line for line in server.log.splitlines() if "Dask" in line]

    def busy_workers():
        processing = cluster.client.processing().items()
        return [address for address, keys in processing if any("run_blocks" in key for key in keys)]

    def kill_a_busy_worker(job):
        """Dask may give every task to one worker, so the victim is not chosen in advance."""
        workers = cluster.workers_by_address()
        address, *_ = wait_until(busy_workers, what="a worker to be given blocks")
        workers[address].kill()
        assert workers[address].wait() == -9

    # Both take several times longer to run than to send. Lighter work would rightly stay on the server.
    check("/v1/coreset", size=400, clusters=200, with_error=True, seed=1)
    check("/v1/m-dpp/sample", kill_a_busy_worker, size=120, n_samples=4000, seed=2)


def test_the_server_finishes_a_pass_when_every_worker_is_killed(cluster, workspaces, caplog):
    with workspaces.for_job(ignore).active():
        for process in added(4000, pause=0.02):
            if process != os.getpid():
                for worker in cluster.workers:
                    worker.kill()
    assert (process, "Dask is passed over" in caplog.text) == (os.getpid(), True)


def test_the_server_finishes_a_pass_when_the_scheduler_is_killed(cluster, workspaces):
    """Last, since the cluster does not come back."""
    with workspaces.for_job(ignore).active():
        for process in added(4000, pause=0.02):
            if process != os.getpid():
                cluster.scheduler.kill()
    assert process == os.getpid()
