import resource
import threading
import time
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from dppserve.runtime.blocks import BLOCK_BYTES, Workspace, allocate, for_blocks, map_blocks
from dppserve.runtime.cost import Cost
from dppserve_service.base.errors import DeadlineError, StorageFullError
from dppserve_service.disk import scratch
from dppserve_service.operations.sampling import plan_m_dpp
from dppserve_service.process.workspaces import Workspaces
from dppserve_service.schemas.sampling import MDppSampleRequest
from tests.servers import wait_until
from tests.service.stored import npy, upload

QUICK, HEAVY = Cost(0.01), Cost(100)


@pytest.fixture
def workspaces(context, monkeypatch):
    monkeypatch.setattr("dppserve_service.base.settings.cores", lambda: 2)
    with closing(Workspaces(context.settings)) as opened:
        yield opened


def scratch_maps(context):
    maps = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in maps if str(context.settings.data_dir / "staging") in line]


def test_limits_come_from_the_settings(context, workspaces):
    request, job, settings = workspaces.for_request(np.inf, HEAVY), workspaces.for_job(print), context.settings
    assert (request.seconds, job.seconds) == (settings.max_request_seconds, settings.max_job_seconds)
    assert request.bytes == job.bytes == settings.memory_budget_bytes
    with workspaces.for_request(time.perf_counter(), HEAVY).active(), pytest.raises(DeadlineError):
        for_blocks("late", lambda *_: None, 4, BLOCK_BYTES)


def test_heavy_blocks_leave_a_core_free_while_quick_requests_come(workspaces, monkeypatch):
    def meets_another(start, stop, meeting):
        try:
            return meeting.wait() >= 0
        except threading.BrokenBarrierError:
            return False

    def ran_together(patience):
        with workspaces.for_request(np.inf, HEAVY).active():
            return list(map_blocks("meeting", meets_another, 2, BLOCK_BYTES, threading.Barrier(2, timeout=patience)))

    assert ran_together(60) == [True, True]
    monkeypatch.setattr("dppserve_service.process.workspaces._SPARED_SECONDS", 600)
    workspaces.spare_a_core()
    assert ran_together(0.3) == [False, False]


def test_a_quick_request_runs_one_of_two_blocks_itself_beside_the_other(workspaces):
    def threads_of_inner_blocks(start, stop, meeting):
        meeting.wait()
        return start, set(map_blocks("inner", lambda *_: threading.get_ident(), 5, BLOCK_BYTES))

    with workspaces.for_request(np.inf, QUICK).active():
        first, second = map_blocks("outer", threads_of_inner_blocks, 2, BLOCK_BYTES, threading.Barrier(2, timeout=60))
        with pytest.raises(ZeroDivisionError):
            for_blocks("failing", lambda start, stop: 1 / (1 - start), 2, BLOCK_BYTES)
    assert (first, second[0], len(second[1] - first[1])) == ((0, {threading.get_ident()}), 1, 1)


def test_quick_blocks_do_not_wait_for_heavy_ones(workspaces):
    all_busy, release = threading.Barrier(3, timeout=10), threading.Event()

    def occupy():
        with workspaces.for_request(np.inf, HEAVY).active():
            for_blocks("heavy", lambda *_: (all_busy.wait(), release.wait(20)), 2, BLOCK_BYTES)

    (heavy := threading.Thread(target=occupy)).start()
    all_busy.wait()
    with workspaces.for_request(time.perf_counter() + 10, QUICK).active():
        assert list(map_blocks("quick", lambda start, stop: start, 3, BLOCK_BYTES)) == [0, 1, 2]
    release.set()
    heavy.join()


def test_arrays_move_to_nameless_files_while_the_heap_share_is_taken(context, workspaces):
    shape = (scratch.HEAP_BYTES // 8 * 2 // 3,)
    with workspaces.for_request(np.inf, HEAVY).active():
        first, second, small = allocate(shape), allocate(shape), allocate((10,))
        assert [array.flags.owndata for array in (first, second, small)] == [True, False, True]
        assert (len(scratch_maps(context)), list((context.settings.data_dir / "staging").iterdir())) == (1, [])
        del first, second
        assert allocate(shape).flags.owndata
        assert not scratch_maps(context)


def test_no_room_on_the_disk_is_an_error_at_once(context, workspaces):
    staging, limits = context.settings.data_dir / "staging", resource.getrlimit(resource.RLIMIT_FSIZE)
    with workspaces.for_request(np.inf, HEAVY).active(), pytest.raises(StorageFullError, match="working space"):
        allocate((1 << 50,))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 27, limits[1]))
    try:
        with pytest.raises(StorageFullError, match="working space"):
            scratch.HeapThenDisk(staging)((1 << 28,), np.uint8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(staging.iterdir())


def test_a_large_decomposition_stays_off_the_heap_and_is_kept_once(context, workspaces, monkeypatch):
    monkeypatch.setattr(scratch, "HEAP_BYTES", 0)
    features = np.random.default_rng(0).random((300_000, 32), np.float32) - 0.5
    request = MDppSampleRequest(dataset=upload(context, npy(features), "npy")["id"], size=10, seed=1)

    def sample(workspace):
        tracemalloc.start()
        try:
            with workspace.active():
                return plan_m_dpp(context, request).run()["samples"][0]["ids"], tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    in_files, _ = sample(workspaces.for_request(np.inf, HEAVY))  # It also loads the compiled code.
    peaks = []
    for workspace in (workspaces.for_request(np.inf, HEAVY), Workspace()):
        wait_until(lambda: not scratch_maps(context), what="the cache to map its own file instead")
        context.cache.drop(request.dataset)
        ids, peak = sample(workspace)
        peaks.append(peak)
        assert ids == in_files
    assert peaks[0] < 6 * BLOCK_BYTES < features.size * 8 < peaks[1]
