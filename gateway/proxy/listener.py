"""aiohttp's server faces the clients. This is the only module that knows it; the rest sees a `Client`.

aiohttp parses, keeps connections alive and runs each handler in a task that a disconnect does not cancel. Its request
and response classes are not used: they decode headers, add their own, and cannot write bytes that are not UTF-8.
"""

import asyncio
import socket
import ssl
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from email.utils import formatdate
from functools import lru_cache
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError, HttpVersion11, RawRequestMessage
from aiohttp.http_exceptions import LineTooLong
from aiohttp.streams import StreamReader
from aiohttp.web_protocol import RequestHandler

from gateway.messages import REASONS, Answer, Request, make_request
from gateway.problems import Problem
from gateway.proxy.capacity import Capacity, Holder
from gateway.telemetry import log

_MOST_HEADERS = 200
_LONGEST_PATH = 8192
_READ_AHEAD = 64 << 10
_ONE_WRITE = 16 << 10
_STATUS_LINES = {status: b"HTTP/1.1 %d %b\r\n" % (status, REASONS.get(status, b"")) for status in range(100, 1000)}
_BODY_FAULTS = (HttpProcessingError, web.RequestPayloadError)


class Gone(Exception):
    """The client has hung up, or has been cut off."""


@lru_cache(1)
def _date_line(second: int) -> bytes:
    return b"Date: %b\r\n" % formatdate(second, usegmt=True).encode()


def date_line() -> bytes:
    return _date_line(int(time.time()))


