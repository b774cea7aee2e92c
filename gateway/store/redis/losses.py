"""Notices that Redis has lost records: each group's marker counts claims, and the count must never fall."""

import time

from gateway.config.store import StoreSettings
from gateway.store.contract import Observer
from gateway.store.redis.layout import BUCKETS

_WATCH_NOTHING = -1  # no count is lower, so a command never reports a loss
_OUT_OF_REACH = 1 << 20  # more than a count can have grown since this gateway saw it
_SAME_LOSS_SECONDS = 5  # the groups of a Cluster notice one loss separately


class LossDetector:
    def __init__(self, settings: StoreSettings, observer: Observer, *, serving: bool) -> None:
        self.quarantine = int(settings.quarantine * 1000)
        self._observer = observer
        self.serving = serving
        self.claims = [0 if serving else _WATCH_NOTHING] * len(BUCKETS)
        """For each group, the highest count that this process is sure of."""
        self._closed_until: dict[int, int] = {}
        self._reopens_at = self._alarmed_at = -float("inf")
        self.alarms = 0
        """Rises with each sign of a loss."""
        self.replicated = False
        """A replica has been seen, on any primary. From then on a claim needs at least one."""

    @property
    def quarantined_for(self) -> float:
        return max(0, self._reopens_at - time.monotonic())

    def count(self, group: int, claims: int, *, confirmed: bool) -> None:
        """Remembers a group's count of claims. Of an unconfirmed count, it remembers only that the marker exists.

        A failover may lose unconfirmed claims. That is no loss, because their requests were never forwarded.
        """
        if self.serving and (known := claims if confirmed else min(claims, 1)) > self.claims[group]:
            self.claims[group] = known

    def observe(self, group: int, now: int, closed_until: int) -> None:
        if closed_until != (before := self._closed_until.get(group)):
            self._closed_until[group] = closed_until
            self._reopens_at = max(self._reopens_at, time.monotonic() + (closed_until - now) / 1000)
            is_news = closed_until > now if before is None else closed_until > before
            self.alarms += is_news
            if is_news and time.monotonic() - self._alarmed_at > _SAME_LOSS_SECONDS:
                self._alarmed_at = time.monotonic()
                self._observer.store_lost_records()

    def declare_loss(self) -> None:
        """For a loss that the markers do not show, such as an eviction.

        It raises the expected counts, so the next call of each group finds its marker too low and starts a quarantine.
        """
        if self.serving:
            self.alarms += 1
            self.claims = [count + _OUT_OF_REACH for count in self.claims]


def why_closed(now: int, closed_until: int) -> str:
    seconds = (closed_until - now) / 1000
    return f"Redis has lost records, so new keys are refused for {seconds:.0f}s more" if seconds > 0 else ""
