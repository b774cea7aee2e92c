"""Which record to visit next. This is only a hint and may be lost: each record holds its own next lookup time."""

import asyncio
import heapq
from collections import OrderedDict


class Lane:
    """A queue of record ids that are due, without repeats."""

    def __init__(self, *, newest_first: bool) -> None:
        self._ids: OrderedDict[bytes, None] = OrderedDict()
        self._newest_first = newest_first
        self._filled = asyncio.Event()

    def put(self, id: bytes) -> None:
        self._ids[id] = None
        self._filled.set()

    async def take(self) -> bytes:
        while not self._ids:
            self._filled.clear()
            await self._filled.wait()
        return self._ids.popitem(last=self._newest_first)[0]


class Schedule:
    def __init__(self) -> None:
        self.urgent = Lane(newest_first=True)  # so that a backlog does not delay a new unknown record
        self.routine = Lane(newest_first=False)
        self._times: dict[bytes, int] = {}
        self._heap: list[tuple[int, bytes, bool]] = []

    def __contains__(self, id: bytes) -> bool:
        return id in self._times

    def later(self, id: bytes, at: int, *, is_urgent: bool = False) -> None:
        """If a record is scheduled twice, the earlier time wins. That visit schedules the next one."""
        if id not in self._times or at < self._times[id]:
            self._times[id] = at
            heapq.heappush(self._heap, (at, id, is_urgent))

    def advance(self, now: int) -> None:
        while self._heap and self._heap[0][0] <= now:
            at, id, is_urgent = heapq.heappop(self._heap)
            if self._times.get(id) == at:
                del self._times[id]
                (self.urgent if is_urgent else self.routine).put(id)
