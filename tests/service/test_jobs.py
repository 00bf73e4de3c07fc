import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from dppserve_service.operations.table import JOB_SUBMISSIONS
from dppserve_service.schemas.jobs import Job, job_of
from dppserve_service.schemas.source import InlineFields
from tests.servers import Server, wait_until
from tests.service.jobs import finished, submit

CALLS = [submission.call for submission in JOB_SUBMISSIONS]
LIMITS = {"max_queued_jobs": 3, "max_job_bytes": 1_000_000, "max_request_seconds": 30, "max_job_seconds": 1000}


def stored(client, seed):
    features = np.random.default_rng(seed).normal(size=(40, 6)).tolist()
    return client.post("/v1/datasets", json={"features": features}).json()["id"]


def status(client, job):
    return client.get(f"/v1/jobs/{job}").json().get("status")


def folders(server):
    return [path.name for path in server.data_dir.glob("**/jobs/*")]


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    """A server whose one call, /v1/work, runs until a file appears. It runs one job at a time."""
    with closing(Server(tmp_path_factory.mktemp("probe"), module="tests.probe", **LIMITS)) as server:
        yield server


@pytest.fixture
def either_probe(request, start_server, store_url):
    """`probe`, and then the same on a bucket."""
    if store_url is None:
        return request.getfixturevalue("probe")
    return start_server(module="tests.probe", store_url=store_url, **LIMITS)


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.operation_id)
def test_every_computed_call_gives_the_same_answer_as_a_job(client, call):
    path = call.path.replace("{id}", stored(client, 0))
    if call.path == "/v1/rows":  # Its example names a stored dataset.
        tea = client.post("/v1/datasets", json={"features": [[1]], "ids": ["tea"]}).json()["id"]
        client.put("/v1/names/staging", json={"dataset": tea})
    for example in call.examples:
        job = finished(client, submit(client, path, example))
        assert job["status"] == "succeeded", job
        plain = client.post(path, json=example | ({} if job["seed"] is None else {"seed": job["seed"]})).json()
        assert job["result"] | {"cache": None} == plain | {"cache": None}
        typed = client.get(f"/v1/jobs/{job['id']}{call.path.removeprefix('/v1').replace('/{id}', '')}")
        assert typed.json() == job
        job_of(call.answer_model).model_validate_json(typed.content)
    assert call.examples


@pytest.mark.parametrize(
    "call",
    [call for call in CALLS if "features" in call.request_model.model_fields],
    ids=lambda call: call.operation_id,
)
def test_every_answer_names_the_stored_version_that_gave_it(client, call):
    example = call.examples[0]
    inline = {name: value for name, value in example.items() if name in InlineFields.model_fields}
    dataset = client.post("/v1/datasets", json=inline).json()["id"]
    client.put("/v1/names/answering", json={"dataset": dataset})
    by_name = {name: value for name, value in example.items() if name not in inline} | {"dataset": "answering"}
    assert [client.post(call.path, json=body).json()["dataset"] for body in (by_name, example)] == [dataset, None]


