"""Counts unknown records only when a scrape or the console asks, since some Redis services bill for each call."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from gateway.store import Census, Store, StoreError

_FRESH_SECONDS = 1
_PATIENCE_SECONDS = 1
"""How long a scrape waits for a new count. If the store is slower, the scrape uses the previous count."""


class CensusTaker:
    def __init__(self, store: Store, counted: Callable[[Census], None]) -> None:
        self._store = store
        self._counted = counted
        self._fresh_until = 0.0
        self._counting: asyncio.Task[None] | None = None

    async def refresh(self) -> None:
        if (not self._counting or self._counting.done()) and time.monotonic() >= self._fresh_until:
            self._counting = asyncio.create_task(self._count())
        if self._counting:
            await asyncio.wait([self._counting], timeout=_PATIENCE_SECONDS)

    async def _count(self) -> None:
        with contextlib.suppress(StoreError):  # the store's check reports it
            self._counted(await self._store.census())
        self._fresh_until = time.monotonic() + _FRESH_SECONDS
