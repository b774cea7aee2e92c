"""What it costs to start the gateway, and to run each command."""

import time
from collections.abc import Iterator, Sequence
from statistics import median

from bench.cases import MANY_ROUTES
from bench.meter import Cost, Meter
from bench.process import Server

RUNS = 3


def _median(costs: Sequence[Cost]) -> Cost:
    return Cost(costs[0].case, median(cost.cpu_us for cost in costs), median(cost.wall_ms for cost in costs))


def _until_now(case: str, server: Server) -> Cost:
    with server:
        return Cost(case, server.cpu_seconds() * 1e6, (time.perf_counter() - server.started) * 1e3)


def start_up(meter: Meter) -> Iterator[Cost]:
    variants = {
        "Redis": {},
        "SQLite": {"store": "sqlite:///idemgw.db"},
        "Redis, 1,000 routes": {"routes": MANY_ROUTES},
    }
    for name, settings in variants.items():
        yield _median([_until_now(f"Start until ready, {name}", meter.rig.gateway(**settings)) for _ in range(RUNS)])


def each_command(meter: Meter) -> Iterator[Cost]:
    yield from ()
