"""How redis-py logs in, and which certificates it accepts."""

import os
import ssl
from typing import Any
from urllib.parse import unquote, urlsplit

from redis.asyncio import Connection, SSLConnection
from redis.asyncio.connection import RedisSSLContext
from redis.credentials import CredentialProvider

from gateway.config.store import Password, StoreSettings


def login(username: str | None, password: Password | None) -> CredentialProvider | None:
    return _Login(username, password) if username or password else None


def options(settings: StoreSettings) -> dict[str, Any]:
    """For a connection to a data server."""
    url = urlsplit(settings.url.get_secret_value())
    password = settings.password or (Password(unquote(url.password)) if url.password else None)
    tls = {"connection_class": _TlsConnection, "tls": _Tls(settings)} if url.scheme == "rediss" else {}
    return {
        "connection_class": Connection,
        "db": int(url.path.strip("/") or 0),
        "credential_provider": login(unquote(url.username or ""), password),
        **tls,
    }


def advice(error: str) -> str:
    """What to do about an error in connecting."""
    if "mismatch, certificate is not valid for" in error:
        return "Set `store.server_name` to a name in the certificate, such as the host in the provider's URL."
    if "certificate verify failed" in error or _NOT_PINNED in error:
        return "Put the provider's CA in `store.ca`, or the server's own certificate in `store.pinned_cert`."
    return "Check `store`, the password and ACL, and that Redis is up."


class _Login(CredentialProvider):
    """redis-py asks for each new connection, so a password file may be rewritten at any time."""

    def __init__(self, username: str | None, password: Password | None) -> None:
        self._username, self._password = username, password

    async def get_credentials_async(self) -> tuple[str] | tuple[str, str]:
        password = self._password.current() if self._password else ""
        return (self._username, password) if self._username else (password,)


class _TlsConnection(SSLConnection):
    def __init__(self, tls: RedisSSLContext, **options: Any) -> None:
        super().__init__(**options)
        self.ssl_context = tls


class _Tls(RedisSSLContext):
    """redis-py's own context would trust the system's CAs as well as `store.ca`."""

    def __init__(self, settings: StoreSettings) -> None:
        super().__init__()
        self._settings = settings
        self._files_as_loaded: list[int] = []

    def get(self) -> ssl.SSLContext:
        settings = self._settings
        files = [os.stat(path).st_mtime_ns for path in (settings.ca, settings.pinned_cert, settings.cert) if path]
        if not self.context or files != self._files_as_loaded:
            self.context, self._files_as_loaded = _context(settings), files
        return self.context


def _context(settings: StoreSettings) -> ssl.SSLContext:
    # Not create_default_context(): from Python 3.13 on it refuses Memorystore's certificates for a missing extension.
    context = _Context(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.server_name = settings.server_name
    if trusted := settings.pinned_cert or settings.ca:
        context.load_verify_locations(trusted)
    else:
        context.load_default_certs()
    if settings.pinned_cert:
        context.check_hostname, context.sslobject_class = False, _PinnedSession
        context.pinned = settings.pinned_certificates()
    if settings.cert:
        context.load_cert_chain(settings.cert, settings.key, password="")
    return context


class _Context(ssl.SSLContext):
    server_name: str | None
    pinned: list[bytes]

    def wrap_bio(
        self,
        incoming: ssl.MemoryBIO,
        outgoing: ssl.MemoryBIO,
        server_side: bool = False,
        server_hostname: str | bytes | None = None,
        session: ssl.SSLSession | None = None,
    ) -> ssl.SSLObject:
        return super().wrap_bio(incoming, outgoing, server_side, self.server_name or server_hostname, session)


_NOT_PINNED = "the server's certificate is not in the pinned file"


class _PinnedSession(ssl.SSLObject):
    """Accepts only a pinned certificate itself. No name is checked, so one that it has signed is not enough."""

    def do_handshake(self) -> None:
        super().do_handshake()
        assert isinstance(self.context, _Context)
        if self.getpeercert(binary_form=True) not in self.context.pinned:
            raise ssl.SSLCertVerificationError(1, _NOT_PINNED)
