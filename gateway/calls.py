"""The gateway's own calls to other services. Requests from clients never go this way."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from gateway.messages import Answer, Header

if TYPE_CHECKING:
    import aiohttp


class CallFailed(Exception):
    """Its message never quotes the URL, which may hold a token."""


async def call(
    method: str,
    url: str,
    *,
    seconds: float,
    largest: int,
    headers: Sequence[Header] = (),
    body: bytes | None = None,
    follows: bool = False,
    reuse: bool = False,
) -> Answer:
    """`url` is sent as it is written. A redirect is followed only if `follows`. The answer's body is not decoded.

    With `reuse`, the connection stays open for later calls, until `hang_up`.
    """
    import aiohttp  # slow to import, and most commands never call

    named = [(name.decode("latin-1"), value.decode("utf-8", "replace")) for name, value in headers]
    try:
        target = URL(url, encoded=True)
        async with (
            # Each call has a session of its own, so a cookie that is set for one caller never goes out for another.
            aiohttp.ClientSession(
                connector=_kept_connections() if reuse else None,
                connector_owner=not reuse,
                timeout=aiohttp.ClientTimeout(total=seconds),
                auto_decompress=False,
            ) as session,
            session.request(
                method, target, headers=named, data=body, allow_redirects=follows, proxy=_proxy_for(target.origin())
            ) as reply,
        ):
            received = bytearray()
            async for chunk in reply.content.iter_any():
                received += chunk
                if len(received) > largest:
                    raise CallFailed(f"the answer is over {largest} bytes")
            head = b"".join(b"%b: %b\r\n" % header for header in reply.raw_headers)
            return Answer(reply.status, head, bytes(received))
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise CallFailed(type(error).__name__) from None


async def hang_up() -> None:
    """Closes the connections that `reuse` has kept. Call it before the event loop ends."""
    if _kept_connections.cache_info().currsize:
        await _kept_connections().close()
        _kept_connections.cache_clear()


@cache
def _kept_connections() -> "aiohttp.TCPConnector":
    import aiohttp

    class QuietConnector(aiohttp.TCPConnector):
        async def connect(self, *arguments: Any, **options: Any) -> aiohttp.connector.Connection:
            """aiohttp would take a stray answer on an idle connection for the answer to the next caller's question."""
            while True:
                connection = await super().connect(*arguments, **options)
                if connection.protocol is not None and not connection.protocol.should_close:
                    return connection
                connection.close()

    return QuietConnector(limit=0)  # `limits.in_flight` is the limit


@lru_cache(256)
def _proxy_for(origin: URL) -> str | None:
    """HTTPS_PROXY and NO_PROXY. Plain http never goes to a proxy, which could read the credentials in it."""
    proxy = getproxies().get("https") if origin.scheme == "https" else None
    if not proxy or proxy_bypass(origin.host_port_subcomponent or ""):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
