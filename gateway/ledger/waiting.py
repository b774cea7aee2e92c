"""Lets duplicates wait for the running request. All duplicates of one key share one poll of the store."""

import asyncio
import contextlib

from gateway.ledger.record_store import Found, RecordStore
from gateway.records import State
from gateway.store import Seen, StoreError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.1


class _Watch:
    def __init__(self, records: RecordStore, id: bytes, found: Found) -> None:
        self.waiters = 0
        self.nudged = asyncio.Event()
        self.task = asyncio.create_task(self._poll(records, id, found))

    async def _poll(self, records: RecordStore, id: bytes, found: Found) -> Seen:
        pause, record = _FIRST_PAUSE, found.record
        runs_until = record.lease_ends_at if record and record.state is State.IN_PROGRESS else 0
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self.nudged.wait()
            self.nudged.clear()
            pause = min(pause * 1.5, _LONGEST_PAUSE)
            with contextlib.suppress(StoreError):  # if the store fails, assume that the request is still running
                seen = await records.look(id)
                if seen.version != found.version or seen.now >= runs_until:
                    return seen


class Waiting:
    def __init__(self, records: RecordStore) -> None:
        self.count = 0
        self._watches: dict[tuple[bytes, bytes], _Watch] = {}
        self._records = records

    async def change(self, id: bytes, found: Found, seconds: float) -> Seen | None:
        """Waits until the record changes, and returns what is stored. Returns None after `seconds`."""
        name = id, found.version
        if not (watch := self._watches.get(name)):
            watch = self._watches[name] = _Watch(self._records, id, found)
        watch.waiters += 1
        self.count += 1
        try:
            done, _ = await asyncio.wait([watch.task], timeout=seconds)
            return watch.task.result() if done else None
        finally:
            self.count -= 1
            watch.waiters -= 1
            if not watch.waiters:
                watch.task.cancel()
                del self._watches[name]

    def nudge(self, id: bytes, version: bytes) -> None:
        """This version has just been replaced, so there is no need to wait for the next poll."""
        if watch := self._watches.get((id, version)):
            watch.nudged.set()
