"""One backend: its idle connections, and the head of a request to it."""

import asyncio
import os
import ssl
import time
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from gateway.config.values import Address, Origin
from gateway.messages import REPEAT, Answer, Header, Request, make_request
from gateway.scheduling import Burst
from gateway.upstream.connection import Connection
from gateway.upstream.exchange import Exchange, Lost, NotSent

_CONNECT_SECONDS = 5
_MOST_IDLE = 8192
_LARGEST_FETCHED = 10 << 20


class Upstream:
    def __init__(self, origin: Origin, ca: Path | None = None) -> None:
        self.origin = origin
        self._tls = ssl.create_default_context(cafile=ca) if origin.scheme == "https" else None
        self._authority = b"localhost" if origin.scheme == "unix" else str(Address(origin.host, origin.port)).encode()
        self._idle: deque[Connection] = deque(maxlen=_MOST_IDLE)  # one that drops out is closed by its own timer
        self._burst = Burst(self.send)
        self._connecting: set[asyncio.Task[None]] = set()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    def prepare(self, request: Request, added: bytes, keep: bool = True, crowded: bool = False) -> Exchange:
        """Sends nothing yet."""
        # NTLM and Negotiate sign in the connection, so whoever used it next would act as this caller.
        keep = keep and request.fields.get(b"authorization", b"")[:4].lower() not in (b"ntlm", b"nego")
        return Exchange(self._loop, self._head(request, added), request.method == "HEAD", keep, crowded)

    def send(self, exchange: Exchange, body: bytes, deadline: float, in_burst: bool = False) -> None:
        """Reading the exchange tells whether it was sent. Nothing comes between the probe, the fence and the write."""
        if exchange.failure:
            return
        try:
            if exchange.crowded and not in_burst:
                self._burst.add(exchange, body, deadline, True)
            elif exchange.keep and (connection := self.idle_connection()):
                connection.send(exchange, body, deadline)
            else:
                task = asyncio.create_task(self._connect_and_send(exchange, body, deadline))
                self._connecting.add(task)
                task.add_done_callback(self._connecting.discard)
        except NotSent as error:
            exchange.give_up(error)
        except Exception:
            exchange.abandon()  # its reader must not wait for ever
            raise

    async def stream(self, exchange: Exchange, deadline: float) -> Connection:
        """Sends the head of a request whose body is yet to be written. Raises NotSent."""
        connection = (exchange.keep and self.idle_connection()) or await self.connect(deadline)
        connection.send(exchange, b"", deadline)
        return connection

    async def _connect_and_send(self, exchange: Exchange, body: bytes, deadline: float) -> None:
        try:
            connection = await self.connect(deadline)
            if exchange.failure:
                connection.abort()
            else:
                connection.send(exchange, body, deadline)
        except NotSent as error:
            exchange.give_up(error)
        finally:
            if not exchange.carrier:  # whatever went wrong, its reader must not wait for ever
                exchange.abandon()

    def idle_connection(self) -> Connection | None:
        """To be used at once: the probe is only good for this turn of the event loop."""
        while self._idle:
            if (connection := self._idle.pop()).is_sound():
                return connection
        return None

    async def connect(self, deadline: float) -> Connection:
        """Raises NotSent."""
        loop, origin = self._loop, self.origin
        while self._idle and not self._idle[0].is_sound():
            self._idle.popleft()
        connection = Connection(self._idle.append, tls=bool(self._tls))
        try:
            async with asyncio.timeout(min(_CONNECT_SECONDS, deadline - time.monotonic())):
                if origin.scheme == "unix":
                    await loop.create_unix_connection(lambda: connection, origin.host)
                else:
                    await loop.create_connection(lambda: connection, origin.host, origin.port, ssl=self._tls)
        except ssl.SSLError as error:
            raise NotSent("tls", f"TLS to {origin} failed: {getattr(error, 'verify_message', error.reason)}") from None
        except TimeoutError:
            raise NotSent("connect_timeout", f"{origin} did not accept a connection in time") from None
        except (OSError, ValueError, RuntimeError) as error:
            code = getattr(error, "errno", None)
            reason = os.strerror(code) if code and code > 0 else error
            raise NotSent("refused", f"cannot connect to {origin}: {reason}") from None
        return connection

    def _head(self, request: Request, added: bytes) -> bytes:
        """The request line and headers as they came, then X-Forwarded-* and `added`."""
        fields, headers = request.fields, request.headers
        if (host := fields.get(b"host")) is None:
            added += b"Host: %b\r\n" % self._authority
        if peer := request.peer.encode():
            if (earlier := fields.get(b"x-forwarded-for")) is not None:
                headers = [header for header in headers if header[0].lower() != b"x-forwarded-for"]
                peer = earlier.replace(REPEAT, b", ") + b", " + peer
            added += b"X-Forwarded-For: %b\r\n" % peer
            # What a proxy in front has said of the public URL stands, as it did before the gateway came between.
            if b"x-forwarded-proto" not in fields:
                added += b"X-Forwarded-Proto: %b\r\n" % request.scheme
            if host and b"x-forwarded-host" not in fields:
                added += b"X-Forwarded-Host: %b\r\n" % host
        line = f"{request.method} {request.target} HTTP/1.1".encode("utf-8", "surrogateescape")
        return b"\r\n".join([line, *map(b": ".join, headers), added + b"\r\n"])

    async def get(
        self, target: str, headers: Sequence[Header], seconds: float, peer: str = "", scheme: bytes = b"http"
    ) -> Answer:
        """A question of the gateway's own. Raises NotSent or Lost."""
        deadline = time.monotonic() + seconds
        exchange = self.prepare(make_request("GET", target, headers, peer, scheme), b"")
        self.send(exchange, b"", deadline)
        try:
            await exchange.read(_LARGEST_FETCHED, deadline)
            if not exchange.complete:
                raise Lost("too_large")
            return exchange.answer()
        finally:
            exchange.abandon()
