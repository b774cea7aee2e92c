"""Route patterns, and matching that no spelling of a path slips past."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Generic, TypeVar
from urllib.parse import quote, unquote

import msgspec

T = TypeVar("T")

METHODS = ("POST", "PUT", "PATCH", "DELETE", "GET", "HEAD", "OPTIONS", "QUERY")
_PARAMETER = re.compile(r"\{([A-Za-z_]\w*)(\.\.\.)?\}")
_ONE, _REST = "/one", "/rest"  # no literal segment of a pattern contains a slash
_CACHED_PATH = 256
_is_ambiguous = re.compile(r"[%\\;]|/\.").search
_needs_quoting = re.compile(r"[^A-Za-z0-9_.~;=,:@-]").search


@dataclass(frozen=True)
class Pattern:
    """`METHOD [host]/path`, where `{name}` is one segment and `{name...}` the rest."""

    text: str
    method: str
    host: str
    segments: tuple[str, ...]
    names: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        words = text.split()
        if len(words) != 2 or "/" not in words[1]:
            raise ValueError(f"{text!r} is not a route; write a method and a path, such as 'POST /payments'")
        method, (host, _, path) = words[0].upper(), words[1].partition("/")
        if method not in METHODS:
            raise ValueError(f"{words[0]!r} is not a method; use one of {', '.join(METHODS)}")
        if not re.fullmatch(r"[\w.-]*", host):
            raise ValueError(f"{host!r} is not a host name; leave out the scheme and the port")
        if "?" in path or "#" in path:
            raise ValueError("routes match the path alone; leave out the query")
        segments: list[str] = []
        names: list[str] = []
        for segment in filter(None, path.split("/")):
            if _REST in segments:
                raise ValueError("{name...} takes the rest of the path, so it must come last")
            if parameter := _PARAMETER.fullmatch(segment):
                if parameter[1] in names:
                    raise ValueError(f"{{{parameter[1]}}} is used twice; give each parameter its own name")
                names.append(parameter[1])
                segments.append(_REST if parameter[2] else _ONE)
            elif re.search(r"[{}*]|^:|^<.*>$|^\.\.?$|%2[fF]", segment):
                raise ValueError(
                    f"{segment!r} is not a segment; write {{name}} for a whole one, {{name...}} for the rest"
                )
            else:
                segments.append(_fold(_decode(segment)))
        return cls(f"{method} {words[1]}", method, host.lower().rstrip("."), tuple(segments), tuple(names))

    def covers(self, other: "Pattern") -> bool:
        """Whether every request that matches `other` matches this too."""
        if self.method != other.method or self.host not in ("", other.host):
            return False
        for mine, theirs in zip_longest(self.segments, other.segments):
            if mine == _REST:
                return True
            if mine != theirs and (mine != _ONE or theirs in (None, _REST)):
                return False
        return True

    def sample_path(self) -> str:
        """A path that this pattern matches."""
        return "/" + "/".join(
            "~" if part in (_ONE, _REST) else quote(part, errors="surrogateescape") for part in self.segments
        )


class Match(msgspec.Struct, Generic[T], frozen=True):
    route: T
    pattern: Pattern
    segments: list[str]
    path: str
    """Escapes, dot segments and slashes normalised; letter case and `;parameters` kept."""
    shown: str
    """For logs and records: short, and without `;parameters`, where Java puts session ids."""

    @property
    def folded(self) -> str:
        """The path as it was compared: the same for every spelling that matches with these parameters."""
        return _join(list(filter(None, map(_fold, self.segments))))

    @property
    def parameters(self) -> dict[str, str]:
        values = [
            self.segments[at] if kind == _ONE else "/".join(self.segments[at:])
            for at, kind in enumerate(self.pattern.segments)
            if kind in (_ONE, _REST)
        ]
        return dict(zip(self.pattern.names, values, strict=True))


def host_name(header: bytes) -> str:
    host = header.decode("latin-1").lower()
    return host[: host.find("]") + 1] if host.startswith("[") else host.partition(":")[0].rstrip(".")


def _join(segments: list[str]) -> str:
    if _needs_quoting("".join(segments)):
        segments = [quote(segment, safe=";=,:@", errors="surrogateescape") for segment in segments]
    return "/" + "/".join(segments)


def _decode(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def _fold(segment: str) -> str:
    return segment.partition(";")[0].casefold()


def _resolve_dots(segments: Iterable[str]) -> list[str]:
    kept: list[str] = []
    for segment in segments:
        name = segment.partition(";")[0]
        if name == "..":
            del kept[-1:]
        elif name != ".":
            kept.append(segment)
    return kept


def _readings(path: str) -> Iterator[list[str]]:
    """The ways in which backends split a path, the standard one first."""
    segments = list(filter(None, path.split("/")))
    if not _is_ambiguous(path):
        yield segments
        return
    segments = [_decode(segment) for segment in segments]
    yield _resolve_dots(segments)
    yield segments  # routers that take `..` for a parameter's value
    # WSGI decodes before it splits, and IIS reads `\` as `/`.
    for parts in ([_decode(part) for part in path.split("/")], _decode(path).replace("\\", "/").split("/")):
        yield _resolve_dots(part for part in parts if _fold(part))
        yield [part for part in _resolve_dots(parts) if _fold(part)]  # `..` removes an empty segment too


class _Node(msgspec.Struct):
    named: dict[str, "_Node"] = {}
    any: "_Node | None" = None
    ends: list[tuple[int, Pattern]] = []
    rests: list[tuple[int, Pattern]] = []
    """Patterns that take whatever follows."""

    def add(self, order: int, pattern: Pattern) -> None:
        node = self
        for segment in pattern.segments:
            if segment == _REST:
                return node.rests.append((order, pattern))
            if segment == _ONE:
                node.any = node = node.any or _Node()
            else:
                node = node.named.setdefault(segment, _Node())
        return node.ends.append((order, pattern))


class Router(Generic[T]):
    """First match wins. Where a path can be read in several ways, a guarded reading wins over one that is not."""

    def __init__(self, routes: Iterable[tuple[Pattern, T]], is_guarded: Callable[[T], bool]) -> None:
        self._routes: list[T] = []
        self._trees: dict[str, _Node] = {}
        self._is_guarded = is_guarded
        self._by_host = False
        self._cached = lru_cache(4096)(self._match)
        for order, (pattern, route) in enumerate(routes):
            self._routes.append(route)
            self._by_host |= bool(pattern.host)
            self._trees.setdefault(pattern.method, _Node()).add(order, pattern)

    def match(self, method: str, host_header: bytes, path: str) -> Match[T] | None:
        if method not in self._trees:
            return None
        if not self._by_host:
            host_header = b""
        match = self._cached if len(path) + len(host_header) < _CACHED_PATH else self._match
        return match(method, host_header, path)

    def _match(self, method: str, host_header: bytes, path: str) -> Match[T] | None:
        host, unguarded, standard = host_header and host_name(host_header), None, None
        for segments in _readings(path):
            standard = segments if standard is None else standard
            for order, pattern in sorted(_ends(self._trees[method], segments)):
                if not pattern.host or pattern.host == host:
                    normal = _join(standard)
                    shown = re.sub(";[^/]*", "", normal) if ";" in normal else normal
                    match = Match(self._routes[order], pattern, segments, normal, shown[:256])
                    if self._is_guarded(match.route):
                        return match
                    unguarded = unguarded or match
                    break
        return unguarded


def _ends(root: _Node, segments: list[str]) -> list[tuple[int, Pattern]]:
    """Every pattern that these segments match."""
    ends: list[tuple[int, Pattern]] = []
    nodes = [root]
    for segment in segments:
        name, parents, nodes = _fold(segment), nodes, []
        for parent in parents:
            ends += parent.rests
            if name in parent.named:
                nodes.append(parent.named[name])
            if parent.any:
                nodes.append(parent.any)
        if not nodes:
            break
    for node in nodes:
        ends += node.rests + node.ends
    return ends
