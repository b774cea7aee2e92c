"""One request on one connection, and the answer as it arrives."""

import asyncio
import re
from typing import Protocol

from gateway.messages import REASONS, Answer, tokens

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

    def wake_at(self, deadline: float) -> None: ...
    def resume_reading(self) -> None: ...
    def unsent_bytes(self) -> int: ...
    def abort(self) -> None: ...


class Exchange:
    """Once it is complete it lets go of the connection, which may then carry somebody else's."""

    __slots__ = (
        "carrier", "chunks", "complete", "failure", "framing", "fully_sent", "head", "is_head", "length", "lines",
        "reason", "received", "size", "status", "uploading", "waiter", "wanted", "wants_upgrade",
    )  # fmt: skip

    def __init__(self, carrier: Carrier, is_head: bool) -> None:
        self.carrier: Carrier | None = carrier
        self.is_head = is_head
        self.wants_upgrade = self.uploading = self.complete = False
        self.fully_sent = True
        self.status = 0
        """0 until the head of the final answer is in."""
        self.reason = self.head = b""
        self.length: bytes | None = None
        """The backend's Content-Length."""
        self.lines: list[bytes] = []
        self.framing: dict[bytes, bytes] = {}
        self.chunks: list[bytes] = []
        self.size = self.received = 0
        """Bytes in `chunks`, and bytes from the socket."""
        self.wanted = 0
        self.failure = ""
        self.waiter: asyncio.Future[None] | None = None

    async def read(self, wanted: int, deadline: float) -> None:
        """Until the answer is complete, or its head and `wanted` bytes of body are here. Raises Lost."""
        if not (self.complete or (self.status and self.size >= wanted)):
            if self.carrier:
                self.wanted = wanted
                self.waiter = waiter = asyncio.get_running_loop().create_future()
                self.carrier.wake_at(deadline)
                self.carrier.resume_reading()
                await waiter
            if not (self.complete or (self.status and self.size >= wanted)):
                if self.failure:
                    raise Lost(self.failure)
                self.fully_sent = bool(self.carrier and not self.carrier.unsent_bytes())
                raise Overdue("timeout")

    def take(self) -> bytes:
        chunks, self.chunks, self.size = self.chunks, [], 0
        return chunks[0] if len(chunks) == 1 else b"".join(chunks)

    def answer(self) -> Answer:
        """With as much of the body as has not been taken."""
        return Answer(self.status, self.head, self.take(), self.reason)

    def abandon(self) -> None:
        """Does nothing once the exchange has ended."""
        if self.carrier:
            self.carrier.abort()

    def wake(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter and not waiter.done():
            waiter.set_result(None)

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
