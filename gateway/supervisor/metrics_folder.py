"""The folder in which several workers keep their metrics. Each process holds a lock on it; the last one removes it."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_PREFIX = "idemgw-metrics-"


@contextlib.contextmanager
def created() -> Iterator[None]:
    """Also clears away the folders of gateways that were killed outright. Raises OSError."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        _remove_if_unused(folder)
    unlisted = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}"))  # no other gateway may find it before it is locked
    folder = unlisted.with_name(unlisted.name[1:])
    with _held(unlisted, folder):
        os.environ[VARIABLE] = str(unlisted.rename(folder))
        yield


def joined() -> contextlib.AbstractContextManager[None]:
    folder = Path(os.environ[VARIABLE])
    return _held(folder, folder)


@contextlib.contextmanager
def _held(now: Path, later: Path) -> Iterator[None]:
    """The lock also keeps systemd-tmpfiles from ageing the folder out."""
    descriptor = os.open(now, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)
        _remove_if_unused(later)


def _remove_if_unused(folder: Path) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(descriptor).st_uid == os.geteuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder)
        finally:
            os.close(descriptor)
