"""Requests whose record can be found under more than one id."""

import contextlib

from msgspec.structs import replace

from gateway.identity import Identity
from gateway.ledger.ledger import Claim, Ledger
from gateway.records import Record, State, states
from gateway.records.codec import Unreadable
from gateway.records.states import Event, Outcome, Refused
from gateway.store import StoreError
from gateway.telemetry import metrics


async def as_recorded(ledger: Ledger, identity: Identity) -> Identity:
    """The identity under its release 0.1 id, if a record exists there. Raises StoreError or Unreadable.

    A released record counts too. Other deliveries may be waiting to claim it, and they must all compete for one id.
    """
    for id in identity.former_ids:
        former = (await ledger.records.read(id)).record
        if former and not former.binding:
            current = (await ledger.records.read(identity.id)).record  # both exist while old and new gateways mix
            if not current or current.state is State.RELEASED:
                return replace(identity.as_former(id), key=former.key)
    return identity


async def note_delivery(ledger: Ledger, identity: Identity, claim: Claim, outcome: Outcome) -> None:
    """Lets operators find the record by the delivery's id. Nothing depends on it, so it never raises."""

    def point(before: Record | None, now: int) -> Record | None:
        if before and outcome.event is Event.LOST:
            return None
        if before and before.alias_of not in (b"", claim.id):
            metrics.CHANGED_DELIVERIES.labels(claim.record.route).inc()
        return states.pointer(before, claim.record, claim.id)

    if outcome.event in (Event.SUCCESS, Event.LOST):
        with contextlib.suppress(StoreError, Unreadable, Refused):
            await ledger.change(identity.alias, point)
