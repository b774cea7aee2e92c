"""Outcomes do not wait for replicas. They are kept here until WAIT confirms them, and sent again after a failover.

Without this, the answers that were recorded just before a failover would become unknown outcomes.
"""

import asyncio
import time
from collections import deque

from gateway.store.contract import Seen, Store, Write

_MOST_BYTES = 8 << 20
_OVERHEAD = 500  # bytes of memory for each write, beside its data
_KEPT_SECONDS = 50
_PAUSE = 0.2


class Backlog:
    """The writes of one connection, oldest first."""

    def __init__(self) -> None:
        self._writes: deque[tuple[float, Write]] = deque()
        self._bytes = 0

    @property
    def age(self) -> float:
        return time.monotonic() - self._writes[0][0] if self._writes else 0

    def add(self, write: Write) -> None:
        self._writes.append((time.monotonic(), write))
        self._bytes += len(write.data) + _OVERHEAD
        while self._bytes > _MOST_BYTES:
            self._bytes -= len(self._writes.popleft()[1].data) + _OVERHEAD

    def clear(self) -> None:
        self._writes.clear()
        self._bytes = 0

    def take(self) -> list[Write]:
        since = time.monotonic() - _KEPT_SECONDS
        writes = [write for written_at, write in self._writes if written_at > since]
        self.clear()
        return writes


async def write_again(store: Store, writes: list[Write]) -> None:
    """This is always safe, because a swap does nothing if somebody has changed its record since."""
    give_up_at = time.monotonic() + _KEPT_SECONDS
    while writes and time.monotonic() < give_up_at:
        results = await asyncio.gather(*map(store.swap, writes), return_exceptions=True)
        writes = _unfinished(writes, results)
        await asyncio.sleep(_PAUSE)


def _unfinished(writes: list[Write], results: list[Seen | BaseException]) -> list[Write]:
    """Those that failed, and the later writes to the same records, which need the failed ones to land first."""
    failed_ids, left = set(), []
    for write, result in zip(writes, results, strict=True):
        if not isinstance(result, Seen):
            failed_ids.add(write.id)
        if write.id in failed_ids:
            left.append(write)
    return left
