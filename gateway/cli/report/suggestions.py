"""Suggests settings that would fix the problems in the logs.

A suggestion is safe only if it cannot confuse two callers or two operations, or run one twice. Any other suggestion
states its risk and is printed as a comment.
"""

import itertools
import json
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from gateway.cli.report.tally import NO_ROUTE, Tally, Topic
from gateway.routes import WRITE, Pattern

_MOST_FOR_EACH_TOPIC = 20
_FIELD = re.compile(r"\$(\.[A-Za-z_]\w*|\['[\w.$@\[\]-]+'\]|\[\d+\])+", re.ASCII)
_HEADER_OR_COOKIE = re.compile(r"[\w.-][\w.*-]*", re.ASCII)
_ABOUT_THE_ATTEMPT = re.compile(
    r"(client|request)?(sent(at|time)|requestedat|timestamp|ts)|(client|request)time|(request|trace|correlation|span)id"
    r"|traceparent|(retry|attempt)(count|number|no)?|retries|attempts|csrf(middleware)?(token)?|authenticitytoken"
)
_A_PREFERENCE = re.compile(
    r"(x)?(ui|app|client)?(theme|colorscheme|darkmode|lang|language|locale|tz|timezone|(cookie)?consent|version|build)"
)
_SAME_ANSWER = (
    "two requests that differ only in this count as one: the second does not run, and gets the first one's response"
)
_SENSITIVE = {
    r"amount|price|total|sum|cost|fee|quantity|qty|currency|value": "if it is an amount, the new one is never paid",
    r"token|secret|key|pass|auth|card|iban|account|user|customer|recipient|email": (
        "this may identify a person, so one person can get another person's response"
    ),
}


class Suggestion(msgspec.Struct, frozen=True):
    route: str
    """The route's name, or else its first pattern."""
    setting: str
    """Dotted, such as `fingerprint.ignore`. `match` stands for a new route."""
    value: Any
    why: str
    risk: str = ""
    """Empty if it is safe."""


def suggest(tally: Tally) -> list[Suggestion]:
    found = [one for topic, values in tally.details().items() for one in _for_topic(topic, values)]
    for route, counts in tally.counts.items():
        if counts["key_missing"]:
            why = "Forwards requests that have no key, unguarded. Remove it once every client sends one."
            found.append(Suggestion(route, "required", False, why))
        if counts["timeout"]:
            seconds = min(tally.slowest_ms[route] / 1000, 86400)
            why = f"The slowest call took at least {seconds:.1f} s."
            found.append(Suggestion(route, "timeout", f"{max(1, math.ceil(seconds * 2))}s", why))
    unique = {(one.route, one.setting, repr(one.value)): one for one in found}
    return sorted(unique.values(), key=lambda one: (one.setting == "match", one.route, bool(one.risk), one.setting))


def _for_topic(topic: Topic, values: list[tuple[tuple[str, ...], int]]) -> Iterator[Suggestion]:
    for value, _ in values[:_MOST_FOR_EACH_TOPIC]:
        if topic.route == NO_ROUTE and topic.about == "request":
            yield from _new_route(*value)
        elif topic.about == "stored status" and int(value[0]) >= 400:
            why = f"Lets a retry run after a {value[0]}."
            risk = (
                "if the backend can act and then fail with this status, it acts twice. Add `text` or `json` to "
                "narrow the rule"
            )
            yield Suggestion(topic.route, "outcomes", [{"status": int(value[0]), "is": "released"}], why, risk)
        elif topic.about == "differs" and topic.kind == "key_reused":
            yield from filter(None, (_for_field(topic.route, name) for name in value))
        elif topic.about == "differs" and topic.kind == "credential_changed":
            yield from _for_credentials(topic.route, value)


def _new_route(method: str, path: str) -> Iterator[Suggestion]:
    numbers = itertools.count(1)
    path = re.sub(r"\{id\}", lambda _: "{id}" if (number := next(numbers)) == 1 else f"{{id{number}}}", path)
    if pattern := _pattern(f"{method} {path}") or _pattern(f"{WRITE} {path}"):
        yield Suggestion(pattern.text, "match", pattern.text, "A new route, for writes that already carry a key.")


def _for_field(route: str, name: str) -> Suggestion | None:
    if name.startswith("query "):
        return Suggestion(route, "fingerprint.query", False, "Ignores the whole query.", _SAME_ANSWER)
    if name in ("host", "public host"):
        risk = "if the hosts are different sites or tenants, one gets another's response"
        return Suggestion(route, "fingerprint.host", False, "Ignores the host name.", risk)
    if not _FIELD.fullmatch(name):
        return None
    if _ABOUT_THE_ATTEMPT.fullmatch(_letters(re.split(r"\.|\[", name)[-1])):
        return Suggestion(route, "fingerprint.ignore", [name], "These describe the attempt, not the operation.")
    worse = [text for words, text in _SENSITIVE.items() if re.search(words, name.lower())]
    risk = "; ".join([_SAME_ANSWER, *worse[:1]])
    return Suggestion(route, "fingerprint.ignore", [name], f"Ignores {name}.", risk)


def _for_credentials(route: str, names: tuple[str, ...]) -> Iterator[Suggestion]:
    """Each name is a class, a place and a name, such as `unknown cookie theme`."""
    classes = {name.partition(" ")[0] for name in names}
    if classes == {"unknown"}:
        for name in filter(_HEADER_OR_COOKIE.fullmatch, (name.rpartition(" ")[2] for name in names)):
            if _A_PREFERENCE.fullmatch(_letters(name)):
                yield Suggestion(route, "incidental", [name], "These do not say who is calling.")
            else:
                risk = f"if {name} says who is calling, one caller can get another caller's response"
                yield Suggestion(route, "incidental", [name], f"Ignores {name}.", risk)
    elif "secret" in classes and "account" not in classes:
        why = "Recognises a caller whose credential was refreshed. docs/recipes.md has the lines for each framework."
        risk = (
            "replace the path with yours, and check that `id` identifies one person. Records made before this "
            "change will not be found"
        )
        yield Suggestion(route, "caller", {"ask": "GET /me", "id": "$.id"}, why, risk)


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _pattern(text: str) -> Pattern | None:
    try:
        return Pattern.parse(text)
    except ValueError:
        return None


def as_yaml(suggestions: Iterable[Suggestion]) -> str:
    """Safe suggestions as settings, and the others as comments."""
    lines = []
    for route, grouped in itertools.groupby(suggestions, lambda one: one.route):
        lines.append(f"  - {'match' if _pattern(route) else 'name'}: {_flow(route)}")
        mine = list(grouped)
        safe: defaultdict[str, list[Suggestion]] = defaultdict(list)
        for one in mine:
            if not one.risk:
                safe[one.setting].append(one)
        for setting, (first, *more) in safe.items():
            value = [item for one in (first, *more) for item in one.value] if more else first.value
            written = "required: false" if setting == "match" else _setting(setting, value)
            lines += [*_comment(first.why), f"    {written}"]
        for one in mine:
            if one.risk:
                lines += ["", *_comment(f"{one.why} Risk: {one.risk}."), f"    # {_setting(one.setting, one.value)}"]
    return "\n".join(["routes:", *lines, ""]) if lines else ""


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="    # ", subsequent_indent="    # ")


def _setting(dotted: str, value: Any) -> str:
    name, _, inner = dotted.partition(".")
    return f"{name}: {_flow({inner: value} if inner else value)}"


def _flow(value: Any) -> str:
    """Logged text stays text: it is quoted, and never read as a `${VARIABLE}`."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_flow(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    return json.dumps(value).replace("${", "$${")
