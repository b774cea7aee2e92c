"""Finds out how a reload changes the protection of requests that are enforced now.

It takes sample requests and compares the route that each one matches before and after the reload. So a change is found
even if routes were renamed or reordered.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote

from gateway.config import Config, Route
from gateway.config.callers import Method
from gateway.routes import ONE, REST, WRITE, Pattern, build_router

Shape = tuple[str, ...]
"""A method, a host and the segments of a path. ONE stands for any host or segment."""

_ABOUT_THE_BODY = {"fields", "ignore", "body"}
_RUNS_AGAIN = "so a retry runs again"


class _Weakening(NamedTuple):
    applies: Callable[[Route, Route], object]
    text: str


_WEAKENINGS = [
    _Weakening(
        lambda old, new: not _extends(_methods(old), _methods(new)), "`caller` changed, so a retry may miss its record"
    ),
    _Weakening(lambda old, new: old.key != new.key, "`key` changed, so a retry may miss its record"),
    _Weakening(
        lambda old, new: old.required and not new.required,
        "`required` is now false, so a request with no key or no caller runs each time it is sent",
    ),
    _Weakening(
        lambda old, new: (new.keyless or 0) < (old.keyless or 0),
        "`keyless` is shorter or gone, so a retry with no key may run again",
    ),
    _Weakening(
        lambda old, new: old.protocol != new.protocol,
        "`protocol` changed, so different requests are guarded, and a retry may not match its record",
    ),
    _Weakening(
        lambda old, new: new.operations and (not old.operations or set(old.operations) - set(new.operations)),
        "`operations` lists fewer operations, so one that is left out runs each time it is sent",
    ),
    _Weakening(lambda old, new: new.ttl < old.ttl, "`ttl` is shorter, so a retry that comes after it runs again"),
    _Weakening(
        lambda old, new: new.release_on - old.release_on,
        "`release_on` has more statuses, so a retry after one of them runs again",
    ),
    _Weakening(
        lambda old, new: any(rule.means == "released" and rule not in old.outcomes for rule in new.outcomes),
        "`outcomes` releases more responses, so a retry after one of them runs again",
    ),
    _Weakening(
        lambda old, new: any(rule.means != "released" and rule not in new.outcomes for rule in old.outcomes),
        "`outcomes` lost a rule that kept the key, so a retry after such a response may run again",
    ),
    _Weakening(
        lambda old, new: new.expect_continue and not old.expect_continue,
        "`expect_continue` is now true, so a request can run twice if the backend acts before it reads the body",
    ),
    _Weakening(
        lambda old, new: (old.on_unknown, new.on_unknown) == ("hold", "retry"),
        "`on_unknown` is now `retry`, so a request whose response is lost runs again",
    ),
    _Weakening(
        lambda old, new: (old.on_store_error, new.on_store_error) == ("refuse", "forward"),
        "`on_store_error` is now `forward`, so a retry runs again while the store is down",
    ),
    _Weakening(
        lambda old, new: (old.on_oversize, new.on_oversize) == ("refuse", "forward"),
        "`on_oversize` is now `forward`, so a large request runs each time it is sent",
    ),
    _Weakening(lambda old, new: old.secret and not new.secret, "`secret` was removed, so signatures are not verified"),
]


class Risk(NamedTuple):
    route: str
    text: str


def hidden_records(old: Config, new: Config) -> list[str]:
    """Changes that would give an enforced request a different record id. A reload with one of them is refused."""
    return sorted({f"{what} changed on {route!r}" for route, what in _renamings(old, new)})


class RiskWatch:
    """Finds the changes that are applied, but after which a request can run twice."""

    def __init__(self) -> None:
        self._retired: list[tuple[Config, float]] = []
        """Earlier configs with a route that is no longer enforced, each with the time when its records expire."""

    def of_reload(self, old: Config, new: Config) -> list[Risk]:
        now, risks = time.monotonic(), set()
        self._retired = [(config, until) for config, until in self._retired if until > now]
        # Also warn when a route was switched off, changed and switched on again in separate reloads.
        for retired, _ in self._retired:
            for route, what in set(_renamings(retired, new)) - set(_renamings(retired, old)):
                risks.add(Risk(route, f"{what} has changed since the route was last enforced, {_RUNS_AGAIN}"))
        kept_for = 0.0
        for pattern, before, after in _enforced(old, new):
            if after and after.mode == "enforce":
                risks |= {Risk(after.label, row.text) for row in _WEAKENINGS if row.applies(before, after)}
            else:
                fate = f"is now in {after.mode} mode" if after else "no longer has a route"
                risks.add(Risk(before.label, f"{pattern.text} {fate}, {_RUNS_AGAIN}"))
                kept_for = max(kept_for, before.ttl)
        if kept_for:
            self._retired.append((old, now + kept_for))
        return sorted(risks)


def _renamings(old: Config, new: Config) -> Iterator[tuple[str, str]]:
    for _, before, after in _enforced(old, new):
        if after and after.mode != "pass" and (what := _what_names_records(before, after)):
            yield after.label, what


def _what_names_records(old: Route, new: Route) -> str:
    if not _extends(*([method.scope for method in _methods(route)] for route in (old, new))):
        return "`caller`"
    if old.key.header and {name.lower() for name in old.key.header} <= {name.lower() for name in new.key.header}:
        return ""  # adding a header name does not change existing keys
    if old.key.model_dump(warnings=False) != new.key.model_dump(warnings=False):
        return "`key`"
    changed = {name for name, value in old.fingerprint if getattr(new.fingerprint, name) != value}
    for part in old.key.parts:
        if (part.fingerprint and changed) or (part.endpoint and changed - _ABOUT_THE_BODY):
            return "`fingerprint`, which is part of the key,"
    return ""


def _methods(route: Route) -> Sequence[Method]:
    return route.caller.methods if route.caller else ()


def _extends(old: Sequence[object], new: Sequence[object]) -> bool:
    """Whether `new` only adds methods at the end. That is safe, because the earlier methods are tried first."""
    return bool(old) == bool(new) and new[: len(old)] == old


def _enforced(old: Config, new: Config) -> Iterator[tuple[Pattern, Route, Route | None]]:
    """For each sample request that `old` enforces, yields its old pattern, its old route and its new route.

    Routes in shadow mode are skipped: that mode is for trying out settings, and it protects nothing.
    """
    old_router, new_router = (build_router(config.routes, lambda route: route) for config in (old, new))
    for method, host, *segments in _samples(old, new):
        path = "/" + "/".join("~" if part == ONE else quote(part, errors="surrogateescape") for part in segments)
        header = b"" if host == ONE else host.encode()
        before, after = old_router.match(method, header, path), new_router.match(method, header, path)
        if before and before.route.mode == "enforce":
            yield before.pattern, before.route, after.route if after else None


def _samples(old: Config, new: Config) -> Iterator[Shape]:
    """Each pattern's most general request, and for each old and new pattern the most general one that fits both."""
    befores, afters = ([pattern for route in config.routes for pattern in route.match] for config in (old, new))
    methods = {pattern.method for pattern in befores + afters}
    for length in range(max(len(pattern.segments) for pattern in befores + afters) + 2):
        mine, theirs = set(_shapes(befores, methods, length)), set(_shapes(afters, methods, length))
        yield from mine | theirs | set(_overlaps(mine, theirs))


def _shapes(patterns: list[Pattern], methods: set[str], length: int) -> Iterator[Shape]:
    for pattern in patterns:
        segments = pattern.segments
        if segments[-1:] == (REST,):
            segments = segments[:-1] + (ONE,) * (length - len(segments) + 1)
        if len(segments) == length:
            for method in filter(pattern.takes, methods) if pattern.method == WRITE else [pattern.method]:
                yield method, pattern.host or ONE, *segments


def _overlaps(mine: set[Shape], theirs: set[Shape]) -> Iterator[Shape]:
    """Yields the shapes that fit one shape from each set. All shapes must have the same length."""
    if not mine or not theirs:
        return
    if () in mine:
        yield ()
        return
    my_rests, their_rests = _by_first(mine), _by_first(theirs)
    for first in my_rests.keys() | their_rests.keys():
        for rest in _overlaps(my_rests[first] | my_rests[ONE], their_rests[first] | their_rests[ONE]):
            yield first, *rest


def _by_first(shapes: set[Shape]) -> defaultdict[str, set[Shape]]:
    rests = defaultdict(set)
    for shape in shapes:
        rests[shape[0]].add(shape[1:])
    return rests
