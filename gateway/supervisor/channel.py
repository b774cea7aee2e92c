"""How the supervisor and a worker talk. Neither blocks when the other hangs."""

import asyncio
import contextlib
import pickle
import socket
from dataclasses import dataclass

from gateway.config import Config
from gateway.telemetry.instruments import Changes


@dataclass(frozen=True)
class Pulse:
    """A heartbeat. A worker sends it regularly from its event loop, once it is serving."""

    metrics: Changes
    is_draining: bool
    is_drained: bool


@dataclass(frozen=True)
class CannotStart:
    reason: str


Message = Config | Pulse | CannotStart


class Channel:
    """One end of a socket pair that only these two processes hold."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, end: socket.socket) -> "Channel":
        return cls(*await asyncio.open_unix_connection(sock=end))

    async def send(self, message: Message) -> None:
        """Does nothing if the other process has exited."""
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(4) + data)
            with contextlib.suppress(OSError):
                await self._writer.drain()

    async def receive(self) -> Message | None:
        """Returns None if the other process has exited."""
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            message: Message = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, OSError):
            return None
        return message

    def close(self) -> None:
        self._writer.close()
