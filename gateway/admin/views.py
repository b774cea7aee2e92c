"""Records as operators see them. Digests of credentials and requests are left out, and so are stored answers."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from gateway.admin.inputs import StateName
from gateway.identity import codings
from gateway.messages import Answer, header_value
from gateway.records import Detail, Record, states
from gateway.records.record import OPEN
from gateway.records.states import Decision, Refused

Action = Literal["resolve", "release", "redact"]

_EPOCH = datetime.fromtimestamp(0, UTC)
_TRIALS: dict[Action, Callable[[Record, int, Decision], Record]] = {
    "resolve": lambda record, now, decision: states.resolve(record, now, Answer(200, b""), decision),
    "release": states.release,
    "redact": states.redact,
}


def moment(milliseconds: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=milliseconds)


class AuditEntry(msgspec.Struct):
    at: datetime
    action: str
    who: str
    why: str


class Reconciliation(msgspec.Struct):
    asks: int
    last_result: str
    next_ask_at: datetime | None


class RecordView(msgspec.Struct, tag_field="kind", tag="record"):
    """Text that is not known is empty. Everything that came from a request is untrusted."""

    id: str
    state: StateName
    attempt: Annotated[str, Meta(description="Changes with each claim of the key.")]
    key: str
    route: str
    method: str
    path: str
    caller: Annotated[str, Meta(description="Empty if there is none, or if the value could be a credential.")]
    notes: dict[str, str]
    cause: str
    fully_sent: Annotated[bool | None, Meta(description="Whether the whole request left the gateway, if known.")]
    retries: Annotated[int, Meta(description="Retries refused while it was unknown. The count stops at 100.")]
    gateway: Annotated[str, Meta(description="The host or pod that forwarded the request.")]
    request_id: str
    trace_id: str
    started_at: datetime
    changed_at: Annotated[datetime, Meta(description="When it reached its state.")]
    may_run_until: Annotated[datetime | None, Meta(description="Set while the record is open.")]
    expires_at: Annotated[datetime | None, Meta(description="Null while the record is held.")]
    status: int | None
    stored_bytes: Annotated[int | None, Meta(description="The size of the stored body; null with no stored answer.")]
    reconciliation: Reconciliation | None
    history: list[AuditEntry]
    actions: Annotated[
        dict[Action, Literal["allowed", "needs_force"]], Meta(description="The changes that its state allows now.")
    ]


class UnreadableRecord(msgspec.Struct, tag_field="kind", tag="unreadable"):
    """The record is there, and its key is refused, but it cannot be decoded."""

    id: str
    state: Literal["unreadable"]
    error: str


Entry = RecordView | UnreadableRecord


class Page(msgspec.Struct):
    now: Annotated[datetime, Meta(description="The time on the store's clock.")]
    records: Annotated[list[Entry], Meta(description="Unreadable records are included whatever the filter.")]
    next: Annotated[
        str | None, Meta(description="The cursor of the next page; null at the end. A page before it may be empty.")
    ] = None


class StoredAnswer(msgspec.Struct):
    status: int
    headers: Annotated[list[tuple[str, str]], Meta(description="The values of cookies are hidden.")]
    body: Annotated[str | None, Meta(description="With any Content-Encoding undone; null if it is not UTF-8.")]
    body_base64: Annotated[bytes | None, Meta(description="Set if `body` is null.")]


class Skipped(msgspec.Struct):
    id: str
    code: str
    detail: str


class BulkResult(msgspec.Struct):
    released: list[str]
    skipped: list[Skipped]


def record_view(id: bytes, record: Record, now: int) -> RecordView:
    detail, is_open = record.detail or Detail(), record.state in OPEN
    held, lifetime = states.retention(record, now)
    next_ask = moment(detail.next_ask_at) if is_open and detail.next_ask_at else None
    return RecordView(
        id=id.hex(),
        state=record.state.label,  # type: ignore[arg-type]
        attempt=record.attempt.hex(),
        key=record.key,
        route=record.route,
        method=record.method,
        path=record.path,
        caller=record.caller,
        notes=record.notes or {},
        cause=detail.cause,
        fully_sent=detail.fully_sent,
        retries=detail.retries,
        gateway=detail.gateway,
        request_id=detail.request_id,
        trace_id=record.trace[:16].hex(),
        started_at=moment(record.claimed_at),
        changed_at=moment(record.changed_at),
        may_run_until=moment(record.may_run_until) if is_open else None,
        expires_at=None if held else moment(now + lifetime),
        status=record.status or None,
        stored_bytes=len(record.answer.body) if record.answer else None,
        reconciliation=Reconciliation(detail.asks, detail.last_ask, next_ask)
        if detail.asks or detail.last_ask
        else None,
        history=[AuditEntry(moment(entry.at), entry.action, entry.who, entry.why) for entry in record.history],
        actions=_actions(record, now),
    )


def answer_view(answer: Answer, largest: int) -> StoredAnswer:
    lines = [line.decode("latin-1").partition(":") for line in answer.head.split(b"\r\n") if line]
    # A stored session cookie would let the reader sign in as the caller.
    headers = [(name, "(hidden)" if name.lower().startswith("set-cookie") else text.strip()) for name, _, text in lines]
    try:
        decoded = codings.decode(answer.body, header_value(answer.head, b"content-encoding") or b"", largest)
    except codings.TooLarge:
        decoded = None
    body = answer.body if decoded is None else decoded
    try:
        return StoredAnswer(answer.status, headers, body.decode(), None)
    except UnicodeDecodeError:
        return StoredAnswer(answer.status, headers, None, body)


def _actions(record: Record, now: int) -> dict[Action, Literal["allowed", "needs_force"]]:
    """Found by trying each change, so that the console needs no copy of the rules."""
    actions: dict[Action, Literal["allowed", "needs_force"]] = {}
    for action, trial in _TRIALS.items():
        for force in (False, True):
            try:
                trial(record, now, Decision("", "", force))
            except Refused:
                continue
            actions[action] = "needs_force" if force else "allowed"
            break
    return actions
