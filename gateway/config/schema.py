"""The settings of the gateway as a whole."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, ValidationInfo, model_validator

from gateway.config.route import Inherited, Route
from gateway.config.values import (
    AnyCase,
    Count,
    Duration,
    EncryptionKey,
    File,
    Listen,
    Many,
    Network,
    PositiveDuration,
    Secret,
    Section,
    Shorthand,
    Size,
    Text,
    WebUrl,
    setting,
    split_url,
)

SQLITE = "sqlite:///"


def _store_url(secret: SecretStr, info: ValidationInfo) -> SecretStr:
    text = secret.get_secret_value().strip()
    if text.lower().startswith(SQLITE) and (name := text[len(SQLITE) :]):
        if name.startswith(":memory:"):
            raise ValueError("records must outlive the process; name a file")
        return SecretStr(f"{SQLITE}{info.context.base / os.path.expanduser(name)}")  # type: ignore[union-attr]
    url = split_url(text, "redis", "rediss")
    if url and re.fullmatch(r"/?[0-9]*", url.path) and not (url.query or url.fragment):
        return SecretStr(text)
    raise ValueError(
        "expected sqlite:///FILE or redis[s]://[USER:PASSWORD@]HOST[:PORT][/DB], with no query; "
        "percent-encode the password, or give it as `store.password`"
    )


def _namespace(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,64}", text):
        raise ValueError("use 1 to 64 letters, digits, dots, dashes and underscores")
    return text


def _workers(value: object) -> object:
    if str(value).lower() == "auto":
        return "auto"
    if not re.fullmatch("[0-9]{1,3}", str(value)) or not 1 <= int(str(value)) <= 256:
        raise ValueError("expected a number from 1 to 256, or auto")
    return int(str(value))


class Sentinel(Section):
    master: Text = setting(..., "The primary's name. `url` and `nodes` then name Sentinels.")
    username: Text | None = setting(None, "The Sentinels' own ACL user.")
    password: Secret | None = setting(None, "The Sentinels' own password.")


class Store(Section):
    url: Annotated[Secret, AfterValidator(_store_url)] = setting(
        "sqlite:///idemgw.db",
        "`sqlite:///FILE` (beside the config file), `redis://` or `rediss://`. Cluster is detected.",
    )
    password: Secret | None = setting(None, "The Redis password, in place of one in `url`.")
    nodes: Many[Listen] = setting([], "More Sentinels or Cluster nodes to ask when the one in `url` is down.")
    sentinel: Annotated[Sentinel, Shorthand("master")] | None = setting(None, "Find the primary through Sentinel.")
    ca: File | None = setting(None, "CA certificates for `rediss://`, in place of the system's.")
    cert: File | None = setting(None, "A client certificate for `rediss://`.")
    key: File | None = setting(None, "Its private key.")
    timeout: PositiveDuration = setting("2s", "How long one store call may take.")
    replica_acks: Annotated[int, Field(ge=0)] | None = setting(
        None, "Replicas that must hold a claim before it is forwarded. Default: all that the primary had."
    )
    replica_grace: Duration = setting(
        "15s", "How long new keys are refused after one of several replicas is lost. It must outlast a failover."
    )
    quarantine: Duration = setting("1m", "How long new keys are refused after Redis is found to have lost records.")
    encryption_keys: Many[EncryptionKey] = setting([], "Encrypt records. The first key writes; all read.")
    require_encryption: bool = setting(False, "Refuse records that were written without encryption.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.require_encryption and not self.encryption_keys:
            raise ValueError("`require_encryption` needs `encryption_keys`")
        if (self.ca or self.cert) and not self.url.get_secret_value().lower().startswith("rediss:"):
            raise ValueError("`ca` and `cert` need a rediss:// URL")
        if self.sqlite_path and (self.sentinel or self.nodes or self.password or self.replica_acks):
            raise ValueError("`sentinel`, `nodes`, `password` and `replica_acks` need a Redis `url`")
        return self

    @property
    def sqlite_path(self) -> Path | None:
        url = self.url.get_secret_value()
        return Path(url[len(SQLITE) :]) if url.startswith(SQLITE) else None

    @property
    def location(self) -> str:
        """The store's address, fit to be shown."""
        if self.sqlite_path:
            return f"{SQLITE}{self.sqlite_path}"
        url = urlsplit(self.url.get_secret_value())
        place = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
        return f"{place} (Sentinel, {self.sentinel.master})" if self.sentinel else place


