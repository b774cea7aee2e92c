"""Makes a key for a request that has none, from its fingerprint and everything that identifies its caller."""

import re
from hashlib import sha256

import msgspec

from gateway.identity.binding import Item, has_secret
from gateway.identity.keys import Found
from gateway.identity.methods import Space
from gateway.identity.names import Kind
from gateway.messages import REPEAT, Request

# A request with a key may change these headers. Without a key, different values mean different operations.
_NAMES_THE_CALL = re.compile(rb"idempoten|^amz-sdk-invocation-id$|^paypal-request-id$")
# Where a proxy in front reports the client's address. The first one that the request has is used, because the later
# ones may hold the address of another proxy, which can change between attempts.
_ADDRESS_HEADERS = (b"x-forwarded-for", b"forwarded", b"true-client-ip", b"x-client-ip", b"client-ip", b"x-real-ip")
_FORWARDED_FOR = re.compile(rb'(?i)(?:^|;)[ \t]*for="?([^";]*)')  # RFC 7239 section 5.2


def name_without_key(request: Request, fingerprint: bytes, items: list[Item], space: Space) -> Found:
    fields = request.fields
    # A verified caller is in the record's id, and its secrets may be refreshed between attempts.
    named = [(name.label, name.sent, value) for name, value in items if not space.verified or name.kind != Kind.SECRET]
    calls = sorted((name, value) for name, value in fields.items() if _NAMES_THE_CALL.search(name))
    address = b""
    if not (space.verified or has_secret(items) or space.names.route.credential == ()):
        # Two visitors without a credential must not get each other's response, and only the address separates them.
        address = _without_port(_client_address(request))
    return Found("keyless:" + sha256(msgspec.msgpack.encode([fingerprint, named, calls, address])).hexdigest()[:32])


def _client_address(request: Request) -> bytes:
    for name in _ADDRESS_HEADERS:
        first = request.fields.get(name, b"").replace(REPEAT, b",").partition(b",")[0]
        if address := (b"".join(_FORWARDED_FOR.findall(first)) if name == b"forwarded" else first).strip():
            return address
    return request.peer.encode()


def _without_port(address: bytes) -> bytes:
    """Azure's proxies add the port, which is new for each connection."""
    return address.rpartition(b":")[0] if address.count(b":") == 1 or b"]:" in address else address
