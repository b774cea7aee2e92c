"""Parses a complete event stream, as the HTML standard defines it in "Server-sent events"."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

from gateway.messages import Answer, header_value


class ServerEvent(NamedTuple):
    name: bytes
    data: bytes

    def encode(self) -> bytes:
        name = b"event: %b\n" % self.name if self.name else b""
        return b"%bdata: %b\n\n" % (name, self.data.replace(b"\n", b"\ndata: "))


def is_stream(answer: Answer) -> bool:
    return (header_value(answer.head, b"content-type") or b"").lower().startswith(b"text/event-stream")


def has_event_ids(body: bytes) -> bool:
    return bool(re.search(rb"(?:^|[\r\n])id: ?[^ \r\n]", body.removeprefix(codecs.BOM_UTF8)))


def parse(body: bytes) -> Iterator[ServerEvent]:
    """Skips comments, `id` and `retry`, which concern only the connection, and an unfinished last event."""
    name = b""
    data: list[bytes] = []
    for line in body.removeprefix(codecs.BOM_UTF8).splitlines():
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.removeprefix(b" ")
        elif not line:
            if data:
                yield ServerEvent(name, b"\n".join(data))
            name, data = b"", []
