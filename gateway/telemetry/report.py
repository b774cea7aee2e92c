"""What happened to one request."""

import re
import time
from array import array
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache

import msgspec

from gateway.telemetry import log, metrics

_TRACEPARENT = re.compile(rb"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}")
_WARNINGS = frozenset(["outcome_unknown", "store_unavailable", "upstream_unavailable", "overloaded"])
# These exist from the start: `increase` does not see the event that a series appears with, and alerts rest on them.
_EXPECTED = ("executed", "replayed", "key_missing", "key_invalid", "key_reused", "credential_changed", *_WARNINGS)


class Report(msgspec.Struct, omit_defaults=True, gc=False):
    """This is the log line, so it never holds a credential, a query or a body."""

    time: datetime | None
    level: str
    event: str
    route: str
    method: str
    path: str
    decision: str = ""
    status: int = 0
    key: str = ""
    record: str = ""
    caller: str = ""
    duration_ms: float = 0
    backend_ms: float = 0
    waited_ms: float = 0
    """For the client's body, or for the request that this one duplicates."""
    state: str = ""
    cause: str = ""
    hint: str = ""
    would_be: str = ""
    """In shadow mode, the decision that enforce would have made."""
    differs: list[str] | None = None
    request_id: str = ""
    trace_id: str = ""
    original_trace_id: str = ""
    original_span_id: str = ""


def parse_traceparent(header: bytes) -> bytes:
    """The trace id and the span id, or nothing."""
    found = _TRACEPARENT.match(header)
    return bytes.fromhex((found[1] + found[2]).decode()) if found else b""


def milliseconds(seconds: float) -> float:
    return int(seconds * 1e6) / 1000


def milliseconds_since(started: float) -> float:
    return milliseconds(time.monotonic() - started)


SpanExporter = Callable[[Report, bytes], None]
"""Takes a finished report and the request's traceparent header."""


class Reporter:
    """For one route. It keeps plain numbers and bytes until `publish`, as objects that linger slow the allocator."""

    def __init__(self, route: str, *, enforced: bool, logs: bool, export_span: SpanExporter | None = None) -> None:
        self.route = route
        self._logs = logs
        self._export_span = export_span
        self._decisions: list[str] = []
        self._backend_seconds = array("d")
        for decision in _EXPECTED if enforced else ["passed"]:
            metrics.REQUESTS.labels(route, decision)

    def count(self, decision: str) -> None:
        if not self._decisions:
            _due.append(self)
        self._decisions.append(decision)

    def report(self, report: Report, traceparent: bytes) -> None:
        """Times and logs a request. It does not count it."""
        report.time = datetime.now(UTC)
        if report.decision != "passed":
            metrics.OVERHEAD_SAMPLES.observe((report.duration_ms - report.backend_ms - report.waited_ms) / 1000)
            if report.backend_ms:
                self._backend_seconds.append(report.backend_ms / 1000)
            if report.decision in _WARNINGS:
                report.level = "warning"
        if traceparent:
            report.trace_id = parse_traceparent(traceparent)[:16].hex()
        if self._logs:
            log.line(report)
        if self._export_span:
            self._export_span(report, traceparent)

    def _publish(self) -> None:
        for decision, count in Counter(self._decisions).items():
            _requests(self.route, decision).inc(count)
        self._decisions.clear()
        if self._backend_seconds:
            metrics.observe_all(_backend(self.route), self._backend_seconds)


_due: list[Reporter] = []
_requests, _backend = cache(metrics.REQUESTS.labels), cache(metrics.BACKEND.labels)


def publish() -> None:
    """A worker calls this many times a second, and before each scrape."""
    while _due:
        _due.pop()._publish()
    metrics.publish_samples()
    log.flush()
