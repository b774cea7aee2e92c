"""Recognises the 404 of a proxy that has no route to the backend.

Traefik, for example, drops a route while the backend is down, which is just when outcomes become unknown.
"""

import re

from gateway.messages import Answer, header_value

_PAGES = (
    rb"404 page not found\n?\Z",  # Traefik. Go's routers send the same text for a path that they do not know.
    rb"default backend - 404",  # the default backend of a Kubernetes ingress
    rb"<html>\r\n<head><title>4\d\d [^<]*</title></head>\r\n<body[^>]*>\r\n<center><h1>",  # nginx and its forks
    rb"<html><body><h1>4\d\d [^<]*</h1>\n",  # HAProxy
)
_PAGE = re.compile(b"|".join(_PAGES))
_REPORTED_ERROR = re.compile(rb"; *error=")  # RFC 9209


def is_proxy_page(answer: Answer) -> bool:
    def header(name: bytes) -> bytes:
        return header_value(answer.head, name) or b""

    # Envoy's own 404 has no body, and lacks the header that Envoy adds to a backend's responses.
    if header(b"server").endswith(b"envoy") and not (answer.body or header(b"x-envoy-upstream-service-time")):
        return True
    return bool(_PAGE.match(answer.body) or _REPORTED_ERROR.search(header(b"proxy-status")))
