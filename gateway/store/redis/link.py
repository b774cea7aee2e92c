"""One connection to one primary, on which operations travel in batches: a script call for each group of buckets."""

import asyncio
import contextlib
from binascii import hexlify
from typing import Any, NamedTuple, Protocol

from hiredis import pack_command
from redis import ResponseError, exceptions

from gateway.config import schema
from gateway.config.values import Address
from gateway.store.batching import BATCH_BYTES, Batcher, fail
from gateway.store.contract import VERSION_SIZE, Observer, Operation, Seen
from gateway.store.redis.backlog import Backlog
from gateway.store.redis.inspection import Inspection, inspect
from gateway.store.redis.layout import SWAP, Layout
from gateway.store.redis.markers import Markers
from gateway.store.redis.quorum import Quorum
from gateway.store.redis.topology import FAILURES, Topology, describe

_ABSENT, _SWAPPED, _ASK_AGAIN = 0, 1, 2  # as in swap.lua
_DATA = VERSION_SIZE + 6
_KINDS = ((b"1", b"3"), (b"2", b"4"))  # by indexed, then by claim
_REDIRECTS = (exceptions.AskError, exceptions.TryAgainError, exceptions.ClusterDownError)  # MOVED is an AskError
_BACKLOG_SECONDS, _BACKLOG_WAIT = 0.5, 20  # when no claim comes along: how soon to ask, and for how many milliseconds


class Router(Protocol):
    """Where operations go that this connection cannot see through."""

    def reroute(self, operations: list[Operation], why: str) -> None: ...
    def rewrite(self, writes: list[Operation]) -> None: ...


class _Rest(NamedTuple):
    """The operations that a reply did not finish."""

    unconfirmed: list[tuple[Operation, Seen]]
    again: list[Operation]
    redirected: list[Operation]


