"""A connection to the backend: feeds what arrives to llhttp, and decides when it can be used again."""

import asyncio
import contextlib
import os
import select
import time
from collections.abc import Callable

import httptools

from gateway.messages import FRAMING
from gateway.scheduling import Alarm
from gateway.upstream.exchange import Exchange, NotSent

IDLE_SECONDS = 1.0
"""Well below the keep-alive of common servers, the shortest of which is gunicorn's 2 s."""
_LARGEST_HEAD = 1 << 20
_READ_AHEAD = 256 << 10
_ONE_WRITE = 64 << 10


class _Stop(Exception):
    """Raised through the parser when the rest of the bytes must not be read as an answer."""


class Connection(asyncio.Protocol):
    def __init__(self, on_idle: Callable[["Connection"], None], *, tls: bool) -> None:
        self._on_idle = on_idle
        self._tls = tls
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )
        self._exchange: Exchange | None = None
        self._closed = self._paused = self._reusable = self._tunnelling = False
        self._alarm = Alarm(self._on_deadline)
        self.wake_at: Callable[[float], None] = self._alarm.set
        self._drained: asyncio.Future[None] | None = None
        self._spare_socket: int | None = None
        self._transport: asyncio.Transport

    # What the pool and the proxy call

    def is_sound(self) -> bool:
        """An idle connection that is readable has been closed, or holds bytes that belong to nobody."""
        if not self._closed and time.monotonic() < self._alarm.deadline and not self._probe(0):
            return True
        self.abort()
        return False

    def send(self, exchange: Exchange, body: bytes, deadline: float) -> None:
        """Raises NotSent. Once this returns, the request counts as sent."""
        if self._closed:
            raise NotSent("refused", "the backend closed the connection before the request was sent")
        # The fence: a holder that was held up past its timeout must not send, as the key may have moved on.
        if time.monotonic() >= deadline:
            self.abort()
            raise NotSent("expired", "the route's timeout passed before the request could be sent")
        self._exchange, exchange.carrier, self._reusable = exchange, self, exchange.keep
        try:
            if len(body) < _ONE_WRITE:
                self._transport.write(exchange.request_head + body)
            else:
                self.expect_early_answer()
                self._transport.writelines((exchange.request_head, body))
        except (OSError, RuntimeError):
            self._fail("reset")
        else:
            self.wake_at(deadline)

    def expect_early_answer(self) -> None:
        """A backend may answer and close mid-upload. Writing then fails, and takes the socket with the answer in it."""
        if not self._tls and self._spare_socket is None and not self._closed:
            with contextlib.suppress(OSError):
                self._spare_socket = os.dup(self._transport.get_extra_info("socket").fileno())

    async def write(self, exchange: Exchange, data: bytes) -> bool:
        """More of the request, with back-pressure. False if the exchange no longer takes any."""
        if self._exchange is not exchange or self._transport.is_closing():
            return False
        self._transport.write(data)
        if self._drained:
            await asyncio.shield(self._drained)
        return True

    def resume_reading(self) -> None:
        if self._paused and not self._closed:
            self._paused = False
            self._transport.resume_reading()

    def unsent_bytes(self) -> int:
        return self._transport.get_write_buffer_size()

    def abort(self) -> None:
        self._fail("abandoned")

    # asyncio.Protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]
        poller = select.poll()
        poller.register(transport.get_extra_info("socket").fileno(), select.POLLIN)
        self._probe = poller.poll

    def data_received(self, data: bytes) -> None:
        exchange = self._exchange
        if exchange is None:
            return self.abort()  # read as an answer, these bytes would go to the next caller
        try:
            if self._tunnelling:
                self.on_body(data)
            else:
                self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._tunnelling = True
            self.on_body(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._reusable = False
            if not exchange.complete:
                return self._fail("malformed")
        if exchange.complete:
            return self._finish(exchange)
        if not exchange.status:
            exchange.received += len(data)
            return self._fail("malformed") if exchange.received > _LARGEST_HEAD else None
        if exchange.size >= exchange.wanted:
            exchange.wake()
            if exchange.size >= _READ_AHEAD and not self._paused and not self._closed:
                self._paused = True
                self._transport.pause_reading()
        return None

    def eof_received(self) -> None:
        exchange = self._exchange
        if exchange and exchange.status and (self._tunnelling or not _is_framed(exchange)):
            exchange.complete, self._reusable = True, False
            self._finish(exchange)
        else:
            self._fail("cut" if exchange and exchange.status else "closed")

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed = True
        with contextlib.suppress(OSError):
            while self._exchange and self._spare_socket is not None and (data := os.read(self._spare_socket, 1 << 16)):
                self.data_received(data)
        self._fail("cut" if self._exchange and self._exchange.status else "reset")

    def pause_writing(self) -> None:
        self._drained = self._drained or self._loop.create_future()

    def resume_writing(self) -> None:
        if self._drained:
            self._drained.set_result(None)
            self._drained = None

    # httptools

    def on_message_begin(self) -> None:
        if self._exchange is None or self._exchange.status:
            raise _Stop

    def on_status(self, reason: bytes) -> None:
        self._exchange.reason += reason  # type: ignore[union-attr]

    def on_header(self, name: bytes, value: bytes) -> None:
        exchange: Exchange = self._exchange  # type: ignore[assignment]
        if exchange.status:
            return  # a trailer
        if (lower := name.lower().rstrip()) not in FRAMING:
            exchange.lines.append(name + b": " + value)
        elif lower in exchange.framing:
            exchange.framing[lower] += b"," + value
        else:
            exchange.framing[lower] = value.strip()

    def on_headers_complete(self) -> None:
        exchange: Exchange = self._exchange  # type: ignore[assignment]
        status, framing = self._parser.get_status_code(), exchange.framing
        if status < 200 and not (status == 101 and exchange.wants_upgrade and self._parser.should_upgrade()):
            if status < 100 or status == 101:
                raise _Stop
            exchange.lines, exchange.framing, exchange.reason = [], {}, b""  # not the answer
            return
        if (coding := framing.get(b"transfer-encoding")) is not None:
            if coding.lower() != b"chunked" or b"content-length" in framing:
                self._reusable = False
            if coding.lower() not in (b"chunked", b"identity"):
                raise _Stop  # we could not pass the coding on
        exchange.end_head(status)
        if not self._parser.should_keep_alive():
            self._reusable = False
        # These have no body whatever their headers say, but a careless backend may still send one.
        if exchange.is_head or (status in (204, 304) and (coding or exchange.length not in (None, b"0"))):
            exchange.complete = True
            raise _Stop

    def on_body(self, data: bytes) -> None:
        exchange: Exchange = self._exchange  # type: ignore[assignment]
        if exchange.status and data:
            exchange.chunks.append(data)
            exchange.size += len(data)

    def on_message_complete(self) -> None:
        exchange: Exchange = self._exchange  # type: ignore[assignment]
        exchange.complete = exchange.status >= 200

    # Endings

    def _finish(self, exchange: Exchange) -> None:
        self._exchange = exchange.carrier = None
        exchange.wake(not exchange.crowded)
        if self._reusable and not (exchange.uploading or self._closed or self.unsent_bytes()):
            if self._spare_socket is not None:
                self._close_spare_socket()
            if self._paused:
                self.resume_reading()
            self.wake_at(time.monotonic() + IDLE_SECONDS)
            self._on_idle(self)
        else:
            self.abort()

    def _fail(self, cause: str) -> None:
        if exchange := self._exchange:
            exchange.failure, exchange.carrier, self._exchange = cause, None, None
            # A closed transport has dropped its buffer, so only a request that went in one write is known to have left.
            exchange.fully_sent = not exchange.uploading and self._spare_socket is None and not self._drained
            exchange.wake()
        self._close_spare_socket()
        self.resume_writing()
        self._alarm.cancel()
        if not self._closed:
            self._closed = True
            self._transport.abort()

    def _close_spare_socket(self) -> None:
        if self._spare_socket is not None:
            os.close(self._spare_socket)
            self._spare_socket = None

    def _on_deadline(self) -> None:
        if self._exchange:
            self._exchange.wake()
        else:
            self.abort()


def _is_framed(exchange: Exchange) -> bool:
    return exchange.length is not None or exchange.framing.get(b"transfer-encoding", b"").lower() == b"chunked"