class Client(Holder):
    """One request and the way back. To aiohttp it is both the request and the response."""

    keep_alive = True
    on_gone: Callable[[], None] | None = None
    decorate: Callable[[bytes], bytes] | None = None
    """Applied to the headers of whatever is sent back."""
    status = 0
    waited = 0.0
    """Seconds spent waiting for the body."""
    _body: bytes | None = None
    _chunks: list[bytes] | None = None
    _invited = _chunking = False
    _task: object

    def __init__(
        self, message: RawRequestMessage, payload: StreamReader, connection: "_Connection", *_: object
    ) -> None:
        self._message = message
        self._payload = payload
        self._connection = connection

    # The request

    def request(self) -> Request:
        """Raises Problem."""
        message, connection = self._message, self._connection
        target, headers = message.path, message.raw_headers
        if target[0] != "/" and target != "*":
            if message.method == "CONNECT" or not message.url.absolute:
                raise Problem("request_invalid", "The gateway is not a forward proxy.")
            # RFC 9112 section 3.2.2: the host in an absolute target replaces the Host header.
            host = (message.url.host_port_subcomponent or "").encode()
            target = message.url.raw_path_qs
            headers = ((b"Host", host), *(header for header in headers if header[0].lower() != b"host"))
        if connection.had_large_read and _head_size(message) > connection.capacity.limits.headers:
            raise connection.headers_too_large()
        if message.chunked and message.headers["Transfer-Encoding"].lower() != "chunked":
            raise Problem("request_invalid", "The only transfer coding accepted is chunked.")
        request = make_request(message.method, target, headers, connection.peer, connection.scheme)
        if len(request.path) > _LONGEST_PATH:
            raise Problem("request_too_large", f"The path is longer than {_LONGEST_PATH} bytes.", status=414)
        return request

    @property
    def is_chunked(self) -> bool:
        return self._message.chunked

    @property
    def wants_websocket(self) -> bool:
        message = self._message
        return message.upgrade and message.method == "GET" and message.headers.get("Upgrade", "").lower() == "websocket"

    @property
    def is_gone(self) -> bool:
        return self._connection.transport is None

    def whole_body(self) -> bytes | None:
        """The body, if all of it is here."""
        if self._body is None and self._chunks is None and self._payload.is_eof():
            self._body = self._payload.read_nowait()
        return self._body

    async def read_body(self, limit: int) -> bytes:
        """Raises Problem or Gone. After a Problem, `stream_body` still gives all of it."""
        capacity = self._connection.capacity
        body = self.whole_body()
        if body is None:
            body = await self._collect(limit, capacity)
        if len(body) > limit:
            raise _too_large(limit)
        if body and not self.held and not capacity.hold(self, len(body)):
            raise _no_room()
        return body

    async def stream_body(self, idle_seconds: float) -> AsyncIterator[bytes]:
        """Raises Problem or Gone."""
        while self._chunks:
            yield self._chunks.pop(0)
        while chunk := await self._next_chunk(time.monotonic() + idle_seconds):
            yield chunk

    async def _collect(self, limit: int, capacity: Capacity) -> bytes:
        declared = int(self._message.headers.get("Content-Length", 0))
        if declared > limit:
            raise _too_large(limit)
        if not capacity.has_room(self, declared):
            raise _no_room()
        self._chunks = chunks = []
        started = time.monotonic()
        while chunk := await self._next_chunk(started + capacity.limits.client_timeout):
            chunks.append(chunk)
            if not capacity.hold(self, len(chunk)):
                raise _no_room()
            if self.held > limit:
                raise _too_large(limit)
        self._body, self._chunks, self.waited = b"".join(chunks), None, time.monotonic() - started
        return self._body

    async def _next_chunk(self, deadline: float) -> bytes:
        if not self._invited:
            self._invited, message = True, self._message
            expects = message.headers.get("Expect", "").lower() == "100-continue"
            if expects and message.version >= HttpVersion11 and not self.status:
                self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            if chunk := self._payload.read_nowait():
                return chunk
            async with asyncio.timeout(deadline - time.monotonic()):
                return await self._payload.readany()
        except TimeoutError:
            raise Problem("request_timeout", "The body did not arrive in time.") from None
        except _BODY_FAULTS:
            raise Problem("request_invalid", "The body's chunked framing is broken.") from None
        except (OSError, RuntimeError):
            raise Gone from None

    # The answer

    def reply(self, answer: Answer, added: bytes = b"", length: bytes | None = None) -> None:
        """Does nothing if the client has gone. `length` is for HEAD and 304, where it describes a body not sent."""
        body = answer.body
        if answer.status in (204, 304) or self._message.method == "HEAD":
            length = length or (b"%d" % len(body) if body else None)
            added += b"Content-Length: %b\r\n" % length if length and answer.status != 204 else b""
            self._write(self._head(answer, added))
        elif len(body) < _ONE_WRITE:
            self._write(self._head(answer, added + b"Content-Length: %d\r\n" % len(body)) + body)
        else:
            self._write(self._head(answer, added + b"Content-Length: %d\r\n" % len(body)))
            self._write(body)

    def refuse(self, problem: Problem, *, as_page: bool = False) -> None:
        if self.status:
            self.abort()  # too late for words, and what was sent must not look complete
        else:
            self.reply(problem.answer(as_page=as_page), date_line())

    def begin(self, answer: Answer, added: bytes, length: bytes | None) -> None:
        """Starts an answer whose body follows in pieces."""
        if length is not None:
            added += b"Content-Length: %b\r\n" % length
        elif self._message.version >= HttpVersion11:
            added, self._chunking = added + b"Transfer-Encoding: chunked\r\n", True
        else:
            self.keep_alive = False
        self._write(self._head(answer, added))
        self.send(answer.body)

    def send(self, data: bytes) -> None:
        if data:
            self._write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunking else data)

    def end(self) -> None:
        if self._chunking:
            self._write(b"0\r\n\r\n")

    def upgrade(self, answer: Answer) -> None:
        """From here on, `stream_body` and `send` carry the raw bytes of the WebSocket."""
        self.status, self.keep_alive, self._invited = 101, False, True
        self._write(
            _STATUS_LINES[101] + answer.head + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n" + answer.body
        )
        self._payload = StreamReader(self._connection, _READ_AHEAD, loop=asyncio.get_running_loop())
        self._connection.set_parser(_Tunnel(self._payload))  # type: ignore[arg-type]

    @property
    def is_backed_up(self) -> bool:
        return self._connection.writing_paused

    async def drain(self, seconds: float) -> None:
        """Until the client has taken in what was sent. Raises Gone."""
        try:
            async with asyncio.timeout(seconds):
                await self._connection._drain_helper()
        except (TimeoutError, OSError):
            self.abort()
            raise Gone from None

    def abort(self) -> None:
        self.keep_alive = False
        if transport := self._connection.transport:
            if self.status and not self._chunking and self._message.version < HttpVersion11:
                # Here the end of the connection marks the end of the body, so only a reset shows that it broke.
                transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
            transport.abort()

    def _head(self, answer: Answer, added: bytes) -> bytes:
        message, head = self._message, answer.head
        self.status = status = answer.status
        if self.decorate:
            head = self.decorate(head)
        # With a body still to come, there is no telling where the next request would start.
        if (
            message.should_close
            or not self.keep_alive
            or self._connection.capacity.draining
            or not self._payload.is_eof()
        ):
            self.keep_alive = False
            added += b"Connection: close\r\n"
        elif message.version < HttpVersion11:
            added += b"Connection: keep-alive\r\n"
        line = b"HTTP/1.1 %d %b\r\n" % (status, answer.reason) if answer.reason else _STATUS_LINES[status]
        return b"%b%b%b\r\n" % (line, head, added)

    def _write(self, data: bytes) -> None:
        transport = self._connection.transport
        if transport is not None and not transport.is_closing():
            transport.write(data)

    # What aiohttp calls

    def _cancel(self, error: BaseException) -> None:
        if not self._payload.is_eof() and self.status != 101:
            self._payload.set_exception(error)
        if self.on_gone:
            self.on_gone()

    def _finish(self) -> None:
        """aiohttp keeps this object while it discards the rest of a refused body."""
        self.on_gone = self.decorate = self._body = self._chunks = None

    async def prepare(self, request: object) -> None:
        """Everything has been written by now."""

    async def write_eof(self) -> None:
        """Everything has been written by now."""


