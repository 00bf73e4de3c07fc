"""Servers that share a data folder, or only a bucket."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from signal import SIGKILL, SIGTERM

import httpx
import numpy as np

from tests.fleet import fleet
from tests.servers import wait_until
from tests.service.jobs import finished, submit


def store(client, seed):
    features = np.random.default_rng(seed).normal(size=(300, 32)).round(3).tolist()
    return client.post("/v1/datasets", json={"features": features}).raise_for_status().json()["id"]


def request(dataset):
    return {"dataset": dataset, "size": 5, "seed": 1}


def sample(client, dataset):
    return client.post("/v1/m-dpp/sample", json=request(dataset))


def items(client, dataset):
    return sample(client, dataset).raise_for_status().json()["samples"]


def test_replicas_agree_on_names_deletions_and_jobs_while_one_is_killed(start_server, redis_server):
    doomed = start_server(redis_url=redis_server.url)
    survivor = start_server(redis_url=redis_server.url, data_dir=doomed.data_dir)
    steady = store(doomed.client, 0)
    expected = items(doomed.client, steady)
    assert sample(survivor.client, steady).json()["cache"] in ("disk", "redis")
    doomed.client.put("/v1/names/stock", json={"dataset": steady}).raise_for_status()
    stop, killed = threading.Event(), threading.Event()
    deleted, removed, jobs, reads = [], [], [], []

    def until_stopped(step):
        """Repeat `step(number, one, other)` with the replicas taking turns. Only the one being killed may fail."""
        for number in count(1):
            if stop.is_set():
                return
            pair = [survivor.client] * 2 if killed.is_set() else [doomed.client, survivor.client]
            try:
                step(number, *pair[:: 1 if number % 2 else -1])
            except httpx.TransportError as error:
                assert (killed.is_set(), error.request.url.port) == (True, doomed.port)

    def replace_catalog(number, one, other):
        dataset = store(one, number)
        one.put("/v1/names/catalog", json={"dataset": dataset}).raise_for_status()
        assert items(other, "catalog") == items(one, dataset)
        assert other.delete(f"/v1/datasets/{dataset}").status_code == 409
        other.put("/v1/names/catalog", json={"dataset": steady}).raise_for_status()
        assert items(one, "catalog") == expected
        one.delete(f"/v1/datasets/{dataset}").raise_for_status()
        deleted.append(dataset)
        assert sample(other, dataset).status_code == 404

    def change_stock(number, one, other):
        version = one.post("/v1/names/stock/changes", json={"remove": [str(number)]}).raise_for_status().json()
        removed.append(str(number))
        assert other.get("/v1/names/stock").json()["dataset"] == version["dataset"]
        stop.wait(0.05)

    def read(number, one, other):
        reads.append(items(one, steady))

    def queue_job(number, one, other):
        jobs.append(submit(one, "/v1/m-dpp/sample", request(steady)))
        stop.wait(0.05)

    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(until_stopped, step) for step in (replace_catalog, change_stock, read, queue_job)]
        try:
            wait_until(lambda: len(deleted) >= 4 or any(load.done() for load in loads), 60)
            killed.set()
            doomed.kill()
            wait_until(lambda: len(deleted) >= 9 or any(load.done() for load in loads), 60)
        finally:
            stop.set()
        for load in loads:
            load.result()

    assert min(len(reads), len(jobs), len(removed)) >= 2
    assert all(each == expected for each in reads)
    assert all(finished(survivor.client, job)["result"]["samples"] == expected for job in jobs)
    doomed.start()
    for client in (doomed.client, survivor.client):
        assert [sample(client, dataset).status_code for dataset in deleted] == [404] * len(deleted)
        gone = request("stock") | {"size": 1, "candidates": ["0", *removed], "on_missing": "skip", "n_samples": 50}
        assert {each["ids"][0] for each in client.post("/v1/m-dpp/sample", json=gone).json()["samples"]} == {"0"}
    for path in ("/v1/names", "/v1/datasets"):
        assert doomed.client.get(path).json() == survivor.client.get(path).json()

    def traces(dataset):
        return [*redis_server.client.keys(f"*{dataset}*"), *doomed.data_dir.rglob(f"*{dataset}*")]

    assert any(isinstance(trace, bytes) for trace in traces(steady))
    wait_until(lambda: not any(map(traces, deleted)), what="the deleted datasets to leave every tier")
    assert '"level":"error"' not in survivor.log


def test_replicas_on_a_bucket_fail_no_request_in_a_rolling_restart_and_lose_no_write_to_kills(tmp_path, s3):
    with fleet(tmp_path, s3.new_url()) as replicas, replicas.under_load():
        for signal in (SIGTERM, SIGKILL):
            assert replicas.counts["failed reads"] == replicas.counts["failed writes"] == 0
            for number in range(3):
                replicas.wait_for_writes(3)
                replicas.restart(number, signal)
        replicas.wait_for_writes(3)
        assert replicas.counts["reads"] > 0 == replicas.counts["status 500"]
    assert replicas.n_lost() == 0


def test_a_job_on_a_bucket_outlives_its_replica_and_that_replicas_folder(start_server, s3, tmp_path):
    doomed = start_server(module="tests.probe", store_url=(url := s3.new_url()))
    job = submit(doomed.client, "/v1/work", {"until": str(tmp_path / "go"), "touch": str(tmp_path / "started")})
    wait_until((tmp_path / "started").exists)
    doomed.kill()
    (tmp_path / "go").touch()
    heir = start_server(module="tests.probe", store_url=url)
    assert finished(heir.client, job)["result"]["process"] == heir.process.pid
