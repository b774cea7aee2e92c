"""Sends batches to the procedure in schema.sql. All but the data travels as JSON, which is cheap to make and read."""

import os
import secrets
from operator import attrgetter
from typing import Literal

import msgspec

from gateway.config.store import StoreSettings
from gateway.store.batching import Operation
from gateway.store.contract import ABSENT, Seen, StoreError
from gateway.store.postgres.connection import Connection, Disconnected, RolledBack
from gateway.store.postgres.losses import MARKER_LIFE, LossDetector

QUARANTINED = "PostgreSQL has lost records, so new keys are refused until the retries in flight have ended"
_CALL = b"CALL idemgw.swap($1::text::jsonb, $2::bytea, NULL, NULL)"
_BYTES_PER_TIMEOUT = 1 << 20
_ID = attrgetter("write.id")


class _Step(msgspec.Struct, frozen=True, gc=False):
    """An `Operation`, with the place of its data in the payload."""

    id: bytes
    expected: bytes
    version: bytes
    indexed: bool
    claim: bool
    milliseconds: int
    room: int
    start: int
    size: int


class _Request(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    namespace: str
    writer: int
    """The advisory lock that this lane's transactions hold."""
    lock_timeout: int
    is_resent: bool
    may_write: bool
    may_claim: bool
    watched: bytes | None
    """The marker of this process's last write. If it is missing, records have been lost."""
    marker: bytes | None
    """The marker to leave if anything is written."""
    must_mark: bool
    marker_life: int
    retired: bytes | None
    """A marker to delete."""
    quarantine: int | None
    """Start a quarantine of so many milliseconds."""
    steps: list[_Step]


class _Result(msgspec.Struct, frozen=True, array_like=True, gc=False):
    outcome: Literal["absent", "found", "swapped", "refused"]
    version: bytes = ABSENT
    written_at: int = 0
    size: int = 0


class _Reply(msgspec.Struct, frozen=True, gc=False):
    now: int
    closed_until: int
    is_lost: bool
    """The watched marker is missing."""
    had_turn: bool
    """False if this lane's last transaction has not ended."""
    has_written: bool
    results: list[_Result]


_REPLIES = msgspec.json.Decoder(_Reply)


class Lane:
    """One connection, with one batch on its way at a time."""

    def __init__(self, settings: StoreSettings, namespace: str, losses: LossDetector, *, for_large: bool) -> None:
        self.connection = Connection(settings)
        self.serving = False
        self.why_no_claims = self.why_no_calls = ""
        self._settings, self._namespace, self._losses, self._for_large = settings, namespace, losses, for_large
        self._writer = secrets.randbits(63)

    async def send(self, batch: list[Operation]) -> list[Operation]:
        """Returns the operations that must be sent again."""
        if self.why_no_calls:
            raise StoreError(self.why_no_calls)
        batch.sort(key=_ID)
        try:
            try:
                return await self._swap(batch, why_no_writes="")
            except RolledBack as error:  # the server may be full or read-only, so try again with reads alone
                self.connection.suspect()
                why_no_writes = str(error)
            return await self._swap(batch, why_no_writes)
        except Disconnected:
            if any(operation.resent for operation in batch):
                raise
            for operation in batch:
                operation.resent = True
            return batch

    async def _swap(self, batch: list[Operation], why_no_writes: str) -> list[Operation]:
        why_no_claims = self.why_no_claims
        request = self._request(batch, may_write=not why_no_writes, may_claim=not why_no_claims)
        size = sum(operation.size for operation in batch) if self._for_large else 0
        (text, fetched), doubt = await self.connection.call(
            _CALL,
            (msgspec.json.encode(request).decode(), b"".join([operation.write.data for operation in batch])),
            self._settings.timeout * (1 + size / _BYTES_PER_TIMEOUT),
        )
        reply = _REPLIES.decode(text)
        self._watch_for_losses(request, reply, is_confirmed=not doubt)
        if doubt or not reply.had_turn:
            self.connection.suspect()
        if not reply.had_turn:
            why_no_writes = f"{self.connection.name} has not yet committed an earlier write; is its standby away?"
        refusal = why_no_writes or why_no_claims or (QUARANTINED if self._losses.is_quarantined else "")

        now, again = reply.now, []
        for operation, result, data in zip(batch, reply.results, fetched, strict=True):
            if result.outcome == "swapped" and doubt:
                operation.fail(f"{self.connection.name} did not confirm the commit: {doubt}", maybe_written=True)
            elif result.outcome == "swapped":
                operation.settle(Seen(now, True, operation.write.version, now))
            elif result.outcome != "refused":
                # Another gateway may have written the record after this call read the clock.
                seen = Seen(max(now, result.written_at), False, result.version, result.written_at, data, result.size)
                if not operation.settle(seen):
                    again.append(operation)
            elif refusal or not reply.is_lost:
                operation.fail(refusal or QUARANTINED)
            else:  # the other lane has just replaced the watched marker
                again.append(operation)
        return again

    def _request(self, batch: list[Operation], *, may_write: bool, may_claim: bool) -> _Request:
        steps, start, losses = [], 0, self._losses
        for operation in batch:
            write = operation.write
            steps.append(
                _Step(
                    id=write.id,
                    expected=write.expected,
                    version=write.version,
                    indexed=write.indexed,
                    claim=write.claim,
                    milliseconds=write.milliseconds,
                    room=operation.room,
                    start=start,
                    size=len(write.data),
                )
            )
            start += len(write.data)
        return _Request(
            namespace=self._namespace,
            writer=self._writer,
            lock_timeout=max(1, int(self._settings.timeout * 500)),  # half of the call's time
            is_resent=any(operation.resent for operation in batch),
            may_write=may_write,
            may_claim=may_claim,
            watched=losses.latest,
            marker=os.urandom(8) if self.serving else None,
            must_mark=self.serving and (losses.has_news or (may_claim and losses.needs_marker)),
            marker_life=MARKER_LIFE * 1000,
            retired=losses.retired[0] if losses.retired else None,
            quarantine=int(self._settings.quarantine * 1000) if losses.has_news else None,
            steps=steps,
        )

    def _watch_for_losses(self, request: _Request, reply: _Reply, *, is_confirmed: bool) -> None:
        losses, started_quarantine = self._losses, request.quarantine is not None
        if reply.is_lost:
            losses.missed(request.watched)
        if request.marker and reply.has_written and is_confirmed and (started_quarantine or not reply.is_lost):
            losses.marked(request.marker, deleted=request.retired, started_quarantine=started_quarantine)
        losses.observe(reply.now, reply.closed_until)
