"""Every metric. Labels hold route names and fixed words, never anything from a request.

With several workers, prometheus-client must find its directory in the environment before this is imported.
"""

import os
import platform
from array import array
from bisect import bisect_right

import prometheus_client
from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, multiprocess

from gateway import __version__

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

UNMATCHED = "unmatched"
"""The route label of requests that match no route."""

_QUICK = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5)
_SLOW = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


def _summed(name: str, text: str, *labels: str) -> Gauge:
    return Gauge(name, text, labels, multiprocess_mode="livesum")


def _single(name: str, text: str, *labels: str) -> Gauge:
    """Set by the supervising process alone."""
    return Gauge(name, text, labels, multiprocess_mode="livemostrecent")


REQUESTS = Counter("idemgw_requests", "Requests, by what was done with them.", ["route", "decision"])
UNGUARDED = Counter(
    "idemgw_unguarded_requests", "Requests on a guarded route that were forwarded with no record.", ["route", "reason"]
)
SHADOWED = Counter(
    "idemgw_shadow_requests", "Requests in shadow mode, by what enforce would have done.", ["route", "decision"]
)
CHANGED_DELIVERIES = Counter(
    "idemgw_changed_deliveries", "Webhook ids that ran again because the body differed.", ["route"]
)
OVERHEAD = Histogram(
    "idemgw_overhead_seconds", "Time that a guarded request spends in the gateway and the store.", buckets=_QUICK
)
BACKEND = Histogram(
    "idemgw_backend_seconds", "Time that the backend takes over a guarded request.", ["route"], buckets=_SLOW
)
STORED = Histogram("idemgw_stored_bytes", "Size of settled records.", buckets=[512 * 4**power for power in range(8)])

IN_FLIGHT = _summed("idemgw_in_flight_requests", "Requests being handled.", "kind")
WAITERS = _summed("idemgw_waiting_requests", "Duplicates waiting for a running request.")
LATE_CALLS = _summed("idemgw_late_calls", "Timed-out calls that are still listened to.")
BUFFERED = _summed("idemgw_buffered_bytes", "Bodies held in memory.")
CONNECTIONS = _summed("idemgw_client_connections", "Open client connections.")

UNKNOWN = _single(
    "idemgw_unknown_records", "Held records whose outcome is unknown. Each gateway reports the whole namespace."
)
UNKNOWN_AGE = _single("idemgw_unknown_oldest_age_seconds", "How long the oldest of them has been unknown.")
LATE_ANSWERS = Counter("idemgw_late_answers", "Answers that came after the timeout.", ["route"])
AFTER_RELEASE = Counter("idemgw_answers_after_release", "Answers to attempts that had been released or superseded.")
RECONCILIATIONS = Counter(
    "idemgw_reconciliations", "Questions to the backend about unknown outcomes.", ["route", "result"]
)
RECORD_ACTIONS = Counter("idemgw_record_actions", "Audited actions on records through this gateway.", ["action"])

STORE_SECONDS = Histogram(
    "idemgw_store_seconds", "Round trips to the store; each may carry many operations.", buckets=_QUICK
)
STORE_ERRORS = Counter("idemgw_store_errors", "Store operations that failed or were refused.", ["operation"])
STORE_UP = _single("idemgw_store_up", "1 if the store answers.")
STORE_ACCEPTING = _single("idemgw_store_accepting_claims", "1 if the store is fit to take new keys.")
STORE_WARNINGS = _single("idemgw_store_warning", "1 if a check of the store has found a risk or a fault.", "topic")
STORE_LOSSES = Counter("idemgw_store_data_losses", "Times that the store was found to have lost records.")
OUTCOME_FAILURES = Counter("idemgw_outcome_write_failures", "Outcomes that could not be written before the reply.")
PENDING_WRITES = _summed("idemgw_pending_outcome_writes", "Outcomes and releases that are being retried.")

RELOADS = Counter("idemgw_config_reloads", "Reloads of the configuration.", ["result"])
RELOAD_OK = _single("idemgw_config_last_reload_successful", "0 while the file differs from what is running.")
CONFIG = _single("idemgw_config_info", "1 for the hash of the running configuration, secrets left out.", "hash")
BUILD = _single("idemgw_build_info", "The gateway's version.", "version", "python")
WORKER_RESTARTS = Counter("idemgw_worker_restarts", "Workers that died and were started again.")
DROPPED_LINES = Counter("idemgw_dropped_log_lines", "Log lines dropped because standard output was not being read.")

STORE_TOPICS = ("connection", "discovery", "eviction", "persistence", "memory", "role", "replicas", "data loss")


def observe_all(histogram: Histogram, waiting: "array[float]") -> None:
    """Empties `waiting`. One by one, observations cost ten times more."""
    values, below = sorted(waiting), 0
    del waiting[:]
    for bound, bucket in zip(histogram._upper_bounds, histogram._buckets, strict=True):
        if (upto := bisect_right(values, bound)) > below:
            bucket.inc(upto - below)
            below = upto
    histogram._sum.inc(sum(values))


class Samples:
    """Observations that wait for `publish_samples`."""

    def __init__(self, histogram: Histogram) -> None:
        self.histogram = histogram
        self.values = array("d")
        self.observe = self.values.append


OVERHEAD_SAMPLES, STORED_SAMPLES, STORE_SAMPLES = _ALL_SAMPLES = [
    Samples(one) for one in (OVERHEAD, STORED, STORE_SECONDS)
]


def publish_samples() -> None:
    for samples in _ALL_SAMPLES:
        if samples.values:
            observe_all(samples.histogram, samples.values)


def start() -> None:
    """A series that appears only with its first event would hide that event from `increase`."""
    BUILD.labels(__version__, platform.python_version()).set(1)
    for result in ("applied", "refused"):
        RELOADS.labels(result)
    for operation in ("claim", "outcome", "read"):
        STORE_ERRORS.labels(operation)


def registry() -> CollectorRegistry:
    """What a scrape reads: the sum over all workers."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return REGISTRY
    merged = CollectorRegistry()
    multiprocess.MultiProcessCollector(merged)  # type: ignore[no-untyped-call]
    return merged
