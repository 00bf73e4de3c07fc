"""A real Dask scheduler and workers, each a process of its own on loopback, and blocks that tests send to them."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.servers import free_port

_LOOPBACK_ONLY = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class DaskCluster:
    def __init__(self, folder):
        from distributed import Client

        self.folder, port = Path(folder), free_port()
        self.address = f"tcp://127.0.0.1:{port}"
        self.scheduler = self._start("scheduler", "--port", str(port))
        self.workers = [self._start_worker(), self._start_worker()]
        try:
            self.client = Client(self.address, timeout=120, set_as_default=False)
            self.client.wait_for_workers(2, timeout=120)
        except BaseException:
            self._kill()
            raise

    def replace_dead_workers(self):
        self.workers = [each if each.poll() is None else self._start_worker() for each in self.workers]
        self.client.wait_for_workers(2, timeout=120)

    def workers_by_address(self):
        with_pid = {worker.pid: worker for worker in self.workers}
        return {address: with_pid[pid] for address, pid in self.client.run(os.getpid).items()}

    def close(self):
        self.client.close()
        self._kill()

    def _start_worker(self):
        options = ["--no-nanny", "--nthreads", "1", "--local-directory", str(self.folder)]
        return self._start("worker", self.address, *options)

    def _start(self, *arguments):
        data_dir = tempfile.mkdtemp(prefix="data-", dir=self.folder)
        with (self.folder / "dask.log").open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments, *_LOOPBACK_ONLY],
                cwd=Path(__file__).parent.parent,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "DPPSERVE_DATA_DIR": data_dir},
                stdout=log,
                stderr=log,
            )

    def _kill(self):
        for process in (*self.workers, self.scheduler):
            process.kill()
            process.wait()


class Pair(NamedTuple):
    left: np.ndarray
    right: np.ndarray


@dataclass(frozen=True)
class Holder:
    pair: Pair
    unused: object = None


def sum_rows(start, stop, holder, pause=0.01):
    time.sleep(pause)
    return os.getpid(), (holder.pair.left[start:stop] + holder.pair.right[start:stop]).sum()


def mark_rows(start, stop, marks, answer):
    time.sleep(0.01)
    marks[start] = os.getpid()
    return answer


def refuse_last(start, stop, n_rows):
    time.sleep(0.01)
    if stop == n_rows:
        raise ZeroDivisionError(start)
    return start
