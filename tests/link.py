"""Networks that tests make slow, silent or dead: a TCP relay, and a host in a network namespace."""

import fcntl
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from types import SimpleNamespace

import pytest


class Link:
    """Relays `port` to `target`, another port on loopback.

    `delay` is the seconds that bytes take each way. While `frozen` nothing passes, and while `deaf` no answer does.
    """

    def __init__(self, target, delay=0.0, address="127.0.0.1"):
        self.delay, self.frozen, self.deaf = delay, False, False
        self.target, self._is_cut, self._sockets = target, False, []
        self._listener = socket.create_server((address, 0))
        self.port = self._listener.getsockname()[1]
        _start(self._accept)

    def cut(self):
        """Close every connection, and each new one, until `mend`."""
        self._is_cut = True
        while self._sockets:
            _shut(self._sockets.pop())

    def mend(self):
        self._is_cut = self.frozen = self.deaf = False

    def close(self):
        self.cut()
        self.frozen = self.deaf = False
        _shut(self._listener)

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                try:
                    if self._is_cut:
                        raise ConnectionRefusedError
                    far = socket.create_connection(("127.0.0.1", self.target))
                except OSError:
                    _shut(near)
                    continue
                self._sockets += [near, far]
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    _start(self._receive, source, on_the_way := SimpleQueue())
                    _start(self._deliver, on_the_way, sink, sink is near)

    def _receive(self, source, on_the_way):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                on_the_way.put((time.monotonic() + self.delay, data))
        on_the_way.put(None)

    def _deliver(self, on_the_way, sink, is_answer):
        with suppress(OSError):
            for due, data in iter(on_the_way.get, None):
                time.sleep(max(due - time.monotonic(), 0))
                while self.frozen or (self.deaf and is_answer):
                    time.sleep(0.01)
                sink.sendall(data)
        _shut(sink)


@contextmanager
def network_lock(*, changes):
    """Keeps whoever `changes` this machine's addresses apart from browsers, in any process.

    At such a change Chromium fails the requests that wait for a connection, even to loopback (ERR_NETWORK_CHANGED).
    """
    with Path(tempfile.gettempdir(), f"dppserve-tests-network-{os.getuid()}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if changes else fcntl.LOCK_SH)
        yield


@contextmanager
def other_host():
    """A network namespace with two cables to this one, and no other route. Their ends are `near` and `far`."""
    name, program = f"dpp{os.getpid()}", shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin")

    def ip(words):
        subprocess.run([program, *words.split()], check=True, capture_output=True)

    with network_lock(changes=True), ExitStack() as undo:
        try:
            ip(f"netns add {name}")
        except (TypeError, subprocess.CalledProcessError):
            pytest.skip("this user may not make a network namespace, or iproute2 is not installed")
        undo.callback(ip, f"netns delete {name}")
        networks = [f"198.{18 + cable}.{os.getpid() % 256}" for cable in (0, 1)]  # Reserved for testing networks.
        for cable, network in enumerate(networks):
            ip(f"link add {name}-{cable} type veth peer name cable{cable} netns {name}")
            undo.callback(ip, f"link delete {name}-{cable}")  # Deleting the namespace would do it too, but later.
            ip(f"address add {network}.1/30 dev {name}-{cable}")
            ip(f"link set {name}-{cable} up")
            ip(f"-n {name} address add {network}.2/30 dev cable{cable}")
            ip(f"-n {name} link set cable{cable} up")
        yield SimpleNamespace(
            launcher=[program, "netns", "exec", name],
            near=[f"{network}.1" for network in networks],
            far=[f"{network}.2" for network in networks],
            set_cable=lambda cable, state: ip(f"link set {name}-{cable} {state}"),
        )


def _start(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _shut(connection):
    with suppress(OSError), connection:
        connection.shutdown(socket.SHUT_RDWR)