class Admin(Section):
    listen: Listen = setting(
        "127.0.0.1:8081", "Serves `/healthz`, `/readyz` and `/metrics` to anyone who can reach it."
    )
    token: Secret | None = setting(None, "Switches on the records API and the console.")


class Tls(Section):
    cert: File = setting(..., "The certificate chain, PEM.")
    key: File = setting(..., "Its private key, PEM.")


class Log(Section):
    format: Annotated[Literal["auto", "json", "text"], AnyCase] = setting("auto", "`auto` is text on a terminal.")
    requests: bool = setting(True, "Write a line for each guarded request.")
    claims: bool = setting(False, "Write a line at each claim too, to rebuild from if the store is lost.")


class Tracing(Section):
    endpoint: WebUrl = setting(..., "An OTLP/HTTP traces URL. Needs the `otel` extra.")


class Limits(Section):
    """Each applies to one worker."""

    connections: Count = setting(10_000, "Open client connections.")
    in_flight: Count = setting(8192, "Requests being handled, guarded and passed through each counted apart.")
    waiters: Count = setting(4096, "Duplicates waiting for a running request.")
    late_calls: Count = setting(1000, "Timed-out calls still listened to.")
    buffered: Size = setting("128MiB", "Request and response bodies held in memory.")
    headers: Size = setting("64KiB", "The request line and headers together.")
    decompressed: Size = setting("32MiB", "A compressed body, once decompressed.")
    parsing: Size = setting("256MiB", "Memory for parsing one large body, in a helper process.")
    json_depth: Annotated[int, Field(ge=1, le=100)] = setting(100, "Nesting of a JSON body.")
    number_length: Annotated[int, Field(ge=32, le=4000)] = setting(1000, "Characters in a JSON number.")
    parts: Count = setting(1000, "Parts of a multipart body.")
    form_fields: Count = setting(10_000, "Fields of a form.")
    client_timeout: PositiveDuration = setting("1m", "The time to send a guarded body, or to take in an answer.")
    keep_alive: PositiveDuration = setting(
        "75s", "An idle client connection, or unfinished headers. Keep it above the load balancer's."
    )
    stream_idle: PositiveDuration = setting("10m", "Silence on a stream or WebSocket that passes through.")


class Settings(Inherited):
    """The top level of the file, `defaults` and `routes` aside."""

    listen: Listen = setting("127.0.0.1:8080", "Where clients connect. `:8080` is every interface.")
    tls: Tls | None = setting(None, "Serve clients over TLS.")
    admin: Annotated[Admin, Shorthand("listen")] = setting({}, "The listener for operators.")
    store: Annotated[Store, Shorthand("url")] = setting({}, "Where records are kept.")
    namespace: Annotated[Text, AfterValidator(_namespace)] = setting(
        "default", "Keeps apart services that share a store."
    )
    workers: Annotated[int | Literal["auto"], BeforeValidator(_workers)] = setting(
        1, "Processes. `auto` follows the container's CPU limit."
    )
    trusted_proxies: Many[Network] = setting([], "The addresses that may set a `trusted` caller header.")
    drain: Duration | None = setting(
        None, "How long a shutdown waits for running calls. Default: the longest `timeout` plus 10s."
    )
    drain_dir: Text | None = setting(
        None, "While a file `drain` exists here, the gateway drains but stays up; `busy.*` files go once it is idle."
    )
    log: Log = setting({}, "What goes to standard output.")
    tracing: Annotated[Tracing, Shorthand("endpoint")] | None = setting(None, "Export OpenTelemetry spans.")
    limits: Limits = setting({}, "Past one of these, a request is refused before any claim.")


class Config(Settings):
    """Everything resolved: each route holds all of its settings."""

    routes: tuple[Route, ...]
    expanded: tuple[dict[str, object], ...]
    """Each route's settings as text, after defaults and presets and without secrets, for printing."""
    files: frozenset[Path]
    """The config file and every file that it names."""
    digest: str

    @property
    def drain_seconds(self) -> float:
        return max(route.timeout for route in self.routes) + 10 if self.drain is None else self.drain
