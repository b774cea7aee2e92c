"""When the configuration has changed, and whether the change is safe to make while running."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from gateway.config import Config, Route
from gateway.routes import Pattern, Router

_NEED_RESTART = ("listen", "workers", "tracing", "drain_dir")
_STORE_MAY_CHANGE = ("encryption_keys", "require_encryption")
_ADVICE = "so retries would miss their records and run again; docs/operating.md gives the safe way"
_ANY, _REST = Pattern.parse("GET /{one}/{rest...}").segments


class FileWatch:
    """Follows symbolic links, which is how a ConfigMap or a Secret is swapped."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = sorted(files)
        self._loaded = self._last = self._look()

    def has_changed(self) -> bool:
        """Only once it has stayed the same between two looks: half a file can be valid, with routes missing."""
        previous, self._last = self._last, self._look()
        if self._last == previous != self._loaded:
            self._loaded = self._last
            return True
        return False

    def _look(self) -> list[tuple[int, int, int] | None]:
        return [_signature(file) for file in self._files]


def _signature(file: Path) -> tuple[int, int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def objections(old: Config, new: Config) -> Iterator[str]:
    if old.namespace != new.namespace:
        yield f"`namespace` changed, {_ADVICE}"
    if old.store.location != new.store.location:
        yield f"`store` changed, {_ADVICE}"
    else:
        changed = [
            name for name, value in old.store if name not in _STORE_MAY_CHANGE and getattr(new.store, name) != value
        ]
        yield from (f"`store.{name}` changed, which takes a restart" for name in changed)
    if old.store.encryption_keys and old.store.encryption_keys[0] not in new.store.encryption_keys:
        yield "the encryption key that is writing was removed; move it down the list until its records have expired"
    yield from (
        f"`{name}` changed, which takes a restart" for name in _NEED_RESTART if getattr(old, name) != getattr(new, name)
    )
    if old.admin.listen != new.admin.listen or bool(old.tls) != bool(new.tls):
        yield "`admin.listen` changed, or `tls` was switched on or off, which takes a restart"
    yield from sorted(set(_identity_changes(old, new)))


def _identity_changes(old: Config, new: Config) -> Iterator[str]:
    """Compares the routes that the same request would meet, so renaming or reordering cannot hide a change."""
    routers = [
        Router(
            [(pattern, route) for route in config.routes for pattern in route.match], lambda route: route.mode != "pass"
        )
        for config in (old, new)
    ]
    for pattern in _overlaps(old, new):
        before, after = (
            router.match(pattern.method, pattern.host.encode(), pattern.sample_path()) for router in routers
        )
        # Records made in shadow mode promise nothing, and trying settings out is what that mode is for.
        is_at_stake = before and after and before.route.mode == "enforce" and after.route.mode != "pass"
        if before and after and is_at_stake and (what := _what_names_records(before.route, after.route)):
            yield f"{what} changed on {after.route.label!r}, {_ADVICE}"


def _overlaps(old: Config, new: Config) -> Iterator[Pattern]:
    """For each old and each new pattern, the most general ones that match only what both do."""
    befores, afters = ([pattern for route in config.routes for pattern in route.match] for config in (old, new))
    lengths = range(max(len(pattern.segments) for pattern in befores + afters) + 2)
    for length in lengths:
        others = list(_at_length(afters, length))
        for one in _at_length(befores, length):
            for other in others:
                mine, theirs = ((pattern.method, pattern.host or _ANY, *pattern.segments) for pattern in (one, other))
                if all(a == b or _ANY in (a, b) for a, b in zip(mine, theirs, strict=True)):
                    both = tuple(b if a == _ANY else a for a, b in zip(one.segments, other.segments, strict=True))
                    yield replace(one, host=one.host or other.host, segments=both)


def _at_length(patterns: list[Pattern], length: int) -> Iterator[Pattern]:
    for pattern in patterns:
        segments = pattern.segments
        if segments[-1:] == (_REST,):
            segments = segments[:-1] + (_ANY,) * (length - len(segments) + 1)
        if len(segments) == length:
            yield replace(pattern, segments=segments)


def _what_names_records(old: Route, new: Route) -> str:
    if (old.caller and old.caller.scope) != (new.caller and new.caller.scope):
        return "`caller`"
    if old.key.header and {name.lower() for name in old.key.header} <= {name.lower() for name in new.key.header}:
        return ""  # one more spelling hides nothing
    if old.key.model_dump(warnings=False) != new.key.model_dump(warnings=False):
        return "`key`"
    if any(part.fingerprint for part in old.key.parts) and dict(old.fingerprint) != dict(new.fingerprint):
        return "`fingerprint`, which is part of the key,"
    return ""
