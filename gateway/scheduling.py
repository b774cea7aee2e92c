"""Three ways to ask less of the event loop."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def resolve(future: asyncio.Future[T], result: T, alone: bool) -> None:
    """Sets the result, unless there is one.

    A request that is `alone` goes on at once, up to its next wait, and the caller tidies up while it waits. In a crowd
    each is left to the next turn of the loop, since the same step for one after another keeps the CPU's caches warm.
    """
    if alone and (callbacks := future._callbacks):  # one that is done has none
        wake, context = callbacks[0]
        future.remove_done_callback(wake)
        future.set_result(result)
        try:
            context.run(wake, future)
        except RuntimeError:  # asyncio refuses to enter one task from inside another
            future.get_loop().call_soon(wake, future, context=context)
    elif not future.done():
        future.set_result(result)


class Alarm:
    """One timer for a deadline that keeps moving: it is only reset when it would ring too late."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self.deadline = self._timer_at = 0.0
        self._ring = ring
        self._timer: asyncio.TimerHandle | None = None

    def set(self, deadline: float) -> None:
        """On the monotonic clock."""
        self.deadline = deadline
        if self._timer is None or deadline < self._timer_at:
            self.cancel()
            self._timer_at = deadline
            self._timer = asyncio.get_running_loop().call_later(max(0.001, deadline - time.monotonic()), self._check)

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _check(self) -> None:
        self._timer = None
        if time.monotonic() < self.deadline:
            self.set(self.deadline)
        else:
            self._ring()


class Burst:
    """Makes the calls that were asked for in one turn of the loop together, in the next.

    Socket writes cost less back to back, as the peer is woken once and the CPU's caches stay warm. A lone request
    should write at once instead, since the extra turn would only delay it.
    """

    def __init__(self, call: Callable[..., None]) -> None:
        self._call = call
        self._queued: list[tuple[Any, ...]] = []

    def add(self, *arguments: Any) -> None:
        if not self._queued:
            asyncio.get_running_loop().call_soon(self._run)
        self._queued.append(arguments)

    def _run(self) -> None:
        queued, self._queued, call = self._queued, [], self._call
        for arguments in queued:
            try:
                call(*arguments)
            except Exception as error:  # the others must still be made
                asyncio.get_running_loop().call_exception_handler({"message": "a call failed", "exception": error})
