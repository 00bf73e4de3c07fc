"""SIGKILLs a real server at random moments of writes, and compares its data folder with what it acknowledged."""

import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGKILL
from typing import NamedTuple

import httpx
import numpy as np

from dppserve.errors import DppError
from dppserve_service.base.errors import NotFoundError
from dppserve_service.base.settings import Settings
from dppserve_service.datasets.content import Content
from tests.servers import free_port, wait_until
from tests.service.stored import npy, open_store

DIMENSION = 32
ROOT = Path(__file__).parents[1]


class State(NamedTuple):
    """One writer's uploads by id, and the items behind its name as {id: bytes of the row}."""

    uploads: frozenset
    items: dict | None


class Writer:
    """Makes one write at a time, so after a kill the folder must be in one of two states."""

    def __init__(self, name, client, rng):
        self.name, self.client, self.rng = name, client, rng
        self.arrays, self.target = {}, None
        self.state = self.if_done = State(frozenset(), None)
        self.acknowledged = 0

    def write_until_killed(self):
        """The kind of write that was cut off."""
        while True:
            kinds = ["upload"] if len(self.state.uploads) < 2 else ["rename", "delete"]
            kinds += ["upload"] * (len(self.state.uploads) < 4) + ["change"] * 2 * (self.target is not None)
            kind = str(self.rng.choice(kinds))
            self.if_done, method, path, body = getattr(self, kind)()
            try:
                reply = self.client.request(method, path, **body).raise_for_status()
            except httpx.TransportError:
                return kind
            self.state, self.acknowledged = self.if_done, self.acknowledged + 1
            if kind in ("rename", "change"):
                self.target = reply.json()["dataset"]

    def upload(self):
        values = self.rng.random((self.rng.integers(100, 3000), DIMENSION), np.float32)
        self.arrays[id := Content("features", len(values), {"values": values}).hash()] = values
        after = self.state._replace(uploads=self.state.uploads | {id})
        return after, "POST", "/v1/datasets/upload?format=npy", {"content": npy(values)}

    def rename(self):
        id = str(self.rng.choice(sorted(self.state.uploads)))
        items = {str(row): values.tobytes() for row, values in enumerate(self.arrays[id])}
        return self.state._replace(items=items), "PUT", f"/v1/names/{self.name}", {"json": {"dataset": id}}

    def change(self):
        removed, *ids = map(str, self.rng.choice(3000, self.rng.integers(2, 40), replace=False))
        values = self.rng.random((len(ids), DIMENSION), np.float32)
        items = self.state.items | {id: row.tobytes() for id, row in zip(ids, values, strict=True)}
        items.pop(removed, None)
        body = {"ids": ids, "features": values.tolist(), "remove": [removed]}
        return self.state._replace(items=items), "POST", f"/v1/names/{self.name}/changes", {"json": body}

    def delete(self):
        id = str(self.rng.choice(sorted(self.state.uploads - {self.target})))
        return self.state._replace(uploads=self.state.uploads - {id}), "DELETE", f"/v1/datasets/{id}", {}

    def lost_a_write(self, store):
        found = State(frozenset(self.arrays.keys() & store.ids()), None)
        with suppress(NotFoundError):
            named = store.open(self.name)
            self.target, ids = named.id, named.ids_of(np.arange(named.n_items))
            found = found._replace(items={id: row.tobytes() for id, row in zip(ids, named.values, strict=True)})
        lost = found not in (self.state, self.if_done)
        self.state = found
        return lost


def kill_during_writes(folder, n_kills, seed=0):
    """Counts of what happened; "lost", "half-written" and "leaked" are the faults."""
    rng, port, counts = np.random.default_rng(seed), free_port(), Counter()
    with (
        server_starter(folder, port) as start,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
        ThreadPoolExecutor() as threads,
    ):
        writers = [Writer(name, client, rng.spawn(1)[0]) for name in ("first", "second")]
        for kill in range(n_kills + 1):
            with start():
                wait_until(lambda: _is_ready(client), 30, f"the server; see {folder}/server.log")
                counts["leaked"] += len(list((folder / "staging").iterdir()))
                counts += _faults(folder, writers)
                if kill == n_kills:
                    break
                first, before = writers[0], writers[0].acknowledged
                writing = [threads.submit(writer.write_until_killed) for writer in writers]
                if kill % 2:  # On a busy machine no write may end in the time below.
                    wait_until(lambda first=first, before=before: first.acknowledged > before, 60, "a write")
                time.sleep(rng.uniform(0.01, 0.15))
            counts.update(future.result() for future in writing)
            counts["unfinished files"] += any((folder / "staging").iterdir())
    counts["acknowledged"] = sum(writer.acknowledged for writer in writers)
    return counts


def _faults(folder, writers):
    faults = Counter()
    with open_store(Settings(data_dir=folder)) as store:
        known = {id for pointer in store.names.all().values() for id in (pointer.dataset, *pointer.replaced)}
        known.update(*(writer.arrays for writer in writers))
        for path in (folder / "datasets").iterdir():
            try:
                store.open(path.name)
            except DppError:
                faults["half-written"] += 1
            faults["leaked"] += path.name not in known
        faults["lost"] += sum(writer.lost_a_write(store) for writer in writers)
    return faults


def _is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/readyz").status_code == 200


@contextmanager
def server_starter(folder, port, **settings):
    """Gives `start`: a server lives for each `with start()` block, and then gets the signal `ending()`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("DPPSERVE_")}
    settings = {"data_dir": folder, "port": port, "keep_versions": 1} | settings
    environment |= {f"DPPSERVE_{name.upper()}": str(value) for name, value in settings.items()}
    command, pipes = [sys.executable, "-m", "tests.crashes"], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        (folder / "server.log").open("wb") as log,
        subprocess.Popen(command, cwd=ROOT, env=environment, bufsize=0, stderr=log, **pipes) as parent,
    ):

        @contextmanager
        def start(ending=lambda: SIGKILL):
            parent.stdin.write(b"\n")
            pid = int(parent.stdout.readline())
            try:
                yield
            finally:
                os.kill(pid, ending())
                parent.stdout.readline()

        yield start


def _fork_servers():
    """Start a server for each line of input. Each is a fork of this process, which has loaded the code already."""
    from uvicorn import Config

    from dppserve import rerank
    from dppserve_service.datasets.changes import compile_datasets
    from dppserve_service.web import app, server

    compile_datasets()
    rerank(np.eye(3, dtype=np.float32), [3, 2, 1], size=2)
    Config(built := app.create_app()).load()
    # These servers only store and re-rank, so they skip preparing for the rest.
    app.create_app, app.warm_up, app.tune_process = lambda: built, lambda *_, **__: None, lambda settings: None
    for _ in sys.stdin:
        if not (pid := os.fork()):
            server.serve()
            os._exit(1)
        print(pid, flush=True)
        os.waitpid(pid, 0)
        print("ended", flush=True)


if __name__ == "__main__":
    _fork_servers()
