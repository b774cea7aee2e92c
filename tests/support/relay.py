"""A TCP relay on loopback that can cut the link, delay it, and lose what goes over it."""

import contextlib
import socket
import threading
import time

from .ports import free_port


class Relay:
    """Connect to `port` in place of `target`. Set `delay` (seconds, each way) at any time."""

    def __init__(self, target):
        self.target = target
        self.port = free_port()
        self.delay = 0
        self._is_cut = False
        self._flowing = threading.Event()
        self._flowing.set()
        self._traps = []
        self._sockets = set()
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", self.port), backlog=256)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        _shut_down(self._listener)
        self._listener.close()
        self.cut()
        self._flowing.set()

    def cut(self):
        """Ends every connection, and each new one at once, until `mend`."""
        self._is_cut = True
        self.drop_connections()

    def stall(self):
        """Connections stay open and nothing moves. After `mend`, what was held up arrives."""
        self._flowing.clear()

    def mend(self):
        self._is_cut, self.delay = False, 0
        self._flowing.set()

    def drop_connections(self):
        for end in list(self._sockets):
            _shut_down(end)

    def lose_reply(self, marker=b"", then="close"):
        """The next request that contains `marker` arrives, and its reply does not. Returns an Event for that moment.

        `then` is "close" for that connection, "silence" to leave it open, or "cut" for the whole link.
        """
        trap = (marker.encode() if isinstance(marker, str) else marker, then, threading.Event())
        with self._lock:
            self._traps.append(trap)
        return trap[2]

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self.target)) as server:
            self._sockets |= {client, server}
            try:
                if not self._is_cut:
                    sprung = []
                    replies = threading.Thread(target=self._pump, args=(server, client, sprung, False), daemon=True)
                    replies.start()
                    self._pump(client, server, sprung, True)
                    replies.join()
            finally:
                self._sockets -= {client, server}

    def _pump(self, source, sink, sprung, are_requests):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 18):
                self._flowing.wait()
                if self.delay:
                    time.sleep(self.delay)
                if are_requests:
                    sprung += self._spring(data)
                elif sprung:
                    _, then, lost = sprung[0]
                    if then == "cut":
                        self.cut()
                    lost.set()
                    if then == "silence":
                        continue
                    break
                sink.sendall(data)
        _shut_down(source)
        _shut_down(sink)

    def _spring(self, data):
        with self._lock:
            for trap in self._traps:
                if trap[0] in data:
                    self._traps.remove(trap)
                    return [trap]
        return []


def _shut_down(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
