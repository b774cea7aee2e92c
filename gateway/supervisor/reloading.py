"""When the configuration has changed, and whether the change is safe to make while running."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from gateway.config import Config
from gateway.supervisor.route_changes import hidden_records

_NEED_RESTART = ("listen", "workers", "tracing", "drain_dir")
_STORE_MAY_CHANGE = ("encryption_keys", "require_encryption")
_ADVICE = (
    "so retries would not find their records and would run again; docs/operating.md explains how to change it safely"
)


class FileWatch:
    """Detects changed files. It follows symbolic links, because Kubernetes updates a ConfigMap by changing a link."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = sorted(files)
        self._loaded = self._last = self._look()

    def has_changed(self) -> bool:
        """True once a change is the same on two checks in a row. A half-written file can be valid but lack routes."""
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
        yield from (f"`store.{name}` changed, which needs a restart" for name in changed)
    if old.store.encryption_keys and old.store.encryption_keys[0] not in new.store.encryption_keys:
        yield (
            "the encryption key in use was removed; put the new key first, and keep the old one in the list "
            "until its records have expired"
        )
    yield from (
        f"`{name}` changed, which needs a restart" for name in _NEED_RESTART if getattr(old, name) != getattr(new, name)
    )
    if old.admin.listen != new.admin.listen or bool(old.tls) != bool(new.tls):
        yield "`admin.listen` changed, or `tls` was switched on or off, which needs a restart"
    yield from (f"{change}, {_ADVICE}" for change in hidden_records(old, new))
