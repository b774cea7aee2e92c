"""One connection to one primary, on which operations travel in batches: a script call for each group of buckets."""

import asyncio
import contextlib
import struct
from binascii import hexlify
from collections.abc import Collection
from functools import partial
from typing import Any, Protocol

import msgspec
from hiredis import pack_command
from redis import exceptions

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
from gateway.store.redis.wire import Wire

_ABSENT, _SWAPPED, _ASK_AGAIN = 0, 1, 2  # as in swap.lua
_DATA = VERSION_SIZE + 6
_TERMS, _HEADER = struct.Struct(">ddhhbbd").pack, struct.Struct(">bd8s").pack
_REDIRECTS = (exceptions.AskError, exceptions.TryAgainError, exceptions.ClusterDownError)  # MOVED is an AskError
_BACKLOG_SECONDS, _BACKLOG_WAIT = 0.5, 20  # when no claim comes along: how soon to ask, and for how many milliseconds


class Router(Protocol):
    """Where operations go that this connection cannot see through."""

    def reroute(self, operations: list[Operation], why: str) -> None: ...
    def rewrite(self, writes: list[Operation]) -> None: ...


class _Call(msgspec.Struct, gc=False):
    """A batch on its way. The terms are taken once, since an inspection may change the quorum meanwhile."""

    groups: dict[int, list[Operation]]
    terms: dict[int, bytes]
    barred: str
    acks: int
    replies: dict[int, Any] = {}
    unconfirmed: list[tuple[Operation, Seen]] = []
    again: list[Operation] = []
    redirected: list[Operation] = []