def _head_size(message: RawRequestMessage) -> int:
    return len(message.path) + sum(len(name) + len(value) + 4 for name, value in message.raw_headers)


def _too_large(limit: int) -> Problem:
    return Problem("request_too_large", f"The body is larger than {limit} bytes.")


def _no_room() -> Problem:
    return Problem("overloaded", "The gateway is holding as many bodies as it may.")


class _Tunnel:
    """Stands where aiohttp would put its WebSocket parser."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader
        self.feed_eof = reader.feed_eof

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self._reader.feed_data(data)
        return False, b""


class _InlineTasks:
    """An event loop, except that a task that is awaited at once simply runs in the task that awaits it.

    aiohttp starts a task for each request only to give it its own context variables, which we do not use. From Python
    3.12 it starts that task eagerly; before, it costs two turns of the loop.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self.create_future, self.time = loop, loop.create_future, loop.time

    def create_task(self, work: Awaitable[Any]) -> Awaitable[Any]:
        return work

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop, name)


class _Connection(RequestHandler):
    __slots__ = ("_head_bytes", "_listener", "_payload", "capacity", "had_large_read", "peer", "scheme")

    def __init__(self, listener: "Listener") -> None:
        limits = listener.capacity.limits
        super().__init__(
            listener.server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=limits.keep_alive,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            max_line_size=limits.headers,
            max_field_size=limits.headers,
            max_headers=_MOST_HEADERS,
            read_bufsize=_READ_AHEAD,
        )
        self._listener = listener
        self._head_bytes = 0
        self._payload: StreamReader | None = None
        self.had_large_read = False
        self.capacity = listener.capacity

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if sys.version_info < (3, 12):
            self._loop = _InlineTasks(self._loop)  # type: ignore[assignment]
        self.peer: str = (transport.get_extra_info("peername") or [""])[0]
        self.scheme = b"https" if transport.get_extra_info("sslcontext") else b"http"
        self._listener.connections += 1
        if self._listener.connections > self.capacity.limits.connections:
            self._turn_away(Problem("overloaded", "The gateway has as many connections as it may."))

    def connection_lost(self, exc: BaseException | None) -> None:
        if self._manager:
            self._listener.connections -= 1
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """aiohttp limits each header line, but not their sum."""
        before, in_body = self._request_count, self._upgraded or (self._payload and not self._payload.is_eof())
        super().data_received(data)
        if self._head_bytes + len(data) > self.capacity.limits.headers:
            self.had_large_read = True
        if self._request_count == before:
            if not in_body:
                self._head_bytes += len(data)
                if self._head_bytes > self.capacity.limits.headers and not self._close:
                    if self._current_request or self._messages:
                        self.close()  # pipelined: the running request is answered, and nothing more is read
                    else:
                        self._turn_away(self.headers_too_large())
            return
        message, self._payload = self._messages[-1]
        if not isinstance(message, RawRequestMessage):  # aiohttp leaves the reader of a malformed body waiting
            unfinished = [payload for _, payload in self._messages]
            for payload in [*unfinished, *([self._current_request._payload] if self._current_request else [])]:
                if not payload.is_eof():
                    payload.set_exception(web.RequestPayloadError())
        self._head_bytes = 0

    def handle_error(
        self, request: Any, status: int = 500, exc: BaseException | None = None, message: object = None
    ) -> Any:
        """aiohttp's own would quote the offending bytes, which can be a credential, to the client and the log."""
        request.keep_alive = False
        if status != 400:
            log.failure("listener", exc or RuntimeError())
            request.abort()
        elif isinstance(exc, LineTooLong) or "Too many headers" in str(message):
            self._refuse(request, self.headers_too_large())
        else:
            self._refuse(request, Problem("request_invalid", "The request could not be parsed."))
        return request

    def headers_too_large(self) -> Problem:
        reason = f"The headers are over {self.capacity.limits.headers} bytes or {_MOST_HEADERS} lines."
        return Problem("request_too_large", reason, status=431)

    def _refuse(self, client: Client, problem: Problem) -> None:
        self._listener.on_refusal(problem)
        client.refuse(problem)

    def _turn_away(self, problem: Problem) -> None:
        """Before there is a request. Reading goes on for a moment, since a reset could destroy the answer."""
        self._listener.on_refusal(problem)
        answer, self._close = problem.answer(), True
        self._messages.clear()
        if transport := self.transport:
            head = _STATUS_LINES[answer.status] + answer.head + b"Content-Length: %d\r\n" % len(answer.body)
            transport.write(head + b"Connection: close\r\n\r\n" + answer.body)
            if self._task_handler:
                self._task_handler.cancel()
            self.transport = None  # or the cancelled task would close it at once
            asyncio.get_running_loop().call_later(0.5, transport.close)


class Listener:
    def __init__(
        self, handle: Callable[[Client], Awaitable[Client]], on_refusal: Callable[[Problem], None], capacity: Capacity
    ) -> None:
        self.server = web.Server(handle, request_factory=Client)  # type: ignore[arg-type]
        self.on_refusal = on_refusal
        self.capacity = capacity
        self.connections = 0
        self._accepting: asyncio.Server | None = None

    async def start(self, listening: socket.socket, tls: ssl.SSLContext | None) -> None:
        loop = asyncio.get_running_loop()
        self._accepting = await loop.create_server(lambda: _Connection(self), sock=listening, ssl=tls, backlog=4096)

    def stop_accepting(self) -> None:
        if self._accepting:
            self._accepting.close()

    async def close(self) -> None:
        """Gives what has been written a moment to leave."""
        for connection in self.server.connections:
            connection.force_close()
        give_up_at = time.monotonic() + 1
        while self.connections and time.monotonic() < give_up_at:
            await asyncio.sleep(0.01)
