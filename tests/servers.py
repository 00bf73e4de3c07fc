"""Real dppserve and Redis processes on loopback, for tests and benchmarks."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import redis

# The first start compiles every loop.
STARTUP_SECONDS = 500


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=20, what="the condition"):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(0.02)
    return value


class Server:
    """`dppserve serve` in its own process group. Keyword arguments are settings."""

    def __init__(self, folder, *, wait=True, module="dppserve_service", launcher=(), **settings):
        self.module, self._launcher = module, launcher
        Path(folder).mkdir(parents=True, exist_ok=True)
        self.settings = {"data_dir": Path(folder) / "data", "port": free_port(), **settings}
        self.data_dir = Path(self.settings["data_dir"])
        self.port = self.settings["port"]
        self.url = f"http://{settings['host'] if launcher else '127.0.0.1'}:{self.port}"
        self.log_path = Path(folder) / "server.log"
        self.client = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.start(wait=wait)

    def start(self, *, wait=True):
        """Start, or start again on the same folder and port."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("DPPSERVE_")}
        environment |= {f"DPPSERVE_{name.upper()}": str(value) for name, value in self.settings.items()}
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._launcher, sys.executable, "-m", self.module, "serve"],
                cwd=Path(__file__).parent.parent,
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        if wait:
            try:
                self.wait_for("/readyz")
            except BaseException:
                self.kill()
                raise

    def wait_for(self, path):
        def answers():
            assert self.process.poll() is None, f"The server stopped:\n{self.log}"
            with suppress(httpx.TransportError):
                return self.client.get(path).status_code == 200

        wait_until(answers, STARTUP_SECONDS, path)

    @property
    def log(self):
        return self.log_path.read_text()

    def metric(self, sample):
        """The value of a sample such as `dppserve_queue_depth{lane="heavy"}`, or 0."""
        lines = self.client.get("/metrics").text.splitlines()
        return sum(float(line.removeprefix(sample)) for line in lines if line.startswith(f"{sample} "))

    def kill(self):
        """SIGKILL, to its workers too."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def stop(self):
        """SIGTERM, and wait for it to drain."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        self.kill()

    def close(self):
        self.client.close()
        self.stop()


class RedisServer:
    """`redis-server` with no persistence."""

    def __init__(self, folder, *options):
        self.folder, self._options = folder, options
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, socket_timeout=10)
        self.start()

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self._options]
        self.process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL)

        def answers():
            with suppress(redis.ConnectionError):
                return self.client.ping()

        wait_until(answers, what="Redis")

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.client.close()
        self.process.kill()
        self.process.wait()
