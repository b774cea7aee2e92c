"""Waiting for conditions, and doing two things at once."""

import threading
import time
from concurrent.futures import Future

PATIENCE = 30  # seconds; generous, since only a failing test ever waits this long


def eventually(probe, timeout=PATIENCE, interval=0.03):
    """Polls until `probe()` is truthy and returns that value. Failed assertions and socket errors mean "not yet"."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if value := probe():
                return value
            last = value
        except (AssertionError, OSError) as error:
            last = error
        if time.monotonic() > deadline:
            raise AssertionError(f"still {last!r} after {timeout} s")
        time.sleep(interval)


def in_background(function, *args, **kwargs):
    """Calls `function` in a thread of its own and returns a Future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
