"""Large bodies are parsed in a helper process. A thread would not do: the parsers hold the GIL."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

from gateway.identity.body import Body, BodyRules, read_body
from gateway.problems import Problem

_IDLE_SECONDS = 30


class Offload:
    """One body at a time, which bounds memory. The process exists only while there is such work."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._turn = asyncio.Lock()
        self._idle: asyncio.TimerHandle | None = None

    async def read_body(self, rules: BodyRules, content_type: bytes, encoding: bytes, raw: bytes) -> Body:
        loop = asyncio.get_running_loop()
        async with self._turn:
            if self._idle:
                self._idle.cancel()
            try:
                self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _follow_parent)
                return await loop.run_in_executor(
                    self._pool, read_body, rules, content_type, encoding, raw, sys.maxsize
                )
            except (BrokenExecutor, MemoryError, OSError) as error:
                self.close()
                raise Problem("overloaded", "The body could not be read just now.", cause=repr(error)) from None
            finally:
                self._idle = loop.call_later(_IDLE_SECONDS, self.close)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._pool = None


def _follow_parent() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a draining parent still needs it

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
