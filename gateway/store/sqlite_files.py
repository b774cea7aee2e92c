"""What to do when a file of the SQLite store is missing, or is no longer the one that was opened."""

import os
from pathlib import Path

from gateway.store.contract import Finding

REPLACED = Finding(
    "error",
    "data loss",
    "the store's file, or its -wal or -shm file, was deleted or replaced while in use",
    "Stop every gateway that uses it, with SIGTERM. Restore the main file if it is gone, then start them again.",
)


class OpenFiles:
    """SQLite goes on writing to a file that has been deleted, and no other process will ever see those writes."""

    def __init__(self) -> None:
        self._inodes: dict[str, int | None] = {}

    def watch(self, *paths: str) -> None:
        self._inodes |= {path: _inode(path) for path in paths}

    def is_any_replaced(self) -> bool:
        return any(_inode(path) != inode for path, inode in self._inodes.items())


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return None


def missing(path: Path, *, was_deleted: bool) -> Finding:
    if was_deleted:
        return Finding("error", "data loss", f"the store {path} has been deleted", "Restore it, then restart.")
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    if folder.is_dir() and os.access(folder, os.W_OK | os.X_OK):
        fix = "`idemgw serve` creates it. If a gateway has run before, check -c and `store`."
        return Finding("unknown", "connection", f"there is no store at {path} yet", fix)
    text = f"there is no store at {path}, and this user cannot create one in {folder}"
    return Finding("error", "connection", text, "Point `store` at a folder that the gateway can write to.")