_NO_CALL = _Call({}, {}, "", 0)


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
        self._wire: Wire | None = None
        self._call, self._deadline = _NO_CALL, 0.0
        self._is_reused = self._sent = self._demoted = False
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
        self._hang_up()
        self._router.reroute(await self.stop(), f"Redis at {self.address} is no longer the primary")
        await self._disconnect()

    async def close(self) -> None:
        self._backlog.clear()
        self._hang_up()
        await super().close()
        await self._disconnect()

    def _begin(self) -> None:
        self._deadline = self._started + self._settings.timeout
        # After a failover, the same name may lead to the new primary.
        self._is_reused = self._sent = bool(self._wire and self._wire.is_open and not self._demoted)
        if self._stalled:
            fail(self._batch, self._stalled)
            self._done()
        elif self._is_reused:
            self._send_batch()
        else:
            self._in_task(self._connect_and_send())

    async def _connect_and_send(self) -> None:
        self._demoted = False
        self._hang_up()
        async with asyncio.timeout(self._settings.timeout):
            await self._disconnect()
            await self._connection.connect()  # type: ignore[no-untyped-call]
            await self.inspect()  # it may have restarted as something else
        if not self._closed:  # a library may swallow the cancellation
            self._wire, self._sent = Wire(self._connection, self._failed), True
            self._send_batch()

    def _failed(self, error: Exception) -> None:
        self._hang_up()  # a reply left unread would be taken for the next batch's
        if not isinstance(error, FAILURES):
            return super()._failed(error)
        message = describe(self.address, error)
        if timed_out := isinstance(error, TimeoutError | exceptions.TimeoutError):
            self._stalled = message
        for operation in self._batch:
            # It may only have been closed while idle, and swaps are safe to resend.
            if self._is_reused and not (timed_out or operation.resent or operation.future.done()):
                operation.resent = True
                self.submit(operation)
            else:
                operation.fail(message, maybe_written=self._sent)
        return self._done()

    def _send_batch(self) -> None:
        groups = {0: self._batch}
        if self._topology.is_cluster:
            groups = {}
            for operation in self._batch:
                groups.setdefault(operation.id[0], []).append(operation)
        unfit, quorum = self.inspection and self.inspection.unfit, self.quorum
        barred = unfit.text if unfit else quorum.shortage if quorum.acks else ""
        self._call = call = _Call(groups, {}, barred, quorum.acks)
        room = BATCH_BYTES // len(groups)
        for group in groups:
            call.terms[group] = _TERMS(*self._markers.arguments(group), *quorum.arguments(group), bool(barred), room)
        self._send(groups, b"EVALSHA", SWAP.sha)

    def _send(self, groups: Collection[int], command: bytes, script: bytes) -> None:
        prefixes, indexes, call = self._layout.prefixes, self._layout.indexes, self._call
        commands = []
        for group in groups:
            keys, arguments = [self._layout.markers[group]], [call.terms[group]]
            for operation in call.groups[group]:
                id = operation.id
                keys += prefixes[id[0]] + hexlify(id), indexes[id[0]]
                kind = 1 + operation.indexed + 2 * operation.claim if operation.version else 0
                arguments += (
                    _HEADER(kind, operation.milliseconds, operation.version) + operation.expected,
                    operation.data,
                )
            commands.append(pack_command((command, script, b"%d" % len(keys), *keys, *arguments)))  # type: ignore[arg-type]
        assert self._wire
        self._wire.call(commands, self._deadline, partial(self._received, groups, command == b"EVAL"))

    def _received(self, groups: Collection[int], loaded: bool, replies: list[Any]) -> None:
        call, quorum = self._call, self.quorum
        call.replies.update(zip(groups, replies, strict=True))
        unloaded = []
        for group in groups:
            if type(reply := call.replies[group]) is list:
                quorum.observe(group, reply[3])
                self._markers.observe(group, reply, confirmed=not quorum.acks)
                self._deliver(call.groups[group], reply, call)
            elif isinstance(reply, exceptions.NoScriptError) and not loaded:
                unloaded.append(group)
            elif isinstance(reply, _REDIRECTS):
                call.redirected += call.groups[group]
            else:
                fail(call.groups[group], describe(self.address, reply), maybe_written=True)
        if unloaded:
            self._send(unloaded, b"EVAL", SWAP.source)
        elif call.unconfirmed:
            self._wait(call.acks, self._patience)
        elif call.acks and not call.barred and self._backlog.age > _BACKLOG_SECONDS:
            self._wait(call.acks, _BACKLOG_WAIT)
        else:
            self._end_call()

    def _deliver(self, operations: list[Operation], reply: list[Any], call: _Call) -> None:
        now, acks = reply[0], call.acks
        for operation, result in zip(operations, reply[4:], strict=True):
            if type(result) is bytes:
                written_at = int.from_bytes(result[VERSION_SIZE:_DATA])
                operation.finish(Seen(now, False, result[:VERSION_SIZE] or b"?", written_at, result[_DATA:]))
            elif result == _SWAPPED:
                seen = Seen(now, True, operation.version, now)
                if not acks:
                    operation.finish(seen)
                elif operation.claim:
                    call.unconfirmed.append((operation, seen))
                else:
                    operation.finish(seen)
                    self._backlog.add(operation)
            elif result == _ABSENT:
                operation.finish(Seen(now))
            elif isinstance(result, list):
                operation.fail(f"Redis at {self.address}: {result[0].decode(errors='replace')}")
                self._demoted |= result[0].startswith(b"READONLY")
            elif result != _ASK_AGAIN and (why := call.barred or self._markers.quarantine(reply)):
                operation.fail(why)
            else:  # or it was barred for not waiting for replicas, which the next batch will
                call.again.append(operation)

    def _wait(self, acks: int, milliseconds: int) -> None:
        """On the connection that wrote: anywhere else WAIT proves nothing."""
        assert self._wire
        self._wire.call([pack_command((b"WAIT", acks, milliseconds))], self._deadline, self._waited)  # type: ignore[arg-type]

    def _waited(self, replies: list[Any]) -> None:
        call, count = self._call, replies[0]
        if isinstance(count, int) and count >= call.acks:
            self._backlog.clear()
            for operation, seen in call.unconfirmed:
                operation.finish(seen)
            for group, reply in call.replies.items():
                if type(reply) is list:
                    self._markers.observe(group, reply, confirmed=self.quorum.covers(reply[3], call.acks))
        else:
            text = f"Redis at {self.address}: fewer than {call.acks} replicas acknowledged the claim in time"
            fail([operation for operation, _ in call.unconfirmed], text, maybe_written=True)
        self._end_call()

    def _end_call(self) -> None:
        """Operations go round again only now that nothing can fail, or one could be queued twice."""
        call, self._call = self._call, _NO_CALL
        for operation in call.again:
            self.submit(operation)
        if call.redirected:
            self._router.reroute(call.redirected, f"Redis at {self.address} does not serve this key just now")
        self._done()

    def _hang_up(self) -> None:
        if self._wire:
            self._wire.close()
        self._wire, self._call = None, _NO_CALL
        if writes := self._backlog.take():
            self._router.rewrite(writes)

    async def _disconnect(self) -> None:
        with contextlib.suppress(*FAILURES):
            await self._connection.disconnect(nowait=True)
