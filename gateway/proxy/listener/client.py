"""One request from a client, and the way back."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable
from email.utils import formatdate
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError, HttpVersion, HttpVersion11, RawRequestMessage
from aiohttp.streams import StreamReader
from yarl import URL

from gateway.messages import REASONS, Answer, Header, Request, make_request
from gateway.problems import Problem
from gateway.proxy.capacity import Capacity, no_room

if TYPE_CHECKING:
    from gateway.proxy.listener.server import Connection

_LONGEST_PATH = 8192
READ_AHEAD = 64 << 10
_ONE_WRITE = 16 << 10
STATUS_LINES = {status: b"HTTP/1.1 %d %b\r\n" % (status, REASONS.get(status, b"")) for status in range(100, 1000)}
BODY_FAULTS = (HttpProcessingError, web.RequestPayloadError)


class Gone(Exception):
    """The client has hung up, or has been cut off."""


@lru_cache(1)
def _date_line(second: int) -> bytes:
    return b"Date: %b\r\n" % formatdate(second, usegmt=True).encode()


def date_line() -> bytes:
    return _date_line(int(time.time()))


class Head(msgspec.Struct, gc=False):
    """What is needed of aiohttp's message. The rest is cheapest to free at once, while it is in the CPU's cache."""

    method: str
    path: str
    raw_headers: tuple[Header, ...]
    version: HttpVersion
    should_close: bool
    chunked: bool
    upgrade: bool
    body: bytes | None
    """If all of it came with the head."""


class Client(msgspec.Struct, eq=False):
    """One request and the way back. To aiohttp, which makes it, it is both the request and the response."""

    _message: Head | RawRequestMessage
    _payload: StreamReader
    _connection: "Connection"
    _writer: object
    _task: object
    _body: bytes | None = None
    _chunks: list[bytes] | None = None
    _invited: bool = False
    _chunking: bool = False
    keep_alive: bool = True
    on_gone: Callable[[], None] | None = None
    decorate: Callable[[bytes], bytes] | None = None
    """Applied to the headers of whatever is sent back."""
    status: int = 0
    held: int = 0
    waited: float = 0
    """Seconds spent waiting for the body."""

    # The request

    def request(self) -> Request:
        """Raises Problem."""
        message, connection = self._message, self._connection
        target, headers = message.path, message.raw_headers
        if target[0] != "/" and target != "*":
            if message.method == "CONNECT" or not (url := URL(target, encoded=True)).absolute:
                raise Problem("request_invalid", "The gateway is not a forward proxy.")
            # RFC 9112 section 3.2.2: the host in an absolute target replaces the Host header.
            host = (url.host_port_subcomponent or "").encode()
            target = url.raw_path_qs
            headers = ((b"Host", host), *(header for header in headers if header[0].lower() != b"host"))
        if connection.had_large_read and _head_size(message) > connection.capacity.largest_head:
            raise connection.headers_too_large()
        if message.chunked and self._header(b"transfer-encoding") != b"chunked":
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
        return message.upgrade and message.method == "GET" and self._header(b"upgrade") == b"websocket"

    @property
    def is_gone(self) -> bool:
        return self._connection.transport is None

    def whole_body(self) -> bytes | None:
        """The body, if all of it is here."""
        if self._body is None and self._chunks is None:
            body = self._message.body if type(self._message) is Head else None
            self._body = self._connection.take_body(self._payload) if body is None else body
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
            raise no_room()
        return body

    async def stream_body(self, idle_seconds: float) -> AsyncIterator[bytes]:
        """Raises Problem or Gone."""
        while self._chunks:
            yield self._chunks.pop(0)
        while chunk := await self._next_chunk(time.monotonic() + idle_seconds):
            yield chunk

    def _header(self, name: bytes) -> bytes:
        """Its first value, in lower case."""
        return next((value.lower() for found, value in self._message.raw_headers if found.lower() == name), b"")

    async def _collect(self, limit: int, capacity: Capacity) -> bytes:
        declared = int(self._header(b"content-length") or 0)
        if declared > limit:
            raise _too_large(limit)
        if not capacity.has_room(self, declared):
            raise no_room()
        self._chunks = chunks = []
        started = time.monotonic()
        while chunk := await self._next_chunk(started + capacity.limits.client_timeout):
            chunks.append(chunk)
            if not capacity.hold(self, len(chunk)):
                raise no_room()
            if self.held > limit:
                raise _too_large(limit)
        self._body, self._chunks, self.waited = b"".join(chunks), None, time.monotonic() - started
        return self._body

    async def _next_chunk(self, deadline: float) -> bytes:
        if not self._invited:
            self._invited, message = True, self._message
            expects = self._header(b"expect") == b"100-continue"
            if expects and message.version >= HttpVersion11 and not self.status:
                self._connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            if chunk := self._payload.read_nowait():
                return chunk
            async with asyncio.timeout(deadline - time.monotonic()):
                return await self._payload.readany()
        except TimeoutError:
            raise Problem("request_timeout", "The body did not arrive in time.") from None
        except BODY_FAULTS:
            raise Problem("request_invalid", "The body's chunked framing is broken.") from None
        except (OSError, RuntimeError):
            raise Gone from None

    # The answer

    def reply(self, answer: Answer, added: bytes = b"", length: bytes | None = None) -> None:
        """Does nothing if the client has gone. `length` is for HEAD and 304, where it describes a body not sent."""
        self.ready_reply(answer, added, length)()

    def ready_reply(self, answer: Answer, added: bytes, length: bytes | None) -> Callable[[], None]:
        """Does all of `reply` but the writing, which is left to the function that it returns."""
        body, connection = answer.body, self._connection
        if answer.status in (204, 304) or self._message.method == "HEAD":
            length = length or (b"%d" % len(body) if body else None)
            added += b"Content-Length: %b\r\n" % length if length and answer.status != 204 else b""
            return partial(connection.write, self._head(answer, added))
        head = self._head(answer, added + b"Content-Length: %d\r\n" % len(body))
        if len(body) < _ONE_WRITE:
            return partial(connection.write_last, head + body, self.keep_alive)
        return partial(connection.write_each, head, body)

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
        self._connection.write(self._head(answer, added))
        self.send(answer.body)

    def send(self, data: bytes) -> None:
        if data:
            self._connection.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunking else data)

    def end(self) -> None:
        if self._chunking:
            self._connection.write(b"0\r\n\r\n")

    def upgrade(self, answer: Answer) -> None:
        """From here on, `stream_body` and `send` carry the raw bytes of the WebSocket."""
        self.status, self.keep_alive, self._invited = 101, False, True
        self._connection.write(
            STATUS_LINES[101] + answer.head + b"Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n" + answer.body
        )
        self._payload = StreamReader(self._connection, READ_AHEAD, loop=asyncio.get_running_loop())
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
        line = b"HTTP/1.1 %d %b\r\n" % (status, answer.reason) if answer.reason else STATUS_LINES[status]
        return b"%b%b%b\r\n" % (line, head, added)

    # What aiohttp calls

    def _cancel(self, error: BaseException) -> None:
        if not self._payload.is_eof() and self.status != 101:
            self._payload.set_exception(error)
        if self.on_gone:
            self.on_gone()

    def _finish(self) -> None:
        """aiohttp keeps this object, and its message, until the connection's next request."""
        self.on_gone = self.decorate = self._body = self._chunks = None
        if type(self._message) is Head:
            self._message.body = None

    async def prepare(self, request: object) -> None:
        """Everything has been written by now."""

    async def write_eof(self) -> None:
        """Everything has been written by now."""


def _head_size(message: Head | RawRequestMessage) -> int:
    return len(message.path) + sum(len(name) + len(value) + 4 for name, value in message.raw_headers)


def _too_large(limit: int) -> Problem:
    return Problem("request_too_large", f"The body is larger than {limit} bytes.")


class _Tunnel:
    """Stands where aiohttp would put its WebSocket parser."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader
        self.feed_eof = reader.feed_eof

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self._reader.feed_data(data)
        return False, b""
