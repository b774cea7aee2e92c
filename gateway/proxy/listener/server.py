"""Connections from clients: accepting them, and the limits that apply before there is a request."""

import asyncio
import socket
import ssl
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web
from aiohttp.http import RawRequestMessage
from aiohttp.http_exceptions import LineTooLong
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader
from aiohttp.web_protocol import RequestHandler

from gateway.problems import Problem
from gateway.proxy.capacity import CROWD, Capacity
from gateway.proxy.listener.client import BODY_FAULTS, READ_AHEAD, STATUS_LINES, Client, Head
from gateway.scheduling import Burst, resolve
from gateway.telemetry import log

_MOST_HEADERS = 200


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


class Connection(RequestHandler):
    __slots__ = (
        "_deferred",
        "_head_bytes",
        "_in_body",
        "_listener",
        "_payload",
        "_was_paused",
        "capacity",
        "had_large_read",
        "peer",
        "scheme",
    )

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
            read_bufsize=READ_AHEAD,
        )
        self._listener = listener
        self._deferred = b""
        self._head_bytes = 0
        self._payload: StreamReader = EMPTY_PAYLOAD
        self.had_large_read = self._was_paused = self._in_body = False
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
        before, waiter = self._request_count, None
        if self.capacity.guarded + self.capacity.passed < CROWD:
            waiter, self._waiter = self._waiter, None  # aiohttp would wake it only in the next turn of the loop
        try:
            super().data_received(data)
        finally:
            self._waiter = waiter or self._waiter
        if self._head_bytes + len(data) > self.capacity.largest_head:
            self.had_large_read = True
        if self._request_count == before:
            self._count_head(len(data))
        else:
            self._head_bytes = 0
            message, self._payload = self._messages[-1]
            if type(message) is RawRequestMessage:
                self._slim_down(message)
            else:
                self._fail_readers()
            if waiter:
                resolve(waiter, None, alone=True)
        self._in_body = not self._payload.is_eof()

    def _slim_down(self, message: RawRequestMessage) -> None:
        """The last of the queue, which is the only one unless the client pipelines."""
        body = self.take_body(self._payload) if not self._was_paused else None
        if body is not None:
            self._payload = EMPTY_PAYLOAD
        flags = message.should_close, message.chunked, message.upgrade
        head = Head(message.method, message.path, message.raw_headers, message.version, *flags, body)
        self._messages[-1] = head, self._payload  # type: ignore[assignment]

    def _count_head(self, size: int) -> None:
        """aiohttp limits each header line, but not their sum."""
        if not (self._in_body or self._upgraded):
            self._head_bytes += size
            if self._head_bytes > self.capacity.largest_head and not self._close:
                if self._current_request or self._messages:
                    self.close()  # pipelined: the running request is answered, and nothing more is read
                else:
                    self._turn_away(self.headers_too_large())

    def _fail_readers(self) -> None:
        """aiohttp leaves the reader of a malformed body waiting."""
        unfinished = [payload for _, payload in self._messages]
        for payload in [*unfinished, *([self._current_request._payload] if self._current_request else [])]:
            if not payload.is_eof():
                payload.set_exception(web.RequestPayloadError())

    async def _handle_request(self, request: Any, start_time: float | None, request_handler: Any) -> tuple[Any, bool]:
        """aiohttp's own goes on to send a response, and ours has been sent. It is still needed for its odd cases."""
        if request_handler is not self._listener.server.request_handler:
            return await super()._handle_request(request, start_time, request_handler)
        self._current_request = request
        try:
            response = await request_handler(request)
        finally:
            self._current_request = None
            request._finish()
        if self._upgraded:  # a declined upgrade, after which it must parse again
            return await self.finish_response(request, response, start_time)
        return response, False

    def pause_reading(self) -> None:
        self._was_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp runs its parser again after each read of a body, in case it was paused. Most never are."""
        if self._was_paused:
            super().resume_reading(resume_parser)

    def take_body(self, payload: StreamReader) -> bytes | None:
        """None unless all of it is here. Only a reader that has been paused needs the bookkeeping of aiohttp."""
        if payload is EMPTY_PAYLOAD:
            return b""
        if not payload._eof:
            return None
        if self._was_paused:
            return payload.read_nowait()
        body = b"".join(payload._buffer)
        payload._buffer.clear()
        return body

    def write(self, data: bytes = b"") -> None:
        """After whatever was waiting for a burst. Does nothing if the client has gone."""
        data, self._deferred = self._deferred + data, b""
        if data and self.transport is not None and not self.transport.is_closing():
            self.transport.write(data)

    def write_each(self, *pieces: bytes) -> None:
        for piece in pieces:
            self.write(piece)

    def write_last(self, data: bytes, keep_alive: bool) -> None:
        """The end of an answer. It can wait for a burst unless the connection is about to close."""
        if keep_alive and self.capacity.guarded + self.capacity.passed > CROWD and not (self._messages or self._close):
            self._deferred += data
            self._listener.burst.add(self)
        else:
            self.write(data)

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

    def log_exception(self, *arguments: Any, **options: Any) -> None:
        if not isinstance(options.get("exc_info"), BODY_FAULTS):  # the client's fault, met while discarding its body
            super().log_exception(*arguments, **options)

    def headers_too_large(self) -> Problem:
        reason = f"The headers are over {self.capacity.largest_head} bytes or {_MOST_HEADERS} lines."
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
            head = STATUS_LINES[answer.status] + answer.head + b"Content-Length: %d\r\n" % len(answer.body)
            self.write(head + b"Connection: close\r\n\r\n" + answer.body)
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
        self.burst = Burst(Connection.write)
        self._accepting: asyncio.Server | None = None

    async def start(self, listening: socket.socket, tls: ssl.SSLContext | None) -> None:
        loop = asyncio.get_running_loop()
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # or a client that never reads its last answer keeps its connection
            seconds = max(self.capacity.limits.stream_idle, self.capacity.limits.client_timeout)
            listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, min(int(seconds * 1000), 2**31 - 1))
        self._accepting = await loop.create_server(lambda: Connection(self), sock=listening, ssl=tls, backlog=4096)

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
