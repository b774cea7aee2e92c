"""What has happened to a record: its attempts, and the audit trail of what was learnt and decided about them."""

from msgspec.structs import replace

from gateway.records.record import Action, Attempt, Audit, Ending, Record, State

_MOST_ENTRIES = 100
_MOST_ATTEMPTS = 20
_MOVES = (Action.RESOLVE, Action.RELEASE, Action.LATE_ANSWER)


def audited(record: Record, now: int, action: Action, who: str, why: str, attempt: bytes = b"") -> Record:
    """The entry is about the record's own attempt, unless another is given."""
    history = [*record.history, Audit(now, action.value, who, why, attempt or record.attempt)]
    if len(history) > _MOST_ENTRIES:  # drop a view first, so that views cannot push out changes
        del history[next((at for at, entry in enumerate(history[:-1]) if entry.action == Action.VIEW), 0)]
    return replace(record, history=tuple(history))


def has(record: Record, *actions: Action) -> bool:
    """Whether one of these happened to the record's present attempt."""
    return any(entry.action in actions and _is_present(record, entry) for entry in record.history)


def has_contradiction(record: Record, attempt: bytes) -> bool:
    return any(entry.action == Action.CONTRADICTION and entry.attempt == attempt for entry in record.history)


def has_evidence(record: Record, text: str) -> bool:
    said = ((entry.action, entry.why) for entry in record.history if _is_present(record, entry))
    return (Action.EVIDENCE, text) in said


def was_run_before(record: Record) -> bool:
    """Whether an operator may have looked at, or decided on, an earlier attempt than the present one."""
    return any(not _is_present(record, entry) for entry in record.history) or any(
        map(_was_unknown, record.details.earlier)
    )


def ending(record: Record) -> Ending | None:
    """How the current attempt ended. None if it is running, or if somebody settled it while it ran."""
    if record.details.ending or record.state is State.IN_PROGRESS or has(record, *_MOVES):
        return record.details.ending
    # A plain success and an expired lease store no ending, because the other fields imply it.
    told = str(record.status) if record.state in (State.COMPLETED, State.FAILED) else ""
    return Ending(at=record.changed_at, state=record.state, cause=record.details.cause, told=told)


def attempts(record: Record) -> tuple[Attempt, ...]:
    """The earlier attempts, then the present one."""
    details = record.details
    present = Attempt(
        token=record.attempt,
        started_at=record.claimed_at,
        gateway=details.gateway,
        request_id=details.request_id,
        ending=ending(record),
    )
    return (*details.earlier, present)


def carried_over(record: Record, claim: Record) -> Record:
    """The new claim, with the history of the record that it replaces."""
    earlier = list(attempts(record))
    if len(earlier) > _MOST_ATTEMPTS:  # drop a known attempt first, so that the unknown ones are kept
        del earlier[next((at for at, attempt in enumerate(earlier) if not _was_unknown(attempt)), 0)]
    return replace(claim.with_details(earlier=tuple(earlier)), history=record.history)


def resumed(record: Record, claim: Record) -> Record:
    """Restores an earlier claim in place of the record that had replaced it."""
    others = tuple(attempt for attempt in attempts(record) if attempt.token != claim.attempt)
    own = next((attempt.ending for attempt in record.details.earlier if attempt.token == claim.attempt), None)
    return replace(claim.with_details(earlier=others, ending=own), history=record.history)


def _is_present(record: Record, entry: Audit) -> bool:
    return entry.attempt == record.attempt if entry.attempt else entry.at >= record.claimed_at


def _was_unknown(attempt: Attempt) -> bool:
    return not attempt.ending or attempt.ending.state is State.UNKNOWN
