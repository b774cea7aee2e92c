"""After a lost response, probes the backend with a harmless request to find out whether it is down."""

import asyncio
import time
from collections.abc import Iterable

from gateway.telemetry import log, metrics
from gateway.upstream import Lost, NotSent, Upstream

_PROBE_SECONDS, _PAUSE = 1.5, 0.25
_FROM_A_PROXY = (502, 503, 504)  # any other status shows that the application is running


class Trials:
    """Lets one request through now and then. The pause grows, since each trial may use up a key."""

    def __init__(self, *, growth: int, longest_pause: float) -> None:
        self._growth, self._longest_pause = growth, longest_pause
        self._pause = 1.0
        self._next_at = time.monotonic() + self._pause

    def allow_one(self) -> bool:
        if time.monotonic() < self._next_at:
            return False
        self._pause = min(self._growth * self._pause, self._longest_pause)
        self._next_at = time.monotonic() + self._pause
        return True


class Health:
    def __init__(self, upstream: Upstream, probe: str | None) -> None:
        self.is_doubted = False
        """True from a lost response until the probe passes or a later request gets a response."""
        self.recovered_at = 0.0
        self.origin = upstream.origin
        self._upstream, self._probe = upstream, probe
        self._gauge = metrics.BACKEND_FAILING.labels(str(upstream.origin))
        self._host = self._lost_host = b""
        self._doubted_at = 0.0
        self._trusts_probe = True
        self._is_probe_suspect = False
        """A real request succeeded although the probe had failed, so the probe may be wrong."""
        self._trials: Trials | None = None
        """Set while the backend is failing."""
        self._probed = asyncio.Event()
        self._probing: asyncio.Task[None] | None = None

    def answered(self, host: bytes, sent_at: float) -> None:
        self._host = host  # the probe asks for a host that has worked, not for one that a client made up
        if self.is_doubted and sent_at > self._doubted_at:
            self._is_probe_suspect = bool(self._trials)
            self._recover()

    def lost(self, host: bytes) -> None:
        if not self._probe:
            return
        if self._trusts_probe and not (self._is_probe_suspect or self.is_doubted):
            self.is_doubted, self._doubted_at = True, time.monotonic()
            self._probed.clear()
        self._lost_host = host
        self._probing = self._probing or asyncio.create_task(self._keep_probing(self._probe))

    async def admits(self) -> bool:
        """Whether a new key may go to a backend that has lost a response. Waits for the first probe."""
        await self._probed.wait()
        return not self._trials or self._trials.allow_one()

    def close(self, successors: Iterable["Health"] = ()) -> None:
        """Stops probing. After a reload, the successors for the same backend take over a suspected failure."""
        for successor in successors:
            if self.is_doubted and successor.origin == self.origin:
                successor.lost(self._host or self._lost_host)
        self._probe = None  # a request that is still running must not start the probes again
        if self._probing:
            self._probing.cancel()
        self._gauge.set(0)
        self._trials = None
        self._recover()

    async def _keep_probing(self, probe: str) -> None:
        try:
            while True:
                was_suspect = self._is_probe_suspect
                failure = await self._probe_once(probe, self._host or self._lost_host)
                if was_suspect or not failure:
                    return self._judge_probe(failure)
                if not (self.is_doubted or self._is_probe_suspect):
                    return None
                if self.is_doubted and not self._trials:
                    self._trials = Trials(growth=4, longest_pause=60)
                    self._gauge.set(1)
                    log.event("backend_failing", "error", upstream=str(self.origin), cause=failure)
                self._probed.set()
                await asyncio.sleep(_PAUSE)
        finally:
            self._probing = None

    async def _probe_once(self, probe: str, host: bytes) -> str:
        """Returns the error, or an empty string if the probe passed."""
        method, target = probe.split()
        headers = [(b"User-Agent", b"idemgw-health"), *([(b"Host", host)] if host else [])]
        try:
            # On a new connection: an idle one may belong to the same dying worker that lost the response.
            reply = await self._upstream.get(target, headers, _PROBE_SECONDS, method=method.upper(), reuse=False)
        except (NotSent, Lost) as failure:
            return f"the probe got no response: {failure}"
        return f"the probe got {reply.status}" if reply.status in _FROM_A_PROXY else ""

    def _recover(self) -> None:
        if self._trials:
            self._trials, self.recovered_at = None, time.monotonic()
            self._gauge.set(0)
            log.event("backend_recovered", upstream=str(self.origin))
        self.is_doubted = False
        self._probed.set()

    def _judge_probe(self, failure: str) -> None:
        """Ignores a probe that fails while real requests succeed. Otherwise one bad request could block all callers."""
        self._trusts_probe, self._is_probe_suspect = not failure, False
        self._recover()
        if failure:
            fix = "set `health` to a request that the backend responds to quickly"
            log.event("probe_ignored", "warning", upstream=str(self.origin), cause=failure, fix=fix)
