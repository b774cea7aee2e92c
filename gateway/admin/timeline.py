"""A record's attempts and its audit trail, as one list of sentences in time order."""

from collections.abc import Iterator
from typing import Annotated, NamedTuple

from msgspec import Meta

from gateway.http.exchange import Failure
from gateway.records import Record, State, history
from gateway.records.record import LEASE_LAPSED, Action, Attempt, Ending

Kind = Annotated[
    str, Meta(description="`started`, the state in which an attempt ended, `retries`, or an audit entry's action.")
]

_CAUSES: dict[str, str] = {
    Failure.TIMEOUT: "the backend did not respond in time",
    Failure.RESET: "the connection was reset",
    Failure.CLOSED: "the backend closed the connection",
    Failure.CUT: "the response was cut short",
    Failure.MALFORMED: "the response was not valid HTTP",
    Failure.REFUSED: "the backend refused the connection",
    "proxy_lost_it": "a proxy behind the gateway lost the response",
    "proxy_sent_nothing": "a proxy behind the gateway had nowhere to send it",
    LEASE_LAPSED: "the gateway that forwarded the request did not record an outcome in time",
}


class Step(NamedTuple):
    at: int
    kind: str
    attempt: int | None
    who: str
    text: str


def steps(record: Record) -> list[Step]:
    """Oldest first. Within one millisecond, the earlier attempt comes first."""
    attempts = sorted(history.attempts(record), key=lambda attempt: attempt.started_at)
    numbers = {attempt.token: number for number, attempt in enumerate(attempts, 1)}
    found = [step for attempt in attempts for step in _of_attempt(record, attempt, numbers[attempt.token])]
    if (details := record.details).retries and details.last_retry_at:
        text = f"Retries that got outcome_unknown: {details.retries}. This was the last one counted."
        found.append(Step(details.last_retry_at, "retries", numbers[record.attempt], "", text))
    found += [
        Step(entry.at, entry.action, numbers.get(entry.attempt), entry.who, entry.why) for entry in record.history
    ]
    return sorted(found, key=lambda step: (step.at, step.attempt or 0))


def _of_attempt(record: Record, attempt: Attempt, number: int) -> Iterator[Step]:
    through = f" through {attempt.gateway}" if attempt.gateway else ""
    named = f", with request id {attempt.request_id}" if attempt.request_id else ""
    yield Step(attempt.started_at, "started", number, "", f"Attempt {number} started{through}{named}.")
    if ending := attempt.ending:
        told = f" The client got {ending.told}." if ending.told else ""
        yield Step(_ended_at(record, attempt, ending), ending.state.label, number, "", f"{_ended(ending)}.{told}")


def _ended_at(record: Record, attempt: Attempt, ending: Ending) -> int:
    """A gateway only estimates the store's time, so keep an attempt's end before the events that followed it."""
    after = [each.started_at for each in history.attempts(record) if each.started_at > attempt.started_at]
    decisions = (Action.RESOLVE, Action.RELEASE)
    after += [entry.at for entry in record.history if entry.attempt == attempt.token and entry.action in decisions]
    return max(attempt.started_at, min([ending.at, *after]))


def _ended(ending: Ending) -> str:
    what = {State.COMPLETED: "It completed", State.FAILED: "It failed", State.RELEASED: "It did nothing"}
    text = what.get(ending.state, "It became unknown")
    if not ending.cause:
        return text
    status = ending.cause.removeprefix("status_")
    why = _CAUSES.get(ending.cause) or (f"the backend returned {status}" if status != ending.cause else "")
    return f"{text}: {why} ({ending.cause})" if why else f"{text} ({ending.cause})"
