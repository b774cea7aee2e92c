"""What each `idemgw keys` command does: read its input, call the operations, print the result."""

import asyncio
import getpass
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self, TypeVar

import typer

from gateway.admin import bulk
from gateway.admin.inputs import (
    LARGEST_PAGE,
    BulkRelease,
    Change,
    Query,
    Release,
    Resolve,
    Search,
    Selection,
    View,
    invalid,
    parse_id,
)
from gateway.admin.offers import after_redaction
from gateway.admin.operations import Operations, largest_answer
from gateway.admin.views import BulkResult, Page, RecordView
from gateway.cli.keys import output
from gateway.cli.options import fail
from gateway.cli.terminal import escaped
from gateway.config import Config
from gateway.ledger import Ledger, RecordStore
from gateway.records.states import Refused
from gateway.store import StoreError, make_store
from gateway.telemetry import log

T = TypeVar("T")
Target = tuple[str | None, str | None, str | None]
"""ID, --key and --caller."""

_LOG_SECONDS = 60


class Session:
    """As a context manager, it turns a refusal into a message and exit status 1."""

    def __init__(self, config: Config, as_json: bool) -> None:
        self._config = config
        self._as_json = as_json

    def __enter__(self) -> Self:
        log.start(self._config.log.format, stderr=True)  # audit lines; standard output is for the result
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        log.finish(_LOG_SECONDS)
        if isinstance(error, Refused | StoreError):
            fail(escaped(f"idemgw: {error}{_hint(error)}"))

    def list_records(self, filters: dict[str, Any], limit: int | None) -> None:
        page = self._run(lambda operations: _collect(operations, filters, limit))
        if self._as_json:
            return output.print_json(page.records)
        if page.records:
            output.print_table(page.records, page.now)
            return typer.echo(f"\n{output.tally(page.records)}{'; there are more' if page.next else ''}")
        kind = "records" if filters["state"] == "any" else f"{filters['state']} records"
        typer.echo(f"No {kind} match." if len(filters) > 1 else f"No {kind}.")
        return self._warn_of_unknown_route(filters)

    def show(self, target: Target) -> None:
        record = self._on(target, lambda operations, id: operations.show(id), any_caller=True)
        (output.print_json if self._as_json else output.print_record)(record)

    def view(self, target: Target, **fields: Any) -> None:
        change = View(**_signed(fields))
        answer = self._on(target, lambda operations, id: operations.view(id, change))
        (output.print_json if self._as_json else output.print_answer)(answer)

    def view_request(self, target: Target, **fields: Any) -> None:
        change = Change(**_signed(fields))
        request = self._on(target, lambda operations, id: operations.view_request(id, change))
        (output.print_json if self._as_json else output.print_request)(request)

    def resolve(self, target: Target, body_file: Path | None, headers: list[str], **fields: Any) -> None:
        parts = [header.partition(":") for header in headers]
        if not all(colon for _, colon, _ in parts):
            invalid("write each --header as 'Name: value'")
        body = _read(body_file, largest_answer(self._config)) if body_file else None
        change = Resolve(body_base64=body, headers=[(name, value) for name, _, value in parts], **_signed(fields))
        record = self._on(target, lambda operations, id: operations.resolve(id, change))
        self._report(record, f"Resolved {record.id} as {record.state}. Retries now get the {record.status} response.")

    def release(self, target: Target, **fields: Any) -> None:
        change = Release(**_signed(fields))
        record = self._on(target, lambda operations, id: operations.release(id, change))
        self._report(
            record, f"Released {record.id}. The gateway does not resend: the caller retries with the same key."
        )

    def redact(self, target: Target, **fields: Any) -> None:
        change = Change(**_signed(fields))
        record = self._on(target, lambda operations, id: operations.redact(id, change))
        self._report(record, f"Redacted {record.id}. {after_redaction(record.state)}")

    def acknowledge(self, target: Target, **fields: Any) -> None:
        change = Change(**_signed(fields))
        record = self._on(target, lambda operations, id: operations.acknowledge(id, change))
        self._report(record, f"Acknowledged the contradiction of {record.id}. The record stays {record.state}.")

    def release_all(self, filters: dict[str, Any], state: Any, *, yes: bool, **fields: Any) -> None:
        change = BulkRelease(records=[], **_signed(fields))
        named = {name.replace("-", "_"): value for name, value in filters.items()}
        selection = Selection(states=[state] if state else ["unknown", "failed"], force=change.force, **named)
        now, chosen, left_out, _ = self._run(lambda operations: bulk.select(operations.listing, selection))
        if not self._as_json:
            output.print_preview(chosen, bulk.count_left_out(left_out), now)
            if not (chosen or left_out):
                self._warn_of_unknown_route(filters)
        result = None
        if yes or (chosen and not self._as_json and _confirms(chosen, now)):
            result = self._run(lambda operations: _release(operations, change, chosen))
        if self._as_json:
            output.print_json({"selected": chosen, "left_out": left_out, "result": result})
        elif result and chosen:
            output.print_bulk_result(result)
        if result and result.skipped:
            raise typer.Exit(1)

    def _on(self, target: Target, act: Callable[[Operations, bytes], Awaitable[T]], *, any_caller: bool = False) -> T:
        id, key, caller = target
        if (id is None) == (key is None) or (caller is not None and key is None):
            invalid("name the record by its ID, or by --key and, if routes set `caller`, --caller")
        if caller == "":
            invalid("--caller is empty")
        named = parse_id(id) if id is not None else Search(key=key or "", caller=caller or "")

        async def work(operations: Operations) -> T:
            if isinstance(named, bytes):
                return await act(operations, named)
            return await act(operations, self._only(named, await operations.listing.find(named, any_caller=any_caller)))

        return self._run(work)

    def _only(self, search: Search, found: Page) -> bytes:
        if len(found.records) > 1:
            output.print_table(found.records, found.now, err=True)
            invalid(f"{len(found.records)} records have this key; name one by its ID")
        if not found.records:
            needs_caller = not search.caller and any(route.caller for route in self._config.routes)
            hint = "some routes set `caller`, so try --caller" if needs_caller else "it may have expired"
            if search.caller and not all(route.caller for route in self._config.routes):
                hint = "it may have expired, or be on a route without `caller`, so try without --caller"
            raise Refused("not_found", f"there is no record for this key in namespace {self._config.namespace}; {hint}")
        return parse_id(found.records[0].id)

    def _run(self, work: Callable[[Operations], Awaitable[T]]) -> T:
        async def on_store() -> T:
            store = make_store(self._config)
            try:
                await store.open(serving=False)
                return await work(Operations(self._config, Ledger(RecordStore(store, self._config.store))))
            finally:
                await store.close()

        try:
            return asyncio.run(on_store())
        finally:
            log.finish(_LOG_SECONDS)

    def _report(self, record: RecordView, text: str) -> None:
        if self._as_json:
            output.print_json(record)
        else:
            typer.echo(text)

    def _warn_of_unknown_route(self, filters: dict[str, Any]) -> None:
        """Warns, because a mistyped route looks like "no records". It is no error: old records may have that name."""
        labels = list(dict.fromkeys(route.label for route in self._config.routes))
        if filters.get("route") not in (None, *labels):
            typer.echo(escaped(f"No route has that name. The routes are: {', '.join(labels)}"), err=True)