def test_the_schema_types_each_submission_and_result(client):
    schema = client.get("/openapi.json").json()
    for call in CALLS:
        submission = schema["paths"][f"/v1/jobs{call.path.removeprefix('/v1')}"]["post"]
        assert submission["requestBody"] == schema["paths"][call.path]["post"]["requestBody"]
        name = submission["responses"]["202"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
        assert call.answer_model.__name__ in json.dumps(schema["components"]["schemas"][name]["properties"]["result"])


def test_a_large_inline_matrix_is_kept_to_the_last_digit(client):
    request = {"features": np.random.default_rng(1).normal(size=(500, 40)).tolist(), "size": 5}
    job = finished(client, submit(client, "/v1/inclusion-probabilities", request))
    plain = client.post("/v1/inclusion-probabilities", json=request).json()
    assert job["result"]["probabilities"] == plain["probabilities"]
    assert plain["cache"] == "memory"


def test_bad_input_is_refused_when_it_is_submitted(client):
    def code(body):
        return client.post("/v1/jobs/m-dpp/sample", json=body).json()["code"]

    assert code({"dataset": "no-such-name", "size": 2}) == code({"dataset": "0" * 64, "size": 2}) == "not_found"
    assert code({"features": [[1], [2]], "size": 2, "sise": 1}) == "invalid_input"
    assert code({"features": [[1], [2]], "size": 1, "n_samples": 10**9}) == "beyond_limits"
    assert client.post("/v1/jobs/datasets/no-such-name/prepare", json={}).status_code == 404
    for job in ("0" * 32, "x" * 500, "%00", "..%2Fnames"):
        assert client.get(f"/v1/jobs/{job}").status_code == client.delete(f"/v1/jobs/{job}").status_code == 404


def test_a_failed_job_holds_the_problem_that_the_plain_call_gives(client):
    request = {"features": [[1, 0], [0, 1], [1, 1]], "kernel": {"type": "linear"}, "size": 3}
    job = finished(client, submit(client, "/v1/m-dpp/sample", request))
    assert (job["status"], job["result"]) == ("failed", None)
    assert job["error"] == client.post("/v1/m-dpp/sample", json=request).json()
    assert "/v1/m-dpp/sample" in client.get(f"/v1/jobs/{job['id']}/coreset").json()["detail"]
    Job.model_validate(job)


def test_a_job_keeps_its_version_and_goes_with_its_dataset(client, server):
    client.put("/v1/names/job-catalog", json={"dataset": stored(client, 2)})

    def remove(item):
        return client.post("/v1/names/job-catalog/changes", json={"remove": [str(item)]}).json()["dataset"]

    version = remove(0)
    slow = {"features": np.random.default_rng(0).normal(size=(200, 40)).tolist(), "size": 10, "method": "mcmc"}
    blocker = submit(client, "/v1/m-dpp/sample", slow | {"steps": 10**8})
    request = {"size": 4, "n_samples": 20}
    job = submit(client, "/v1/m-dpp/sample", request | {"dataset": "job-catalog"})
    unpinned, *_ = (remove(item) for item in range(1, 8))
    assert client.get(f"/v1/datasets/{unpinned}").status_code == 404
    assert status(client, job) == "queued"
    client.delete(f"/v1/jobs/{blocker}")

    done = finished(client, job)
    plain = client.post("/v1/m-dpp/sample", json=request | {"dataset": version, "seed": done["seed"]}).json()
    assert (done["dataset"], done["result"]["samples"]) == (version, plain["samples"])
    assert client.delete(f"/v1/datasets/{version}").status_code == 204
    assert client.get(f"/v1/jobs/{job}").status_code == 404
    assert not [path for path in server.data_dir.rglob("*") if version in path.name]


def test_progress_cancellation_and_removal(either_probe, tmp_path):
    client = either_probe.client
    running = submit(client, "/v1/work", {"until": str(tmp_path / "never")})
    queued = submit(client, "/v1/work", {"touch": str(tmp_path / "ran")})
    last = submit(client, "/v1/work", {})
    waiting = {"stage": "waiting", "done": 0, "total": 1}
    wait_until(lambda: client.get(f"/v1/jobs/{running}").json()["progress"] == waiting)
    assert [status(client, job) for job in (running, queued)] == ["running", "queued"]
    full = client.post("/v1/jobs/work", json={})
    assert (full.status_code, "max_queued_jobs" in full.text, "retry-after" in full.headers) == (429, True, True)

    for job in (queued, running):
        assert client.delete(f"/v1/jobs/{job}").status_code == 204
        assert status(client, job) == "cancelled"
    assert finished(client, last)["status"] == "succeeded"
    assert not (tmp_path / "ran").exists()
    assert client.delete(f"/v1/jobs/{running}").status_code == 204
    assert client.get(f"/v1/jobs/{running}").status_code == 404
    assert running not in folders(either_probe)


def test_a_job_may_take_longer_than_a_request_but_not_more_memory(probe):
    client = probe.client
    assert "/v1/jobs" in client.post("/v1/work", json={"seconds": 100}).json()["detail"]
    assert finished(client, submit(client, "/v1/work", {"seconds": 100}))["status"] == "succeeded"
    assert "max_job_seconds" in client.post("/v1/jobs/work", json={"seconds": 2000}).json()["detail"]
    assert "memory_budget_bytes" in client.post("/v1/jobs/work", json={"bytes": 1e15}).json()["detail"]


def test_jobs_have_a_share_of_the_disk_and_a_request_goes_when_its_job_ends(either_probe, tmp_path):
    client, large = either_probe.client, {"padding": "x" * 600_000}
    first = submit(client, "/v1/work", large | {"until": str(tmp_path / "go")})
    refusal = client.post("/v1/jobs/work", json=large)
    assert (refusal.status_code, "max_job_bytes" in refusal.text) == (507, True)
    (tmp_path / "go").touch()
    finished(client, first)
    wait_until(lambda: not list(either_probe.data_dir.glob(f"**/jobs/{first}/request.json")))
    assert finished(client, submit(client, "/v1/work", large))["status"] == "succeeded"


def test_damaged_files_give_no_answer(probe, tmp_path):
    client = probe.client
    blocker = submit(client, "/v1/work", {"until": str(tmp_path / "go")})
    queued = submit(client, "/v1/work", {"sleep": 0.01})
    (probe.data_dir / "jobs" / queued / "request.json").write_text("{}")
    (tmp_path / "go").touch()
    assert finished(client, queued)["error"]["code"] == "damaged_job"
    for name in ("result.json", "outcome.json", "job.json"):
        (probe.data_dir / "jobs" / blocker / name).write_text("{}")
        answer = client.get(f"/v1/jobs/{blocker}")
        assert (answer.status_code, name in answer.json()["detail"]) == (409, True)
    assert client.delete(f"/v1/jobs/{blocker}").status_code == 204


def test_jobs_outlive_a_stop_and_a_kill_but_not_three_kills(probe, tmp_path):
    client = probe.client
    done = finished(client, submit(client, "/v1/work", {}))
    doomed = submit(client, "/v1/work", {"until": str(tmp_path / "never"), "touch": str(tmp_path / "started")})
    queued = submit(client, "/v1/work", {})
    for interrupt in (probe.stop, probe.kill, probe.kill, probe.kill):
        wait_until((tmp_path / "started").exists)
        (tmp_path / "started").unlink()
        interrupt()
        probe.start()
    assert finished(client, doomed)["error"]["code"] == "job_interrupted"
    assert finished(client, queued)["status"] == "succeeded"
    assert client.get(f"/v1/jobs/{done['id']}").json() == done


def test_two_servers_run_each_job_once_and_one_takes_over(probe, start_server, tmp_path):
    other = start_server(module="tests.probe", data_dir=probe.data_dir)
    with ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(lambda _: submit(other.client, "/v1/work", {"sleep": 0.1}), range(16)))
    processes = {finished(probe.client, job)["result"]["process"] for job in ids}
    assert processes == {probe.process.pid, other.process.pid}

    marks = [tmp_path / "first", tmp_path / "second"]
    pair = [submit(other.client, "/v1/work", {"until": str(tmp_path / "go"), "touch": str(mark)}) for mark in marks]
    # Each server has one thread for jobs, so both start only if neither took the other's.
    wait_until(lambda: all(mark.exists() for mark in marks))
    other.kill()
    assert sorted(status(probe.client, job) for job in pair) == ["queued", "running"]
    (tmp_path / "go").touch()
    assert [finished(probe.client, job)["result"]["process"] for job in pair] == [probe.process.pid] * 2


def test_a_job_has_a_deadline_and_expires(start_server, tmp_path):
    server = start_server(module="tests.probe", max_job_seconds=0.3, keep_job_seconds=2)
    job = finished(server.client, submit(server.client, "/v1/work", {"until": str(tmp_path / "never")}))
    assert (job["error"]["code"], "max_job_seconds" in job["error"]["detail"]) == ("deadline_exceeded", True)
    wait_until(lambda: not folders(server))
    assert server.client.get(f"/v1/jobs/{job['id']}").status_code == 404


def test_a_full_disk_fails_a_job_once_and_by_name(tmp_path):
    small_disk = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=2m small "$0" && "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*small_disk, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a private file system")
    command = [*small_disk, sys.executable, "-m", "tests.full_disk_jobs", tmp_path]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