class Link(Batcher):
    def __init__(
        self,
        address: Address,
        settings: schema.Store,
        topology: Topology,
        layout: Layout,
        markers: Markers,
        router: Router,
        observer: Observer,
    ) -> None:
        super().__init__(observer)
        self.address = address
        self.inspection: Inspection | None = None
        self.quorum = Quorum(address, settings, markers)
        self._settings = settings
        self._topology = topology
        self._layout = layout
        self._markers = markers
        self._router = router
        self._backlog = Backlog()
        self._patience = max(1, int(settings.timeout * 500))
        self._connection = topology.connection(address)
        self._demoted = False
        self._stalled = ""
        """Set after a timeout. Until the server answers an inspection, operations fail at once."""

    async def inspect(self) -> Inspection:
        client = self._topology.client(self.address)
        inspection = await inspect(client, self.address, self._layout, self.quorum.acks, self._patience)
        before = self.inspection
        if before and before.server == inspection.server and before.evictions < inspection.evictions:
            self._markers.declare_loss()
        self.inspection, self._stalled = inspection, ""
        self.quorum.inspected(inspection.replicas)
        if any(finding.topic == "role" for finding in inspection.findings):
            self._demoted = True
            await self._topology.forget(self.address)
        return inspection

    async def retire(self) -> None:
        """Another server has taken over, and gets what was on its way here."""
        self._router.reroute(await self.stop(), f"Redis at {self.address} is no longer the primary")
        await self._disconnect()

    async def close(self) -> None:
        await super().close()
        self._backlog.clear()
        await self._disconnect()

    async def _execute(self, batch: list[Operation]) -> None:
        if self._stalled:
            return fail(batch, self._stalled)
        if self._demoted:  # after a failover, the same name may lead to the new primary
            self._demoted = False
            await self._disconnect()
        was_connected, sent = self._connection.is_connected, False
        try:
            async with asyncio.timeout(self._settings.timeout):
                if not was_connected:
                    await self._connection.connect()  # type: ignore[no-untyped-call]
                    await self.inspect()  # it may have restarted as something else
                sent = True
                await self._call(batch)
        except FAILURES as error:
            await self._disconnect()
            message = describe(self.address, error)
            if isinstance(error, TimeoutError | exceptions.TimeoutError):
                self._stalled = message
            elif was_connected:  # it may only have been closed while idle, and swaps are safe to resend
                for operation in batch:
                    if not operation.resent and not operation.future.done():
                        operation.resent = True
                        self.submit(operation)
                    else:
                        operation.fail(message)
                return None
            fail(batch, message, maybe_written=sent)
        except Exception:
            await self._disconnect()  # a reply left unread would be taken for the next batch's
            raise
        return None

    async def _call(self, batch: list[Operation]) -> None:
        groups = {0: batch}
        if self._topology.is_cluster:
            groups = {}
            for operation in batch:
                groups.setdefault(operation.id[0], []).append(operation)
        unfit = self.inspection.unfit if self.inspection else None
        quorum = self.quorum
        acks, barred = quorum.acks, unfit.text if unfit else quorum.shortage if quorum.acks else ""
        # Taken now, since an inspection may change the quorum while this call is under way.
        heads = {
            group: (*self._markers.arguments(group), *quorum.arguments(group), int(bool(barred))) for group in groups
        }
        replies = await self._send(groups, (b"EVALSHA", SWAP.sha), heads)
        if unloaded := [group for group, reply in replies.items() if isinstance(reply, exceptions.NoScriptError)]:
            replies |= await self._send({group: groups[group] for group in unloaded}, (b"EVAL", SWAP.source), heads)
        rest = _Rest([], [], [])
        for group, reply in replies.items():
            if isinstance(reply, list):
                quorum.observe(group, reply[3])
                self._markers.observe(group, reply, confirmed=not quorum.acks)
                self._deliver(groups[group], reply, barred, acks, rest)
            elif isinstance(reply, _REDIRECTS):
                rest.redirected.extend(groups[group])
            else:
                fail(groups[group], describe(self.address, reply), maybe_written=True)
        if rest.unconfirmed and await self._confirm(rest.unconfirmed, acks):
            for group, reply in replies.items():
                if isinstance(reply, list):
                    self._markers.observe(group, reply, confirmed=quorum.covers(reply[3], acks))
        elif acks and not (barred or rest.unconfirmed) and self._backlog.age > _BACKLOG_SECONDS:
            await self._wait(acks, _BACKLOG_WAIT)
        # Only now that nothing can fail, or an operation could be queued twice.
        for operation in rest.again:
            self.submit(operation)
        if rest.redirected:
            self._router.reroute(rest.redirected, f"Redis at {self.address} does not serve this key just now")

    async def _send(
        self, groups: dict[int, list[Operation]], call: tuple[bytes, bytes], heads: dict[int, Any]
    ) -> dict[int, Any]:
        prefixes, indexes = self._layout.prefixes, self._layout.indexes
        commands = []
        for group, operations in groups.items():
            keys = [self._layout.markers[group]]
            arguments = [*heads[group], max(BATCH_BYTES // len(groups), 1)]
            for operation in operations:
                id = operation.id
                keys += prefixes[id[0]] + hexlify(id), indexes[id[0]]
                kind = _KINDS[operation.indexed][operation.claim] if operation.version else b"0"
                arguments += kind, operation.expected, operation.version, operation.milliseconds, operation.data
            commands.append(pack_command((*call, len(keys), *keys, *arguments)))  # type: ignore[arg-type]
        await self._connection.send_packed_command(commands, check_health=False)
        return {group: await self._reply() for group in groups}

    async def _reply(self) -> Any:
        try:
            return await self._connection.read_response()
        except ResponseError as error:
            return error

    def _deliver(self, operations: list[Operation], reply: list[Any], barred: str, acks: int, rest: _Rest) -> None:
        now = reply[0]
        for operation, result in zip(operations, reply[4:], strict=True):
            if type(result) is bytes:
                written_at = int.from_bytes(result[VERSION_SIZE:_DATA])
                operation.finish(Seen(now, False, result[:VERSION_SIZE] or b"?", written_at, result[_DATA:]))
            elif result == _SWAPPED:
                seen = Seen(now, True, operation.version, now)
                if not acks:
                    operation.finish(seen)
                elif operation.claim:
                    rest.unconfirmed.append((operation, seen))
                else:
                    operation.finish(seen)
                    self._backlog.add(operation)
            elif result == _ABSENT:
                operation.finish(Seen(now))
            elif isinstance(result, list):
                operation.fail(f"Redis at {self.address}: {result[0].decode(errors='replace')}")
                self._demoted |= result[0].startswith(b"READONLY")
            elif result != _ASK_AGAIN and (why := barred or self._markers.quarantine(reply)):
                operation.fail(why)
            else:  # or it was barred for not waiting for replicas, which the next batch will
                rest.again.append(operation)

    async def _confirm(self, unconfirmed: list[tuple[Operation, Seen]], acks: int) -> bool:
        confirmed = await self._wait(acks, self._patience)
        for operation, seen in unconfirmed:
            if confirmed:
                operation.finish(seen)
            else:
                text = f"Redis at {self.address}: fewer than {acks} replicas acknowledged the claim in time"
                operation.fail(text, maybe_written=True)
        return confirmed

    async def _wait(self, acks: int, milliseconds: int) -> bool:
        """On the connection that wrote: anywhere else WAIT proves nothing."""
        command = pack_command((b"WAIT", acks, milliseconds))  # type: ignore[arg-type]
        await self._connection.send_packed_command([command], check_health=False)
        count = await self._reply()
        if confirmed := isinstance(count, int) and count >= acks:
            self._backlog.clear()
        return confirmed

    async def _disconnect(self) -> None:
        if writes := self._backlog.take():
            self._router.rewrite(writes)
        with contextlib.suppress(*FAILURES):
            await self._connection.disconnect(nowait=True)
