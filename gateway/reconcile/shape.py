"""Builds the response that retries will get from an item that a lookup found."""

from urllib.parse import quote

import msgspec

from gateway.config import Route
from gateway.config.reconcile import JSON_PLACEHOLDER, Reconcile, item_path
from gateway.identity import exact_json
from gateway.messages import Answer
from gateway.reconcile.evidence import as_written
from gateway.reconcile.question import as_text, filled

_LONGEST_HEAD = 16 << 10


class Misshapen(Exception):
    """The item lacks something that the answer needs. The message never quotes a value."""


def shaped(route: Route, rule: Reconcile, item: bytes, values: dict[str, str]) -> Answer:
    """Raises Misshapen."""
    if not route.replay_body:
        return Answer(rule.status, b"")

    def value_of(name: str) -> str | msgspec.Raw:
        if not (path := item_path(name)):
            return values[name]
        for location, value in exact_json.select(exact_json.parse(item)[0], [path]).items():
            return value if isinstance(value, str) else msgspec.Raw(as_written(item, location))
        raise Misshapen(f"it has no value for {{{name}}}")

    def header(name: str, template: str) -> str:
        if whole := JSON_PLACEHOLDER.fullmatch(template):  # such as the item's own URL
            text = as_text(value_of(whole[1]))
        else:
            text = JSON_PLACEHOLDER.sub(lambda found: quote(as_text(value_of(found[1])), ""), template)
        if not (text.isascii() and text.isprintable()):
            raise Misshapen(f"the {name} header would not be printable ASCII")
        return f"{name.title()}: {text.strip()}\r\n"

    has_body = rule.status not in (204, 205)
    headers = {"content-type": "application/json"} if has_body else {}
    headers |= {name.lower(): template for name, template in rule.answer_headers.items()}
    head = "".join(header(name, template) for name, template in headers.items()).encode()
    if len(head) > _LONGEST_HEAD:
        raise Misshapen(f"its headers would be over {_LONGEST_HEAD} bytes")
    body = item if rule.answer is None else msgspec.json.encode(filled(rule.answer, value_of))
    return Answer(rule.status, head, body if has_body else b"")
