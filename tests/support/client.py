"""A client that never retries, redirects, decompresses or keeps a cookie."""

import http.client
import json as jsonlib
import socket
from dataclasses import dataclass, field

from .timing import PATIENCE, in_background


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage = field(repr=False)  # reply.headers["name"] is None when absent; also get_all
    body: bytes

    def __repr__(self):
        return f"Reply({self.status}, {self.headers.items()[:20]}, {self.body[:400]!r})"

    @property
    def json(self):
        return jsonlib.loads(self.body)

    @property
    def text(self):
        return self.body.decode()

    @property
    def replayed(self):
        return self.headers["Idempotent-Replayed"] == "true"

    @property
    def code(self):
        """The gateway's error code, or None for any other answer."""
        return self.json.get("code") if self.headers.get_content_type() == "application/problem+json" else None


def pairs(headers):
    """Headers may be a dict, or a list of pairs where a name repeats."""
    return list(headers.items() if isinstance(headers, dict) else headers)


def as_bytes(value):
    return value if isinstance(value, bytes) else str(value).encode("latin-1")


def head(first_line, headers):
    lines = [as_bytes(first_line), *(as_bytes(name) + b": " + as_bytes(value) for name, value in headers)]
    return b"\r\n".join(lines) + b"\r\n\r\n"


class Wire:
    """One connection, for tests that care about the bytes or the order of events."""

    def __init__(self, port, timeout=PATIENCE):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout)
        self.reader = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.reader.close()
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)

    def send_in_background(self, data):
        """For more bytes than the other side will read."""
        return in_background(self.send, data)

    def read_until(self, ending=b"\r\n\r\n"):
        data = bytearray()
        while not data.endswith(ending):
            byte = self.reader.read(1)
            assert byte, f"the connection closed after {bytes(data)!r}"
            data += byte
        return bytes(data)

    def response(self, method="POST"):
        """The next answer as an http.client.HTTPResponse, its body unread. Do not pipeline with this."""
        response = http.client.HTTPResponse(self.socket, method=method)
        response.begin()
        return response

    def reply(self, method="POST"):
        with self.response(method) as response:
            return Reply(response.status, response.headers, response.read())


class Client:
    """Each request uses a new connection."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"

    def connect(self, timeout=PATIENCE):
        return Wire(self.port, timeout)

    def encode(self, method, target, key=None, *, json=None, body=b"", headers=()):
        """The bytes of a request. `key` goes in Idempotency-Key; Host and the body's length are added if missing."""
        implied = {"Host": f"127.0.0.1:{self.port}"}
        if json is not None:
            body, implied["Content-Type"] = jsonlib.dumps(json), "application/json"
        body = body.encode() if isinstance(body, str) else body
        given = pairs(headers) + ([] if key is None else [("Idempotency-Key", key)])
        names = {as_bytes(name).decode().lower() for name, _ in given}
        if (body or method in ("POST", "PUT", "PATCH")) and "transfer-encoding" not in names:
            implied["Content-Length"] = len(body)
        missing = [(name, value) for name, value in implied.items() if name.lower() not in names]
        return head(f"{method} {target} HTTP/1.1", missing + given) + body

    def send_raw(self, data, method="POST", timeout=PATIENCE):
        with self.connect(timeout) as wire:
            wire.send(data)
            return wire.reply(method)

    def request(self, method, target, key=None, *, timeout=PATIENCE, **options):
        return self.send_raw(self.encode(method, target, key, **options), method, timeout)

    def get(self, target, **options):
        return self.request("GET", target, **options)

    def post(self, target, key=None, **options):
        return self.request("POST", target, key, **options)