async def _collect(operations: Operations, filters: dict[str, Any], limit: int | None = None) -> Page:
    """All the pages as one. Its time is the time of the first page."""
    records, now = [], None
    async for page in operations.listing.pages(Query(limit=min(limit or LARGEST_PAGE, LARGEST_PAGE), **filters)):
        records += page.records
        now = now or page.now
        if limit and len(records) > limit:
            return Page(now, records[:limit], "more")
    return Page(now or page.now, records)


async def _release(operations: Operations, change: BulkRelease, chosen: list[RecordView]) -> BulkResult:
    change.records = bulk.as_previewed(chosen)
    # The log drops lines when its reader is slow. These are audit lines, so wait for them after each step.
    return await operations.release_all(change, after_step=lambda: log.finish(_LOG_SECONDS))


def _hint(error: Refused | StoreError) -> str:
    if not (isinstance(error, Refused) and error.overrides):
        return ""
    options = (
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
        for name, value in error.overrides.items()
    )
    return f". To do it anyway, add: {' '.join(options)}"


def _confirms(chosen: list[RecordView], previewed_at: datetime) -> bool:
    if sys.stdin.isatty():
        if typer.confirm(f"Release {output.count(len(chosen))}?"):
            return True
        typer.echo("Nothing was changed.")
        return False
    # --until leaves out newer records. --as-of leaves out those that were still running during this preview.
    until = max(record.started_at for record in chosen) + timedelta(milliseconds=1)
    started, seen = (when.isoformat(timespec="milliseconds") for when in (until, previewed_at))
    typer.echo(f"Nothing was changed. To release these, add: --until {started} --as-of {seen} --yes")
    return False


def _signed(fields: dict[str, Any]) -> dict[str, Any]:
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = f"uid {os.getuid()}"
    login = f"{user}@{socket.gethostname()}"[:64]
    return fields | {"who": f"{fields['who']} ({login})" if fields["who"] else login}


def _read(file: Path, largest: int) -> bytes:
    """Reads at most one byte past the limit, which is enough for the body to be refused as too large."""
    try:
        with sys.stdin.buffer if str(file) == "-" else file.open("rb") as stream:
            return stream.read(largest + 1)
    except OSError as error:
        invalid(f"cannot read {file}: {error.strerror}")
