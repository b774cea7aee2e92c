"""One worker process. It drains and exits on SIGTERM, or when the supervisor has exited."""

import asyncio
import contextlib
import os
import signal
import socket

import uvloop

from gateway.config import Config, ConfigError
from gateway.store import StoreError
from gateway.supervisor.channel import CannotStart, Channel, Pulse
from gateway.tasks import Tasks
from gateway.telemetry import log, metrics
from gateway.telemetry.store_watch import StoreTimer
from gateway.worker import Worker, keep_checking, open_ledger

_PULSE_SECONDS = 0.05


def run(number: int, config: Config, listening: socket.socket, to_supervisor: socket.socket) -> None:
    for ignored in (signal.SIGINT, signal.SIGHUP):  # a terminal sends these to all; the supervisor acts on them
        signal.signal(ignored, signal.SIG_IGN)
    log.start(config.log.format, shared=True)
    log.hide(config.hidden)
    try:
        uvloop.run(_run(number, config, listening, to_supervisor))
    finally:
        log.finish()


async def _run(number: int, config: Config, listening: socket.socket, to_supervisor: socket.socket) -> None:
    with contextlib.closing(await Channel.open(to_supervisor)) as channel:
        try:
            await _serve(number, config, listening, channel)
        except (StoreError, ConfigError) as error:
            await channel.send(CannotStart(str(error)))


async def _serve(number: int, config: Config, listening: socket.socket, channel: Channel) -> None:
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    # Never create the store here: with an empty one, every retry would run again.
    ledger = await open_ledger(config, StoreTimer(), may_create=False)
    worker = Worker(config, ledger)
    await worker.start(listening)
    log.event("worker_started", pid=os.getpid(), number=number)
    background = Tasks()
    background.start(keep_checking(ledger))
    background.start(_keep_pulsing(worker, channel))
    # Stop when the supervisor has exited, or when a reload failed here. The supervisor replaces a stopped worker.
    background.start(_follow_reloads(worker, channel)).add_done_callback(lambda _: stop.set())
    await stop.wait()
    await worker.stop()
    background.cancel()
    await ledger.records.store.close()


async def _keep_pulsing(worker: Worker, channel: Channel) -> None:
    while True:
        worker.publish_metrics()
        await channel.send(Pulse(metrics.REGISTRY.take_changes(), worker.is_draining, worker.is_drained))
        await asyncio.sleep(_PULSE_SECONDS)


async def _follow_reloads(worker: Worker, channel: Channel) -> None:
    while isinstance(config := await channel.receive(), Config):
        log.hide(config.hidden)
        worker.configure(config)
        log.start(config.log.format)
