"""A lean HTTP client for what wrk cannot do: requests made in Python, exact counts and fine latencies."""

import asyncio
import contextlib
import itertools
import ssl
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import cast

import httptools

from bench.process import BenchError

REFUND = (
    b'{"order_id":"order_4821","amount":"25.00","currency":"usd","reason":"requested_by_customer",'
    b'"metadata":{"ticket":"T-1009","agent":"web"}}'
)
# The same as in yardsticks/load.lua.
HEADERS = {"Authorization": "Bearer sk_test_abcdefghijklmnop", "User-Agent": "bench/1", "Accept": "*/*"}
KEPT_BYTES = 1 << 20
PATIENCE = 120


def head(method: str, target: str, headers: Mapping[str, object] | None = None) -> bytes:
    lines = "".join(f"{name}: {value}\r\n" for name, value in {**HEADERS, **(headers or {})}.items())
    return f"{method} {target} HTTP/1.1\r\nHost: 127.0.0.1\r\n{lines}\r\n".encode()


def post(
    key: str = "", target: str = "/refunds", body: bytes = REFUND, headers: Mapping[str, str] | None = None
) -> bytes:
    """A guarded request, with a fresh UUID as its key unless one is given."""
    own = {"Content-Type": "application/json", "Content-Length": len(body), "Idempotency-Key": key or uuid.uuid4()}
    return head("POST", target, {**own, **(headers or {})}) + body


def posts(target: str = "/refunds", body: bytes = REFUND, headers: Mapping[str, str] | None = None) -> Iterator[bytes]:
    """First requests without end. Their bodies differ, or the gateway would parse only the first."""
    for number in itertools.count():
        yield post("", target, body.replace(b"4821", b"%04d" % (number % 10_000), 1), headers)


@dataclass(slots=True)
class Answer:
    status: int = 0
    body: bytes = b""  # only the start of a long one
    size: int = 0
    seconds: float = 0


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] = asyncio.Future()
        self._answer = Answer()
        self._writable = asyncio.Event()
        self._writable.set()

    async def ask(self, request: bytes, status: int = 201, more: Iterable[bytes] = ()) -> Answer:
        """Sends the request, then `more` of its body. Any status but the expected one fails the run."""
        if self.transport.is_closing():
            raise BenchError("the server closed a connection that was in use")
        self._answer, self._done = Answer(), asyncio.Future()
        start = time.perf_counter()
        self.transport.write(request)
        for chunk in more:
            await self._writable.wait()
            if self._done.done():
                break
            self.transport.write(chunk)
        await self._done
        answer = self._answer
        answer.seconds -= start
        if answer.status != status:
            got = f"{answer.status} {answer.body[:400]!r}" if answer.status else "a closed connection"
            raise BenchError(f"expected {status} to {request.partition(b' HTTP/')[0].decode()}, got {got}")
        return answer

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._writable.set()
        if not self._done.done():
            self._done.set_result(None)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        if self._answer.size < KEPT_BYTES:
            self._answer.body += chunk
        self._answer.size += len(chunk)

    def on_message_complete(self) -> None:
        self._answer.status, self._answer.seconds = self._parser.get_status_code(), time.perf_counter()
        if not self._done.done():
            self._done.set_result(None)


async def _connect(port: int, tls: ssl.SSLContext | None = None) -> Connection:
    return (await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", port, ssl=tls))[1]


@contextlib.asynccontextmanager
async def connected(
    port: int, count: int = 1, seconds: float = 0, tls: ssl.SSLContext | None = None
) -> AsyncIterator[list[Connection]]:
    """Open connections for a job that should take about `seconds`."""
    pool: list[Connection] = []
    try:
        async with asyncio.timeout(seconds + PATIENCE):
            for _ in range(count):
                pool.append(await _connect(port, tls))
            yield pool
    except TimeoutError:
        raise BenchError(f"no answer from port {port} within {PATIENCE} s") from None
    finally:
        for connection in pool:
            connection.transport.abort()


async def closed_loop(
    pool: list[Connection], requests: Iterator[bytes], seconds: float = PATIENCE, status: int = 201
) -> list[float]:
    """Each connection asks again as soon as it is answered, until time or requests run out. Returns every latency."""
    latencies: list[float] = []
    deadline = time.monotonic() + seconds

    async def keep_asking(connection: Connection) -> None:
        for request in requests:
            latencies.append((await connection.ask(request, status)).seconds)
            if time.monotonic() >= deadline:
                return

    await asyncio.gather(*map(keep_asking, pool))
    return latencies


async def hammer(
    port: int, requests: Iterator[bytes], seconds: float = PATIENCE, connections: int = 1, status: int = 201
) -> list[float]:
    """A closed loop on connections of its own."""
    async with connected(port, connections, seconds) as pool:
        return await closed_loop(pool, requests, seconds, status)


async def open_loop(port: int, rate: int, seconds: float) -> list[float]:
    """First requests on a timetable, on a new connection when all are busy, so that a stall cannot slow the load."""
    async with connected(port, 16, seconds) as pool:
        idle = list(pool)

        async def ask() -> float:
            start = time.perf_counter()
            if idle:
                connection = idle.pop(0)
            else:
                pool.append(connection := await _connect(port))
            connecting = time.perf_counter() - start
            answer = await connection.ask(post())
            idle.append(connection)
            return connecting + answer.seconds

        start, asked = time.monotonic(), []
        for index in range(int(rate * seconds)):
            await asyncio.sleep(start + index / rate - time.monotonic())
            asked.append(asyncio.create_task(ask()))
        return await asyncio.gather(*asked)
