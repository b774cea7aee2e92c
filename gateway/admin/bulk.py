"""Selects records for a bulk release. Each one is checked again when it is released."""

import time
from collections import Counter
from datetime import datetime
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from gateway.admin.inputs import LARGEST_PAGE, Previewed, Query, Selection, parse_time
from gateway.admin.listing import Listing
from gateway.admin.views import Entry, RecordView

SHOWN = 20
_PREVIEW_SECONDS = 20
_MOST_PREVIEWED = 20_000


class Selected(NamedTuple):
    now: datetime
    """When the scan began."""
    chosen: list[RecordView]
    left_out: list[Entry]
    is_complete: bool


class LeftOut(msgspec.Struct):
    """How many records match, but are not selected."""

    running: int
    may_have_acted: int
    unreadable: int


class Preview(msgspec.Struct):
    now: datetime
    records: Annotated[
        list[Previewed], Meta(description=f"The records to release. Send at most {LARGEST_PAGE} in one call.")
    ]
    sample: Annotated[list[RecordView], Meta(description=f"The first {SHOWN}.")]
    causes: dict[str, int]
    routes: dict[str, int]
    first_started_at: datetime | None
    last_started_at: datetime | None
    left_out: LeftOut
    is_complete: Annotated[bool, Meta(description="False if there may be more; release these, then preview again.")]


async def select(listing: Listing, selection: Selection, *, bounded: bool = False) -> Selected:
    filters = {name: getattr(selection, name) for name in ("route", "cause", "since", "until")}
    stop_at, times, is_complete = time.monotonic() + _PREVIEW_SECONDS, [], True
    entries: dict[str, Entry] = {}
    for state in dict.fromkeys(selection.states):
        async for page in listing.pages(Query(state=state, limit=LARGEST_PAGE, **filters)):
            times.append(page.now)
            entries |= {entry.id: entry for entry in page.records}
            if bounded and page.next and (len(entries) >= _MOST_PREVIEWED or time.monotonic() > stop_at):
                is_complete = False
                break
    matching = list(entries.values())
    if selection.as_of:
        then = parse_time("as_of", selection.as_of, _milliseconds(times[0]))
        matching = [entry for entry in matching if not _is_newer(entry, then, selection.force)]
    taken = ("allowed", "needs_force") if selection.force else ("allowed",)
    chosen = {each.id: each for each in matching if isinstance(each, RecordView) and each.actions["release"] in taken}
    left_out = [entry for entry in matching if entry.id not in chosen]
    return Selected(times[0], list(chosen.values()), left_out, is_complete)


async def preview(listing: Listing, selection: Selection) -> Preview:
    now, chosen, left_out, is_complete = await select(listing, selection, bounded=True)
    return Preview(
        now=now,
        records=as_previewed(chosen),
        sample=chosen[:SHOWN],
        causes=Counter(record.cause for record in chosen),
        routes=Counter(record.route for record in chosen),
        first_started_at=min((record.started_at for record in chosen), default=None),
        last_started_at=max((record.started_at for record in chosen), default=None),
        left_out=count_left_out(left_out),
        is_complete=is_complete,
    )


def as_previewed(chosen: list[RecordView]) -> list[Previewed]:
    return [Previewed(id=seen.id, attempt=seen.attempt, state=seen.state) for seen in chosen]  # type: ignore[arg-type]


def count_left_out(entries: list[Entry]) -> LeftOut:
    kinds = Counter(entry.actions["release"] if isinstance(entry, RecordView) else None for entry in entries)
    return LeftOut(running=kinds["needs_force"], may_have_acted=kinds["may_have_acted"], unreadable=kinds[None])


def _is_newer(entry: Entry, then: int, force: bool) -> bool:
    """Whether the record reached its state, or stopped needing `force`, after the time `then`."""
    if not isinstance(entry, RecordView):
        return False
    since = entry.changed_at if force else max(entry.changed_at, entry.may_run_until or entry.changed_at)
    return _milliseconds(since) > then


def _milliseconds(when: datetime) -> int:
    return round(when.timestamp() * 1000)
