"""Keeps enough of the disk free for SQLite to delete rows, which it can only do by writing to its log first.

The database stops growing before the disk is full, and then reuses the pages of expired rows. Other programs may
still fill the disk. For that case a ballast file reserves some space, and is deleted when the space is needed.
"""

import contextlib
import os
import shutil
from pathlib import Path

_MOST_SPARE = 16 << 20
_BALLAST_BELOW = 1 << 30


class Space:
    def __init__(self, database: Path) -> None:
        self._database = database
        self._ballast = database.with_name(f"{database.name}-ballast")

    def most_bytes(self, *, for_claims: bool) -> int:
        """How large the database may become. Claims stop first, which leaves room for their outcomes."""
        free, spare = self._measure()
        return self._database.stat().st_size + free - spare * (2 if for_claims else 1)

    @property
    def free(self) -> int:
        return self._measure()[0]

    def keep_ballast(self) -> None:
        free, spare = self._measure()
        if 3 * spare < free < _BALLAST_BELOW:
            with contextlib.suppress(OSError), self._ballast.open("xb") as file:
                for _ in range(spare >> 16):
                    file.write(os.urandom(1 << 16))  # a file system may store zeros in no space

    def drop_ballast_if_full(self) -> None:
        free, spare = self._measure()
        if free < spare / 2:
            self._ballast.unlink(missing_ok=True)

    def _measure(self) -> tuple[int, int]:
        """The bytes that are free, and the bytes to keep in reserve."""
        disk = shutil.disk_usage(self._database.parent)
        return disk.free, min(_MOST_SPARE, disk.total // 8)
