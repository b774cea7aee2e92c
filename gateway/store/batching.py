"""Concurrent operations share one round trip: whatever arrives during a call goes in the next."""

import abc
import asyncio
import time

from gateway.store.contract import Observer, Operation

BATCH_BYTES = 4 << 20
"""Each way. One operation may be larger."""
_BATCH_OPERATIONS = 500


class Batcher(abc.ABC):
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._queue: list[Operation] = []
        self._queued_bytes = 0
        self._batch: list[Operation] = []
        self._wake: asyncio.Future[None] | None = None
        self._closed = False
        self._task = asyncio.create_task(self._run())

    def submit(self, operation: Operation) -> None:
        if self._closed:
            return operation.fail("the store is closed")
        self._queue.append(operation)
        self._queued_bytes += len(operation.data)
        if self._wake:
            self._wake.set_result(None)
            self._wake = None
        return None

    async def stop(self) -> list[Operation]:
        """Returns the operations that are still unanswered."""
        self._closed, self._wake = True, None
        self._task.cancel()
        await asyncio.wait([self._task])
        for operation in self._batch:
            operation.resent = True
        left, self._batch, self._queue = self._batch + self._queue, [], []
        return [operation for operation in left if not operation.future.done()]

    async def close(self) -> None:
        fail(await self.stop(), "the store is closed")

    @abc.abstractmethod
    async def _execute(self, batch: list[Operation]) -> None:
        """Finishes, fails or resubmits each operation."""

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        while not self._closed:  # a library may swallow the cancellation
            if not self._queue:
                self._wake = loop.create_future()
                await self._wake
            self._batch, started = self._take(), time.monotonic()
            try:
                await self._execute(self._batch)
            except Exception as error:  # nobody may be left waiting
                fail(self._batch, f"the store call was cut short: {error!r}", maybe_written=True)
            self._batch = []
            self._observer.store_called(time.monotonic() - started)

    def _take(self) -> list[Operation]:
        count, size = len(self._queue), self._queued_bytes
        if count > _BATCH_OPERATIONS or size > BATCH_BYTES:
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
