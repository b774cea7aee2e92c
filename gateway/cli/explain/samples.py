"""Sample requests, from curl's flags or from raw HTTP. An error never quotes one, as it may hold a credential."""

import base64
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gateway.config.values import HEADER_NAME
from gateway.messages import Header, Request, make_request

_NAME = HEADER_NAME.encode()
_HEADER = re.compile(rb"(%b):([^\r\n\0]*)" % _NAME)
_REQUEST_LINE = re.compile(rb"([A-Z]+) +(\S+)(?: +HTTP/[\d.]+)? *")
_URL = re.compile(r"(?i)(?:(https?)://)?+([\w.:\[\]-]*)([/?][!-~]*)?", re.ASCII)


class BadSample(Exception):
    pass


@dataclass(frozen=True)
class Sample:
    method: str = "POST"
    target: str = ""
    scheme: str = "http"
    headers: tuple[Header, ...] = ()
    body: bytes = b""

    def request(self, peer: str) -> Request:
        return make_request(self.method, self.target, self.headers, peer, self.scheme.encode())

    def header(self, name: bytes) -> bytes:
        return self.request("").fields.get(name, b"")

    def with_headers(self, headers: list[Header]) -> "Sample":
        """The new headers replace those of the same name. As in curl, an empty value removes the header."""
        names = {name.lower() for name, _ in headers}
        kept = [header for header in self.headers if header[0].lower() not in names]
        return replace(self, headers=(*kept, *(header for header in headers if header[1])))

    def with_url(self, url: str) -> "Sample":
        if not (found := _URL.fullmatch(url.partition("#")[0])) or not (found[2] or found[3]):
            raise BadSample("the URL is not valid; write /path or http://HOST/path, percent-encoded and with no user")
        scheme, host, target = found.groups("")
        sample = replace(self, scheme=scheme.lower() or self.scheme, target="/" + target.removeprefix("/"))
        return sample.with_headers([(b"Host", host.encode())]) if host else sample


def from_flags(flags: Mapping[str, Any], earlier: Sample) -> Sample:
    """What the flags leave out stays as it is in `earlier`."""
    sample = _from_file(flags["file"]) if flags["file"] else earlier
    urls = flags["url"] or []
    if len(urls) > 1:
        raise BadSample("a request has one URL; quote values that have spaces, and put --next before a second request")
    if urls:
        if not urls[0].startswith("/") and os.path.isfile(urls[0]):
            raise BadSample("that is a file, not a URL; give a raw HTTP request with --file")
        sample = sample.with_url(urls[0])
    if not sample.target:
        raise BadSample("give a sample request: a URL or path with curl's flags, or --file with raw HTTP")
    implied: list[Header] = []
    if flags["data"] and flags["json"]:
        raise BadSample("give the body with --data or with --json, not both")
    if flags["json"] is not None:
        sample = replace(sample, body=_data(flags["json"]))
        implied.append((b"Content-Type", b"application/json"))
    elif flags["data"]:
        sample = replace(sample, body=b"&".join(map(_data, flags["data"])))
        implied.append((b"Content-Type", sample.header(b"content-type") or b"application/x-www-form-urlencoded"))
    if flags["cookie"]:
        implied.append(_header(b"Cookie: " + os.fsencode(flags["cookie"]), "--cookie"))
    if flags["user"]:
        implied.append((b"Authorization", b"Basic " + base64.b64encode(os.fsencode(flags["user"]))))
    given = [_header(os.fsencode(text), f"-H number {at}") for at, text in enumerate(flags["header"] or [], 1)]
    method = (flags["method"] or sample.method).upper()
    if not re.fullmatch("[A-Z]+", method):
        raise BadSample("-X takes a method, such as POST")
    return replace(sample, method=method).with_headers(implied).with_headers(given)


def _from_file(name: str) -> Sample:
    """Reads a raw HTTP request. As people type these files, bare line feeds and no Content-Length are accepted."""
    head, *rest = re.split(rb"\r?\n\r?\n", _read(name).removeprefix(b"\xef\xbb\xbf").lstrip(), maxsplit=1)
    first, *lines = head.splitlines() or [b""]
    if not (found := _REQUEST_LINE.fullmatch(first)):
        raise BadSample(f"{name}:1: expected a request line, such as `POST /payments HTTP/1.1`")
    headers = tuple(_header(line, f"{name}:{number}") for number, line in enumerate(lines, 2))
    sample = Sample(found[1].decode(), headers=headers).with_url(found[2].decode("latin-1"))
    if any(header[0].lower() == b"transfer-encoding" for header in headers):
        raise BadSample(f"{name}: remove Transfer-Encoding, and write the body without chunks")
    body = b"".join(rest)
    if not (length := sample.header(b"content-length")):
        return replace(sample, body=re.sub(rb"\r?\n\Z", b"", body))  # drop the final line break that editors add
    if not re.fullmatch(rb"\d{1,12}", length) or int(length) > len(body) or body[int(length) :].strip():
        raise BadSample(f"{name}: Content-Length is not the body's size, {len(body)} bytes; correct or remove it")
    return replace(sample, body=body[: int(length)])


def _header(line: bytes, place: str) -> Header:
    if not (found := _HEADER.fullmatch(line)):
        raise BadSample(f"{place}: expected a header on one line, such as `Idempotency-Key: k1`")
    return found[1], found[2].strip(b" \t")


def _data(text: str) -> bytes:
    return _read(text[1:]) if text.startswith("@") else os.fsencode(text)


def _read(name: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise BadSample(f"cannot read {name}: {error.strerror}") from None
