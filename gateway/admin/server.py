"""The admin listener. Probes and metrics are open to anyone who can reach it; records need the token."""

import asyncio
import socket

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from gateway.admin.api import Api
from gateway.admin.console import Console
from gateway.admin.status import Status
from gateway.telemetry import metrics


class Admin:
    def __init__(self, status: Status) -> None:
        self._status = status
        self._registry = metrics.registry()
        app = web.Application()
        app.add_routes(
            [web.get("/healthz", self._healthz), web.get("/readyz", self._readyz), web.get("/metrics", self._metrics)]
        )
        Api(status, self._registry).mount(app)
        Console(status).mount(app)
        self._runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=1, keepalive_timeout=75, auto_decompress=False
        )

    async def start(self, listening: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, listening).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    async def _healthz(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "alive"})

    async def _readyz(self, request: web.Request) -> web.Response:
        ready, health = self._status.is_ready(), self._status.health
        store = "ok" if health.accepts_claims else "refusing new keys" if health.reachable else "unreachable"
        return web.json_response(
            {"status": "ready" if ready else "not ready", "store": store}, status=200 if ready else 503
        )

    async def _metrics(self, request: web.Request) -> web.Response:
        self._status.publish_metrics()
        body = await asyncio.to_thread(generate_latest, self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
