"""A backend with no idempotency of its own. It journals each request as it arrives, and every answer is unique."""

import asyncio
import itertools
import random
import socket
import struct
import time
from collections.abc import Callable

import httptools

from chaos.history import DECLINED, Arrival, Intent, Recorder, digest
from chaos.wire import Messages
from tests.support import free_port

MISHAPS = ("reset_before_acting", "reset_after_acting", "cut_answer", "bad_gateway", "late_answer")
_EVERYDAY_MISHAPS = 0.002
_STATUSES = [201] * 94 + [402, 402, 500] + [DECLINED] * 3


class Backend:
    def __init__(self, recorder: Recorder, rng: random.Random, timeout: float) -> None:
        self.port = free_port()
        self.mishaps, self.mishap_rate = MISHAPS, _EVERYDAY_MISHAPS
        self.scripted: dict[str, str] = {}
        """The mishap that every request with this key meets."""
        self.effects: dict[tuple[str, str], Intent] = {}
        self._recorder, self._rng, self._timeout = recorder, rng, timeout
        self._serial = itertools.count()
        self._connections: set[asyncio.Transport] = set()
        self._server: asyncio.Server

    async def start(self) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(
            lambda: _Connection(self._serve, self._connections), "127.0.0.1", self.port, backlog=1024
        )

    async def stop(self) -> None:
        self._server.close()
        for transport in list(self._connections):
            _reset(transport)

    def behave(self) -> None:
        self.mishaps, self.mishap_rate = MISHAPS, _EVERYDAY_MISHAPS

    def _serve(self, transport: asyncio.Transport, headers: dict[bytes, bytes], body: bytes) -> None:
        if b"x-request-id" not in headers:
            return transport.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        rng, request = self._rng, int(headers[b"x-request-id"])
        names = (b"x-tenant-id", b"idempotency-key", b"authorization")
        intent = Intent(*(headers[name].decode() for name in names), body.decode())
        mishap = self.scripted.get(intent.key) or (rng.choice(self.mishaps) if rng.random() < self.mishap_rate else "")
        if mishap == "reset_before_acting":
            self._recorder.add(Arrival(request, intent, time.monotonic(), acted=False))
            return _reset(transport)
        status = 502 if mishap == "bad_gateway" else 201 if mishap else rng.choice(_STATUSES)
        answer, answer_digest = self._answer(status, body)
        self._recorder.add(Arrival(request, intent, time.monotonic(), status != DECLINED, status, answer_digest))
        if status != DECLINED:
            self.effects.setdefault(intent.slot, intent)
        if mishap == "reset_after_acting":
            return _reset(transport)
        if mishap == "cut_answer":
            transport.write(answer[: rng.randrange(1, len(answer))])
            return transport.close()
        if mishap == "late_answer":
            return _write_later(transport, answer, self._timeout * rng.uniform(0.9, 2.5))
        return _write_later(transport, answer, rng.uniform(0, 0.03)) if rng.random() < 0.3 else transport.write(answer)

    def _answer(self, status: int, order: bytes) -> tuple[bytes, str]:
        serial = next(self._serial)
        body = b'{"id": %d, "order": %b}' % (serial, order) + b" " * (70_000 if serial % 2000 == 0 else 0)
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(body)),
            (b"location", b"/payments/%d" % serial),
            (b"set-cookie", b"visit=%d" % serial),
        ]
        head = b"HTTP/1.1 %d Answered\r\n%b\r\n\r\n" % (status, b"\r\n".join(map(b": ".join, headers)))
        return head + body, digest(status, headers, body)


class _Connection(Messages):
    def __init__(self, serve: Callable[..., None], connections: set[asyncio.Transport]) -> None:
        super().__init__(httptools.HttpRequestParser)
        self._serve, self._connections = serve, connections

    def connection_made(self, transport: asyncio.Transport) -> None:
        super().connection_made(transport)
        self._connections.add(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self.transport)

    def on_message_complete(self) -> None:
        self._serve(self.transport, dict(self.headers), self.body)


def _write_later(transport: asyncio.Transport, answer: bytes, seconds: float) -> None:
    asyncio.get_running_loop().call_later(seconds, lambda: transport.is_closing() or transport.write(answer))


def _reset(transport: asyncio.Transport) -> None:
    if not transport.is_closing():
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        transport.abort()
