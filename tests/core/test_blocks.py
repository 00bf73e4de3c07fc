import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from dppserve.runtime.blocks import BLOCK_BYTES, Workspace, active_workspace, for_blocks, map_blocks, report


@pytest.fixture
def pool():
    with ThreadPoolExecutor(2) as pool:
        yield pool


def blas_threads(*_):
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def count_rows(n_rows):
    return sum(map_blocks("counting", lambda start, stop: stop - start, n_rows, BLOCK_BYTES))


@pytest.mark.parametrize("n_rows", [0, 1, 12, 13, 100])
def test_blocks_cover_every_row_once_and_in_order(pool, n_rows):
    def late_first(start, stop):
        time.sleep(0.02 * (start == 0))
        return start, stop

    expected = [(start, min(start + 12, n_rows)) for start in range(0, n_rows, 12)]
    for workspace in (Workspace(), Workspace(pool), active_workspace()):
        with workspace.active():
            assert list(map_blocks("rows", late_first, n_rows, BLOCK_BYTES // 10, multiple=4)) == expected


def test_blocks_run_side_by_side(pool):
    both = threading.Barrier(2, timeout=10)
    with Workspace(pool).active():
        assert sorted(map_blocks("meeting", lambda *_: both.wait(), 2, BLOCK_BYTES)) == [0, 1]


def test_few_blocks_are_in_flight_however_slow_the_reader(pool):
    started = []
    with Workspace(pool, in_flight=3).active():
        for read, _ in enumerate(map_blocks("rows", lambda start, _: started.append(start), 20, BLOCK_BYTES), 1):
            time.sleep(0.003)
            assert len(started) <= read + 3


def test_an_error_cancels_the_other_blocks(pool):
    started, second_runs = [], threading.Event()

    def fail_first(start, stop):
        started.append(start)
        if start == 0:
            second_runs.wait()
            raise ZeroDivisionError
        second_runs.set()
        while True:
            report("spinning", 0, 1)
            time.sleep(0.001)

    with Workspace(pool, in_flight=10).active(), pytest.raises(ZeroDivisionError):
        for_blocks("rows", fail_first, 1000, BLOCK_BYTES)
    pool.shutdown()
    assert len(started) < 6


def test_work_can_be_cancelled_while_a_block_is_still_running(pool):
    release = threading.Event()

    def cancel(stage, done, total):
        raise LookupError(stage, done, total)

    with Workspace(pool, report=cancel).active(), pytest.raises(LookupError) as raised:
        for_blocks("stuck", lambda *_: release.wait(10), 4, BLOCK_BYTES)
    release.set()
    assert raised.value.args == ("stuck", 0, 4)


@pytest.mark.timeout(20)
def test_a_block_may_map_blocks_and_keeps_the_limits(pool):
    with Workspace(pool, seconds=7).active():
        results = map_blocks("outer", lambda *_: (count_rows(5), active_workspace().seconds), 6, BLOCK_BYTES)
        assert list(results) == [(5, 7)] * 6


@pytest.fixture
def two_blas_threads():
    """Set from a thread that then ends: while it lives, threadpoolctl lets no other thread change the count."""

    def set_to(count):
        (setter := threading.Thread(target=threadpool_limits, args=[count, "blas"])).start()
        setter.join()

    before = max(blas_threads())
    set_to(2)
    yield
    set_to(before)


@pytest.mark.blas_threads
def test_blocks_get_one_blas_thread_and_a_lone_call_gets_all(pool, two_blas_threads):
    with Workspace(pool).active():
        assert list(map_blocks("many", blas_threads, 20, BLOCK_BYTES)) == [{1}] * 20
        assert list(map_blocks("lone", blas_threads, 1, BLOCK_BYTES)) == [{2}]


@pytest.mark.blas_threads
def test_sums_do_not_depend_on_the_threads(pool):
    values = np.random.default_rng(0).normal(size=(5000, 8))

    def gram(workspace):
        with workspace.active():
            return sum(map_blocks("gram", lambda a, b: values[a:b].T @ values[a:b], 5000, BLOCK_BYTES // 100))

    assert np.array_equal(gram(Workspace()), gram(Workspace(pool)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_default_threads_work_after_a_fork():
    assert count_rows(5) == 5
    with multiprocessing.get_context("fork").Pool(1) as children:
        assert children.apply_async(count_rows, [7]).get(20) == 7
