"""The settings of one route."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from gateway.config.values import (
    AnyCase,
    Duration,
    File,
    JsonPath,
    Many,
    Name,
    PositiveDuration,
    RoutePattern,
    Secret,
    Section,
    Shorthand,
    Size,
    Statuses,
    Text,
    Upstream,
    WebUrl,
    setting,
)

Sender = Annotated[Literal["stripe", "github", "shopify", "slack", "twilio", "standard"], AnyCase]
Algorithm = Literal["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
PLACEHOLDER = re.compile(r"\{([^{}]*)\}")
# Headers that hold a name. Any other could hold a credential, so its value is only ever hashed.
_NAME_HEADER = re.compile(
    r"(?i)(?!.*(key|token|secret|session|pass)).*"
    r"(tenant|account|org|organi[sz]ation|user|email|subject|customer|merchant|client-id|workspace|project|team)"
    r"(-?(id|name))?"
)


def _one_of(section: Section, *names: str) -> None:
    if sum(bool(getattr(section, name)) for name in names) != 1:
        raise ValueError(f"give one of {', '.join(names)}, and only one")


def _check_ask(ask: str) -> None:
    if not re.fullmatch(r"(?i:GET) /[!-~]*", ask):
        raise ValueError(f"{ask!r} is not a question for the backend; write GET and a path, such as 'GET /me'")


class KeySource(Section):
    header: Many[Name] = setting([], "Headers that may hold it.")
    json_path: JsonPath | None = Field(None, alias="json", description="A string or integer in a JSON body.")
    form: Text | None = setting(None, "A field of a form, URL-encoded or multipart.")
    query: Text | None = setting(None, "A query parameter.")


class KeyPart(KeySource):
    cookie: Name | None = setting(None, "A cookie. It is hashed, never stored or logged.")
    fingerprint: bool = setting(False, "The request's fingerprint. Write it as the bare word `fingerprint`.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        _one_of(self, "header", "json_path", "form", "query", "cookie", "fingerprint")
        return self


class _BareFingerprint(Shorthand):
    def expand(self, value: object) -> object:
        return {"fingerprint": True} if str(value).lower() == "fingerprint" else value

    def __get_pydantic_json_schema__(self, schema: object, handler: object) -> dict[str, object]:
        return {"anyOf": [handler(schema), {"const": "fingerprint"}]}  # type: ignore[operator]


class Key(KeySource):
    parts: Many[Annotated[KeyPart, _BareFingerprint("fingerprint")]] = setting(
        [],
        "A key made of several sources. With `fingerprint` among them, another request is another record, not a 422.",
    )

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        _one_of(self, "header", "json_path", "form", "query", "parts")
        return self


class Jwt(Section):
    jwks: WebUrl = setting(..., "Where the issuer publishes its keys.")
    issuer: Text = setting(..., "The `iss` that tokens must have.")
    audience: Many[Text] = Field(min_length=1, description="Tokens must have one of these in `aud`.")
    claim: Text = setting("sub", "The claim that names the caller.")
    algorithms: Many[Algorithm] = setting(["RS256", "PS256", "ES256", "EdDSA"], "The signatures to accept.")
    header: Name = setting("Authorization", "The header that holds the token, with or without `Bearer`.")
    leeway: Duration = setting("0s", "Clock skew allowed on `exp` and `nbf`.")
    refresh: PositiveDuration = setting("5m", "How long keys are kept. An unknown key id fetches them sooner.")


class Caller(Section):
    header: Name | None = setting(None, "A header whose value stays the same across retries, such as a tenant id.")
    trusted: bool = setting(False, "`header` is set by a proxy in `trusted_proxies`, which has verified the caller.")
    cookie: Name | None = setting(None, "A cookie whose value stays the same across retries.")
    jwt: Jwt | None = setting(None, "A claim of a JWT, which the gateway verifies.")
    ask: Text | None = setting(None, "A question such as `GET /me`, sent to the backend with the caller's headers.")
    id: JsonPath = setting("$.id", "Where the answer to `ask` names the caller.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        _one_of(self, "header", "cookie", "jwt", "ask")
        if self.trusted and not self.header:
            raise ValueError("`trusted` goes with `header`")
        if self.ask:
            _check_ask(self.ask)
        return self

    @property
    def verified(self) -> bool:
        return bool(self.trusted or self.jwt or self.ask)

    @property
    def readable(self) -> bool:
        """Whether the identity is a name, which may be stored and logged, and not a credential."""
        return bool(self.jwt or self.ask or (self.header and _NAME_HEADER.fullmatch(self.header)))

    @property
    def scope(self) -> str:
        """Part of the record id, so that equal names from different sources are different callers."""
        if self.jwt:
            return f"jwt {self.jwt.issuer} {self.jwt.claim}"
        if self.ask:
            return f"ask {self.ask.split()[1]} {self.id}"
        return f"header {self.header.lower()}" if self.header else f"cookie {self.cookie}"


class Fingerprint(Section):
    fields: Many[JsonPath] = setting([], "Only these parts of the body count.")
    ignore: Many[JsonPath] = setting([], "These parts of the body do not count.")
    headers: Many[Name] = setting([], "Headers that count.")
    host: bool = setting(True, "The host name counts, unless it is an IP address or localhost.")
    query: bool = setting(True, "The query counts.")
    path: Annotated[Literal["exact", "folded"], AnyCase] = setting(
        "exact", "`folded` disregards letter case and `;parameters`, as matching does."
    )
    body: Annotated[Literal["auto", "json", "bytes"], AnyCase] = setting(
        "auto", "How to read the body; `auto` follows Content-Type."
    )

    @model_validator(mode="after")
    def _one_narrowing(self) -> Self:
        if self.fields and self.ignore:
            raise ValueError("give `fields` or `ignore`, not both")
        if "$" in self.ignore:
            raise ValueError("`ignore: $` would make every body the same; name the fields to ignore")
        return self


class Absent(Section):
    status: Statuses = setting(..., "The statuses of an answer that can mean there was no effect.")
    empty: JsonPath | None = setting(None, "This must select an empty list. Required with a 2xx status.")
    same: dict[JsonPath, Text] = setting({}, "Values that the answer must have, such as an error code.")

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.status or not self.status <= {*range(200, 300), 404, 410}:
            raise ValueError("`status` must be 2xx, 404 or 410; no other answer shows that nothing happened")
        if min(self.status) < 300 and not (self.empty or self.same):
            raise ValueError("a 2xx alone could be a login page; add `empty: $.data` or `same`")
        return self


class Reconcile(Section):
    ask: Text = setting(..., "The question, such as `GET /refunds?key={key}`.")
    found: JsonPath = setting("$", "Selects the candidate items in a 200 answer.")
    same: dict[JsonPath, Text] = Field(
        min_length=1, description="What makes an item ours: paths within it and their values. One item must agree."
    )
    status: int = Field(200, ge=200, le=299, description="The status that the item is stored with.")
    headers: dict[Name, Secret] = setting({}, "Headers sent with the question, for authentication.")
    absent: Absent | None = setting(None, "An answer that proves there was no effect, and so releases the key.")

    @model_validator(mode="after")
    def _is_a_question(self) -> Self:
        _check_ask(self.ask)
        if any(re.search(r"[\x00-\x1f\x7f]", value.get_secret_value()) for value in self.headers.values()):
            raise ValueError("a value in `headers` has a line break or another control character")
        return self


class Form(Section):
    session: Name = setting(..., "The session cookie.")


class Cors(Section):
    origins: Many[Text] = setting(..., "Origins such as `https://app.example.com`, or `*`.")
    credentials: bool = setting(True, "Let the named origins send cookies. Never applies to `*`.")

    @model_validator(mode="after")
    def _are_origins(self) -> Self:
        for origin in self.origins:
            if not re.fullmatch(r"\*|[A-Za-z][\w+.-]*://[\w.:\[\]-]+/?", origin):
                raise ValueError(f"{origin!r} is not an origin; write scheme://host[:port], or '*'")
        return self


_NONE = BeforeValidator(lambda value: None if str(value).lower() == "none" else value)


class Inherited(Section):
    """What can be set at the top level as well as on a route."""

    upstream: Upstream = setting(..., "The backend: `http://`, `https://` or `unix://`.")
    upstream_ca: File | None = setting(None, "CA certificates for an https backend, in place of the system's.")
    caller: Annotated[Caller | None, _NONE] = setting(None, "What divides the key space. Unset, there is one space.")
    credential: Many[Name] | None = setting(
        None, "The headers that make up the credential, in place of the built-in list. `Cookie` brings in cookies."
    )
    cors: Annotated[Cors, Shorthand("origins")] | None = setting(None, "Origins whose scripts may call guarded routes.")


class Route(Inherited):
    match: Many[RoutePattern] = Field(
        min_length=1, description="`METHOD [host]/path`; `{name}` is one segment, `{name...}` the rest."
    )
    name: Text | None = setting(None, "The route's label in metrics, logs and records. Default: its first pattern.")
    mode: Annotated[Literal["enforce", "shadow", "pass"], AnyCase] = setting(
        "enforce", "`shadow` forwards everything and reports what it would have done. `pass` only forwards."
    )
    key: Key = setting({"header": ["Idempotency-Key", "X-Idempotency-Key"]}, "Where the key is.")
    required: bool = setting(True, "If false, a request with no key or no caller is forwarded unguarded.")
    fingerprint: Fingerprint = setting({}, "What makes two requests the same.")
    ttl: PositiveDuration = setting("24h", "How long a settled record is kept, counted from the outcome.")
    timeout: PositiveDuration = setting("30s", "How long the client waits for the backend's whole answer.")
    late: Duration = setting("5m", "How much longer the backend may still be working, and is listened to.")
    wait: Duration = setting("5s", "How long a duplicate waits for the running request; `0s` refuses at once.")
    release_on: Statuses = setting(
        [401, 403, 408, 425, 429], "Statuses that mean the backend did nothing. Wins over `unknown_on`."
    )
    unknown_on: Statuses = setting([502, 504], "Statuses that do not say whether the backend acted.")
    on_unknown: Annotated[Literal["hold", "retry"], AnyCase] = setting(
        "hold", "`retry` runs the request again after the lease, where a duplicate beats a loss."
    )
    on_store_error: Annotated[Literal["refuse", "forward"], AnyCase] = setting(
        "refuse", "`forward` runs requests unguarded while the store is down."
    )
    on_oversize: Annotated[Literal["refuse", "forward"], AnyCase] = setting(
        "refuse", "`forward` runs a request unguarded if its body is past a limit."
    )
    replay_cookies: bool = setting(False, "Store and replay `Set-Cookie`.")
    replay_body: bool = setting(True, "If false, only the status is stored and replayed.")
    fresh_connections: bool = setting(False, "No keep-alive to the backend, so no race with its idle timeout.")
    max_request: Size = setting("10MiB", "The largest request body.")
    max_response: Size = setting("10MiB", "The largest answer that is stored. The first caller gets any size.")
    errors: Annotated[Literal["json", "html"], AnyCase] = setting("json", "The form of the gateway's own errors.")
    busy_status: Annotated[
        Literal[409, 429, 503], BeforeValidator(lambda value: int(value) if str(value).isdecimal() else value)
    ] = setting(409, "The status for a duplicate whose first request is still running after `wait`.")
    note: Many[JsonPath] = setting([], "Body fields kept readable in the record, for operators and `reconcile`.")
    reconcile: Reconcile | None = setting(None, "How to ask the backend about an unknown outcome.")
    webhook: Sender | None = setting(None, "Preset for a webhook receiver.")
    form: Annotated[Form, Shorthand("session")] | None = setting(None, "Preset for a browser form.")
    signature: Sender | None = setting(None, "The signature scheme. A delivery without its header is never recorded.")
    secret: Many[Secret] = setting([], "Verify `signature` with any of these before the claim.")
    tolerance: PositiveDuration = setting("5m", "How far a signed timestamp may be from now.")
    public_url: WebUrl | None = setting(
        None, "The scheme, host and any path prefix that Twilio calls, if a proxy in front changes them."
    )

    @property
    def label(self) -> str:
        return self.name or self.match[0].text

    @property
    def note_names(self) -> dict[str, str]:
        """The noted paths by the name that templates use: `$.order.id` is `{order.id}`."""
        return {path.removeprefix("$").removeprefix("."): path for path in self.note}
