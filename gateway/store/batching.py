"""Concurrent operations share one round trip: whatever arrives during a call goes in the next.

This works by callbacks. A task in between would add two turns of the event loop to every round trip.
"""

import abc
import asyncio
import time
from collections.abc import Coroutine
from operator import attrgetter
from typing import Any

from gateway.store.contract import Observer, Operation

BATCH_BYTES = 4 << 20
"""Each way. One operation may be larger."""
_BATCH_OPERATIONS = 500


class Batcher(abc.ABC):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._loop = asyncio.get_running_loop()
        self._queue: list[Operation] = []
        self._queued_bytes = 0
        self._batch: list[Operation] = []
        """Claims first: a full Redis refuses only the first write of a script."""
        self._started = 0.0
        self._closed = self._busy = False
        self._quiet = True
        """Idle, and the last operation travelled alone, so the next does not wait for company."""
        self._task: asyncio.Task[None] | None = None

    def submit(self, operation: Operation) -> None:
        if self._quiet:
            self._start([operation])
        elif self._closed:
            operation.fail("the store is closed")
        else:
            self._queue.append(operation)
            self._queued_bytes += len(operation.data)
            if not self._busy:
                self._busy = True
                self._loop.call_soon(self._next)

    async def stop(self) -> list[Operation]:
        """Returns the operations that are still unanswered."""
        self._closed, self._quiet = True, False
        for operation in self._batch:
            operation.resent = True
        left, self._batch, self._queue = self._batch + self._queue, [], []
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        return [operation for operation in left if not operation.future.done()]

    async def close(self) -> None:
        fail(await self.stop(), "the store is closed")

    @abc.abstractmethod
    def _begin(self) -> None:
        """Sees to it that each operation in `_batch` is finished, failed or resubmitted, and then `_done` is called."""

    def _failed(self, error: Exception) -> None:
        """Nobody may be left waiting."""
        fail(self._batch, f"the store call was cut short: {error!r}", maybe_written=True)
        self._done()

    def _done(self) -> None:
        self._observer.store_called(time.monotonic() - self._started)
        if self._queue:
            self._loop.call_soon(self._next)
        else:
            self._busy, self._quiet = False, len(self._batch) == 1 and not self._closed
        self._batch = []

    def _in_task(self, work: Coroutine[Any, Any, None]) -> None:
        """For a step that has to await."""

        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and isinstance(error := task.exception(), Exception) and not self._closed:
                self._failed(error)

        self._task = self._loop.create_task(work)
        self._task.add_done_callback(ended)

    def _next(self) -> None:
        if self._closed:
            return
        if len(self._queue) <= _BATCH_OPERATIONS and self._queued_bytes <= BATCH_BYTES:
            batch, self._queue, self._queued_bytes = self._queue, [], 0
        else:
            batch = self._take_some()
        batch.sort(key=attrgetter("claim"), reverse=True)
        self._start(batch)

    def _start(self, batch: list[Operation]) -> None:
        self._batch, self._started = batch, time.monotonic()
        self._busy, self._quiet = True, False
        try:
            self._begin()
        except Exception as error:
            self._failed(error)

    def _take_some(self) -> list[Operation]:
        count = size = 0
        for operation in self._queue[:_BATCH_OPERATIONS]:
            if count and size + len(operation.data) > BATCH_BYTES:
                break
            count, size = count + 1, size + len(operation.data)
        batch, self._queue = self._queue[:count], self._queue[count:]
        self._queued_bytes -= size
        return batch


def fail(operations: list[Operation], message: str, *, maybe_written: bool = False) -> None:
    for operation in operations:
        operation.fail(message, maybe_written=maybe_written)
