"""Settings as they may be shown: in `check --print`, in error messages and in the log."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gateway.config.document import Expanded

_HIDDEN = "(hidden)"
_SECRET_SETTINGS = ("secret", "token", "password", "encryption_keys")
_QUOTED_SETTINGS = ("ask", "body", "jwks", "discovery", "endpoint", "public_url", "health")
"""These settings hold a URL or a request, where a variable is often a token."""
_SECRET_NAME = r"token|secret|key|pass|pwd|auth|sig|credential|code"
_SECRET_VARIABLE = re.compile(r"(?i)(token|secret|key|password|pass|pwd)$")
_IN_A_URL = re.compile(
    rf"(?i)(?<=://)(?P<user>[^/\s]+)(?=@)|(?P<name>[?&][\w.-]*(?:{_SECRET_NAME})[\w.-]*=)(?P<value>[^&\s{{}}]+)(?=[&\s]|$)"
)
_SHORTEST_SECRET = 8
"""A shorter value is not hidden by itself: a variable set to `80` would hide every `80` in a message."""


def masked(value: Any, name: str = "") -> Any:
    """Plain values, with each secret hidden and each variable left as `${NAME}`."""
    if name == "headers" and isinstance(value, dict):
        return dict.fromkeys(value, _HIDDEN)
    if name in _SECRET_SETTINGS and value:
        return _HIDDEN
    if isinstance(value, dict):
        return {inner: masked(item, inner) for inner, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    if not isinstance(value, str):
        return value
    text = value.written if isinstance(value, Expanded) else value
    if name in ("store", "url"):  # a password that is not percent-encoded can hold any character
        return re.sub(r"\?\w+=.*", "", text).rpartition("@")[2]
    return _IN_A_URL.sub(lambda found: (found["name"] or "") + _HIDDEN, text)


def secrets_in(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yields each text that must not appear in a message, with its replacement."""
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from secrets_in(item, inner)
    elif isinstance(value, list):
        for item in value:
            yield from secrets_in(item, name)
    elif isinstance(value, str):
        if (shown := masked(value)) != value:
            yield repr(value.strip()), repr(shown)  # error messages quote a value with repr()
        for found in _IN_A_URL.finditer(value):
            yield (found[0], found["name"] + _HIDDEN) if found["name"] else (f"{found[0]}@", "")
        for variable, text in value.variables.items() if isinstance(value, Expanded) else ():
            if len(text) >= _SHORTEST_SECRET and (name in _QUOTED_SETTINGS or _SECRET_VARIABLE.search(variable)):
                yield text, f"${{{variable}}}"


def hide(text: str, secrets: Mapping[str, str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, secrets[secret])
    return text
