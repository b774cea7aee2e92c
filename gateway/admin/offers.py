"""The actions that a record allows now. Each is tried on a copy, so the console and commands repeat no rules."""

from collections.abc import Callable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from gateway.messages import Answer
from gateway.records import Record, State, states
from gateway.records.conditions import Decision, Override, Refused

Action = Literal["resolve", "release", "redact", "acknowledge"]
Allowance = Literal["allowed", "needs_force", "may_have_acted"]

_TRIALS: dict[Action, Callable[[Record, int, Decision], Record]] = {
    "resolve": lambda record, now, decision: states.resolve(record, now, Answer(200, b""), decision),
    "release": states.release,
    "redact": states.redact,
    "acknowledge": states.acknowledge,
}
_CONSEQUENCES: dict[Action, str] = {
    "resolve": "Every retry with this key gets this response. Once a client has received it, it cannot be taken back.",
    "release": "The next retry with this key runs as new. If the backend did act, it acts twice.",
    "acknowledge": "The record leaves the queue unless its outcome is unknown. Its history stays.",
}


class Offer(msgspec.Struct):
    consequence: str
    warning: Annotated[str, Meta(description="Why the change is refused without the overrides. Often empty.")]
    overrides: Annotated[
        list[Literal["force", "despite_evidence"]],
        Meta(description="Fields to set to true, once the operator has agreed to the warning."),
    ]

    @property
    def allowance(self) -> Allowance:
        return (
            "may_have_acted" if "despite_evidence" in self.overrides else "needs_force" if self.overrides else "allowed"
        )


def offers(record: Record, now: int) -> dict[Action, Offer]:
    """The actions that are possible for a call that names the record's current `state` and `attempt`."""
    as_seen = Decision("", "", state=record.state, attempt=record.attempt)
    offered = {}
    for action, trial in _TRIALS.items():
        consequence = _CONSEQUENCES.get(action) or after_redaction(record.state.label)
        try:
            trial(record, now, as_seen)
            offered[action] = Offer(consequence, "", [])
        except Refused as refusal:
            if flags := [
                flag.value for flag in (Override.FORCE, Override.DESPITE_EVIDENCE) if flag in refusal.overrides
            ]:
                offered[action] = Offer(consequence, str(refusal), flags)  # type: ignore[arg-type]
    return offered


def after_redaction(state: str) -> str:
    if state == State.RELEASED.label:
        return "The noted fields and the client's details are erased. The key stays free, so a retry runs as new."
    return (
        "The response, the noted fields and the client's details are erased. The key stays used, and retries get an "
        "error."
    )
