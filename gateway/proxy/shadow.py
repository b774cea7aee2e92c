"""Shadow mode: the request is forwarded, and a background observer writes the records that enforce mode would.

They are ordinary records. So a retry that arrives after the switch to enforce is replayed, and does not run again.
"""

import asyncio
import contextlib
import time

from msgspec.structs import replace

from gateway.budget import Room
from gateway.http import Client
from gateway.identity import Identity
from gateway.identity.spool import Spool
from gateway.ledger import Claim, Existing, Ledger
from gateway.ledger.deliveries import as_recorded, note_delivery
from gateway.messages import Request
from gateway.problems import Problem
from gateway.protocols import NotGuarded
from gateway.proxy import refusals
from gateway.proxy.passthrough import forward
from gateway.proxy.plan import OBSTACLES, Plan
from gateway.proxy.recording import Recording
from gateway.proxy.workload import Workload
from gateway.records import Record, State, states
from gateway.records.codec import Unreadable
from gateway.records.record import new_token
from gateway.records.sameness import difference
from gateway.records.states import Event, Refused, Verdict
from gateway.routes import Match
from gateway.store import StoreError
from gateway.telemetry import metrics
from gateway.telemetry.report import Report, milliseconds
from gateway.upstream import Failure, Lost

_ONLY_ENFORCE_REFUSES = ("request_too_large", "request_timeout", "overloaded")


async def shadow(client: Client, match: Match[Plan], report: Report, ledger: Ledger, workload: Workload) -> None:
    """Raises Problem or Gone, as pass-through does. The observer writes the log line."""
    plan, started, reuse = match.route, time.monotonic(), not match.route.route.fresh_connections
    if len(workload.observers) >= workload.limits.in_flight:
        metrics.SHADOWED.labels(plan.label, "overloaded").inc()
        return await forward(client, plan.upstream, workload, reuse=reuse)
    body: bytes | Spool | Problem
    try:
        body = await client.read_body(plan.route.largest_body, may_spool=not plan.route.secret)
    except BaseException as error:
        if not (isinstance(error, Problem) and error.code in _ONLY_ENFORCE_REFUSES):
            if client.spool is not None:
                client.spool.close()
            raise
        body = error.with_traceback(None)
    observer = _Observer(ledger, workload, match, report, client.leave_room())
    workload.observers.start(observer.run(client.request, body, client.spool))
    try:
        return await forward(client, plan.upstream, workload, reuse=reuse, recording=observer.recording)
    except Problem as problem:
        report.status = problem.status
        raise
    finally:
        report.status, report.duration_ms = client.status or report.status, milliseconds(time.monotonic() - started)
        observer.recording.fail(Lost(Failure.ABANDONED), None)
        observer.forwarded.set()


class _Observer:
    def __init__(self, ledger: Ledger, workload: Workload, match: Match[Plan], report: Report, room: Room) -> None:
        self.recording = Recording(match.route, room)
        self.forwarded = asyncio.Event()
        self._ledger, self._workload = ledger, workload
        self._match, self._plan, self._report, self._room = match, match.route, report, room

    async def run(self, request: Request, body: bytes | Spool | Problem, spool: Spool | None) -> None:
        plan, report = self._plan, self._report

        async def read(limit: int) -> bytes | Spool:
            if isinstance(body, Problem):
                raise body
            return body

        with self._room, contextlib.nullcontext() if spool is None else contextlib.closing(spool):
            try:
                identity = await as_recorded(self._ledger, await plan.identifier.identify(request, self._match, read))
                report.key, report.record, report.caller = identity.key, identity.id.hex(), identity.caller
                await self._observe(
                    identity, plan.claim_for(identity, self._match, b"" if isinstance(body, Problem) else body)
                )
            except NotGuarded:
                report.would_be = "passed"
            except OBSTACLES as obstacle:
                problem = refusals.for_obstacle(obstacle)
                report.would_be = "passed" if plan.forwards_despite(obstacle) else problem.code
                report.cause, report.waived = problem.cause, problem.code if report.would_be == "passed" else ""
            finally:
                await self.forwarded.wait()
        metrics.SHADOWED.labels(plan.label, report.would_be).inc()
        report.decision = "passed"
        plan.reporter.report(report, request)

    async def _observe(self, identity: Identity, wanted: Record) -> None:
        ledger, report = self._ledger, self._report
        try:
            claim = await ledger.claim(identity, wanted, self._plan.route.wait, self._room, None)
        except StoreError:
            # The claim may still reach the store. Without an outcome, it would become unknown when its lease ends.
            outcome = await self.recording.outcome
            if len(ledger.pending_writes) < self._workload.limits.late_calls:
                await ledger.record(Claim(identity.id, wanted, new_token(), 0), outcome, self._room)
            raise
        if isinstance(claim, Existing):
            return await self._observe_duplicate(identity, wanted, claim)
        answered_at = await self.recording.answered_at
        with contextlib.nullcontext() if self.recording.outcome.done() else ledger.renewing(claim):
            outcome = await self.recording.outcome
        is_overdue = answered_at > claim.deadline and outcome.event is not Event.NOT_SENT
        under_enforce = replace(outcome, event=Event.LOST, cause=Failure.TIMEOUT) if is_overdue else outcome
        report.timeout_ms = claim.record.timeout if is_overdue else 0
        problem = refusals.for_outcome(under_enforce, claim.id)
        report.would_be, report.cause = (problem.code, problem.cause) if problem else ("executed", "")
        await ledger.record(claim, outcome, self._room)
        if identity.alias:
            await note_delivery(ledger, identity, claim, outcome)
        return None

    async def _observe_duplicate(self, identity: Identity, wanted: Record, existing: Existing) -> None:
        report = self._report
        report.would_be, report.stored_status = existing.verdict.value, existing.record.status
        if differs := difference(existing.record, identity):
            report.differs, report.hint = differs.names, differs.hint
        outcome = await self.recording.outcome
        if existing.verdict is Verdict.REPLAY and existing.record.state is State.FAILED:
            report.cause = "retry_succeeded" if outcome.event is Event.SUCCESS else ""  # a failure can be a 200
        if not differs:
            with contextlib.suppress(StoreError, Unreadable, Refused):
                await self._ledger.change(
                    identity.id, lambda found, now: states.adopt(found, wanted, outcome, identity, now)
                )
