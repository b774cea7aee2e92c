"""Mistakes that only show when settings are read together."""

import base64
from collections.abc import Iterator, Sequence
from itertools import takewhile

from gateway.config.route import PLACEHOLDER, Reconcile, Route
from gateway.config.schema import Settings
from gateway.messages import FRAMING
from gateway.routes import Pattern

Fault = tuple[tuple[str, ...], str]
"""The setting to point at, and what to say."""


def route_faults(route: Route, settings: Settings | None) -> Iterator[Fault]:
    if route.webhook and route.form:
        yield ("form",), "a route takes `webhook` or `form`, not both"
    if route.secret and not route.signature:
        yield ("secret",), "`secret` verifies webhooks; add `webhook: SENDER`"
    if route.secret and route.on_oversize == "forward":
        yield (
            ("on_oversize",),
            "a body too large to read cannot be verified; remove `on_oversize`, or raise `max_request`",
        )
    if route.signature == "standard":
        for secret in route.secret:
            if secret.get_secret_value().startswith(("whpk_", "whsk_")):
                yield ("secret",), "only shared secrets (`whsec_`) are verified; remove it, and verify in the receiver"
                continue
            try:
                standard_secret(secret.get_secret_value())
            except ValueError:
                yield ("secret",), "a Standard Webhooks secret is base64, usually after `whsec_`; copy it again"
    if any(status < 300 for status in route.release_on):
        yield ("release_on",), "a 2xx means that the backend acted, so it cannot release the key; remove it"
    if settings:
        if route.caller and route.caller.trusted and not settings.trusted_proxies:
            yield ("caller",), "a `trusted` header needs `trusted_proxies`: the addresses that may set it"
        for name in ("max_request", "max_response"):
            if (
                getattr(route, name) > settings.limits.buffered
                and route.mode != "pass"
                and name in route.model_fields_set
            ):
                yield (name,), f"`{name}` is larger than `limits.buffered`; raise that too"
    if route.reconcile:
        yield from _reconcile_faults(route, route.reconcile)


def hidden_patterns(routes: Sequence[Route]) -> Iterator[str]:
    """First match wins, so this is allowed; but the hidden route's settings never apply."""
    earlier: dict[tuple[str, ...], list[Pattern]] = {}
    for route in routes:
        for pattern in route.match:
            # Only one that starts the same, or with a parameter, can cover it.
            start = tuple(takewhile(lambda segment: "/" not in segment, pattern.segments))
            rivals = (rival for length in range(len(start) + 1) for rival in earlier.get(start[:length], ()))
            if hider := next((rival for rival in rivals if rival not in route.match and rival.covers(pattern)), None):
                yield f"{pattern.text} never matches, because {hider.text} comes first; move it up, or remove it"
            earlier.setdefault(start, []).append(pattern)


def standard_secret(text: str) -> bytes:
    if key := base64.b64decode(text.removeprefix("whsec_") + "=="):  # senders may leave the padding out
        return key
    raise ValueError("empty secret")


def _reconcile_faults(route: Route, rule: Reconcile) -> Iterator[Fault]:
    parameters = set.intersection(*(set(pattern.names) for pattern in route.match))
    names = ["key", "record", "caller", *sorted(parameters), *route.note_names]
    compared = {name for value in rule.same.values() for name in PLACEHOLDER.findall(value)}
    asked = set(PLACEHOLDER.findall(rule.ask))
    in_absent = (
        {name for value in rule.absent.same.values() for name in PLACEHOLDER.findall(value)} if rule.absent else set()
    )
    used = compared | asked | in_absent
    for name in sorted(used):
        if name not in names:
            known = ", ".join(f"{{{known}}}" for known in names)
            yield ("reconcile",), f"{{{name}}} is not known here; use {known}, or add the field to `note`"
        elif names.count(name) > 1:
            yield ("reconcile",), f"{{{name}}} could mean two things; rename the path parameter"
    if set(PLACEHOLDER.sub("", rule.ask)) & set("{}#"):
        yield ("reconcile", "ask"), "`ask` has a stray brace or a `#`; write {name}, or escape it as %7B, %7D or %23"
    if framing := sorted(name for name in rule.headers if name.lower().encode() in FRAMING):
        yield ("reconcile", "headers"), f"the gateway sets {framing[0]} itself; remove it"
    if not compared - {"caller"}:
        yield (
            ("reconcile", "same"),
            "`same` must tie the item to this request; compare {key}, {record} or a noted field",
        )
    if "caller" in used and not (route.caller and route.caller.readable):
        yield ("reconcile",), "{caller} needs a `caller` that is a name and not a credential; use {record}"
    # A filter in the query does not count, as a backend may ignore it.
    binding = compared | set(PLACEHOLDER.findall(rule.ask.partition("?")[0]))
    if route.caller and not binding & {"record", "caller"}:
        yield ("reconcile", "same"), "callers can share a key here, so `same` must also compare {record} or {caller}"
    if route.on_unknown == "retry":
        yield ("reconcile",), "`reconcile` settles held records; set `on_unknown: hold`"
