"""Who is calling, and the simplest way to tell: a header or a cookie."""

import ipaddress
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Protocol

import msgspec

from gateway.config.callers import Method
from gateway.identity.binding import Item, named
from gateway.identity.names import MINTED, Kind, classify
from gateway.messages import REPEAT, Request, cookie
from gateway.problems import Problem


class Absent(Problem):
    """There is no key or no caller. A route with `required: false` does not refuse such a request."""


class Who(msgspec.Struct, frozen=True, gc=False):
    name: bytes
    accounts: tuple[Item, ...] = ()
    """The tenant and similar values from a token or from `ask`. A name may be unique only within its tenant."""


NOBODY = Who(b"")


class Finder(Protocol):
    """One way to tell who is calling."""

    async def find(self, request: Request) -> Who:
        """Raises Problem."""


class NamedCaller:
    """A caller named by a header or a cookie. It is verified only if a trusted proxy set the header."""

    def __init__(self, rule: Method, proxies: Sequence[ipaddress.IPv4Network | ipaddress.IPv6Network]) -> None:
        self._header = (rule.header or "").lower().encode()
        self._cookie = (rule.cookie or "").encode()
        self._place = f"the {rule.header} header" if rule.header else f"the cookie {rule.cookie}"
        self._trusted = rule.trusted
        self._proxies = proxies
        self._is_proxy = lru_cache(1024)(self._check_proxy)

    async def find(self, request: Request) -> Who:
        name = request.fields.get(self._header, b"") if self._header else cookie(request, self._cookie)
        if not name:
            raise Absent("caller_unverified", f"This route identifies callers by {self._place}, which is missing.")
        if self._header and REPEAT in name:
            raise Problem("caller_unverified", f"The request repeats {self._place}.")
        if not self._trusted:
            return Who(shared_if_unstable(name))
        if not self._is_proxy(request.peer):
            cause = f"{request.peer} is not in trusted_proxies"
            raise Problem("caller_unverified", "The request did not come through a trusted proxy.", cause=cause)
        return Who(name)

    def _check_proxy(self, peer: str) -> bool:
        try:
            address = ipaddress.ip_address(peer)
        except ValueError:
            return False
        return any((getattr(address, "ipv4_mapped", None) or address) in network for network in self._proxies)


def shared_if_unstable(name: bytes) -> bytes:
    return b"" if MINTED.search(name) else name


def accounts_in(document: object) -> tuple[Item, ...]:
    """`document` is a token's claims, or the answer to `ask`."""
    members = document.items() if isinstance(document, Mapping) else ()
    found = [
        (named(Kind.ACCOUNT, "claim", name.encode()), str(value).encode("utf-8", "surrogatepass"))
        for name, value in members
        if type(value) in (str, int) and name.isascii() and classify("claim", name) is Kind.ACCOUNT
    ]
    return tuple(sorted(found))
