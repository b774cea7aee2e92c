"""A real redis-server."""

import shutil
import socket

import redis

from .ports import free_port
from .process import Process


class RedisServer(Process):
    """Keeps nothing over a restart, unless `arguments` say so: `"--appendonly", "yes"`."""

    def __init__(self, directory, *arguments, port=None):
        super().__init__(directory)
        self.arguments = arguments
        self.port = port or free_port()
        self.url = f"redis://127.0.0.1:{self.port}"

    def start(self):
        program = shutil.which("redis-server")
        assert program, "these tests need redis-server on the PATH; `make test` installs it"
        self.spawn([program, "--port", self.port, "--bind", "127.0.0.1", "--save", "", *self.arguments])
        self.wait_until(self._answers)
        return self

    def client(self, **options):
        return redis.Redis.from_url(self.url, protocol=2, **options)

    def _answers(self):
        with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
            connection.sendall(b"PING\r\n")
            return connection.recv(100).startswith((b"+PONG", b"-NOAUTH"))
