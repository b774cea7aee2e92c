"""One checked round of the standard load: wrk, 64 connections, a small refund."""

import json
import subprocess
import uuid
from dataclasses import dataclass

import uvloop

from bench.client import REFUND, connected, post
from bench.process import BenchError, Server
from bench.rig import YARDSTICKS, Rig, tool

LOADS = {"first": "First request", "replay": "Replay", "pass": "Pass-through"}
CONNECTIONS = 64
REPLAYED_KEYS = 200


@dataclass(frozen=True)
class Round:
    requests: int
    seconds: float
    cpu_seconds: float

    @property
    def cpu_us(self) -> float:
        # The requests that wrk hung up on cost CPU too. Leaving them out would count against the slower contender.
        return self.cpu_seconds / (self.requests + CONNECTIONS) * 1e6


async def _store_answers(server: Server, prefix: str) -> None:
    async with connected(server.port) as (connection,):
        for index in range(REPLAYED_KEYS):
            request = post(f"{prefix}-{index}")
            first, again = await connection.ask(request), await connection.ask(request)
            if first.body != again.body:
                raise BenchError(f"{server.home.name} answered a retry with {again.body!r}, not {first.body!r}")


def run_round(rig: Rig, server: Server, load: str, seconds: int) -> Round:
    """Fails unless every answer was a 201 and the backend saw each request once or, for replays, none."""
    prefix = uuid.uuid4().hex[:12]
    if load == "replay":
        uvloop.run(_store_answers(server, prefix))
    command = [tool("wrk"), "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", "--timeout", "10s"]
    command += ["-s", str(YARDSTICKS / "load.lua"), server.url, "--", load, prefix, str(REPLAYED_KEYS), REFUND.decode()]

    cpu, reached = server.cpu_seconds_at_rest(), rig.backend_requests()
    wrk = subprocess.run(command, capture_output=True, text=True)
    cpu, reached = server.cpu_seconds_at_rest() - cpu, rig.backend_requests() - reached

    what = f"{server.home.name}, {load}"
    if wrk.returncode:
        raise BenchError(f"{what}: wrk failed: {wrk.stdout}{wrk.stderr}")
    report = json.loads(wrk.stdout.splitlines()[-1])
    if report["errors"] or set(report["statuses"]) != {"201"}:
        raise BenchError(f"{what}: expected only 201, got {report['statuses']} and {report['errors']} socket errors")
    answered = report["statuses"]["201"]
    # wrk hangs up on the requests that are under way when its time is over.
    if reached not in ([0] if load == "replay" else range(answered, answered + CONNECTIONS + 1)):
        raise BenchError(f"{what}: {answered} answers, but {reached} requests reached the backend")
    return Round(answered, report["seconds"], cpu)
