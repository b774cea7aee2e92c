"""What happened to one request."""

import re
import time
from collections.abc import Callable
from datetime import UTC, datetime

import msgspec
from prometheus_client import Counter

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


def milliseconds_since(started: float) -> float:
    return int((time.monotonic() - started) * 1e6) / 1000


SpanExporter = Callable[[Report, bytes], None]
"""Takes a finished report and the request's traceparent header."""


class Reporter:
    """For one route."""

    def __init__(self, route: str, *, enforced: bool, logs: bool, export_span: SpanExporter | None = None) -> None:
        self.route = route
        self._logs = logs
        self._export_span = export_span
        self._counters: dict[str, Counter] = {}
        self._time_backend: Callable[[float], None] | None = None
        for decision in _EXPECTED if enforced else ["passed"]:
            self._counter(decision)

    def count(self, decision: str) -> None:
        (self._counters.get(decision) or self._counter(decision)).inc()

    def report(self, report: Report, traceparent: bytes) -> None:
        self.count(report.decision)
        if report.decision != "passed":
            metrics.OVERHEAD.observe((report.duration_ms - report.backend_ms - report.waited_ms) / 1000)
            if report.backend_ms:
                self._time_backend = self._time_backend or metrics.BACKEND.labels(self.route).observe
                self._time_backend(report.backend_ms / 1000)
        self.describe(report, traceparent)

    def describe(self, report: Report, traceparent: bytes) -> None:
        """The log line and the span."""
        report.time = datetime.now(UTC)
        if report.decision in _WARNINGS:
            report.level = "warning"
        if traceparent:
            report.trace_id = parse_traceparent(traceparent)[:16].hex()
        if self._logs:
            log.line(report)
        if self._export_span:
            self._export_span(report, traceparent)

    def _counter(self, decision: str) -> Counter:
        counter = self._counters[decision] = metrics.REQUESTS.labels(self.route, decision)
        return counter
