"""Everything that an operator can do with records. The commands and the API both use this module.

Each method may raise Refused. Nothing has changed then, unless the message says so.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from gateway.admin.inputs import (
    BulkRelease,
    Change,
    Previewed,
    Release,
    Resolve,
    View,
    parse_id,
)
from gateway.admin.listing import AT_ONCE, Listing
from gateway.admin.refusals import refusing
from gateway.admin.views import (
    BulkResult,
    RecordView,
    RequestView,
    Skipped,
    StoredAnswer,
    answer_view,
    candidate_id,
    record_view,
    request_view,
)
from gateway.config import Config
from gateway.ledger import Ledger
from gateway.messages import Answer
from gateway.records import Record, states
from gateway.records.states import Decision, Refused
from gateway.store import StoreError

T = TypeVar("T")


def largest_answer(config: Config) -> int:
    return max(route.max_response for route in config.routes)


class Operations:
    def __init__(self, config: Config, ledger: Ledger) -> None:
        self._config = config
        self._ledger = ledger
        self._records = ledger.records
        self.listing = Listing(config, ledger.records)

    async def show(self, id: bytes) -> RecordView:
        with refusing():
            found = await self._records.read(id)
        return record_view(id, _present(id, found.record), found.now)

    async def resolve(self, id: bytes, change: Resolve) -> RecordView:
        given = change.answer(largest_answer(self._config))

        def resolve(record: Record, now: int, decision: Decision) -> Record:
            return states.resolve(record, now, given or _candidate(record, change.candidate), decision)

        return record_view(id, *await self._change(id, change, resolve))

    async def release(self, id: bytes, change: Release) -> RecordView:
        return record_view(id, *await self._change(id, change, states.release))

    async def redact(self, id: bytes, change: Change) -> RecordView:
        redacted = await self._change(id, change, states.redact)
        try:
            await self._records.store.erase_overwritten()
        except StoreError as error:
            text = f"the record is redacted, but the store's files may still hold a copy ({error}); redact it again"
            raise Refused("store_unavailable", text) from None
        return record_view(id, *redacted)

    async def acknowledge(self, id: bytes, change: Change) -> RecordView:
        return record_view(id, *await self._change(id, change, states.acknowledge))

    async def view(self, id: bytes, change: View) -> StoredAnswer:
        def pick(record: Record) -> Answer:
            if change.candidate is not None:
                return _candidate(record, change.candidate)
            if not record.answer:
                raise Refused("wrong_state", f"the record is {record.state.label} and has no stored response")
            return record.answer

        answer = await self._audited(id, change, "" if change.candidate is None else "a candidate", pick)
        return await asyncio.to_thread(answer_view, answer, self._config.limits.decompressed)

    async def view_request(self, id: bytes, change: Change) -> RequestView:
        def pick(record: Record) -> RequestView:
            if not record.details.request:
                raise Refused(
                    "wrong_state", "no request was kept; that needs `keep_request`, and ends when the record is settled"
                )
            return request_view(record, record.details.request)

        return await self._audited(id, change, "the request", pick)

    async def release_all(self, bulk: BulkRelease, after_step: Callable[[], None] = lambda: None) -> BulkResult:
        """Skips a record that has changed since the preview. Stops when the store fails."""
        result = BulkResult([], [])

        async def release(seen: Previewed) -> None:
            change = Release(reason=bulk.reason, force=bulk.force, attempt=seen.attempt, state=seen.state)
            change.who = bulk.who  # checked already, before the API added an address to it
            try:
                await self.release(parse_id(seen.id), change)
                result.released.append(seen.id)
            except Refused as refusal:
                result.skipped.append(Skipped(seen.id, refusal.code, str(refusal)))

        for start in range(0, len(bulk.records), AT_ONCE):
            await asyncio.gather(*map(release, bulk.records[start : start + AT_ONCE]))
            after_step()
            if any(skipped.code == "store_unavailable" for skipped in result.skipped[-AT_ONCE:]):
                rest = bulk.records[start + AT_ONCE :]
                result.skipped += [Skipped(seen.id, "store_unavailable", "not tried") for seen in rest]
                break
        return result

    async def _change(
        self, id: bytes, change: Change, decide: Callable[[Record, int, Decision], Record]
    ) -> tuple[Record, int]:
        with refusing():
            found = await self._ledger.change(id, lambda found, now: decide(_present(id, found), now, change.decision))
        return _present(id, found.record), found.now

    async def _audited(self, id: bytes, change: Change, part: str, pick: Callable[[Record], T]) -> T:
        """The audit entry is written first: if it cannot be, nothing is shown."""

        def view(record: Record, now: int, decision: Decision) -> Record:
            why = f"{decision.why} (saw {part})" if part else decision.why
            viewed = states.view(record, now, decision._replace(why=why))
            pick(record)  # raises if there is nothing to show
            return viewed

        record, _ = await self._change(id, change, view)
        return pick(record)


def _present(id: bytes, record: Record | None) -> Record:
    if record is None or record.alias_of:
        raise Refused("not_found", f"there is no record {id.hex()}; it may have expired, or be in another namespace")
    return record


def _candidate(record: Record, id: str | None) -> Answer:
    for candidate in record.details.candidates:
        if candidate_id(candidate) == id:
            return candidate.answer
    raise Refused("changed", "the record has no such candidate; read the record again")
