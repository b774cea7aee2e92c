"""The socket of a connection that redis-py has opened and logged in, read straight by hiredis.

redis-py's streams and timeouts cost more on each round trip than the rest of a batch does.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import hiredis
from redis import exceptions
from redis.asyncio import Connection

from gateway.scheduling import Alarm


class Wire(asyncio.Protocol):
    """One call at a time, which ends in its callback or in `on_failure`. After a failure the wire is closed."""

    def __init__(self, connection: Connection, on_failure: Callable[[Exception], None]) -> None:
        self.is_open = True
        self._on_failure = on_failure
        self._reader = hiredis.Reader(exceptions.InvalidResponse, connection._parser.parse_error)
        self._alarm = Alarm(self._on_deadline)
        self._then: Callable[[list[Any]], None] | None = None
        self._replies: list[Any] = []
        self._expected = 0
        assert connection._writer
        self._transport: asyncio.Transport = connection._writer.transport  # type: ignore[assignment]
        self._transport.set_protocol(self)

    def call(self, commands: bytes, count: int, deadline: float, then: Callable[[list[Any]], None]) -> None:
        """`then` gets a reply for each of the `count` commands. An error from Redis is a reply too."""
        self._then = then
        if self._transport.is_closing():
            return self.connection_lost(None)
        self._transport.write(commands)
        self._expected = count
        return self._alarm.set(deadline)

    def close(self) -> None:
        self.is_open, self._then = False, None
        self._alarm.cancel()
        self._transport.abort()

    def data_received(self, data: bytes) -> None:
        then, replies = self._then, self._replies
        if then is None:
            return self.close()  # it would be taken for the next call's reply
        try:
            self._reader.feed(data)
            while (reply := self._reader.gets()) is not False:
                replies.append(reply)
            if len(replies) > self._expected:
                raise exceptions.InvalidResponse("more replies than commands")
            if len(replies) == self._expected:
                self._then, self._replies = None, []
                then(replies)
        except Exception as error:
            self.close()
            self._on_failure(error)
        return None

    def connection_lost(self, exc: Exception | None) -> None:
        was_calling = self._then is not None
        self.close()
        if was_calling:
            self._on_failure(exceptions.ConnectionError(str(exc or "Connection closed by server.")))

    def _on_deadline(self) -> None:
        if self._then:
            self.close()
            self._on_failure(TimeoutError())
