"""Decides whether a route accepts new keys now. This comes before the claim, so a refused key stays unused."""

import time

from gateway.http.client import Terms
from gateway.identity import Identity
from gateway.problems import Problem
from gateway.proxy.health import Health, Trials
from gateway.records.states import Event, Outcome

_MANY_CALLERS = 5


class Admission:
    def __init__(self, terms: Terms, health: Health) -> None:
        self._terms, self._health = terms, health
        self._unanswered: set[int] = set()
        """The callers whose responses were lost since this route last got a response."""
        self._lost_at = 0.0
        self._trials: Trials | None = None

    @property
    def is_open(self) -> bool:
        return not (self._terms.draining or self._health.is_doubted or self._trials)

    async def enter(self, identity: Identity) -> None:
        if self._health.is_doubted and not await self._health.admits():
            raise _unavailable("backend_failing")
        if self._terms.draining:
            raise Problem("overloaded", "The gateway is shutting down.")
        if self._lost_at < self._health.recovered_at:  # those losses came from an outage that has ended
            self._forget_losses()
        if self._trials and not self._health.is_doubted and not self._trials.allow_one():
            raise _unavailable("route_failing")

    def note(self, identity: Identity, outcome: Outcome, sent_at: float) -> None:
        host = identity.request.fields.get(b"host", b"")
        if outcome.event is Event.LOST:
            self._health.lost(host)
            if self._lost_at < self._health.recovered_at:
                self._forget_losses()
            self._lost_at = time.monotonic()
            if not self._trials:
                self._unanswered.add(_caller(identity))
                self._trials = Trials(growth=2, longest_pause=8) if len(self._unanswered) >= _MANY_CALLERS else None
        elif outcome.event in (Event.SUCCESS, Event.ERROR):  # any other response may come from a proxy, not the backend
            self._health.answered(host, sent_at)
            if self._unanswered:
                self._forget_losses()

    def _forget_losses(self) -> None:
        self._unanswered.clear()
        self._trials = None


def _caller(identity: Identity) -> int:
    """A rough caller id, only for counting. It does no harm here if two callers get the same one."""
    request = identity.request
    signs = map(request.fields.get, (b"authorization", b"x-api-key", b"x-forwarded-for"))
    return hash(identity.caller or next(filter(None, signs), request.peer))


def _unavailable(cause: str) -> Problem:
    return Problem("upstream_unavailable", "The backend is failing, so no new request is sent to it.", cause=cause)
