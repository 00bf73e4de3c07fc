"""Three replicas on one bucket behind nginx, under steady re-ranking and changes, while a test does them harm."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from signal import SIGKILL

import httpx
import numpy as np

from dppserve_service.base.settings import Settings
from tests.crashes import server_starter
from tests.proxy import nginx
from tests.servers import free_port, wait_until
from tests.service.stored import npy, open_store

N_ITEMS, NAMES = 2000, ("first", "second")
_KEY = {"authorization": "Bearer key"}
# nginx passes a request to the next replica only if it could not connect, so no failure is hidden by a second try.
_PROXY = 'location / { proxy_pass http://localhost; proxy_http_version 1.1; proxy_set_header Connection ""; }'


class Fleet:
    """`counts` has how many reads and writes were answered and how many failed."""

    def __init__(self, folder, url, opened):
        self._folder, self._url = folder, url
        self.counts, self._acknowledged = Counter(), {name: [] for name in NAMES}
        self._ports = [free_port() for _ in range(3)]
        self._starters, self._lives = [], [opened.enter_context(ExitStack()) for _ in self._ports]
        for port in self._ports:
            (own := folder / str(port)).mkdir()
            settings = {"store_url": url, "api_keys": "key", "drain_seconds": 1, "access_log": False}
            self._starters.append(opened.enter_context(server_starter(own, port, **settings)))
        opened.callback(lambda: [life.close() for life in self._lives])
        self._signals = [[SIGKILL] for _ in self._ports]
        self._direct = opened.enter_context(httpx.Client(trust_env=False))
        for number in range(3):
            self._start(number)
        servers = "".join(f"server 127.0.0.1:{port} max_fails=0;" for port in self._ports)
        self._proxy = opened.enter_context(nginx(folder, _PROXY, f"upstream localhost {{ {servers} keepalive 8; }}"))
        self._proxy.headers.update(_KEY)
        for seed, name in enumerate(NAMES):
            values = np.random.default_rng(seed).random((N_ITEMS, 16), np.float32)
            stored = self._proxy.post("/v1/datasets/upload?format=npy", content=npy(values)).raise_for_status()
            self._proxy.put(f"/v1/names/{name}", json={"dataset": stored.json()["id"]}).raise_for_status()

    def restart(self, number, signal):
        """End a replica with this signal, start it again and wait until it is ready."""
        self._signals[number][0] = signal
        self._lives[number].close()
        self._start(number)

    def wait_for_writes(self, n_more):
        enough = self.counts["writes"] + n_more
        wait_until(lambda: self.counts["writes"] >= enough, 120, "writes to be acknowledged")

    @contextmanager
    def under_load(self):
        """One client re-ranks, and three add items: two of them to the same name."""
        stop = threading.Event()

        def steadily(kind, call):
            for step in count():
                reply = call(step)
                self.counts[kind if reply.is_success else f"failed {kind}"] += 1
                self.counts[f"status {reply.status_code}"] += 1
                if stop.wait(0.01 if reply.is_success else 0.05):
                    return

        def rerank(step):
            hits = {"candidates": list(range(50)), "scores": np.linspace(1, 0, 50).tolist()}
            return self._proxy.post("/v1/rerank", json={"dataset": NAMES[step % 2], **hits})

        def adding(writer, name):
            def add(step):
                item = {"ids": [f"{writer}-{step}"], "features": [[step] * 16]}
                if (reply := self._proxy.post(f"/v1/names/{name}/changes", json=item)).is_success:
                    self._acknowledged[name] += item["ids"]
                return reply

            return add

        with ThreadPoolExecutor(4) as threads:
            writers = [adding(f"{time.time_ns()}-{number}", NAMES[number % 2]) for number in range(3)]
            loads = [
                threads.submit(steadily, "reads", rerank),
                *(threads.submit(steadily, "writes", add) for add in writers),
            ]
            try:
                yield
            finally:
                stop.set()
            for load in loads:
                load.result()

    def n_lost(self):
        """The acknowledged items that a replica with an empty folder does not find as they were sent."""
        lost = 0
        with open_store(Settings(data_dir=self._folder / f"judge-{time.time_ns()}", store_url=self._url)) as store:
            for dataset_id in store.ids():
                store.open(dataset_id)
            for name, ids in self._acknowledged.items():
                rows, values = store.open(name).rows_of(ids), store.open(name).values
                lost += sum(
                    row < 0 or values[row, 0] != int(id.split("-")[-1]) for id, row in zip(ids, rows, strict=True)
                )
        return int(lost)

    def _start(self, number):
        self._signals[number][0] = SIGKILL
        self._lives[number].enter_context(self._starters[number](lambda: self._signals[number][0]))

        def is_ready():
            with suppress(httpx.TransportError):
                return self._direct.get(f"http://127.0.0.1:{self._ports[number]}/readyz").is_success

        wait_until(is_ready, 300, "a replica")


@contextmanager
def fleet(folder, url):
    with ExitStack() as opened:
        yield Fleet(folder, url, opened)
