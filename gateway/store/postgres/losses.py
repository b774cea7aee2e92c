"""Notices that the table has lost records. Each write leaves a marker row, and the latest must still be there."""

import math
import time

from gateway.store.contract import Observer

MARKER_LIFE = 30 * 86400
_RENEW_AFTER = 86400
_SAME_LOSS_SECONDS = 5  # each process notices one loss separately


class LossDetector:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self.latest: bytes | None = None
        """The marker of this process's last confirmed write."""
        self.retired: list[bytes] = []
        """Earlier markers. Each later write deletes one."""
        self.has_news = False
        """This process has found a loss, and has yet to start the quarantine."""
        self._closed_until: int | None = None
        self._marked_at = self._reopens_at = self._alarmed_at = -math.inf

    @property
    def needs_marker(self) -> bool:
        return self.has_news or time.monotonic() - self._marked_at > _RENEW_AFTER

    @property
    def is_quarantined(self) -> bool:
        return self.has_news or time.monotonic() < self._reopens_at

    def missed(self, marker: bytes | None) -> None:
        """Only the latest marker shows a loss. The other lane may have deleted an earlier one on purpose."""
        if marker == self.latest and not self.has_news:
            self.has_news = True
            self.alarm()

    def marked(self, marker: bytes, *, deleted: bytes | None, started_quarantine: bool) -> None:
        if self.has_news and not started_quarantine:
            return
        self.retired = [old for old in (*self.retired, self.latest) if old and old != deleted]
        self.latest, self._marked_at, self.has_news = marker, time.monotonic(), False

    def observe(self, now: int, closed_until: int) -> None:
        """The quarantine is a row of the table, so every gateway sees it."""
        before, self._closed_until = self._closed_until, closed_until
        if closed_until != before:
            self._reopens_at = time.monotonic() + (closed_until - now) / 1000
            if closed_until > (now if before is None else before):
                self.alarm()

    def alarm(self) -> None:
        if time.monotonic() - self._alarmed_at > _SAME_LOSS_SECONDS:
            self._alarmed_at = time.monotonic()
            self._observer.store_lost_records()
