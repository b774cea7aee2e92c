"""The conditions under which an operator or the reconciler may not make a change that the state table lists.

Each condition is one `yield` in this file. The commands, the API and the reconciler repeat none of them.
"""

import enum
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

from gateway.records import history
from gateway.records.record import OPEN, Action, Destination, Record, State


class Override(enum.StrEnum):
    """What an operator can add to a decision. The values are the names of the API's fields."""

    FORCE = "force"
    DESPITE_EVIDENCE = "despite_evidence"
    STATE = "state"
    ATTEMPT = "attempt"


class Decision(NamedTuple):
    """Who is changing a record, why, and with which overrides."""

    who: str
    why: str
    force: bool = False
    despite_evidence: bool = False
    state: State | None = None
    attempt: bytes | None = None
    """With `state`: the attempt that they saw. The decision is refused if the record has changed since."""


class Lookup(NamedTuple):
    """How the reconciler looked up a record."""

    asked_at: int
    destination: Destination
    """Where and how the route would send such a request now."""
    uses_key: bool
    knows_host: bool
    has_slash: bool
    """A value in the lookup's path contains a slash."""
    respelled: str
    """The name of a value in the lookup that the backend may have received in another spelling."""


class Objection(NamedTuple):
    code: str
    text: str
    override: Override | None = None
    """The override that removes this objection, if there is one."""


class Refused(Exception):
    """A change that is not allowed. `overrides` are the fields and values that would allow it for this very record."""

    def __init__(self, code: str, message: str, overrides: dict[Override, bool | str] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.overrides = overrides or {}


def require_as_seen(record: Record, decision: Decision) -> None:
    if decision.attempt not in (None, record.attempt):
        raise Refused("changed", "the record is now on a different attempt than the one you saw; read it again")
    if decision.state and decision.state is not record.state:
        raise Refused("changed", f"the record is {record.state.label}, not {decision.state.label}; read it again")


def require(record: Record, decision: Decision, objections: Iterator[Objection]) -> None:
    """Raises Refused with every objection. The overrides name the attempt, so they cannot apply to a later one."""
    standing = [each for each in objections if not (each.override and getattr(decision, each.override))]
    if not standing:
        return
    values: dict[Override, bool | str] = {Override.STATE: record.state.label, Override.ATTEMPT: record.attempt.hex()}
    needed = {Override.ATTEMPT, *(each.override for each in standing)}
    overrides = {override: values.get(override, True) for override in Override if override in needed}
    raise Refused(standing[0].code, "; ".join(each.text for each in standing), {} if None in needed else overrides)


def against_settling(record: Record, now: int) -> Iterator[Objection]:
    """The objections that apply to both a resolve and a release."""
    if may_be_running := record.state in OPEN and now < record.may_run_until:
        until = datetime.fromtimestamp(record.may_run_until // 1000 + 1, UTC)
        text = f"the attempt may still be running until {until:%H:%M:%S} UTC, so wait, and then check the backend again"
        yield Objection("may_be_running", text, Override.FORCE)
    if history.was_run_before(record) or (may_be_running and record.details.earlier):
        text = "the key has run more than once, so check the backend for its latest attempt"
        yield Objection("changed", text, Override.ATTEMPT)


def against_release(record: Record, now: int, decision: Decision) -> Iterator[Objection]:
    if record.state is State.COMPLETED:
        yield Objection("wrong_state", "the record is completed, so a retry would act a second time", Override.FORCE)
        yield Objection("changed", "a completed record is released only if you name that state", Override.STATE)
    if record.state is State.FAILED and (decision.force or _was_in_doubt(record)):
        # A release that was meant for an open record must not undo a response that has arrived since.
        text = f"the record has failed with {record.status}, but the backend may have acted before it failed"
        yield Objection("changed", text, Override.STATE)
    if (sign := sign_of_effect(record)) and (record.state is not State.COMPLETED or record.details.contradiction):
        yield Objection("may_have_acted", f"there is evidence of an effect: {sign}", Override.DESPITE_EVIDENCE)
    yield from against_settling(record, now)


def against_absence(record: Record, lookup: Lookup) -> Iterator[Objection]:
    """Why an empty lookup does not prove that the request had no effect. These cannot be overridden."""
    if doubt := next(_doubts(record, lookup), None):
        yield Objection("ambiguous", doubt)
    elif lookup.asked_at < record.may_run_until:
        yield Objection("too_early", "the attempt may still be running")


def sign_of_effect(record: Record) -> str:
    """What shows that the backend has acted on this key, apart from the record's state."""
    details = record.details
    if details.effect:
        return details.effect
    if history.has(record, Action.RESOLVE):
        return "it was resolved, which says that the backend acted"
    return details.last_ask.partition(": ")[2] if "items agree" in details.last_ask else ""  # as release 0.1 noted it


def _doubts(record: Record, lookup: Lookup) -> Iterator[str]:
    sent, asked = record.details.destination, lookup.destination
    if sign := sign_of_effect(record):
        yield f"there is evidence of an effect: {sign}"
    if not sent:
        yield "the record does not say which backend got the request, because an earlier release wrote it"
        return
    if sent.backend != asked.backend:
        yield f"the request went to {sent.backend}, which is no longer the route's upstream"
    if sent.route != asked.route:
        yield "the route's `match` or `caller` has changed since the request"
    if sent.shadowed:
        yield "the request ran in shadow mode, where the backend does not get the record id"
    if not lookup.knows_host:
        yield "the record is older than the rule, so its Host is not known"
    if lookup.uses_key and sent.key_source != asked.key_source:
        yield f"the key came in {sent.key_source}, and the backend is assumed to store {asked.key_source}"
    if lookup.uses_key and record.details.key_respelled:
        yield "the backend may know {key} by another spelling"
    if lookup.respelled:
        yield f"the backend may know {{{lookup.respelled}}} by another spelling"
    if lookup.has_slash:
        yield "a value in the path has a slash, which some servers cannot route"


def _was_in_doubt(record: Record) -> bool:
    ending = history.ending(record)
    return not ending or ending.state is State.UNKNOWN or record.changed_at >= record.lease_ends_at
