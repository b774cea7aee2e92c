"""Just enough HTTP for the campaign's clients and backend to be much cheaper than the gateway."""

import asyncio
from typing import NamedTuple

import httptools


class Messages(asyncio.Protocol):
    """Collects the headers and the body of one message at a time."""

    def __init__(self, parser: type) -> None:
        self.parser = parser(self)
        self.transport: asyncio.Transport
        self.on_message_begin()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_message_begin(self) -> None:
        self.headers: list[tuple[bytes, bytes]] = []
        self.body = b""

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_body(self, data: bytes) -> None:
        self.body += data


class Response(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


class _Connection(Messages):
    def __init__(self) -> None:
        super().__init__(httptools.HttpResponseParser)
        self.result: asyncio.Future[Response | None] | None = None

    def on_message_complete(self) -> None:
        if not self.parser.should_keep_alive():
            self.transport.close()
        self._finish(Response(self.parser.get_status_code(), self.headers, self.body))

    def connection_lost(self, error: Exception | None) -> None:
        self._finish(None)

    def _finish(self, response: Response | None) -> None:
        if self.result and not self.result.done():
            self.result.set_result(response)


class Pool:
    """Kept-alive connections to a loopback port. It never resends."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[_Connection] = []

    async def exchange(self, request: bytes, patience: float) -> Response | str:
        """The response, or why there is none."""
        loop, connection = asyncio.get_running_loop(), None
        try:
            async with asyncio.timeout(patience):
                while self._idle and not connection:
                    connection = None if (candidate := self._idle.pop()).transport.is_closing() else candidate
                connection = connection or (await loop.create_connection(_Connection, "127.0.0.1", self._port))[1]
                if connection.transport.is_closing():
                    return "not_connected"
                connection.result = loop.create_future()
                connection.transport.write(request)
                response = await connection.result
        except OSError:  # TimeoutError is one
            if not connection:
                return "not_connected"
            connection.transport.abort()
            return "timed_out"
        self._idle.append(connection)
        return response or "connection_lost"

    def close(self) -> None:
        while self._idle:
            self._idle.pop().transport.abort()
