"""One request on one connection, and the answer as it arrives."""

import asyncio
import re
from collections.abc import Callable
from typing import Protocol

import msgspec

from gateway.messages import REASONS, Answer, tokens
from gateway.scheduling import resolve

_CONTROLS = bytes([*range(9), *range(10, 32), 127])
_CONTROLS_AS_SPACES = bytes.maketrans(_CONTROLS, b" " * len(_CONTROLS))
_WRITABLE = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+: ")


class NotSent(Exception):
    """No byte left the gateway."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(detail or cause)
        self.cause = cause


class Lost(Exception):
    """The backend may have acted, and there is no whole answer."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


class Overdue(Lost):
    """The deadline has passed. The connection is still open, so the answer may yet come."""


class Carrier(Protocol):
    """What an exchange needs of its connection."""

    wake_at: Callable[[float], None]

    def resume_reading(self) -> None: ...
    def unsent_bytes(self) -> int: ...
    def abort(self) -> None: ...


class Exchange(msgspec.Struct, eq=False, gc=False):
    """Once it is complete it lets go of the connection, which may then carry somebody else's."""

    loop: asyncio.AbstractEventLoop
    request_head: bytes
    is_head: bool = False
    keep: bool = True
    """It may use a connection that others use too."""
    crowded: bool = False
    """Other requests are being sent too."""
    wants_upgrade: bool = False
    carrier: Carrier | None = None
    """None before the request is sent, and after the end."""
    uploading: bool = False
    complete: bool = False
    fully_sent: bool = True
    status: int = 0
    """0 until the head of the final answer is in."""
    reason: bytes = b""
    head: bytes = b""
    length: bytes | None = None
    """The backend's Content-Length."""
    lines: list[bytes] = []
    framing: dict[bytes, bytes] = {}
    chunks: list[bytes] = []
    size: int = 0
    """Bytes in `chunks`."""
    received: int = 0
    """Bytes from the socket, until the head is in."""
    wanted: int = 0
    failure: str = ""
    unsent: NotSent | None = None
    waiter: asyncio.Future[None] | None = None

    async def read(self, wanted: int, deadline: float) -> None:
        """Until the answer is complete, or its head and `wanted` bytes of body are here. Raises NotSent or Lost."""
        if not (self.complete or (self.status and self.size >= wanted)):
            if not self.failure:
                self.wanted = wanted
                self.waiter = waiter = self.loop.create_future()
                if self.carrier:
                    self.carrier.wake_at(deadline)
                    self.carrier.resume_reading()
                await waiter
            if not (self.complete or (self.status and self.size >= wanted)):
                if self.unsent:
                    raise NotSent(self.unsent.cause, str(self.unsent))
                if self.failure:
                    raise Lost(self.failure)
                self.fully_sent = bool(self.carrier and not self.carrier.unsent_bytes())
                raise Overdue("timeout")

    def give_up(self, error: NotSent) -> None:
        self.unsent, self.failure = error.with_traceback(None), error.cause
        self.wake()

    def take(self) -> bytes:
        data, self.chunks, self.size = b"".join(self.chunks), [], 0
        return data

    def answer(self) -> Answer:
        """With as much of the body as has not been taken."""
        return Answer(self.status, self.head, self.take(), self.reason)

    def abandon(self) -> None:
        """Does nothing once the exchange has ended."""
        if self.carrier:
            self.carrier.abort()
        elif not (self.complete or self.failure):  # it is still waiting for a connection
            self.failure = "abandoned"
            self.wake()

    def wake(self, alone: bool = False) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter:
            resolve(waiter, None, alone)

    def end_head(self, status: int) -> None:
        lines, framing = self.lines, self.framing
        connection = framing.get(b"connection")
        if connection and connection != b"keep-alive" and status != 101:
            named = tokens(connection)
            lines = [line for line in lines if line.partition(b":")[0].lower() not in named]
        lines.append(b"")
        head = b"\r\n".join(lines)
        # The effect has happened, so an odd header is mended, not refused: what is stored must be writable.
        if len(head.translate(None, _CONTROLS)) != len(head) - 2 * (len(lines) - 1):
            mended = (line.translate(_CONTROLS_AS_SPACES) for line in lines)
            head = b"".join(line + b"\r\n" for line in mended if _WRITABLE.match(line))
        reason = self.reason
        self.reason = b"" if reason == REASONS.get(status) else reason.translate(_CONTROLS_AS_SPACES)
        self.length = None if b"transfer-encoding" in framing else framing.get(b"content-length")
        self.status, self.head = status, head
