"""Records as plain text. It is never read as markup, and whatever came from a request passes through `escaped`."""

import json
from collections import Counter
from collections.abc import Sequence
from datetime import datetime

import msgspec
import typer

from gateway.admin.views import BulkResult, Entry, RecordView, StoredAnswer

_WIDEST_CELL = 48
_MOST_CAUSES = 5
_COLOURS = {"unknown": "yellow", "completed": "green", "failed": "red", "unreadable": "red"}


def escaped(text: str, keep: str = "") -> str:
    """Control characters, line breaks and bidirectional overrides become their escapes."""
    return "".join(letter if letter.isprintable() or letter in keep else ascii(letter)[1:-1] for letter in text)


def count(number: int) -> str:
    return f"{number} record{'s' * (number != 1)}"


def print_json(value: object) -> None:
    typer.echo(json.dumps(msgspec.to_builtins(value), indent=2))  # ASCII only, so safe on a terminal too


def print_table(entries: Sequence[Entry], now: datetime, *, err: bool = False) -> None:
    rows = [["ID", "STATE", "FOR", "ROUTE", "CAUSE", "RETRIES", "CALLER", "KEY"]]
    for entry in entries:
        if isinstance(entry, RecordView):
            cells = [_age(entry.changed_at, now), entry.route, entry.cause, str(entry.retries), entry.caller]
            rows.append([entry.id, entry.state, *(_cell(text) for text in cells), escaped(entry.key)])
        else:
            rows.append([entry.id, entry.state, *"-----", escaped(f"({entry.error})")])
    widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]) - 1)]
    lines = []
    for *cells, last in rows:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
        padded[1] = typer.style(padded[1], fg=_COLOURS.get(cells[1]))
        lines.append("  ".join([*padded, last]))
    typer.echo("\n".join(lines), err=err)


def tally(entries: Sequence[Entry]) -> str:
    kinds = Counter(
        f"{entry.state} ({escaped(entry.cause)})" if isinstance(entry, RecordView) and entry.cause else entry.state
        for entry in entries
    ).most_common()
    parts = [f"{number} {kind}" for kind, number in kinds[:_MOST_CAUSES]]
    if others := sum(number for _, number in kinds[_MOST_CAUSES:]):
        parts.append(f"{others} other")
    return f"{count(len(entries))}: {', '.join(parts)}"


def print_record(record: RecordView) -> None:
    is_open, asked = record.may_run_until is not None, record.reconciliation
    running = "; it may still be running" if record.actions.get("resolve") == "needs_force" else ", which has passed"
    stored = "not stored" if record.stored_bytes is None else f"{record.stored_bytes} bytes stored"
    facts = [
        ("Record", record.id),
        ("State", f"{record.state} since {_time(record.changed_at)}"),
        ("Cause", record.cause),
        ("Key", record.key),
        ("Caller", record.caller),
        ("Route", record.route),
        ("Request", f"{record.method} {record.path}"),
        *(("Noted", f"{name} = {value}") for name, value in record.notes.items()),
        ("Started", _time(record.started_at)),
        ("Attempt", record.attempt),
        ("Gateway", record.gateway),
        ("Request id", record.request_id),
        ("Trace id", record.trace_id),
        ("Fully sent", {True: "yes", False: "no", None: "not known" if is_open else ""}[record.fully_sent]),
        ("Retries since", str(record.retries)),
        ("May run until", f"{_time(record.may_run_until)}{running}" if record.may_run_until else ""),
        ("Reconciler", f"asked {asked.asks} times; {asked.last_result or 'no answer yet'}" if asked else ""),
        ("Answer", f"{record.status}, {stored}" if record.status else ""),
        ("Expires", _time(record.expires_at) if record.expires_at else "never, until it is settled"),
        *(("History", f"{_time(entry.at)}  {entry.action} by {entry.who}: {entry.why}") for entry in record.history),
    ]
    previous = ""
    for label, value in facts:
        typer.echo(typer.style(f"{label if label != previous else '':<15}", dim=True) + (escaped(value) or "-"))
        previous = label


def print_answer(answer: StoredAnswer) -> None:
    typer.echo("\n".join([str(answer.status), *(escaped(f"{name}: {value}") for name, value in answer.headers), ""]))
    if answer.body is None:
        typer.echo(f"({len(answer.body_base64 or b'')} bytes that are not text; --json gives them in base64)")
    else:
        typer.echo(escaped(answer.body.replace("\r\n", "\n"), keep="\n\t"))


def print_preview(chosen: Sequence[RecordView], left_out: Sequence[Entry], now: datetime, rows: int) -> None:
    if chosen:
        print_table(chosen[:rows], now)
        if len(chosen) > rows:
            typer.echo(f"... and {len(chosen) - rows} more; --json lists them all")
        starts = [record.started_at for record in chosen]
        typer.echo(f"\nSelected {tally(chosen)}; started from {_time(min(starts))} to {_time(max(starts))}.")
        typer.echo("A retry of each will run as new. Release only what the backend certainly did not act on.")
    else:
        typer.echo("No record to release.")
    if running := sum(isinstance(entry, RecordView) for entry in left_out):
        typer.echo(f"Left out: {count(running)} whose attempt may still be running; wait, or add --force.")
    if unreadable := len(left_out) - running:
        typer.echo(f"Left out: {count(unreadable)} that cannot be read; `idemgw keys list --state any` says why.")


def print_bulk_result(result: BulkResult) -> None:
    for skipped in result.skipped:
        typer.echo(escaped(f"Skipped {skipped.id}: {skipped.detail}"))
    typer.echo(
        f"Released {count(len(result.released))}" + (f", skipped {len(result.skipped)}." if result.skipped else ".")
    )


def _cell(text: str) -> str:
    text = escaped(text) or "-"
    return text if len(text) <= _WIDEST_CELL else text[: _WIDEST_CELL - 3] + "..."


def _time(when: datetime) -> str:
    return f"{when:%Y-%m-%d %H:%M:%S}Z"


def _age(since: datetime, now: datetime) -> str:
    seconds = max(0, int((now - since).total_seconds()))
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"
