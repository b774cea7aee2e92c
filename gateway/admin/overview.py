"""The figures at the top of the console."""

import socket
from collections import Counter
from datetime import datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from prometheus_client import CollectorRegistry

from gateway import __version__
from gateway.admin.status import Status
from gateway.admin.views import moment


class StoreFinding(msgspec.Struct):
    level: Literal["ok", "unknown", "warning", "error"]
    topic: str
    text: str
    fix: str


class StoreHealth(msgspec.Struct):
    location: str
    reachable: bool
    accepts_claims: bool
    seconds: Annotated[float, Meta(description="How long the last check's round trip took.")]
    findings: list[StoreFinding]


class Counts(msgspec.Struct):
    """Held records in the whole namespace, counted about once a second."""

    at: datetime
    unknown: int
    in_progress: int
    oldest_unknown_since: datetime | None


class Overview(msgspec.Struct):
    version: str
    gateway: str
    namespace: str
    ready: bool
    routes: list[str]
    store: StoreHealth
    counts: Counts | None
    decisions: Annotated[dict[str, int], Meta(description="This gateway's requests since it started, by decision.")]


def count_decisions(registry: CollectorRegistry) -> dict[str, int]:
    """With several workers this reads files, so it belongs in a thread."""
    totals: Counter[str] = Counter()
    for family in registry.collect():
        for sample in family.samples:
            if sample.name == "idemgw_requests_total":
                totals[sample.labels["decision"]] += int(sample.value)
    return dict(totals)


def overview(status: Status, decisions: dict[str, int]) -> Overview:
    config, health, counts = status.config, status.health, None
    if (census := status.census) and health.reachable:
        oldest = moment(census.oldest_due) if census.oldest_due else None
        counts = Counts(moment(census.now), census.due, census.open - census.due, oldest)
    findings = [StoreFinding(found.level, found.topic, found.text, found.fix) for found in health.findings]
    return Overview(
        version=__version__,
        gateway=socket.gethostname(),
        namespace=config.namespace,
        ready=status.is_ready(),
        routes=list(dict.fromkeys(route.label for route in config.routes if route.mode != "pass")),
        store=StoreHealth(config.store.location, health.reachable, health.accepts_claims, health.seconds, findings),
        counts=counts,
        decisions=decisions,
    )
