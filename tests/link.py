"""A TCP relay on loopback that tests make slow, silent or dead."""

import socket
import threading
import time
from contextlib import suppress
from queue import SimpleQueue


class Link:
    """Relays `port` to `target`, another port on loopback.

    `delay` is the seconds that bytes take each way. While `frozen` nothing passes, and while `deaf` no answer does.
    """

    def __init__(self, target, delay=0.0):
        self.delay, self.frozen, self.deaf = delay, False, False
        self.target, self._is_cut, self._sockets = target, False, []
        self._listener = socket.create_server(("127.0.0.1", 0))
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


def _start(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _shut(connection):
    with suppress(OSError), connection:
        connection.shutdown(socket.SHUT_RDWR)
